// Modes to points, with the rest of the block. The last axis goes last, for all channels of a line
// at once, so that the 1x1 convolution, the bias and GELU join it before anything is written.
#include "butterfly.h"
#include "tile.h"

namespace picp {
namespace {

// Rearranges spectra as (samples, outer rows, inner rows, channels * columns) sums against cos and
// sin. With the channels inside, each leading axis is one wide product that wastes no lanes.
void spread_modes(const Basis& basis, Index samples, Index channels, const float* spectrum, Rows<float> sums,
                  Worker worker) {
  [[maybe_unused]] const FlushDenormals flush;
  const Index frequencies = basis.outer.highest + 1, rows = basis.inner.rows();
  const auto [first, last] = worker.share(samples * frequencies * channels);
  for (Index group = first / channels; group * channels < last; ++group) {
    const Index sample = group / frequencies, j = group % frequencies, start = group * channels;
    for (Index channel = std::max(first, start) - start; channel < std::min(last - start, channels); ++channel)
      butterflies<Towards::sums>(basis, j, spectrum + (sample * channels + channel) * basis.spectrum_floats(),
                                 sums[sample * basis.outer.rows() * rows] + channel * basis.columns,
                                 {rows * sums.pitch, sums.pitch});
  }
}

// Evaluates a leading axis at its points as a thread walks along it: all at once, which takes half the work,
// or else a few at a time.
class AxisWalk {
 public:
  // The thread is to visit about `share` points, and should not work out many more.
  AxisWalk(const LeadingAxis& axis, Index share, Index pitch, Scratch<float>& scratch)
      : axis_(axis),
        stride_(share >= axis.size && axis.size * pitch <= most_floats ? axis.size
                                                                       : ceil_div(share, ceil_div(share, few))),
        values_{axis.trivial() ? nullptr : scratch.reserve((stride_ + 1) * pitch), pitch} {}

  // The row at `position`, which counts points along this axis and all that enclose it, and never
  // decreases. sums(position / size) gives the rows that the axis is evaluated from.
  template <class Sums>
  const float* at(Index position, Sums&& sums) {
    if (position >= end_ && axis_.trivial()) {
      row_ = sums(position), start_ = position, end_ = position + 1;
    } else if (position >= end_) {
      const Index point = stride_ == axis_.size ? 0 : position % axis_.size;
      const Index count = std::min(stride_, axis_.size - point), pitch = values_.pitch;
      const Strided waves{axis_.table.data + point, 1, axis_.table.pitch};
      const Rows<const float> amplitudes{sums(position / axis_.size), pitch};
      if (count == axis_.size)
        matmul_with_images(ceil_div(count, 2), pitch, axis_.rows(), waves, amplitudes, values_, {values_[count - 1], -pitch});
      else  // the same sums, so that a sample's bits do not depend on the batch
        matmul_with_images(count, pitch, axis_.rows(), waves, amplitudes, values_, {values_[stride_], 0});
      row_ = values_.data, start_ = position - position % axis_.size + point, end_ = start_ + count;
    }
    return row_ + (position - start_) * values_.pitch;
  }

