// What both selection kernels build on: integers that order as floats do, and a search over them.
// Integers also keep denormals apart when the caller has told the processor to flush them.
#pragma once

#include <functional>
#include <limits>

#include "simd.h"

namespace picp {

template <class T>
using KeyOf = IntegerLike<T>;

template <class Key>
constexpr Key highest = std::numeric_limits<Key>::max();
template <class Key>
constexpr Key lowest = std::numeric_limits<Key>::min();

// A float's bits to its key and back, on scalars or vectors: negative floats count the other way.
template <class Key, class Bits>
PICP_INLINE constexpr Bits reorder(Bits bits) {
  return bits ^ ((bits >> (8 * sizeof(Key) - 1)) & highest<Key>);
}

template <class T>
constexpr KeyOf<T> key_of(T value) {
  return reorder<KeyOf<T>>(std::bit_cast<KeyOf<T>>(value));
}

template <class T>
T value_of(KeyOf<T> key) {
  return std::bit_cast<T>(reorder<KeyOf<T>>(key));
}

template <class T>
PICP_INLINE Vector<KeyOf<T>> keys_of(Vector<T> values) {
  return reorder<KeyOf<T>>(Vector<KeyOf<T>>(values));
}

// The keys of NaNs lie beyond those of the infinities, so the extremes of a set tell if it holds one.
template <class T, class Keys>
PICP_INLINE auto spans_nan(Keys least, Keys greatest) {
  constexpr T infinity = std::numeric_limits<T>::infinity();
  const auto below = least < key_of(-infinity), above = greatest > key_of(infinity);
  return below | above;
}

constexpr auto lesser = [](auto a, auto b) PICP_INLINE_LAMBDA { return a < b ? a : b; };
constexpr auto greater = [](auto a, auto b) PICP_INLINE_LAMBDA { return a > b ? a : b; };

// Adds 1 in the lanes where a comparison holds, in one instruction.
template <class Counts, class Mask>
PICP_INLINE Counts count_where(Counts counts, Mask holds) {
#if defined(__AVX512F__)
  return holds ? counts + 1 : counts;
#else
  return counts - Counts(holds);
#endif
}

template <class Mask>
PICP_INLINE bool any(Mask mask) {
  if constexpr (std::is_arithmetic_v<Mask>) {
    return mask;
  } else {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
    return _mm256_movemask_epi8(__m256i(mask));
#else
    auto halves = Vector<std::int64_t>(mask);
    return halves[0] | halves[1];
#endif
  }
}

// Radix selection, a bit at a time, on scalars or on every lane at once. Given that the key of this rank
// lies in [low, high], returns a bound such that it is the greatest key not above the bound.
// That needs no more bits than it takes to tell the key from the next.
template <class Keys, class Rank, class CountThrough>
PICP_INLINE Keys bisect(Keys low, Keys high, Rank rank, CountThrough&& count_through) {
  while (any(low < high)) {
    Keys middle = (low & high) + ((low ^ high) >> 1);  // cannot overflow
    auto count = count_through(middle);
    high = count >= rank ? middle : high;
    low = count > rank ? low : middle;
    low += count < rank ? Keys{} + 1 : Keys{};
  }
  return high;
}

}  // namespace picp
