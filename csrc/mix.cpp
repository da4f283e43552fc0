// A small complex matrix product for each mode, vectorised across modes, so that the weights are read
// as they are stored. With a small batch this is bound by streaming them.
#include "butterfly.h"
#include "parallel.h"

namespace picp {
namespace {

constexpr int tile_rows = 4, tile_columns = vector_registers == 32 ? 4 : 2;
constexpr Index prefetch_floats = 64;

// A matrix of vectors of modes.
template <class T>
struct Vectors {
  T* data;
  Index row_stride, column_stride;

  T* at(Index row, Index column) const { return data + row * row_stride + column * column_stride; }
};

Vectors<const float> vectors_of(ModeMatrix m, Index floats) {
  return {m.data, m.adjoint ? floats : m.columns * floats, m.adjoint ? m.columns * floats : floats};
}

struct Product {
  Vectors<const float> a, b;
  Vectors<float> out;
  Index depth;
  // a b = re(a) b + im(a) i b. Conjugating a negates the second term, and a conj(b) = conj(conj(a) b).
  Floats turn_signs, result_signs;
};

template <int Height, int Width, bool Fetching>
void multiply_tile(const Product& product, Index row, Index column, Index start, Index length) {
  const Product p = product;
  for_each_vector(length, [&](Index offset, int count) PICP_INLINE_LAMBDA {
    const Index at = start + offset;
    const float *a = p.a.at(row, 0) + at, *b = p.b.at(0, column) + at;
    Floats sums[Height][Width] = {};
    for (Index step = 0; step < p.depth; ++step, a += p.a.column_stride, b += p.b.row_stride) {
      Floats straight[Width], turned[Width];
      unroll<Width>([&](int j) PICP_INLINE_LAMBDA {
        if (Fetching) __builtin_prefetch(b + j * p.b.column_stride + prefetch_floats, 0, 2);
        straight[j] = in_register(load(b + j * p.b.column_stride, count));
        turned[j] = flip_signs(swap_parts(straight[j]), p.turn_signs);
      });
      unroll<Height>([&](int i) PICP_INLINE_LAMBDA {
        const Floats left = load(a + i * p.a.row_stride, count);
        const Floats real = real_parts(left), imaginary = imaginary_parts(left);
        unroll<Width>([&](int j) PICP_INLINE_LAMBDA { sums[i][j] += real * straight[j]; });
        unroll<Width>([&](int j) PICP_INLINE_LAMBDA { sums[i][j] += imaginary * turned[j]; });
      });
    }
    unroll<Height * Width>([&](int n) PICP_INLINE_LAMBDA {
      const int i = n / Width, j = n % Width;
      store(p.out.at(row + i, column + j) + at, flip_signs(sums[i][j], p.result_signs), count);
    });
  });
}

// The first tile fetches b for the others.
template <int Width, int Height = tile_rows>
void multiply_panel(const Product& p, Index row, Index rows, Index column, Index start, Index length) {
  for (; row + Height <= rows; row += Height)
    (row ? multiply_tile<Height, Width, false> : multiply_tile<Height, Width, true>)(p, row, column, start, length);
  if constexpr (Height > 1)
    if (row < rows) multiply_panel<Width, Height - 1>(p, row, rows, column, start, length);
}

}  // namespace

void mix(ModeMatrix a, ModeMatrix b, Index floats, float* out, int threads) {
  const Index rows = a.adjoint ? a.columns : a.rows, columns = b.adjoint ? b.rows : b.columns;
  const float turn = a.adjoint == b.adjoint ? 1 : -1;
  const Product product{vectors_of(a, floats),          vectors_of(b, floats), {out, columns * floats, floats},
                        a.adjoint ? a.rows : a.columns, pairs_of(-turn, turn), pairs_of(1, b.adjoint ? -1 : 1)};

  // A chunk of the modes is as long as lets a's part stay in cache, since memory is fastest in long runs.
  // Chunks shrink, down to a cache line, until every thread has several items.
  const Index chunk_floats = std::clamp<Index>((1 << 17) / (rows * product.depth), 256, 2048);
  threads = threads_for(threads, 2. * rows * columns * product.depth * floats);
  const Index panels = ceil_div(columns, tile_columns), lines = ceil_div(floats, 16);
  const Index chunks = std::clamp(ceil_div(4 * threads, panels), ceil_div(floats, chunk_floats), lines);
  parallel(threads, [&](Worker worker) {
    [[maybe_unused]] const FlushDenormals flush;
    const auto [first, last] = worker.share(chunks * panels);
    for (Index item = first; item < last; ++item) {
      const Index chunk = item / panels, start = lines * chunk / chunks * 16;
      const Index length = std::min(lines * (chunk + 1) / chunks * 16, floats) - start;
      Index column = item % panels * tile_columns;
      if (column + tile_columns <= columns)
        multiply_panel<tile_columns>(product, 0, rows, column, start, length);
      else
        for (; column < columns; ++column) multiply_panel<1>(product, 0, rows, column, start, length);
    }
  });
}

}  // namespace picp
