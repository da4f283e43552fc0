// A small complex matrix product for each mode, vectorised across modes, so that the weights are read
// as they are stored. With a small batch this is bound by streaming them.
#include "butterfly.h"
#include "parallel.h"

namespace picp {
namespace {

constexpr int tile_rows = 4, tile_columns = vector_registers == 32 ? 4 : 2;
constexpr Index prefetch_floats = 32;

struct Operand {
  const float* data;
  Index outer_stride, depth_stride;
};

struct Product {
  Operand a, b;
  Index depth;
  float* out;
  Index row_stride, column_stride;
  // a b = re(a) (b * real_signs) + im(a) (swapped b * imaginary_signs), whichever is conjugated.
  Floats real_signs, imaginary_signs;
};

template <int Height, int Width>
void multiply_tile(const Product& product, Index row, Index column, Index start, Index length) {
  const Product p = product;
  for_each_vector(length, [&](Index offset, int count) PICP_INLINE_LAMBDA {
    const Index at = start + offset;
    const float *a = p.a.data + row * p.a.outer_stride + at, *b = p.b.data + column * p.b.outer_stride + at;
    Floats sums[Height][Width] = {};
    for (Index step = 0; step < p.depth; ++step, a += p.a.depth_stride, b += p.b.depth_stride) {
      Floats straight[Width], swapped[Width];
      unroll<Width>([&](int j) PICP_INLINE_LAMBDA {
        __builtin_prefetch(b + j * p.b.outer_stride + prefetch_floats, 0, 2);
        const Floats right = load(b + j * p.b.outer_stride, count);
        straight[j] = flip_signs(right, p.real_signs);
        swapped[j] = flip_signs(swap_parts(right), p.imaginary_signs);
      });
      unroll<Height>([&](int i) PICP_INLINE_LAMBDA {
        const Floats left = load(a + i * p.a.outer_stride, count);
        const Floats real = shuffle<[](int lane) { return lane & ~1; }>(left, left);
        const Floats imaginary = shuffle<[](int lane) { return lane | 1; }>(left, left);
        unroll<Width>([&](int j) PICP_INLINE_LAMBDA { sums[i][j] += real * straight[j]; });
        unroll<Width>([&](int j) PICP_INLINE_LAMBDA { sums[i][j] += imaginary * swapped[j]; });
      });
    }
    unroll<Height * Width>([&](int n) PICP_INLINE_LAMBDA {
      const int i = n / Width, j = n % Width;
      store(p.out + (row + i) * p.row_stride + (column + j) * p.column_stride + at, sums[i][j], count);
    });
  });
}

template <int Width, int Height = tile_rows>
void multiply_panel(const Product& p, Index row, Index rows, Index column, Index start, Index length) {
  for (; row + Height <= rows; row += Height) multiply_tile<Height, Width>(p, row, column, start, length);
  if constexpr (Height > 1)
    if (row < rows) multiply_panel<Width, Height - 1>(p, row, rows, column, start, length);
}

}  // namespace

void mix(ModeMatrix a, ModeMatrix b, Index floats, float* out, int threads) {
  const Index rows = a.adjoint ? a.columns : a.rows, columns = b.adjoint ? b.rows : b.columns;
  const float a_sign = a.adjoint ? -1 : 1, b_sign = b.adjoint ? -1 : 1;
  const Product product{
      a.adjoint ? Operand{a.data, floats, a.columns * floats} : Operand{a.data, a.columns * floats, floats},
      b.adjoint ? Operand{b.data, b.columns * floats, floats} : Operand{b.data, floats, b.columns * floats},
      a.adjoint ? a.rows : a.columns,
      out,
      columns * floats,
      floats,
      pairs_of(1, b_sign),
      pairs_of(-a_sign * b_sign, a_sign)};

  // A chunk of b is a whole page if it is read only once, and otherwise short enough to stay in cache.
  // Chunks shrink, down to a cache line, until every thread has several items.
  const Index chunk_floats = rows <= tile_rows ? 1024 : 512;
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
