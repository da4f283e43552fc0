// Sizes, and what else is the same for every instruction set. The kernels' interfaces build on this alone.
#pragma once

#include <cstdint>

namespace picp {

using Index = std::int64_t;

constexpr int widest_lanes = 16;  // the floats in the widest vector of any set

#if defined(__SANITIZE_ADDRESS__)
constexpr bool sanitized = true;
#else
constexpr bool sanitized = false;
#endif

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// The length of about equal pieces of `length`, in whole cache lines of floats, that are at most `most` long.
constexpr Index even_piece(Index length, Index most) { return round_up(ceil_div(length, ceil_div(length, most)), 16); }

}  // namespace picp
