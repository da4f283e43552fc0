// Any formula of fields and their differences. ops/formula/program.py describes the programs, and
// ops/formula/reference.py is the specification.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "index.h"

namespace picp::formula {

// The samples, and three axes of a grid, of which the first may have a single point.
constexpr int axes = 4;
using Point = std::array<Index, axes>;

// Values at each point of each snapshot, with any strides.
struct Source {
  const float* data = nullptr;
  Point strides{};
  Index snapshot_stride = 0;
};

// One ghost layer: gain · the boundary's value + Σ weight · the point so far inward from the face.
struct Layer {
  float gain;
  std::vector<std::pair<Index, float>> weights;
};

struct Ghosts {
  std::vector<Layer> layers;  // from the face outward
  float value = 0;
  Source values;  // in place of `value`, if it has data. Along later axes it covers their ghosts too.
};

struct Input {
  Point width{};   // of its ghosts
  Point period{};  // or 0, where `ghosts` say how the axis goes on
  std::array<std::array<Ghosts, 2>, axes> ghosts;
};

// clang-format off
enum class Function {
  sum, abs, sign, heaviside, sqrt, exp, log, sin, cos, tan, sinh, cosh, tanh, asin, acos, atan, erf,
  min, max, divide, pow, gate,  // of two arguments
};
// clang-format on

struct Tap {
  int buffer;
  Point shift;
};

// coefficient · the product of the factors · Σ weight · tap over the stencil, if there is one.
struct Term {
  float coefficient;
  std::vector<Tap> factors;
  std::vector<std::pair<float, Tap>> stencil;
};

struct Step {
  Function function;
  bool is_output;      // which only a sum can be
  int target;          // that output, or else a buffer
  Point below, above;  // how far beyond a tile it is needed
  std::vector<Term> terms;
};

// Input i is in buffer i. The first inputs are the variables.
struct Program {
  Point grid;  // with one sample
  Point halo;  // the widest ghosts
  int variables, buffers, outputs;
  std::vector<Input> inputs;
  std::vector<Step> steps;

  Index points() const { return grid[1] * grid[2] * grid[3]; }
};

// The residual of each step between snapshots is wanted, and not the program's outputs themselves.
struct Trapezoid {
  std::vector<Source> initial;  // of each variable. The other inputs have this snapshot as their first.
  float time_step;
};

// `out` is (samples, snapshots, outputs, *grid).
void evaluate(const Program& program, const std::vector<Source>& inputs, const std::optional<Trapezoid>& trapezoid,
              Index samples, Index snapshots, float* out, int threads);

// `Policy` in physics/nonlinear/marching.py, which is the specification of `march`.
struct Policy {
  float time_step, tolerance, mild_stiffness, damped_stiffness, undamped_stiffness, runge_kutta_reach, chebyshev_reach,
      margin, first_iterations, steps_per_iteration, nudge, most_attempts;
};

struct March {
  static constexpr int states = 8;  // in a workspace

  Policy policy;
  Index samples, snapshots;
  const float* starts;  // (samples, snapshots or 1, variables, *grid)
  bool restarts;
  bool has_time;               // as the input after the variables
  std::vector<Source> fields;  // the inputs after that
  const float* probe;          // (variables, *grid)
  const double* chebyshev;     // (most_stages + 1, most_stages, 5)
  Index most_stages;
  float* workspaces;  // one for each thread. If there is only one, all threads share each sample.
  int workspace_count;
  float* out;  // (samples, snapshots, variables, *grid)
};

// Gives the samples that are too stiff for explicit steps. Their part of `out` means nothing.
std::vector<Index> march(const Program& program, const March& job, int threads);

}  // namespace picp::formula
