// The diffusion residual R = f + div(k grad u) and its gradients, each in one pass over memory.
#pragma once

#include "stencil.h"

namespace picp::diffusion {

struct Problem {
  stencil::Grid grid;
  bool harmonic;  // or else arithmetic face means
  stencil::Fields u, k;
};

// Writes R, where f is `source` if that has data and `uniform_source` otherwise. If `truth` has data, writes
// |truth - u| / (1 + weight |R|) in its place. Returns whether every k was positive and finite.
bool residual(const Problem& problem, stencil::Fields source, float uniform_source, stencil::Fields truth, float weight,
              float* out, int threads);

// Writes the gradients of the sum of `cotangent` times R. `k_gradient` may be null.
void gradients(const Problem& problem, stencil::Fields cotangent, float* u_gradient, float* k_gradient, int threads);

}  // namespace picp::diffusion
