#include "matmul.h"

#include <algorithm>
#include <array>

#include "lookahead.h"

namespace picp {
namespace {

enum class Form { plain, pairs, mirrored_rows, mirrored_columns };

// A mirrored product sums its even and its odd terms apart.
constexpr int parts_of(Form form) { return form == Form::plain || form == Form::pairs ? 1 : 2; }

// Register tiles: each keeps its sums, one row of b and one broadcast in registers.
constexpr int most_sums = vector_registers * 3 / 4, tallest_tile = 8;
constexpr int widest_tile(Form form) { return vector_registers == 32 && parts_of(form) == 1 ? 4 : 2; }  // in vectors
constexpr int height_for(Form form, int width) { return std::min(most_sums / parts_of(form) / width, tallest_tile); }

// Sums restart after this many terms, which keeps b in cache and bounds the rounding error.
constexpr Index depth_block = 256;

// Fetches come in bursts so short that none waits for a place in the queue.
constexpr Index steps_per_fetch = 16;

struct Operands {
  Index k;
  Strided a;
  Rows<const float> b;
  Rows<float> c, mirror;  // the second holds the images of the first's rows, or of its first vectors
  Write write;
  Lookahead* ahead;
};

// The micro-kernel: `Height` rows of c from `row` on, and `Width` vectors from `column` on.
template <Form form, int Height, int Width>
void multiply_tile(const Operands& op, Index row, Index column, int last_lanes) {
  constexpr int parts = parts_of(form);
  const Index k = op.k, b_pitch = op.b.pitch, row_stride = op.a.row_stride, column_stride = op.a.column_stride;
  const float *a_column = op.a.data + row * row_stride, *b_row = op.b.data + column;
  Floats sums[parts][Height][Width] = {};
  const auto add_term = [&](int part) PICP_INLINE_LAMBDA {
    Floats right[Width];
    unroll<Width>([&](int j) PICP_INLINE_LAMBDA { right[j] = load(b_row + j * lanes); });
    unroll<Height>([&](int i) PICP_INLINE_LAMBDA {
      const Floats left = form == Form::pairs ? splat_pair(a_column + i * row_stride) : splat(a_column[i * row_stride]);
      unroll<Width>([&](int j) PICP_INLINE_LAMBDA { sums[part][i][j] += left * right[j]; });
    });
    a_column += column_stride, b_row += b_pitch;
  };
  for (Index left = k / parts; left > 0; left -= steps_per_fetch) {
    const Index steps = std::min(steps_per_fetch, left);
    if (op.ahead) op.ahead->advance(parts * Height * Width * lanes * steps);
    for (Index step = 0; step < steps; ++step) unroll<parts>(add_term);
  }
  if (k % parts) add_term(0);

  const Rows<float> c = op.c.from(row, column);
  const auto for_each_sum = [&](auto&& body) PICP_INLINE_LAMBDA {
    unroll<Height * Width>([&](int at) PICP_INLINE_LAMBDA {
      const int i = at / Width, j = at % Width;
      body(i, j, c[i] + j * lanes, j + 1 < Width || form == Form::mirrored_columns ? lanes : last_lanes);
    });
  };
  if constexpr (parts == 1) {
    if (op.write == Write::add)
      for_each_sum([&](int i, int j, float* at, int count) PICP_INLINE_LAMBDA { sums[0][i][j] += load(at, count); });
    for_each_sum([&](int i, int j, float* at, int count) PICP_INLINE_LAMBDA { store(at, sums[0][i][j], count); });
  } else {
    const Rows<float> mirror = op.mirror.from(row, form == Form::mirrored_rows ? column : -column);
    for_each_sum([&](int i, int j, float* at, int count) PICP_INLINE_LAMBDA {
      const Floats image = sums[0][i][j] - sums[1][i][j];
      if (form == Form::mirrored_rows) store(mirror[i] + j * lanes, image, count);
      if (form == Form::mirrored_columns) store(mirror[i] - j * lanes, reversed(image));
      store(at, sums[0][i][j] + sums[1][i][j], count);
    });
  }
}

template <Form form>
constexpr auto micro_kernels = [] {
  std::array<std::array<decltype(&multiply_tile<form, 1, 1>), tallest_tile>, widest_tile(form)> kernels{};
  [&]<int... I>(std::integer_sequence<int, I...>) {
    ((kernels[I / tallest_tile][I % tallest_tile] =
          multiply_tile<form, std::min(I % tallest_tile + 1, height_for(form, I / tallest_tile + 1)),
                        I / tallest_tile + 1>),
     ...);
  }(std::make_integer_sequence<int, widest_tile(form) * tallest_tile>{});
  return kernels;
}();

// The next piece of what is left. The last two are about even: 4 + 3 run faster than 6 + 1.
constexpr Index next_piece(Index left, Index most) {
  return left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
}

template <Form form>
PICP_INLINE void multiply_block(Index m, Index n, const Operands& op) {
  Index column = 0;
  if constexpr (form == Form::plain)  // a single row has too few sums to hide their latency, unless it is long
    for (; m == 1 && column + tallest_tile * lanes <= n; column += tallest_tile * lanes)
      multiply_tile<form, 1, tallest_tile>(op, 0, column, lanes);
  while (column < n) {
    const int vectors = int(next_piece(ceil_div(n - column, lanes), widest_tile(form)));
    const int last_lanes = int(std::min<Index>(n - column - (vectors - 1) * lanes, lanes));
    Index tallest = 0;
    unroll<widest_tile(form)>([&](int i) PICP_INLINE_LAMBDA {
      if (vectors == i + 1) tallest = height_for(form, i + 1);
    });
    for (Index row = 0, height; row < m; row += height) {
      height = next_piece(m - row, tallest);
      micro_kernels<form>[vectors - 1][height - 1](op, row, column, last_lanes);
    }
    column += vectors * lanes;
  }
}

template <Form form>
PICP_INLINE void multiply(Index m, Index n, Index k, Strided a, Rows<const float> b, Rows<float> c, Lookahead* ahead,
                          Write write) {
  Index depth = 0;
  do {
    const Strided terms{a.data + depth * a.column_stride, a.row_stride, a.column_stride};
    multiply_block<form>(
        m, n, {std::min(depth_block, k - depth), terms, b.from(depth, 0), c, {}, depth ? Write::add : write, ahead});
  } while ((depth += depth_block) < k);
}

}  // namespace

void matmul(Index m, Index n, Index k, Strided a, Rows<const float> b, Rows<float> c, Lookahead* ahead, Write write) {
  multiply<Form::plain>(m, n, k, a, b, c, ahead, write);
}

void matmul_by_pairs(Index m, Index n, Index k, Rows<const float> a, Rows<const float> b, Rows<float> c,
                     Lookahead* ahead, Write write) {
  multiply<Form::pairs>(m, n, k, {a.data, a.pitch, 2}, b, c, ahead, write);
}

void matmul_with_images(Index m, Index n, Index k, Strided a, Rows<const float> b, Rows<float> c, Rows<float> images) {
  multiply_block<Form::mirrored_rows>(m, n, {k, a, b, c, images, Write::assign, nullptr});
}

void symmetric_matmul(Index m, Index n, Index k, Strided a, Rows<const float> b, Rows<float> c, Lookahead* ahead) {
  if (n <= lanes) return matmul(m, n, k, a, b, c, ahead);
  // Whole vectors from both ends, which may overlap in the middle.
  multiply_block<Form::mirrored_columns>(m, ceil_div(n, 2), {k, a, b, c, c.from(0, n - lanes), Write::assign, ahead});
}

}  // namespace picp
