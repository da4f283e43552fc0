// Elementary functions of vectors, to a few units in float32's last place. Each has a plain formula for ordinary
// arguments, and leaves the rare others to the C library.
#pragma once

#include <cmath>

#include "simd.h"

namespace picp::elementary {

template <class... Higher>
PICP_INLINE Floats horner(Floats x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return horner(x, higher...) * x + constant;
  }
}

PICP_INLINE bool all(Ints mask) {
  unroll<std::countr_zero(unsigned(lanes))>([&](auto step) PICP_INLINE_LAMBDA {
    mask &= shuffle<[](int i) { return i ^ (lanes >> (decltype(step)::value + 1)); }>(mask, mask);
  });
  return mask[0];
}

[[gnu::noinline]] inline Floats by_lane(float (*function)(float), Floats x, Ints known = Ints{},
                                        Floats result = Floats{}) {
  for (int i = 0; i < lanes; ++i)
    if (!known[i]) result[i] = function(x[i]);
  return result;
}

// A lane's result never depends on its neighbours, which may belong to another sample.
PICP_INLINE Floats patched(Floats result, Ints ordinary, float (*function)(float), Floats x) {
  return all(ordinary) ? result : by_lane(function, x, ordinary, result);
}

constexpr float shifter = 0x1.8p23f;  // adding it leaves a number's nearest integer in the low bits
constexpr float log2_high = 0.693359375f, log2_low = -2.12194440e-4f;
using Bits = Vector<std::uint32_t>;

// e^r - 1 for |r| <= log(2) / 2, by Taylor's series.
PICP_INLINE Floats expm1_near_zero(Floats r) {
  return r * horner(r, 1.f, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
}

PICP_INLINE Floats exp(Floats x) {
  const Floats shifted = x * 1.44269504f + shifter, whole = shifted - shifter;
  const Floats power = 1.f + expm1_near_zero(x - whole * log2_high - whole * log2_low);
  const Floats result = Floats(Bits(power) + (Bits(shifted) << 23));
  return patched(x < -87.f ? Floats{} : result, x < 88.f, ::expf, x);
}

// With x = 2^e m and s = (m - 1) / (m + 1), log m is 2 artanh s.
PICP_INLINE Floats log(Floats x) {
  const Ints exponent = Ints(Bits(x) - 0x3f3504f3u) >> 23;  // so that m lies between 1/√2 and √2
  const Floats m = Floats(Bits(x) - (Bits(exponent) << 23)), e = __builtin_convertvector(exponent, Floats);
  const Floats s = (m - 1.f) / (m + 1.f);
  const Floats result = e * log2_high + (s * horner(s * s, 2.f, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f) + e * log2_low);
  return patched(result, (x > 1e-37f) & (x < 1e38f), ::logf, x);
}

// sin(x + Quarters · π/2). The parts of π/2 are so short that their products are exact.
template <int Quarters>
PICP_INLINE Floats sine(Floats x) {
  const Floats shifted = x * 0.636619772f + shifter, whole = shifted - shifter;
  const Floats r = x - whole * 1.5703125f - whole * 4.83751297e-4f - whole * 7.54978995e-8f, square = r * r;
  const Floats odd = r + r * square * horner(square, -1 / 6.f, 1 / 120.f, -1 / 5040.f, 1 / 362880.f);
  const Floats even = horner(square, 1.f, -1 / 2.f, 1 / 24.f, -1 / 720.f, 1 / 40320.f, -1 / 3628800.f);
  const Bits quarter = Bits(shifted) + Quarters;
  const Floats result = flip_signs((quarter & 1) != 0 ? even : odd, Floats(quarter << 30));
  return patched(result, abs(x) < 8192.f, Quarters ? ::cosf : ::sinf, x);
}

// e^|x| - 1, without the cancellation.
PICP_INLINE Floats growth(Floats x) { return abs(x) < 0.34f ? expm1_near_zero(abs(x)) : exp(abs(x)) - 1.f; }

PICP_INLINE Floats tanh(Floats x) {
  const Floats g = growth(min(splat(20.f), abs(2.f * x)));
  return flip_signs(g / (g + 2.f), x);
}

PICP_INLINE Floats sinh(Floats x) {
  const Floats g = growth(x);
  return patched(flip_signs(0.5f * (g + g / (g + 1.f)), x), abs(x) < 87.f, ::sinhf, x);
}

PICP_INLINE Floats cosh(Floats x) {
  const Floats e = exp(abs(x));
  return patched(0.5f * (e + 1.f / e), abs(x) < 87.f, ::coshf, x);
}

PICP_INLINE Floats pow(Floats x, Floats y) {
  const Ints vanishes = (x == 0.f) & (y > 0.f), ordinary = vanishes | ((x > 0.f) & (x < 1e38f) & (abs(y) < 1e38f));
  Floats result = vanishes ? Floats{} : exp(y * log(x > 0.f ? x : splat(1.f)));
  if (!all(ordinary))
    for (int i = 0; i < lanes; ++i) result[i] = ordinary[i] ? result[i] : ::powf(x[i], y[i]);
  return result;
}

PICP_INLINE Floats sqrt(Floats x) {
  for (int i = 0; i < lanes; ++i) x[i] = __builtin_sqrtf(x[i]);  // which compiles to one instruction
  return x;
}

PICP_INLINE Floats sign(Floats x) { return x > 0.f ? splat(1.f) : x < 0.f ? splat(-1.f) : Floats{}; }

}  // namespace picp::elementary
