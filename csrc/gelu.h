// The exact (erf) GELU and its slope, to float32's precision, from one exponential and no division.
//
// With a = |z| and the normal tail Q(a) = 2^p(a):
//   gelu(z) = max(z, 0) - a Q(a),   gelu'(-a) = Q(a) r(a) = 1 - gelu'(a).
// p and r are minimax fits on [0, 6], weighted by Q. Past 6, Q is under 1e-9.
// As in torch, gelu(-inf) and every derivative at ±inf are NaN, so that an overflow does not pass unseen.
#pragma once

#include <algorithm>
#include <array>

#include "simd.h"

namespace picp {

// Each step below runs on a whole batch: one vector alone is a chain of dependent operations.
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

// 2^x for x in (-126, 127).
PICP_INLINE Batch exp2(const Batch& x) {
  constexpr float shifter = 0x1.8p23f;  // adding it leaves round(x) in the low bits
  const Batch whole = batch_of([&](int i) PICP_INLINE_LAMBDA { return x[i] + shifter; });
  const Batch rest = batch_of([&](int i) PICP_INLINE_LAMBDA { return x[i] - (whole[i] - shifter); });
  const Batch power = polynomial(rest, 1.f, 0.693146978f, 0.24022242f, 0.0555073376f, 0.00967151798f, 0.00132647423f);
  using Bits = Vector<std::uint32_t>;
  return batch_of([&](int i) PICP_INLINE_LAMBDA { return Floats(Bits(power[i]) + (Bits(whole[i]) << 23)); });
}

// 0 where z is finite, and NaN elsewhere.
PICP_INLINE Floats zero_if_finite(Floats z) { return z - z; }

class Gelu {
 public:
  PICP_INLINE explicit Gelu(const Batch& z)
      : z_(z),
        size_(batch_of([&](int i) PICP_INLINE_LAMBDA { return min(splat(6.f), abs(z[i])); })),
        tail_(exp2(polynomial(size_, -1.f, -1.15110521f, -0.459208197f, -0.0524961788f, 0.00706342091f,
                              -0.000136937017f, -0.000186179956f, 3.93776281e-5f, -2.83490733e-6f))) {}

  PICP_INLINE Batch value() const {
    return batch_of([&](int i) PICP_INLINE_LAMBDA {
      const Floats positive_part = z_[i] - min(z_[i], Floats{});  // NaN at -inf
      return positive_part - size_[i] * tail_[i];
    });
  }

  PICP_INLINE Batch slope() const {
    const Batch r = polynomial(size_, 1.f, -0.797884869f, -0.636592717f, -0.109205973f, 0.0196879562f, -0.000586723987f,
                               -0.000714130091f, 0.000175453645f, -1.41677161e-5f);
    return batch_of([&](int i) PICP_INLINE_LAMBDA {
      const Floats left = tail_[i] * r[i] + zero_if_finite(z_[i]);
      return z_[i] < 0 ? left : 1.f - left;
    });
  }

 private:
  Batch z_, size_, tail_;
};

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
