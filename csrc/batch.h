// Arithmetic on several vectors at once: one vector alone would be a chain of dependent operations.
#pragma once

#include <algorithm>
#include <array>

#include "simd.h"

namespace picp {

constexpr int batch_vectors = 4;
constexpr int batch_lanes = batch_vectors * lanes;
using Batch = std::array<Floats, batch_vectors>;

template <class Make>
PICP_INLINE Batch batch_of(Make&& make) {
  Batch batch;
  unroll<batch_vectors>([&](int i) PICP_INLINE_LAMBDA { batch[i] = make(i); });
  return batch;
}

template <class... Higher>
PICP_INLINE Batch polynomial(const Batch& x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return batch_of([&](int) PICP_INLINE_LAMBDA { return splat(constant); });
  } else {
    const Batch inner = polynomial(x, higher...);
    return batch_of([&](int i) PICP_INLINE_LAMBDA { return inner[i] * x[i] + constant; });
  }
}

constexpr float rounding_shift = 0x1.8p23f;  // adding it to x leaves round(x) in the low bits

// 2^x for x in (-126, 127).
PICP_INLINE Batch exp2(const Batch& x) {
  const Batch whole = batch_of([&](int i) PICP_INLINE_LAMBDA { return x[i] + rounding_shift; });
  const Batch rest = batch_of([&](int i) PICP_INLINE_LAMBDA { return x[i] - (whole[i] - rounding_shift); });
  const Batch power = polynomial(rest, 1.f, 0.693146978f, 0.24022242f, 0.0555073376f, 0.00967151798f, 0.00132647423f);
  using Bits = Vector<std::uint32_t>;
  return batch_of([&](int i) PICP_INLINE_LAMBDA { return Floats(Bits(power[i]) + (Bits(whole[i]) << 23)); });
}

PICP_INLINE Batch load_batch(const float* from, float offset = 0) {
  return batch_of([&](int i) PICP_INLINE_LAMBDA { return load(from + i * lanes) + offset; });
}

// Stores the first `count` floats of a batch, or all of it if it has fewer.
PICP_INLINE void store_batch(float* to, const Batch& batch, Index count = batch_lanes) {
  if (count >= batch_lanes)
    return unroll<batch_vectors>([&](int i) PICP_INLINE_LAMBDA { store(to + i * lanes, batch[i]); });
  unroll<batch_vectors>([&](int i) PICP_INLINE_LAMBDA {
    if (count > i * lanes) store(to + i * lanes, batch[i], int(std::min<Index>(count - i * lanes, lanes)));
  });
}

}  // namespace picp
