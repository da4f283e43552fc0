// The diffusion residual R = f + div(k grad u) and its gradients, each in one pass over memory.
#pragma once

#include "grid.h"

namespace picp::diffusion {

template <class T>
struct Problem {
  stencil::Grid<T> grid;
  bool harmonic;  // or else arithmetic face means
  stencil::Samples<T> u, k;
};

// Writes R, or if T is float and `truth` has data, the score |truth - u| / (1 + out.weight |R|). Returns whether every
// k was positive and finite.
template <class T>
bool residual(const Problem<T>& problem, stencil::Source<T> source, stencil::Samples<T> truth, stencil::Output<T> out,
              int threads);

// Writes the gradients of the sum of `cotangent` times R. `k_gradient` may be null.
void gradients(const Problem<float>& problem, stencil::Samples<float> cotangent, float* u_gradient, float* k_gradient,
               int threads);

}  // namespace picp::diffusion
