#include "formula.h"

#include <algorithm>
#include <string_view>

#include "python/binding.h"

namespace picp::python {
namespace {

using namespace formula;

// (samples, channels, *grid), with any strides.
using Field = nb::ndarray<const float, nb::device::cpu>;
template <class T>
using Dense = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

constexpr std::string_view function_names[] = {"sum", "abs", "sign", "heaviside", "sqrt", "exp",  "log",  "sin",
                                               "cos", "tan", "sinh", "cosh",      "tanh", "asin", "acos", "atan",
                                               "erf", "min", "max",  "divide",    "pow",  "gate"};

// A program, and the tensors of its boundary values.
struct Plan {
  Program program{};
  int dimensions = 0;
  std::vector<Field> kept;
};

// Coordinates of the grid's axes, which are the last ones.
Point point_of(nb::handle coordinates, Index others = 0) {
  const auto given = nb::cast<std::vector<Index>>(coordinates);
  require(given.size() >= 1 && given.size() < axes, "formula: a grid has 1 to 3 axes");
  Point point{others, others, others, others};
  std::copy(given.begin(), given.end(), point.end() - given.size());
  return point;
}

// Each channel is a snapshot.
Source source_of(const Field& field, int dimensions, Point shape) {
  require(int(field.ndim()) == 2 + dimensions, "formula: a tensor has the wrong number of axes");
  Source source{field.data(), {field.stride(0)}, field.shape(1) > 1 ? field.stride(1) : 0};
  bool fits = Index(field.shape(0)) == shape[0];
  for (int axis = axes - dimensions, dim = 2; axis < axes; ++axis, ++dim) {
    fits &= Index(field.shape(dim)) == shape[axis];
    source.strides[axis] = field.stride(dim);
  }
  require(fits, "formula: a tensor has the wrong shape");
  return source;
}

Ghosts ghosts_of(nb::handle description, Plan& plan, const Input& input, int axis) {
  Ghosts ghosts;
  const Index reach = std::min(plan.program.grid[axis], 2 * plan.program.halo[axis] + 5);
  for (Index j = 0; j < input.width[axis]; ++j) {
    Layer& layer = ghosts.layers.emplace_back(Layer{nb::cast<float>(description[1][j]), {}});
    const auto weights = nb::cast<std::vector<float>>(description[0][j]);
    require(Index(weights.size()) <= reach, "formula: a ghost reaches too far");
    for (Index i = 0; i < Index(weights.size()); ++i)
      if (weights[i] != 0) layer.weights.emplace_back(i, weights[i]);
  }
  if (nb::isinstance<nb::float_>(description[2])) {
    ghosts.value = nb::cast<float>(description[2]);
    return ghosts;
  }
  const Field& values = plan.kept.emplace_back(nb::cast<Field>(description[2]));
  Point shape = plan.program.grid;
  shape[0] = values.ndim() ? values.shape(0) : 0, shape[axis] = 1;
  for (int later = axis + 1; later < axes; ++later) shape[later] += 2 * input.width[later];
  ghosts.values = source_of(values, plan.dimensions, shape);
  require(shape[3] == 1 || ghosts.values.strides[3] == 1, "formula: a boundary's values must be contiguous");
  ghosts.values.strides[axis] = 0;
  for (int later = axis + 1; later < axes; ++later)
    ghosts.values.data += input.width[later] * ghosts.values.strides[later];
  return ghosts;
}

Step step_of(nb::handle description, const Program& program) {
  const auto buffer_of = [&](nb::handle number) {
    const int buffer = nb::cast<int>(number);
    require(0 <= buffer && buffer < program.buffers, "formula: no such buffer");
    return buffer;
  };
  const auto name = std::find(function_names, std::end(function_names), nb::cast<const char*>(description[0]));
  require(name != std::end(function_names), "formula: no such function");
  const bool is_output = nb::cast<bool>(description[1]);
  const int target = is_output ? nb::cast<int>(description[2]) : buffer_of(description[2]);
  Step step{Function(name - function_names), is_output, target, point_of(description[3]), point_of(description[4]), {}};
  require(!is_output || (0 <= target && target < program.outputs), "formula: no such output");
  const auto require_in_halo = [&](const Point& shift) {
    for (int axis = 0; axis < axes; ++axis)
      require(std::max(step.below[axis] - shift[axis], step.above[axis] + shift[axis]) <= program.halo[axis],
              "formula: a step reaches beyond the halo");
  };
  require_in_halo({});
  const auto tap_of = [&](nb::handle given) {
    const Tap tap{buffer_of(given[0]), point_of(given[1])};
    require_in_halo(tap.shift);
    return tap;
  };
  for (nb::handle given : description[5]) {
    Term& term = step.terms.emplace_back(Term{nb::cast<float>(given[0]), {}, {}});
    for (nb::handle tap : given[1]) term.factors.push_back(tap_of(tap));
    for (nb::handle pair : given[2]) term.stencil.emplace_back(nb::cast<float>(pair[0]), tap_of(pair[1]));
  }
  require(!step.terms.empty(), "formula: a step has no terms");
  return step;
}

// See ops/formula/schedule.py.
nb::capsule make_plan(nb::handle grid, nb::handle halo, int variables, int buffers, int outputs, nb::handle inputs,
                      nb::handle steps, int) {
  Plan* const plan = new Plan;
  nb::capsule owner(plan, "formula", [](void* plan) noexcept { delete static_cast<Plan*>(plan); });
  Program& program = plan->program = {point_of(grid, 1), point_of(halo), variables, buffers, outputs, {}, {}};
  plan->dimensions = int(nb::len(grid));
  for (nb::handle given : inputs) {
    Input& input = program.inputs.emplace_back(Input{point_of(given[0]), {0, 1, 1, 1}, {}});
    for (int axis = axes - plan->dimensions, place = 0; axis < axes; ++axis, ++place) {
      const nb::object rule = given[1][place];
      const bool wraps = nb::isinstance<nb::int_>(rule);
      input.period[axis] = wraps ? nb::cast<Index>(rule) : 0;
      require(wraps <= input.period[axis] && input.period[axis] <= program.grid[axis], "formula: a wrong period");
      require(input.width[axis] <= program.halo[axis], "formula: ghosts are wider than the halo");
      for (int side = 0; side < 2 && !wraps; ++side)
        input.ghosts[axis][side] = ghosts_of(rule[side], *plan, input, axis);
    }
  }
  for (nb::handle given : steps) program.steps.push_back(step_of(given, program));
  require(0 < variables && variables <= int(program.inputs.size()) && int(program.inputs.size()) <= buffers &&
              program.points() > 0,
          "formula: the program's counts do not fit");
  return owner;
}

// A plan's inputs, for so many samples.
class Batch {
 public:
  Batch(const nb::capsule& capsule, Index samples)
      : plan_(*static_cast<Plan*>(capsule.data("formula"))), samples(samples) {
    for (const Field& values : plan_.kept) require(Index(values.shape(0)) == samples, "formula: the batches differ");
  }

