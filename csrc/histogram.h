// One step of a radix selection over values that are never in memory together.
#pragma once

#include "index.h"

namespace picp {

// A value of row r of x (rows, length) adds 1 to counts[groups[r]][(key - lows[r]) >> shift], if there is
// such a bin. Keys are those of select_keys.h.
template <class T>
void histogram(const T* x, Index rows, Index length, const Index* lows, const Index* groups, int shift, Index* counts,
               Index group_count, Index bins, int threads);

}  // namespace picp
