// Rows are cut into stretches of a fixed length, which the threads share.
#include "band.h"

#include <array>
#include <limits>
#include <vector>

#include "parallel.h"

namespace picp {
namespace {

constexpr Index stretch = 4096;
constexpr float infinity = std::numeric_limits<float>::infinity();

// Calls body(row, its first point, points) for each stretch.
template <class Body>
void for_each_stretch(Index rows, Index points, int threads, Body&& body) {
  const Index per_row = ceil_div(points, stretch);
  parallel(threads_for(threads, 4.0 * rows * points), [&](Worker worker) {
    for (auto [index, last] = worker.share(rows * per_row); index < last; ++index) {
      const Index first = index % per_row * stretch;
      body(index / per_row, first, std::min(stretch, points - first));
    }
  });
}

PICP_INLINE Floats next_up(Floats v) {
  const Ints bits = v == 0 ? Ints{} : Ints(v);
  return v < infinity ? Floats(bits + (bits >> 31 | 1)) : v;
}

// One row of a broadcast tensor, from some point on.
class Line {
 public:
  Line(Broadcast of, Index sample, Index channel, Index first) : varies_(of.points > 1) {
    data_ = of.data + (sample % of.samples * of.channels + channel % of.channels) * of.points + first * varies_;
  }
  PICP_INLINE Floats at(Index offset, int count) const { return varies_ ? load(data_ + offset, count) : splat(*data_); }

 private:
  const float* data_;
  bool varies_;
};

// All bits set in the first `count` lanes where a flag is, or in all of them if there are no flags.
PICP_INLINE Ints flagged(const bool* flags, Index offset, int count) {
  if (!flags) return lane_numbers<float>() < count;
  Ints values;
  std::uint8_t bytes[lanes]{};
  count == lanes ? std::memcpy(bytes, flags + offset, lanes) : std::memcpy(bytes, flags + offset, count);
  unroll<lanes>([&](auto i) PICP_INLINE_LAMBDA { values[int(i)] = bytes[i]; });
  return values != 0;
}

// In double, so that no square overflows and a constant width has no variance.
struct Moments {
  Vector<double> sum{}, squares{};

  PICP_INLINE void add(Floats v) {
    typedef double Wide __attribute__((vector_size(2 * vector_bytes)));
    const Wide wide = __builtin_convertvector(v, Wide);
    Vector<double> halves[2];
    std::memcpy(halves, &wide, sizeof wide);
    sum += halves[0] + halves[1];
    squares += halves[0] * halves[0] + halves[1] * halves[1];
  }
};

template <class Lanes>
double total(Lanes v) {
  double sum = 0;
  for (unsigned lane = 0; lane < sizeof v / sizeof v[0]; ++lane) sum += v[lane];
  return sum;
}

}  // namespace

void bounds(const float* low, const float* high, Broadcast scale, Broadcast q, Index samples, Index channels,
            Index points, float* lower, float* upper, int threads) {
  for_each_stretch(samples * channels, points, threads, [&](Index row, Index first, Index length) {
    const Line scales(scale, row / channels, row % channels, first), qs(q, row / channels, row % channels, first);
    const Index start = row * points + first;
    for_each_vector(length, [&](Index i, int count) PICP_INLINE_LAMBDA {
      const Floats above = next_up(qs.at(i, count));
      const Floats radius = in_register((above + 0x1p-20f * abs(above)) * scales.at(i, count));
      store(lower + start + i, -next_up(radius - load(low + start + i, count)), count);
      store(upper + start + i, next_up(radius + load(high + start + i, count)), count);
    });
  });
}

void band_sums(const float* lower, const float* upper, const float* prediction, const float* truth, const bool* mask,
               const bool* interior, Index rows, Index points, double* sums, int threads) {
  const Index per_row = ceil_div(points, stretch);
  std::vector<std::array<double, band_sum_count>> parts(rows * per_row);
  for_each_stretch(rows, points, threads, [&](Index row, Index first, Index length) {
    const Index start = row * points + first;
    Ints counted{}, covered{}, inner{}, inner_covered{};
    Moments width, miss, error, size;
    for_each_vector(length, [&](Index i, int count) PICP_INLINE_LAMBDA {
      const Floats low = load(lower + start + i, count), high = load(upper + start + i, count);
      const Floats y = load(truth + start + i, count), zero{};
      const Ints counts = flagged(mask, start + i, count), inside = counts & flagged(interior, first + i, count);
      const Ints covers = (low <= y) & (y <= high);
      counted -= counts, covered -= counts & covers, inner -= inside, inner_covered -= inside & covers;
      auto kept = [&](Floats v) PICP_INLINE_LAMBDA { return Floats(Ints(v) & counts); };
      width.add(kept(max(zero, high - low)));
      miss.add(kept(max(zero, max(low - y, y - high))));
      error.add(kept(load(prediction + start + i, count) - y));
      size.add(kept(y));
    });
    parts[row * per_row + first / stretch] = {total(counted),       total(covered),       total(inner),
                                              total(inner_covered), total(width.sum),     total(width.squares),
                                              total(miss.sum),      total(error.squares), total(size.squares)};
  });
  std::fill_n(sums, rows * band_sum_count, 0.0);
  for (Index part = 0; part < rows * per_row; ++part)
    for (int i = 0; i < band_sum_count; ++i) sums[part / per_row * band_sum_count + i] += parts[part][i];
}

}  // namespace picp