  const Program& program() const { return plan_.program; }

  // A field has one channel, or one for each snapshot.
  Source field(const Field& tensor, Index snapshots) const {
    const Source result = source(tensor);
    require(tensor.shape(1) == 1 || Index(tensor.shape(1)) == snapshots, "formula: a field has the wrong channels");
    return result;
  }

  std::vector<Source> variables(const Field& state, Index snapshots) const {
    const Source all = source(state);
    const int count = program().variables;
    require(Index(state.shape(1)) == snapshots * count, "formula: a state has the wrong channels");
    std::vector<Source> result;
    for (int v = 0; v < count; ++v)
      result.push_back({all.data + v * all.snapshot_stride, all.strides, count * all.snapshot_stride});
    return result;
  }

 private:
  Source source(const Field& tensor) const {
    return source_of(tensor, plan_.dimensions, {samples, program().grid[1], program().grid[2], program().grid[3]});
  }
  const Plan& plan_;

 public:
  const Index samples;
};

void evaluate_plan(nb::capsule plan, Field state, std::vector<Field> fields, std::optional<Field> initial,
                   float time_step, Dense<float> out, int threads) {
  require(state.ndim() > 2 && state.size() > 0, "formula: the state is empty");
  const Batch batch(plan, state.shape(0));
  const Program& program = batch.program();
  const Index snapshots = state.shape(1) / program.variables, outputs = program.outputs;
  std::vector<Source> inputs = batch.variables(state, snapshots);
  for (const Field& field : fields) inputs.push_back(batch.field(field, snapshots + initial.has_value()));
  std::optional<Trapezoid> trapezoid;
  if (initial) trapezoid = {batch.variables(*initial, 1), time_step};
  require(inputs.size() == program.inputs.size() && (!initial || outputs == program.variables) &&
              Index(out.size()) == batch.samples * snapshots * outputs * program.points(),
          "formula: the tensors do not fit the program");
  const nb::gil_scoped_release released;
  evaluate(program, inputs, trapezoid, batch.samples, snapshots, out.data(), threads);
}

std::vector<Index> march_plan(nb::capsule plan, Dense<const float> starts, std::vector<Field> fields, bool has_time,
                              std::vector<float> p, Dense<const float> probe, Tensor<const double, 3> chebyshev,
                              Tensor<float, 3> workspaces, Dense<float> out, int threads) {
  require(out.ndim() > 3 && out.size() > 0 && p.size() * sizeof(float) == sizeof(Policy), "march: wrong arguments");
  const Batch batch(plan, out.shape(0));
  const Program& program = batch.program();
  const std::size_t size = program.variables * program.points();
  March job{.policy = {p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9], p[10], p[11]},
            .samples = batch.samples,
            .snapshots = Index(out.shape(1)),
            .starts = starts.data(),
            .restarts = starts.size() == out.size(),
            .has_time = has_time,
            .fields = {},
            .probe = probe.data(),
            .chebyshev = chebyshev.data(),
            .most_stages = Index(chebyshev.shape(1)),
            .workspaces = workspaces.data(),
            .workspace_count = int(workspaces.shape(0)),
            .out = out.data()};
  for (const Field& field : fields) job.fields.push_back(batch.field(field, 1));
  require(program.variables + has_time + fields.size() == program.inputs.size() &&
              program.outputs == program.variables && out.size() == job.samples * job.snapshots * size &&
              (job.restarts || starts.size() == job.samples * size) && probe.size() == size && job.most_stages >= 2 &&
              Index(chebyshev.size()) == (job.most_stages + 1) * job.most_stages * 5 && job.workspace_count > 0 &&
              workspaces.size() == job.workspace_count * March::states * size && job.policy.steps_per_iteration >= 1,
          "march: the tensors do not fit the program");
  const nb::gil_scoped_release released;
  return march(program, job, threads);
}

Bindings bindings{[](nb::module_& m) {
  m.def("formula_plan", &make_plan);
  m.def("formula_evaluate", &evaluate_plan, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
        nb::arg());
  m.def("formula_march", &march_plan);
}};

}  // namespace
}  // namespace picp::python
