// Kernels in which each value stands alone.
#pragma once

#include <array>

#include "index.h"

namespace picp {

// out = the `order`-th derivative of GELU at z, times each of the `factors` that is not null.
void gelu_derivative(Index count, const float* z, int order, std::array<const float*, 2> factors, float* out,
                     int threads);

// out = x * scale where the hash of the position under `keys` is at least `threshold`, and x * 0 elsewhere.
void dropout(Index count, const float* x, std::array<std::uint32_t, 3> keys, std::int32_t threshold, float scale,
             float* out, int threads);

}  // namespace picp
