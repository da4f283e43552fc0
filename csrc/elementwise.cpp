#include "elementwise.h"

#include "activation.h"
#include "parallel.h"

namespace picp {
namespace {

// Stores compute(at, read) for each batch, where read(values) gives that batch of an array.
template <class Compute>
void map_batches(Index count, float* out, int threads, Compute&& compute) {
  parallel(threads_for(threads, 8. * count), [&](Worker worker) {
    [[maybe_unused]] const FlushDenormals flush;
    const auto [first, last] = worker.share(ceil_div(count, batch_lanes));
    for (Index at = first * batch_lanes; at < last * batch_lanes; at += batch_lanes) {
      const auto read = [&](const float* values) PICP_INLINE_LAMBDA {
        if (at + batch_lanes <= count) return load_batch(values + at);
        float padded[batch_lanes] = {};
        std::copy(values + at, values + count, padded);
        return load_batch(padded);
      };
      store_batch(out + at, compute(at, read), count - at);
    }
  });
}

// For n > 1 the n-th derivative is (n h[n - 2] + z h[n - 1]) φ, where h[n] φ is that of the normal
// density φ, and h[n + 1] = -z h[n] - n h[n - 1].
PICP_INLINE Batch higher_derivative(const Batch& z, int order) {
  constexpr float log2_e = 1.44269504f, peak = 0.39894228f, edge = 13;  // past the edge, φ is under 1e-37
  const Batch x = batch_of([&](int i) PICP_INLINE_LAMBDA { return min(splat(edge), max(splat(-edge), z[i])); });
  const Batch bell = exp2(batch_of([&](int i) PICP_INLINE_LAMBDA { return x[i] * x[i] * (-log2_e / 2); }));
  return batch_of([&](int i) PICP_INLINE_LAMBDA {
    Floats before = splat(peak), now = -peak * x[i];
    for (int n = 1; n < order - 1; ++n) before = std::exchange(now, -x[i] * now - float(n) * before);
    return (float(order) * before + x[i] * now) * bell[i] + zero_if_finite(z[i]);
  });
}

using Bits = Vector<std::uint32_t>;

PICP_INLINE Bits scramble(Bits bits, std::uint32_t key) {
  bits = (bits ^ key) * 0x2c9277b5u;
  return bits ^ bits >> 15;
}

}  // namespace

void gelu_derivative(Index count, const float* z, int order, std::array<const float*, 2> factors, float* out,
                     int threads) {
  map_batches(count, out, threads, [=](Index, auto&& read) PICP_INLINE_LAMBDA {
    const Batch x = read(z);
    Batch y = order == 0 ? Gelu{x}.value() : order == 1 ? Gelu{x}.slope() : higher_derivative(x, order);
    for (const float* factor : factors)
      if (factor) y = batch_of([&, by = read(factor)](int i) PICP_INLINE_LAMBDA { return y[i] * by[i]; });
    return y;
  });
}

void dropout(Index count, const float* x, std::array<std::uint32_t, 3> keys, std::int32_t threshold, float scale,
             float* out, int threads) {
  map_batches(count, out, threads, [=](Index at, auto&& read) PICP_INLINE_LAMBDA {
    return batch_of([&, values = read(x)](int i) PICP_INLINE_LAMBDA {
      const Bits low = Bits(lane_numbers<float>()) + std::uint32_t(at + i * lanes);
      const Bits hash = scramble(scramble(scramble(low, keys[0]), keys[1] ^ std::uint32_t(at >> 32)), keys[2]);
      return values[i] * (Ints(hash) >= threshold ? splat(scale) : Floats{});
    });
  });
}

}  // namespace picp
