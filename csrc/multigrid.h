// Conjugate gradients with a V-cycle as the preconditioner. Each sample runs from start to end by itself, in cache if
// it fits.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>

#include "plan.h"

namespace picp::multigrid {

// As picp_fast/physics/solvers/multigrid.py describes them.
struct Goal {
  Index cycles;
  double tolerance;
  bool against_zero, anchored;
};
struct Failure {
  Index sample, cycles;
  double residual;
};

template <class T>
Index workspace_bytes(const Plan& plan, Index batch, int threads);

// Writes the correction of each sample of u, up to the first sample that fails. `poll` runs on the calling thread
// before each cycle, and may throw.
template <class T>
std::optional<Failure> correct(const Plan& plan, const System<T>& system, Samples<T> u, const Sources<T>& source,
                               const Goal& goal, T* out, std::byte* workspace, const std::function<void()>& poll,
                               int threads);

}  // namespace picp::multigrid
