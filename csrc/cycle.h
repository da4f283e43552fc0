// Multigrid's V-cycle on one sample, in float. picp_fast/physics/solvers/multigrid.py is its specification.
#pragma once

#include "parallel.h"
#include "plan.h"

namespace picp::multigrid {

// Hands out pieces of a workspace. With none, it only adds up their sizes.
class Arena {
 public:
  explicit Arena(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(Index count) {
    // An odd number of cache lines apart, so that fields of 2ⁿ points do not compete for the same sets.
    const Index start = std::exchange(used_, used_ + (ceil_div(count * sizeof(T), 64) | 1) * 64 + 256);
    if (!memory_) return nullptr;
    if (sanitized) return reinterpret_cast<T*>(apart_.emplace_back(count * sizeof(T)).data());
    return reinterpret_cast<T*>(memory_ + start);
  }
  Index used() const { return used_; }

 private:
  std::byte* memory_;
  Index used_ = 0;
  std::vector<std::vector<std::byte>> apart_;  // where AddressSanitizer sees each piece's ends
};

class Cycle {
 public:
  Cycle(const Plan& plan, Arena& arena, int threads);

  // Builds the grids' equations for one sample.
  template <class T>
  void set_up(const System<T>& sample);

  // One cycle from zero, from `finest().r` to `finest().e`.
  void run(std::size_t depth = 0);

  struct Level {
    System<float> system;
    float *r, *e, *spare;  // e and spare change places
    float *gain, *k;
    std::array<float*, 6> transfers;
  };
  Level& finest() { return levels_.front(); }

 private:
  void apply(const Separable& map, Shape shape, Index count, const float* from, banded::Output to);
  void find_gain(Level& level, const Grid& grid);
  void relax(Level& level, float step);
  void factor_coarsest();
  void solve_coarsest();

  const Plan& plan_;
  const int threads_;
  std::vector<Level> levels_;
  std::array<float*, 2> between_;  // the axes of a separable map
  double *matrix_, *column_;       // on the coarsest grid
};

// mean k / length²: a tenth of the decay rate of the slowest wave.
template <class T>
double absorption(const System<T>& system, int threads) {
  Index count = 1;
  double length = 0;
  for (int a = 0; a < system.dimensions; ++a) {
    const Face &lower = system.faces[2 * a], &upper = system.faces[2 * a + 1];
    const Index points = system.points[lower.axis];
    count *= points - !system.nodal;
    length = std::max(length, (points - 1 + lower.gap + upper.gap) * lower.spacing);
  }
  return sum_over(count, threads, [k = system.k.data](Index i) { return k[i]; }) / count / (length * length);
}

}  // namespace picp::multigrid
