#include "banded.h"

#include "parallel.h"

namespace picp::banded {
namespace {

// Along a leading axis, a row of the result is a weighted sum of whole rows.
void combine_rows(const Matrix m, const float* x, Index outer, Index inner, float* out, Worker worker) {
  const auto [first, last] = worker.share(outer * m.rows);
  for (Index i = first, block = first / m.rows, row = first % m.rows; i < last; ++i) {
    const float* from = x + block * m.width * inner;
    for_each_vector(inner, [&](Index at, int count) PICP_INLINE_LAMBDA {
      Floats sum{};
      for (Index entry = row; entry < m.taps * m.rows; entry += m.rows)
        sum += m.weights[entry] * load(from + m.columns[entry] * inner + at, count);
      store(out + i * inner + at, sum, count);
    });
    if (++row == m.rows) row = 0, ++block;
  }
}

PICP_INLINE Floats gather(const float* from, const std::int32_t* columns, int count) {
  return [&]<int... I>(std::integer_sequence<int, I...>) PICP_INLINE_LAMBDA {
    return Floats{from[columns[std::min(I, count - 1)]]...};
  }(std::make_integer_sequence<int, lanes>{});
}

// Along the last axis, each lane is a row of the matrix. Away from the walls a difference reads adjacent points, which
// take one load. That is looked up once for a batch of lines that stays in cache.
void combine_points(const Matrix m, const float* x, Index outer, float* out, Worker worker) {
  constexpr Index batch = 16;
  const Index vectors = ceil_div(m.rows, lanes);
  const auto [first, last] = worker.share(ceil_div(outer, batch) * vectors);
  for (Index i = first; i < last; ++i) {
    const Index line = i / vectors * batch, lines = std::min(batch, outer - line), row = i % vectors * lanes;
    const int count = int(std::min<Index>(lanes, m.rows - row));
    Floats sums[batch] = {};
    for (Index entry = row; entry < m.taps * m.rows; entry += m.rows) {
      const std::int32_t* columns = m.columns + entry;
      const Floats weights = load(m.weights + entry, count);
      bool adjacent = true;
      for (int lane = 1; lane < count; ++lane) adjacent &= columns[lane] == columns[0] + lane;
      for (Index j = 0; j < lines; ++j) {
        const float* from = x + (line + j) * m.width;
        sums[j] += weights * (adjacent ? load(from + columns[0], count) : gather(from, columns, count));
      }
    }
    for (Index j = 0; j < lines; ++j) store(out + (line + j) * m.rows + row, sums[j], count);
  }
}

}  // namespace

void multiply(const Matrix& matrix, const float* x, Index outer, Index inner, float* out, int threads) {
  if (outer * matrix.rows * inner == 0) return;
  parallel(threads_for(threads, double(outer) * matrix.rows * inner * matrix.taps), [&](Worker worker) {
    inner == 1 ? combine_points(matrix, x, outer, out, worker) : combine_rows(matrix, x, outer, inner, out, worker);
  });
}

}  // namespace picp::banded
