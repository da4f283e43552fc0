// A matrix with few entries in each row, applied along one axis: finite differences and multigrid's transfers.
#pragma once

#include "index.h"

namespace picp::banded {

// `columns` and `weights` are (taps, rows).
struct Matrix {
  Index rows, width, taps;
  const std::int32_t* columns;
  const float* weights;
};

// Whether each column lies within the width.
bool columns_fit(const Matrix& matrix);

// The product, times `scale`, replaces the contents of `data` or is added to them.
struct Output {
  float* data;
  float scale = 1;
  bool adds = false;
};

// x is (outer, width, inner), and out is (outer, rows, inner).
void multiply(const Matrix& matrix, const float* x, Index outer, Index inner, Output out, int threads);

}  // namespace picp::banded
