// The residual of linear elasticity on bilinear and trilinear elements, in one pass and with no matrix.
#pragma once

#include "stencil.h"

namespace picp::elasticity {

struct Problem {
  Index batch;
  int dimensions;
  std::array<Index, 3> nodes;  // along the first `dimensions` axes
  const float* couplings;      // as picp_fast/ops/elasticity/element.py lays them out
  bool nodal;                  // whether the modulus is given on nodes, or else on elements
  stencil::Fields u, modulus, load;
};

// Writes load - K u / volume at each node. A load without data is zero.
void residual(const Problem& problem, float* out, int threads);

}  // namespace picp::elasticity
