// The residual of linear elasticity on bilinear and trilinear elements, in one pass and with no matrix.
#pragma once

#include "grid.h"

namespace picp::elasticity {

template <class T>
using Load = std::array<stencil::Source<T>, 3>;

template <class T>
struct Problem {
  Index batch;
  int dimensions;
  std::array<Index, 3> nodes;  // along the first `dimensions` axes
  const T* couplings;          // as picp_fast/ops/elasticity/element.py lays them out
  bool nodal;                  // whether the modulus is given on nodes, or else on elements
  stencil::Samples<T> u, modulus;
};

// Writes load - K u / volume at each node. Returns false if a modulus on the nodes was not positive and finite.
template <class T>
bool residual(const Problem<T>& problem, const Load<T>& load, stencil::Output<T> out, int threads);

// Writes v · K u / volume on each element, for a modulus of one.
void products(const Problem<float>& problem, stencil::Samples<float> v, float* out, int threads);

}  // namespace picp::elasticity
