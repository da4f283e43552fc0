// Between sums against cos and sin on the leading axes, and modes: X(+-k) = cos(k) -+ i sin(k).
#pragma once

#include "spectral.h"
#include "tile.h"

namespace picp {

PICP_INLINE Floats swap_parts(Floats z) {
  return shuffle<[](int i) { return i ^ 1; }>(z, z);
}
PICP_INLINE Floats pairs_of(float real, float imaginary) {
  return shuffle<[](int i) { return i % 2 * lanes; }>(splat(real), splat(imaginary));
}
PICP_INLINE Floats times_i(Floats z) { return swap_parts(z) * pairs_of(-1, 1); }

// (cos, sin) to (+k, -k), and its adjoint.
PICP_INLINE void to_modes(Floats& cos, Floats& sin) {
  const Floats turned = times_i(sin);
  sin = cos + turned;
  cos = cos - turned;
}
PICP_INLINE void to_sums(Floats& plus, Floats& minus) {
  const Floats difference = plus - minus;
  plus = plus + minus;
  minus = times_i(difference);
}

// The rows of an axis that one |k| connects; -1 for those that do not exist.
using RowPair = std::array<Index, 2>;
inline RowPair sum_rows(const LeadingAxis& axis, Index k) { return {k, k ? axis.highest + k : -1}; }
inline RowPair mode_rows(const LeadingAxis& axis, Index k) {
  return {axis.slots[axis.highest + k], k ? axis.slots[axis.highest - k] : -1};
}

// The four rows of an (outer, inner, columns) array that one pair of |k| connects.
template <class T>
struct Quartet {
  T* rows[4];

  PICP_INLINE Quartet(Rows<T> array, Index inner_rows, RowPair outer, RowPair inner) {
    unroll<4>([&](int i) PICP_INLINE_LAMBDA {
      const Index o = outer[i / 2], n = inner[i % 2];
      rows[i] = o < 0 || n < 0 ? nullptr : array[o * inner_rows + n];
    });
  }
};

// Applies `Step` along both leading axes.
template <auto Step>
PICP_INLINE void butterfly(Quartet<const float> from, Quartet<float> to, Index columns) {
  for_each_vector(columns, [&](Index at, int count) PICP_INLINE_LAMBDA {
    Floats v[4];
    unroll<4>([&](int i) PICP_INLINE_LAMBDA { v[i] = from.rows[i] ? load(from.rows[i] + at, count) : Floats{}; });
    Step(v[0], v[1]), Step(v[2], v[3]);
    Step(v[0], v[2]), Step(v[1], v[3]);
    unroll<4>([&](int i) PICP_INLINE_LAMBDA {
      if (to.rows[i]) store(to.rows[i] + at, v[i], count);
    });
  });
}

}  // namespace picp
