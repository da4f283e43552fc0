// The widest vector of the instruction set being compiled, on GCC's and Clang's vector extensions.
// Arithmetic, comparisons and ?: work lane by lane, and a * b + c becomes one fused instruction.
#pragma once

#if defined(PICP_EVERY_INSTRUCTION_SET)
#error "This source is compiled once for all instruction sets. Include index.h, and keep vectors out of interfaces."
#endif

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "index.h"

#if defined(__SANITIZE_ADDRESS__)  // which takes minutes to compile the kernels if they are flattened
#define PICP_INLINE inline
#define PICP_INLINE_LAMBDA
#else
#define PICP_INLINE [[gnu::always_inline]] inline
#define PICP_INLINE_LAMBDA __attribute__((always_inline))
#endif

namespace picp {

#if defined(__AVX512F__)
constexpr int vector_bytes = 64, vector_registers = 32;
#elif defined(__AVX2__)
constexpr int vector_bytes = 32, vector_registers = 16;
#elif defined(__aarch64__)
constexpr int vector_bytes = 16, vector_registers = 32;
#else
constexpr int vector_bytes = 16, vector_registers = 16;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(vector_bytes)));
};
template <class T>
using Vector = typename VectorOf<T>::type;
using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;

template <class T>
constexpr int lanes_of = vector_bytes / sizeof(T);
constexpr int lanes = lanes_of<float>;
static_assert(widest_lanes % lanes == 0);

// Calls body(0) .. body(Count - 1) with compile-time indices, so that arrays stay in registers.
template <int Count, class Body>
PICP_INLINE void unroll(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      PICP_INLINE_LAMBDA { (body(std::integral_constant<int, I>{}), ...); }(std::make_integer_sequence<int, Count>{});
}

template <class T>
PICP_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};  // subtracting keeps -0, and compiles to a broadcast
}

template <class T>
PICP_INLINE Vector<T> load(const T* from) {
  Vector<T> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
PICP_INLINE void store(T* to, Vector<T> v) {
  std::memcpy(to, &v, sizeof v);
}

template <class T>
using IntegerLike = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;

template <class T>
PICP_INLINE Vector<IntegerLike<T>> lane_numbers() {
  Vector<IntegerLike<T>> numbers{};
  unroll<lanes_of<T>>([&](auto i) PICP_INLINE_LAMBDA { numbers[int(i)] = i; });
  return numbers;
}

// Lane i of the result is lane Source(i) of a followed by b.
template <auto Source, class V>
PICP_INLINE V shuffle(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) PICP_INLINE_LAMBDA {
    return __builtin_shufflevector(a, b, Source(I)...);
  }(std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

// The same with lane numbers that are known only at run time, where the processor can.
#if defined(__AVX512F__)
PICP_INLINE Floats permute(Floats a, Floats b, Ints sources) { return _mm512_permutex2var_ps(a, __m512i(sources), b); }
#elif defined(__AVX2__)
PICP_INLINE Floats permute(Floats a, Floats b, Ints sources) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(a, __m256i(sources)), _mm256_permutevar8x32_ps(b, __m256i(sources)),
                          __m256(sources << 28));
}
#elif defined(__aarch64__)
PICP_INLINE Floats permute(Floats a, Floats b, Ints sources) {
  const Ints bytes = sources * 0x04040404 + 0x03020100;
  return Floats(vqtbl2q_u8({uint8x16_t(a), uint8x16_t(b)}, uint8x16_t(bytes)));
}
#endif

PICP_INLINE Floats reversed(Floats v) {
  return shuffle<[](int i) { return lanes - 1 - i; }>(v, v);
}

// Two floats, in every pair of lanes.
PICP_INLINE Floats splat_pair(const float* from) {
  std::int64_t pair;
  std::memcpy(&pair, from, sizeof pair);
  return Floats(splat(pair));
}

// The first `count` lanes, 0 <= count <= lanes. Memory past them is not touched; they load as zero.
#if defined(__SANITIZE_ADDRESS__)  // which does not see masked instructions
[[gnu::noinline]] inline Floats load(const float* from, int count) {
  Floats v{};
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
}
[[gnu::noinline]] inline void store(float* to, Floats v, int count) {
  for (int i = 0; i < count; ++i) to[i] = v[i];
}
#elif defined(__AVX512F__)
PICP_INLINE Floats load(const float* from, int count) { return _mm512_maskz_loadu_ps((1u << count) - 1, from); }
PICP_INLINE void store(float* to, Floats v, int count) { _mm512_mask_storeu_ps(to, (1u << count) - 1, v); }
#elif defined(__AVX2__)
PICP_INLINE Floats load(const float* from, int count) {
  return count == lanes ? load(from) : _mm256_maskload_ps(from, __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count));
}
PICP_INLINE void store(float* to, Floats v, int count) {
  if (count == lanes) return store(to, v);
  for (int i = 0; i < count; ++i) to[i] = v[i];  // a masked store takes 18 cycles on Zen 3
}
#else
PICP_INLINE Floats load(const float* from, int count) {
  if (count == lanes) return load(from);
  return Floats{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}
PICP_INLINE void store(float* to, Floats v, int count) {
  if (count == lanes) return store(to, v);
  for (int i = 0; i < count; ++i) to[i] = v[i];
}
#endif

#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
PICP_INLINE Vector<double> load(const double* from, int count) {
  return _mm512_maskz_loadu_pd((1u << count) - 1, from);
}
PICP_INLINE void store(double* to, Vector<double> v, int count) { _mm512_mask_storeu_pd(to, (1u << count) - 1, v); }
#else
[[gnu::noinline]] inline Vector<double> load(const double* from, int count) {
  Vector<double> v{};
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
}
[[gnu::noinline]] inline void store(double* to, Vector<double> v, int count) {
  for (int i = 0; i < count; ++i) to[i] = v[i];
}
#endif

// Calls body(offset, count) for each vector of a row of `length` floats; only the last can be short.
template <class Body>
PICP_INLINE void for_each_vector(Index length, Body&& body) {
  Index offset = 0;
  for (; offset + lanes <= length; offset += lanes) body(offset, lanes);
  if (offset < length) body(offset, int(length - offset));
}

// Both return b if either is NaN. GCC does not always see that this is one instruction.
#if defined(__AVX512F__)
PICP_INLINE Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(0xffff, a, b); }
PICP_INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#elif defined(__AVX2__)
PICP_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
PICP_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#else
PICP_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
PICP_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
#endif
PICP_INLINE Floats abs(Floats v) { return Floats(Ints(v) & 0x7fffffff); }

// v, negated in the lanes where `signs` is negative.
PICP_INLINE Floats flip_signs(Floats v, Floats signs) { return Floats(Ints(v) ^ (Ints(signs) & INT32_MIN)); }

// Stops the compiler from loading v again for each instruction that uses it.
PICP_INLINE Floats in_register(Floats v) {
#if defined(__x86_64__)
  asm("" : "+v"(v));
#endif
  return v;
}

PICP_INLINE float sum(Floats v) {
  unroll<std::countr_zero(unsigned(lanes))>([&](auto step) PICP_INLINE_LAMBDA {
    v += shuffle<[](int i) { return i ^ (lanes >> (decltype(step)::value + 1)); }>(v, v);
  });
  return v[0];
}

}  // namespace picp
