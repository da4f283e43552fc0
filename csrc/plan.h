// The grids of multigrid and the maps between them.
#pragma once

#include <vector>

#include "banded.h"
#include "steady.h"

namespace picp::multigrid {

using namespace steady;

// A matrix along each axis. One of no rows leaves its axis as it is.
using Separable = std::array<banded::Matrix, 3>;

// What a grid's shape decides, planned once by picp_fast/physics/solvers/cpu.py.
struct Grid {
  Shape points;
  std::array<double, 3> spacing;
  // From the finer grid: k, a boundary's transfer and a residual. Then, to it, a correction.
  Separable coefficient, mean, down, up;
  // In elasticity: the element, and the bound as a factor for each component times the modulus around a node.
  std::vector<double> couplings;
  std::vector<float> rounded_couplings, factors;
  Separable around;
};

struct Plan {
  int channels;
  std::vector<Grid> grids;   // the finest first
  std::vector<float> steps;  // the smoother's
};

}  // namespace picp::multigrid