 private:
  static constexpr Index few = 6;  // one register tile: more would push the sums out of cache
  static constexpr Index most_floats = 1 << 20;
  const LeadingAxis& axis_;
  Index stride_;
  Rows<float> values_;
  const float* row_ = nullptr;
  Index start_ = 0, end_ = 0;
};

// Writes this worker's tiles. amplitudes(sample, line) gives that line's (channels, basis.columns) factors
// for the rows of the last axis's table.
void write_tiles(const Basis& basis, Index samples, Skip skip, const Epilogue& finish, Worker worker,
                 auto&& amplitudes) {
  constexpr Index longest_whole_line = 1024;
  [[maybe_unused]] const FlushDenormals flush;
  const Index channels = finish.out.channels, size = basis.size;
  const Index length = size <= longest_whole_line ? std::max<Index>(tile_points / size, 1) * size : tile_points;
  const bool bare = !skip.x && !finish.bias && finish.activation == Activation::none;
  const auto [inputs, partial] = reserve_tiles(length, skip.x.channels, channels);

  for_each_tile(worker, samples, finish.out.points, length, [&](Tile tile, Tile next) {
    const Rows<float> out = bare ? finish.out[tile] : partial;
    Lookahead ahead(channels * tile.length * (basis.columns / 2 + skip.x.channels));
    fetch(ahead, skip.x, next);
    if (finish.out.data != skip.x.data) fetch_outputs(ahead, finish, bare ? next : tile);
    for (Index done = 0, line = tile.start / size, point = tile.start % size; done < tile.length; ++line, point = 0) {
      const Index count = std::min(size - point, tile.length - done);
      const Strided factors = amplitudes(tile.sample, line);
      if (count == size)
        symmetric_matmul(channels, size, basis.columns, factors, basis.last, out.from(0, done), &ahead);
      else
        matmul(channels, count, basis.columns, factors, basis.last.from(0, point), out.from(0, done), &ahead);
      done += count;
    }
    if (skip.x) {
      gather(skip.x, tile, inputs);
      matmul(channels, tile.length, skip.x.channels, skip.weight, inputs, out, &ahead, Write::add);
    }
    if (!bare) write_outputs(finish, out, tile);
  });
}

int threads_to_write(int threads, const Basis& basis, Index samples, Skip skip, Field<float> out) {
  return threads_for(threads, double(samples) * out.channels * out.points * (basis.columns + skip.x.channels));
}

}  // namespace

void synthesize(const Basis& basis, Index samples, const float* spectrum, Rows<float> workspace, Skip skip,
                Epilogue finish, int threads) {
  const LeadingAxis &outer = basis.outer, &inner = basis.inner;
  const Index channels = finish.out.channels;
  threads = threads_to_write(threads, basis, samples, skip, finish.out);

  // With samples to go round, a thread spreads each of its own when it gets there, and finds it in its cache.
  const bool shared = samples < threads;
  if (shared)
    parallel(threads, [&](Worker worker) { spread_modes(basis, samples, channels, spectrum, workspace, worker); });

  parallel(threads, [&](Worker worker) {
    static thread_local Scratch<float> outer_scratch, inner_scratch;
    const Index slices = samples * outer.size, rows = outer.rows() * inner.rows();
    AxisWalk outer_walk(outer, ceil_div(slices, worker.count), inner.rows() * workspace.pitch, outer_scratch);
    AxisWalk inner_walk(inner, ceil_div(slices * inner.size, worker.count), workspace.pitch, inner_scratch);
    Index spread = -1;
    const auto sample_sums = [&](Index sample) {
      const Rows<float> sums = workspace.from((shared ? sample : worker.index) * rows, 0);
      if (!shared && std::exchange(spread, sample) != sample)
        spread_modes(basis, 1, channels, spectrum + sample * channels * basis.spectrum_floats(), sums, {0, 1});
      return sums.data;
    };
    const auto slice_sums = [&](Index slice) { return outer_walk.at(slice, sample_sums); };
    write_tiles(basis, samples, skip, finish, worker, [&](Index sample, Index line) {
      return Strided{inner_walk.at(sample * outer.size * inner.size + line, slice_sums), basis.columns, 1};
    });
  });
}

void expand(const Basis& shapes, Index samples, const float* moments, Skip skip, Epilogue finish, int threads) {
  const Index per_line = ceil_div(finish.out.points, shapes.size) * shapes.columns;
  parallel(threads_to_write(threads, shapes, samples, skip, finish.out), [&](Worker worker) {
    write_tiles(shapes, samples, skip, finish, worker, [&](Index sample, Index block) {
      return Strided{moments + sample * finish.out.channels * per_line + block * shapes.columns, per_line, 1};
    });
  });
}

}  // namespace picp
