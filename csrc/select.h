// Exact order statistics of floats and doubles. Ranks start at 1. Values that hold a NaN give NaN.
#pragma once

#include <span>

#include "index.h"

namespace picp {

// x (rows, length) -> out (ranks, rows). A sample brackets each rank, `margin` standard deviations to
// either side. The margin affects only the time taken.
template <class T>
void select_rows(const T* x, Index rows, Index length, std::span<const Index> ranks, double margin, T* out,
                 int threads);

// x (outer, length, inner) -> out (ranks, outer, inner). For columns short enough to stay in cache.
template <class T>
void select_columns(const T* x, Index outer, Index length, Index inner, std::span<const Index> ranks, T* out,
                    int threads);

}  // namespace picp
