#include <chrono>
#include <memory>

#include "multigrid.h"
#include "python/matrix.h"
#include "python/system.h"

namespace picp::python {
namespace {

bool residual(Batch u, const Components<float>& source, Batch k, const Boundaries<float>& boundaries, bool harmonic,
              const std::vector<float>& couplings, BatchOutput out, int threads) {
  const auto system = system_of(u, k, boundaries, harmonic, couplings);
  require_shape_of(u, out);
  return steady::residual(system, samples_of(u), sources_of(u, source), out.data(), threads);
}

// The columns and weights along each axis, where it has any.
using Tables = std::vector<std::optional<std::tuple<Columns, Tensor<const float, 2>>>>;
// Points, spacing, couplings and factors, and then the maps of a multigrid::Grid.
using Level = std::tuple<std::vector<Index>, std::vector<double>, std::vector<double>, std::vector<float>, Tables,
                         Tables, Tables, Tables, Tables>;

// A plan, checked once and kept for many calls, with the tensors that it points into.
struct Hierarchy {
  std::vector<Level> levels;
  multigrid::Plan plan;
};

multigrid::Separable separable(const Tables& tables, steady::Shape from, steady::Shape to) {
  multigrid::Separable map{};
  for (int axis = 0, given = int(tables.size()) - 3; axis < 3; ++axis, ++given) {
    if (given >= 0 && tables[given])
      map[axis] = matrix_of(std::get<0>(*tables[given]), std::get<1>(*tables[given]), to[axis], from[axis]);
    else
      require(from[axis] == to[axis], "multigrid: an axis lacks its matrix");
  }
  return map;
}

nb::capsule hierarchy(std::vector<Level> levels, int channels, std::vector<float> steps, int /* threads */) {
  require(!levels.empty() && !steps.empty(), "multigrid: there are no levels or no steps");
  auto made = std::make_unique<Hierarchy>(std::move(levels), multigrid::Plan{channels, {}, std::move(steps)});
  steady::Shape finer{}, finer_k{};
  for (const auto& [points, spacing, couplings, factors, coefficient, mean, down, up, around] : made->levels) {
    const std::size_t d = points.size(), elastic = !couplings.empty();
    require(d <= 3 && spacing.size() == d && (!elastic || (couplings.size() == d * d << d && factors.size() == d)),
            "multigrid: a level's lists differ in length");
    multigrid::Grid grid{};
    steady::Shape k = grid.points = {{1, 1, 1}};
    for (std::size_t a = 0; a < d; ++a)
      grid.points[3 - d + a] = points[a], k[3 - d + a] = points[a] - elastic, grid.spacing[3 - d + a] = spacing[a];
    if (made->plan.grids.empty()) finer = finer_k = grid.points;
    grid.coefficient = separable(coefficient, finer_k, k), grid.mean = separable(mean, finer, grid.points);
    grid.down = separable(down, finer, grid.points), grid.up = separable(up, grid.points, finer);
    grid.around = separable(around, k, grid.points);
    grid.couplings = couplings, grid.factors = factors;
    grid.rounded_couplings.assign(couplings.begin(), couplings.end());
    finer = grid.points, finer_k = k;
    made->plan.grids.push_back(std::move(grid));
  }
  return {made.release(), "hierarchy", [](void* made) noexcept { delete static_cast<Hierarchy*>(made); }};
}

const multigrid::Plan& plan_in(const nb::capsule& capsule) {
  return static_cast<const Hierarchy*>(capsule.data("hierarchy"))->plan;
}

Index workspace_bytes(nb::capsule hierarchy, Index batch, bool wide, int threads) {
  return (wide ? multigrid::workspace_bytes<double> : multigrid::workspace_bytes<float>)(plan_in(hierarchy), batch,
                                                                                         threads);
}

template <class T>
std::optional<std::tuple<Index, Index, double>> correct(nb::capsule hierarchy,
                                                        std::tuple<Index, double, bool, bool> aim, BatchOf<T> u,
                                                        const Components<T>& source, BatchOf<T> k,
                                                        const Boundaries<T>& boundaries, bool harmonic,
                                                        const std::vector<T>& couplings, BatchOutputOf<T> out,
                                                        Tensor<std::int64_t, 1> workspace, int threads) {
  const auto& plan = plan_in(hierarchy);
  const auto system = system_of(u, k, boundaries, harmonic, couplings);
  const auto goal = std::make_from_tuple<multigrid::Goal>(aim);
  require_shape_of(u, out);
  require(system.points == plan.grids[0].points && system.channels() == plan.channels &&
              Index(workspace.nbytes()) >= multigrid::workspace_bytes<T>(plan, system.batch, threads),
          "multigrid: the plan or the workspace does not fit u");
  require(goal.tolerance == 0 || std::is_same_v<T, double>, "multigrid: a tolerance needs float64");

  // A solve can take minutes, so it looks for a Ctrl-C: seldom, since another thread may be slow to give up the GIL.
  using Clock = std::chrono::steady_clock;
  auto poll = [last = Clock::now()]() mutable {
    if (Clock::now() - last < std::chrono::milliseconds(50)) return;
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals()) throw nb::python_error();
    last = Clock::now();
  };
  const nb::gil_scoped_release unlocked;
  const auto failure = multigrid::correct(plan, system, samples_of(u), sources_of(u, source), goal, out.data(),
                                          reinterpret_cast<std::byte*>(workspace.data()), poll, threads);
  return failure ? std::optional(std::tuple(failure->sample, failure->cycles, failure->residual)) : std::nullopt;
}

const Bindings bindings{[](nb::module_& m) {
  m.def("steady_residual", &residual, WithoutGil());
  m.def("multigrid_hierarchy", &hierarchy);
  m.def("multigrid_workspace", &workspace_bytes);
  m.def("multigrid_float", &correct<float>);
  m.def("multigrid_double", &correct<double>);
}};

}  // namespace
}  // namespace picp::python
