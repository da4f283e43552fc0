// Modes to points, with the rest of the block. The last axis goes last, for all channels of a line
// at once, so that the 1x1 convolution, the bias and GELU join it before anything is written.
#include "butterfly.h"

namespace picp {
namespace {

// Rearranges spectra as (samples, outer rows, inner rows, channels * columns) sums against cos and
// sin. With the channels inside, each leading axis is one wide product that wastes no lanes.
void spread_modes(const Basis& basis, Index samples, Index channels, const float* spectrum, Rows<float> sums,
                  Worker worker) {
  const auto& [outer, inner, size, columns, table] = basis;
  const auto [first, last] = worker.share(samples * (outer.highest + 1) * channels);
  for (Index item = first; item < last; ++item) {
    const Index channel = item % channels, j = item / channels % (outer.highest + 1);
    const Index sample = item / channels / (outer.highest + 1);
    const Rows<const float> from{spectrum + (sample * channels + channel) * basis.spectrum_floats(), columns};
    const Rows<float> to = sums.from(sample * outer.rows() * inner.rows(), channel * columns);
    for (Index k = 0; k <= inner.highest; ++k)
      butterfly<to_sums>({from, inner.modes, mode_rows(outer, j), mode_rows(inner, k)},
                         {to, inner.rows(), sum_rows(outer, j), sum_rows(inner, k)}, columns);
  }
}

// Evaluates a leading axis at its points as a thread walks along it, a few points at a time.
class AxisWalk {
 public:
  // The thread is to visit about `share` points, and should not work out many more.
  AxisWalk(const LeadingAxis& axis, Index share, Index pitch, Scratch<float>& scratch)
      : axis_(axis),
        stride_(ceil_div(share, ceil_div(share, longest_stride))),
        values_{axis.trivial() ? nullptr : scratch.reserve(stride_ * pitch), pitch} {}

  // The row at `position`, which counts points along this axis and all that enclose it, and never
  // decreases. sums(position / size) gives the rows that the axis is evaluated from.
  template <class Sums>
  const float* at(Index position, Sums&& sums) {
    if (axis_.trivial()) return sums(position);
    if (position >= end_) {
      const Index point = position % axis_.size, count = std::min(stride_, axis_.size - point);
      matmul(count, values_.pitch, axis_.rows(), {axis_.table + point, 1, axis_.size},
             {sums(position / axis_.size), values_.pitch}, values_);
      start_ = position, end_ = position + count;
    }
    return values_[position - start_];
  }

 private:
  static constexpr Index longest_stride = 6;  // one register tile: more would push the sums out of cache
  const LeadingAxis& axis_;
  Index stride_;
  Rows<float> values_;
  Index start_ = 0, end_ = 0;
};

// Writes this worker's tiles. amplitudes(sample, line) gives that line's (channels, basis.columns) factors
// for the rows of the last axis's table.
void write_tiles(const Basis& basis, Index samples, Skip skip, const Epilogue& finish, Worker worker,
                 auto&& amplitudes) {
  [[maybe_unused]] const FlushDenormals flush;
  const Index channels = finish.out.channels, size = basis.size;
  const Index whole_lines = size <= tile_points ? tile_points / size * size : tile_points;
  const bool bare = !skip.x && !finish.bias && finish.activation == Activation::none;
  const auto [inputs, partial] = reserve_tiles(skip.x.channels, channels);

  for_each_tile(worker, samples, finish.out.points, whole_lines, [&](Tile tile, Tile next) {
    const Rows<float> out = bare ? finish.out[tile] : partial;
    Lookahead ahead(channels * tile.length * (basis.columns + skip.x.channels));
    fetch(ahead, skip.x, next);
    fetch_outputs(ahead, finish, bare ? next : tile);
    for (Index done = 0; done < tile.length;) {
      const Index line = (tile.start + done) / size, point = (tile.start + done) % size;
      const Index length = std::min(size - point, tile.length - done);
      matmul(channels, length, basis.columns, amplitudes(tile.sample, line), basis.last.from(0, point),
             out.from(0, done), &ahead);
      done += length;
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

  Rows<const float> sums{spectrum, channels * basis.columns};
  if (!basis.one_dimensional()) {
    parallel(threads, [&](Worker worker) { spread_modes(basis, samples, channels, spectrum, workspace, worker); });
    sums = workspace;
  }

  parallel(threads, [&](Worker worker) {
    static thread_local Scratch<float> outer_scratch, inner_scratch;
    const Index slices = ceil_div(samples * outer.size, worker.count);
    AxisWalk outer_walk(outer, slices, inner.rows() * sums.pitch, outer_scratch);
    AxisWalk inner_walk(inner, slices * inner.size, sums.pitch, inner_scratch);
    const auto sample_sums = [&](Index sample) { return sums[sample * outer.rows() * inner.rows()]; };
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
