#include "banded.h"

#include <array>

#include "parallel.h"

namespace picp::banded {
namespace {

PICP_INLINE void finish(Output out, Index at, Floats sum, int count) {
  store(out.data + at, out.scale * sum + (out.adds ? load(out.data + at, count) : Floats{}), count);
}

// Along a leading axis, a row of the result is a weighted sum of whole rows. Long ones are cut into strips.
// With a count of `Taps` known, their weights and addresses stay in registers.
template <int Taps>
void combine_rows(const Matrix m, const float* x, Index outer, Index inner, const Output out, Worker worker) {
  const Index strip = even_piece(inner, 4096), strips = ceil_div(inner, strip);
  const auto [first, last] = worker.share(outer * strips * m.rows);
  for (Index i = first; i < last;) {
    const Index block = i / m.rows / strips, begin = i / m.rows % strips * strip;
    const float* from = x + block * m.width * inner + begin;
    for (Index row = i % m.rows; row < m.rows && i < last; ++row, ++i) {
      auto weight = [&](Index tap) { return m.weights[tap * m.rows + row]; };
      auto source = [&](Index tap) { return from + m.columns[tap * m.rows + row] * inner; };
      std::array<float, Taps> weights;
      std::array<const float*, Taps> sources;
      unroll<Taps>([&](auto tap) PICP_INLINE_LAMBDA { weights[tap] = weight(tap), sources[tap] = source(tap); });
      for_each_vector(std::min(strip, inner - begin), [&](Index at, int count) PICP_INLINE_LAMBDA {
        Floats sum{};
        unroll<Taps>([&](auto tap) PICP_INLINE_LAMBDA { sum += weights[tap] * load(sources[tap] + at, count); });
        for (Index tap = Taps; tap < m.taps; ++tap) sum += weight(tap) * load(source(tap) + at, count);
        finish(out, (block * m.rows + row) * inner + begin + at, sum, count);
      });
    }
  }
}

// Lane i of the result is from[places[i]].
PICP_INLINE Floats gather(const float* from, Ints places) {
  return [&]<int... I>(std::integer_sequence<int, I...>)
             PICP_INLINE_LAMBDA { return Floats{from[places[I]]...}; }(std::make_integer_sequence<int, lanes>{});
}

// The same, where all places lie within two vectors of `from`, of which `readable` floats exist.
PICP_INLINE Floats gather_near(const float* from, Ints places, [[maybe_unused]] Index readable) {
#if defined(__AVX2__) || defined(__aarch64__)
  if (readable >= 2 * lanes) return permute(load(from), load(from + lanes), places);
  const Floats second = readable > lanes ? load(from + lanes, int(readable - lanes)) : Floats{};
  return permute(load(from, int(std::min<Index>(readable, lanes))), second, places);
#else
  return gather(from, places);
#endif
}

// Along the last axis, each lane is a row of the matrix. The points that a vector of rows reads lie close together,
// unless a boundary wraps around. That is looked up once for a batch of `Lines`.
template <int Lines>
PICP_INLINE void combine_lines(const Matrix m, const float* x, const float* end, Index row, Output out) {
  const int count = int(std::min<Index>(lanes, m.rows - row));
  Floats sums[Lines] = {};
  for (Index entry = row; entry < m.taps * m.rows; entry += m.rows) {
    const Floats weights = load(m.weights + entry, count);
    const Index least = m.columns[entry];
    Ints places = splat(m.columns[entry]);
    if (count == lanes)
      places = load(m.columns + entry);
    else
      std::memcpy(&places, m.columns + entry, count * sizeof(std::int32_t));
    places -= m.columns[entry];
    const bool near = sum(((places < 0) | (places >= 2 * lanes)) ? splat(1.f) : Floats{}) == 0;
    auto add = [&](auto pick) PICP_INLINE_LAMBDA {
      unroll<Lines>([&](auto j) PICP_INLINE_LAMBDA { sums[j] += weights * pick(x + j * m.width + least); });
    };
    if (near)
      add([&](const float* from) PICP_INLINE_LAMBDA { return gather_near(from, places, end - from); });
    else
      add([&](const float* from) PICP_INLINE_LAMBDA { return gather(from, places); });
  }
  unroll<Lines>([&](auto j) PICP_INLINE_LAMBDA { finish(out, j * m.rows + row, sums[j], count); });
}

void combine_points(const Matrix m, const float* x, Index outer, const Output out, Worker worker) {
  constexpr int batch = 8;
  const Index vectors = ceil_div(m.rows, lanes);
  const float* const end = x + outer * m.width;
  const auto [first, last] = worker.share(ceil_div(outer, batch) * vectors);
  for (Index i = first, line = first / vectors * batch, row = first % vectors * lanes; i < last; ++i) {
    auto from = [&](Index j) { return Output{out.data + j * m.rows, out.scale, out.adds}; };
    if (line + batch <= outer)
      combine_lines<batch>(m, x + line * m.width, end, row, from(line));
    else
      for (Index j = line; j < outer; ++j) combine_lines<1>(m, x + j * m.width, end, row, from(j));
    if ((row += lanes) >= m.rows) row = 0, line += batch;
  }
}

}  // namespace

bool columns_fit(const Matrix& matrix) {
  std::uint32_t largest = 0;  // as which a negative column is too large
  for (Index i = 0; i < matrix.taps * matrix.rows; ++i) largest = std::max<std::uint32_t>(largest, matrix.columns[i]);
  return largest < std::min<Index>(matrix.width, INT32_MAX);
}

void multiply(const Matrix& matrix, const float* x, Index outer, Index inner, Output out, int threads) {
  if (outer * matrix.rows * inner == 0) return;
  parallel(threads_for(threads, double(outer) * matrix.rows * inner * matrix.taps), [&](Worker worker) {
    if (inner == 1) return combine_points(matrix, x, outer, out, worker);
    unroll<5>([&](auto i) {
      if (std::min<Index>(matrix.taps, 5) == i + 1) combine_rows<i + 1>(matrix, x, outer, inner, out, worker);
    });
  });
}

}  // namespace picp::banded
