// Between a plane's modes and its sums against cos and sin. Along a leading axis X(+-k) = cos(k) -+ i sin(k),
// and each mode then has a phase, since the sums measure their angles from the middle of the grid.
#pragma once

#include "simd.h"
#include "spectral.h"

namespace picp {

PICP_INLINE Floats swap_parts(Floats z) {
  return shuffle<[](int i) { return i ^ 1; }>(z, z);
}
PICP_INLINE Floats real_parts(Floats z) {
  return shuffle<[](int i) { return i & ~1; }>(z, z);
}
PICP_INLINE Floats imaginary_parts(Floats z) {
  return shuffle<[](int i) { return i | 1; }>(z, z);
}
PICP_INLINE Floats pairs_of(float real, float imaginary) {
  return shuffle<[](int i) { return i % 2 * lanes; }>(splat(real), splat(imaginary));
}
PICP_INLINE Floats times_i(Floats z) { return flip_signs(swap_parts(z), pairs_of(-1, 1)); }

enum class Towards { modes, sums };

// The floats from one row of sums to the next, along each leading axis.
struct SumPitches {
  Index outer, inner;
};

// Converts the rows that the frequencies (+-j, +-k) connect, on a grid with so many leading axes.
template <Towards towards, int Axes>
PICP_INLINE void butterfly(const Basis& basis, Index j, Index k, const float* from, float* to, SumPitches pitches) {
  constexpr int count = 1 << Axes;
  const LeadingAxis &outer = basis.outer, &inner = basis.inner;
  const Index columns = basis.columns;
  Index sum_at[count], mode_at[count];  // negative for rows that do not exist
  unroll<count>([&](int i) PICP_INLINE_LAMBDA {
    const Index outer_sign = i / 2, inner_sign = i % 2;
    const Index outer_slot = outer.slots[outer.highest + (outer_sign ? -j : j)];
    const Index inner_slot = inner.slots[inner.highest + (inner_sign ? -k : k)];
    const bool exists = j >= outer_sign && k >= inner_sign;
    sum_at[i] = exists ? (2 * j - outer_sign) * pitches.outer + (2 * k - inner_sign) * pitches.inner : -1;
    mode_at[i] = exists && outer_slot >= 0 && inner_slot >= 0 ? (outer_slot * inner.modes + inner_slot) * columns : -1;
  });
  const Index *from_at = towards == Towards::modes ? sum_at : mode_at;
  const Index *to_at = towards == Towards::modes ? mode_at : sum_at;
  const float* next_plane = (towards == Towards::modes ? to : from) + basis.spectrum_floats();

  for_each_vector(columns, [&](Index at, int length) PICP_INLINE_LAMBDA {
    const auto turned = [&](Floats z, int i) PICP_INLINE_LAMBDA {
      __builtin_prefetch(next_plane + mode_at[i] + at);
      const Floats phase = load(basis.phases + mode_at[i] + at), across = imaginary_parts(phase) * times_i(z);
      return real_parts(phase) * z + (towards == Towards::modes ? across : -across);
    };
    Floats v[count] = {};
    unroll<count>([&](int i) PICP_INLINE_LAMBDA {
      if (from_at[i] < 0) return;
      v[i] = load(from + from_at[i] + at, length);
      if (towards == Towards::sums) v[i] = turned(v[i], i);
    });
    unroll<Axes * count>([&](int step) PICP_INLINE_LAMBDA {
      const int i = step % count, partner = i | 1 << step / count;
      if (partner == i) return;
      const Floats a = v[i], b = v[partner];
      v[i] = towards == Towards::modes ? a - times_i(b) : a + b;
      v[partner] = towards == Towards::modes ? a + times_i(b) : times_i(a - b);
    });
    unroll<count>([&](int i) PICP_INLINE_LAMBDA {
      if (to_at[i] >= 0) store(to + to_at[i] + at, towards == Towards::modes ? turned(v[i], i) : v[i], length);
    });
  });
}

// All of a plane's rows with the outer frequency +-j.
template <Towards towards>
void butterflies(const Basis& shared, Index j, const float* from, float* to, SumPitches pitches) {
  const Basis basis = shared;  // which no store can alias
  if (!basis.outer.trivial())
    for (Index k = 0; k <= basis.inner.highest; ++k) butterfly<towards, 2>(basis, j, k, from, to, pitches);
  else if (!basis.inner.trivial())
    for (Index k = 0; k <= basis.inner.highest; ++k) butterfly<towards, 1>(basis, 0, k, from, to, pitches);
  else
    butterfly<towards, 0>(basis, 0, 0, from, to, pitches);
}

}  // namespace picp
