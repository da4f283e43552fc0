// The bounds of a band, and the sums from which its metrics follow. Tensors are (samples, channels, points).
#pragma once

#include "index.h"

namespace picp {

// A tensor that may have the size 1 on any axis.
struct Broadcast {
  const float* data;
  Index samples, channels, points;
};

// low - q · scale and high + q · scale, rounded outward as ops/band/reference.py explains.
void bounds(const float* low, const float* high, Broadcast scale, Broadcast q, Index samples, Index channels,
            Index points, float* lower, float* upper, int threads);

constexpr int band_sum_count = 9;

// For each row, the sums of ops/band/reference.py. `mask` (rows, points) and `interior` (points) may be null.
// The bits do not depend on the threads or on the other rows.
void band_sums(const float* lower, const float* upper, const float* prediction, const float* truth, const bool* mask,
               const bool* interior, Index rows, Index points, double* sums, int threads);

}  // namespace picp
