#include "gradient_sum.h"

#include <algorithm>

#include "lookahead.h"

namespace picp {
namespace {

// A block of dot products, each summed lane by lane in a register of its own.
constexpr int block_outputs = 4, block_inputs = vector_registers == 32 ? 4 : 2;
constexpr int block_size = block_outputs * block_inputs;
static_assert(block_size % lanes == 0);

// Leaves the sum of vector i's lanes in lane i of the first vectors, with one addition per vector.
template <int Count = block_size>
PICP_INLINE void sum_each(Floats (&v)[block_size]) {
  if constexpr (Count * lanes > block_size) {
    unroll<Count / 2>([&](int i) PICP_INLINE_LAMBDA {
      v[i] = shuffle<[](int lane) { return 2 * lane; }>(v[2 * i], v[2 * i + 1]) +
             shuffle<[](int lane) { return 2 * lane + 1; }>(v[2 * i], v[2 * i + 1]);
    });
    sum_each<Count / 2>(v);
  }
}

PICP_INLINE void add_block(const float* const (&g)[block_outputs], const float* const (&x)[block_inputs], Index length,
                           double* total) {
  Floats sums[block_size] = {};
  for (Index at = 0; at < length; at += lanes) {
    Floats right[block_inputs];
    unroll<block_inputs>([&](int i) PICP_INLINE_LAMBDA { right[i] = load(x[i] + at); });
    unroll<block_outputs>([&](int o) PICP_INLINE_LAMBDA {
      const Floats left = in_register(load(g[o] + at));
      unroll<block_inputs>([&](int i) PICP_INLINE_LAMBDA { sums[o * block_inputs + i] += left * right[i]; });
    });
  }
  sum_each(sums);
  float block[block_size];
  unroll<block_size / lanes>([&](int i) PICP_INLINE_LAMBDA { store(block + i * lanes, sums[i]); });
#pragma omp simd
  for (int i = 0; i < block_size; ++i) total[i] += block[i];
}

}  // namespace

GradientSum::GradientSum(Index outputs, Index inputs)
    : outputs_(outputs),
      inputs_(inputs),
      weight_(round_up(outputs, block_outputs) * round_up(inputs, block_inputs)),
      bias_(outputs) {}

void GradientSum::add(Rows<const float> g, Rows<const float> x, Index length, Lookahead& ahead) {
  double* block = weight_.data();
  for (Index output = 0; output < outputs_; output += block_outputs) {
    // A block that overhangs repeats the last row, and total() ignores those sums.
    const float *g_rows[block_outputs], *x_rows[block_inputs];
    for (int o = 0; o < block_outputs; ++o) g_rows[o] = g[std::min(output + o, outputs_ - 1)];
    for (Index input = 0; input < inputs_; input += block_inputs, block += block_size) {
      for (int i = 0; i < block_inputs; ++i) x_rows[i] = x[std::min(input + i, inputs_ - 1)];
      ahead.advance(block_size * length);
      add_block(g_rows, x_rows, length, block);
    }
    for (Index o = output; o < std::min(output + block_outputs, outputs_); ++o) {
      Floats sums{};
      for (Index at = 0; at < length; at += lanes) sums += load(g[o] + at);
      bias_[o] += sum(sums);
    }
  }
}

void GradientSum::total(std::span<const GradientSum> parts, float* weight, float* bias) {
  const auto over_parts = [&](auto member, Index at) {
    double value = 0;
    for (const GradientSum& part : parts) value += (part.*member)[at];
    return float(value);
  };
  const Index outputs = parts.front().outputs_, inputs = parts.front().inputs_;
  for (Index o = 0; o < outputs; ++o) {
    bias[o] = over_parts(&GradientSum::bias_, o);
    for (Index i = 0; i < inputs; ++i) {
      const Index block = o / block_outputs * ceil_div(inputs, block_inputs) + i / block_inputs;
      const Index within = o % block_outputs * block_inputs + i % block_inputs;
      weight[o * inputs + i] = over_parts(&GradientSum::weight_, block * block_size + within);
    }
  }
}

}  // namespace picp
