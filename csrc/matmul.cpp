#include "matmul.h"

#include <algorithm>

#include "lookahead.h"

namespace picp {
namespace {

// Register tiles: each keeps its sums, one row of b and one broadcast in registers.
constexpr int widest_tile = vector_registers == 32 ? 4 : 2;  // in vectors
constexpr int tallest_tile(int vectors) { return vectors == widest_tile ? 6 : 8; }

// Sums restart after this many terms, which keeps b in cache and bounds the rounding error.
constexpr Index depth_block = 256;

// Fetches come in bursts so short that none waits for a place in the queue.
constexpr Index steps_per_fetch = 16;

struct Operands {
  Index k;
  Strided a;
  Rows<const float> b;
  Rows<float> c;
  Write write;
  int last_lanes;  // of the last vector in each row of c
};

// The micro-kernel: `Height` rows of c from `row` on, `Width` vectors wide.
template <int Height, int Width>
PICP_INLINE void multiply_tile(const Operands& op, Index row, Lookahead* ahead) {
  const auto [k, a, b, c, write, last_lanes] = op;
  Floats sums[Height][Width] = {};
  const float* a_column = a.data + row * a.row_stride;
  const float* b_row = b.data;
  for (Index done = 0; done < k; done += steps_per_fetch) {
    const Index steps = std::min(steps_per_fetch, k - done);
    if (ahead) ahead->advance(Height * Width * lanes * steps);
    for (Index step = 0; step < steps; ++step, a_column += a.column_stride, b_row += b.pitch) {
      Floats right[Width];
      unroll<Width>([&](int j) PICP_INLINE_LAMBDA { right[j] = load(b_row + j * lanes); });
      unroll<Height>([&](int i) PICP_INLINE_LAMBDA {
        const Floats left = splat(a_column[i * a.row_stride]);
        unroll<Width>([&](int j) PICP_INLINE_LAMBDA { sums[i][j] += left * right[j]; });
      });
    }
  }
  const auto for_each_sum = [&](auto&& body) PICP_INLINE_LAMBDA {
    unroll<Height * Width>([&](int at) PICP_INLINE_LAMBDA {
      const int i = at / Width, j = at % Width;
      body(sums[i][j], c[row + i] + j * lanes, j + 1 < Width ? lanes : last_lanes);
    });
  };
  if (write == Write::add)
    for_each_sum([](Floats& sum, float* at, int count) PICP_INLINE_LAMBDA { sum += load(at, count); });
  for_each_sum([](Floats& sum, float* at, int count) PICP_INLINE_LAMBDA { store(at, sum, count); });
}

// Covers rows [row, m) with tiles of `Height`, then what is left with shorter ones.
template <int Width, int Height = tallest_tile(Width)>
void multiply_panel(const Operands& op, Index row, Index m, Lookahead* ahead) {
  for (; row + Height <= m; row += Height) {
    multiply_tile<Height, Width>(op, row, ahead);
  }
  if constexpr (Height > 1)
    if (row < m) multiply_panel<Width, Height - 1>(op, row, m, ahead);
}

}  // namespace

void matmul(Index m, Index n, Index k, Strided a, Rows<const float> b, Rows<float> c, Lookahead* ahead, Write write) {
  Index depth = 0;
  do {
    for (Index column = 0; column < n;) {
      // Even panels: six vectors run faster as 3 + 3 than as 4 + 2.
      const Index remaining = ceil_div(n - column, lanes);
      const Index vectors = remaining > 2 * widest_tile ? widest_tile
                            : remaining > widest_tile   ? (remaining + 1) / 2
                                                        : remaining;
      const Index width = std::min(vectors * lanes, n - column);
      const Operands op{std::min(depth_block, k - depth),
                        {a.data + depth * a.column_stride, a.row_stride, a.column_stride},
                        b.from(depth, column),
                        c.from(0, column),
                        depth > 0 ? Write::add : write,
                        int(width - (vectors - 1) * lanes)};
      unroll<widest_tile>([&](auto i) PICP_INLINE_LAMBDA {
        if (vectors == i + 1) multiply_panel<decltype(i)::value + 1>(op, 0, m, ahead);
      });
      column += width;
    }
  } while ((depth += depth_block) < k);
}

}  // namespace picp
