#include "spectral.h"

#include <algorithm>

#include "python/field.h"

namespace picp::python {
namespace {

using Table = Tensor<const float, 2>;

// A basis for one direction, checked once and kept for many calls.
class Tables {
 public:
  // The last axis's table has its rows padded by at least a vector, and so have the phases.
  Tables(Index size, Index columns, bool synthesis, Table last, OptionalTensor<const float, 1> phases,
         std::vector<Index> sizes, std::vector<Table> leading, std::vector<std::vector<std::int32_t>> slots)
      : synthesis_(synthesis), last_(last), phases_(phases), leading_(std::move(leading)), slots_(std::move(slots)) {
    require(sizes.size() <= 2 && leading_.size() == sizes.size() && slots_.size() == sizes.size(),
            "a grid has one to three axes");
    const Index rows = last.shape(0), pitch = last.shape(1);
    require(size > 0 && columns > 0 && columns % 2 == 0 &&
                (synthesis ? rows == columns && pitch >= size + widest_lanes
                           : rows == ceil_div(size, 2) && pitch >= round_up(columns, widest_lanes)),
            "the last axis's table does not fit");
    basis_ = {{}, {}, size, columns, {last.data(), pitch}, data_or_null(phases)};
    if (sizes.size() > 0) basis_.inner = axis(sizes.size() - 1, sizes.back());
    if (sizes.size() > 1) basis_.outer = axis(0, sizes.front());
    require(phases ? Index(phases->size()) >= basis_.spectrum_floats() + widest_lanes : sizes.empty(),
            "the phases do not fit");
  }

  // The shapes of blocks have no phases.
  const Basis& basis(bool synthesis, bool blocks) const {
    require(synthesis == synthesis_ && blocks != phases_.has_value(), "these tables are for another kernel");
    return basis_;
  }

 private:
  LeadingAxis axis(std::size_t index, Index size) const {
    const auto& slots = slots_[index];
    const Table& table = leading_[index];
    const Index modes = std::ranges::count_if(slots, [](int slot) { return slot >= 0; }), pitch = table.shape(1);
    require(slots.size() % 2 == 1 && slots.size() == table.shape(0) && std::ranges::max(slots) == modes - 1 &&
                pitch == (synthesis_ ? size : ceil_div(size, 2)),
            "an axis's slots do not fit its table");
    return {size, Index(slots.size() / 2), modes, {table.data(), pitch}, slots.data()};
  }

  bool synthesis_;
  Table last_;
  OptionalTensor<const float, 1> phases_;
  std::vector<Table> leading_;
  std::vector<std::vector<std::int32_t>> slots_;
  Basis basis_{};
};

template <class Points, class Modes>
void require_pair(const Grid<Points>& field, Index points, const Grid<Modes>& spectrum, Index floats) {
  require(field_of(field).points == points && field_of(spectrum).points == floats &&
              field.shape(0) == spectrum.shape(0) && field.shape(1) == spectrum.shape(1),
          "the field or the spectrum does not fit the basis");
}

const Tables& tables_in(const nb::capsule& capsule) { return *static_cast<const Tables*>(capsule.data("tables")); }

nb::capsule bind_tables(Index size, Index columns, bool synthesis, Table last, OptionalTensor<const float, 1> phases,
                        std::vector<Index> sizes, std::vector<Table> leading,
                        std::vector<std::vector<std::int32_t>> slots, int /* threads */) {
  return {new Tables(size, columns, synthesis, last, phases, sizes, std::move(leading), std::move(slots)), "tables",
          [](void* tables) noexcept { delete static_cast<Tables*>(tables); }};
}

using Input = std::optional<Grid<const float>>;
using Output = std::optional<Grid<float>>;
using Bias = OptionalTensor<const float, 1>;

Gated gated_of(const Grid<const float>& x, const Input& gate, const Output& product) {
  require(gate.has_value() == product.has_value(), "a gate needs a place for its result");
  return {x.data(), twin_of(gate, x).data, twin_of(product, x).data};
}

Skip skip_of(const Input& x, const std::optional<Matrix>& weight, const Grid<float>& out) {
  require(x.has_value() == weight.has_value(), "a skip has an input and a weight");
  return x ? Skip{field_like(*x, out), weight_of(*weight, out.shape(1), x->shape(1))} : Skip{};
}

Epilogue epilogue_of(const Bias& bias, int activation, const Grid<float>& out, const Output& slope) {
  return {bias ? bias_of(*bias, out.shape(1)) : nullptr, activation_of(activation), field_of(out), twin_of(slope, out)};
}

void bind_analyze(nb::capsule tables, Grid<const float> x, Input gate, Output gated, Grid<float> spectrum,
                  int threads) {
  const Basis& basis = tables_in(tables).basis(false, false);
  require_pair(x, basis.points(), spectrum, basis.spectrum_floats());
  const nb::gil_scoped_release unlocked;
  analyze(basis, x.shape(0) * x.shape(1), gated_of(x, gate, gated), spectrum.data(), threads);
}

void bind_synthesize(nb::capsule tables, Grid<const float> spectrum, Tensor<float, 2> workspace, Input x,
                     std::optional<Matrix> weight, Bias bias, int activation, Grid<float> out, Output slope,
                     int threads) {
  const Basis& basis = tables_in(tables).basis(true, false);
  require_pair(out, basis.points(), spectrum, basis.spectrum_floats());
  const Index samples = out.shape(0), pitch = workspace.shape(1);
  require(Index(workspace.shape(0)) == samples * basis.outer.rows() * basis.inner.rows() &&
                                      pitch >= Index(out.shape(1)) * basis.columns && pitch % widest_lanes == 0,
          "the workspace is too small");
  const nb::gil_scoped_release unlocked;
  synthesize(basis, samples, spectrum.data(), {workspace.data(), pitch}, skip_of(x, weight, out),
             epilogue_of(bias, activation, out, slope), threads);
}

template <class Points, class Moments>
void require_blocks(const Basis& shapes, const Grid<Points>& field, const Grid<Moments>& moments) {
  const Index points = field_of(field).points;
  require_pair(field, points, moments, ceil_div(points, shapes.size) * shapes.columns);
}

void bind_compress(nb::capsule tables, Grid<const float> x, Input gate, Output gated, Grid<float> moments,
                   int threads) {
  const Basis& shapes = tables_in(tables).basis(false, true);
  require_blocks(shapes, x, moments);
  const nb::gil_scoped_release unlocked;
  compress(shapes, x.shape(0) * x.shape(1), field_of(x).points, gated_of(x, gate, gated), moments.data(), threads);
}

void bind_expand(nb::capsule tables, Grid<const float> moments, Input x, std::optional<Matrix> weight, Bias bias,
                 int activation, Grid<float> out, Output slope, int threads) {
  const Basis& shapes = tables_in(tables).basis(true, true);
  require_blocks(shapes, out, moments);
  const nb::gil_scoped_release unlocked;
  expand(shapes, out.shape(0), moments.data(), skip_of(x, weight, out), epilogue_of(bias, activation, out, slope),
         threads);
}

void bind_multiply_lines(Grid<const float> in, Table table, Grid<float> out, int threads) {
  const Index terms = field_of(in).points, columns = field_of(out).points;
  require_pair(in, table.shape(0), out, columns);
  require(Index(table.shape(1)) >= round_up(columns, widest_lanes), "the table is not padded");
  multiply_lines(in.shape(0) * in.shape(1), {in.data(), terms}, {table.data(), Index(table.shape(1))},
                 {out.data(), columns}, threads);
}

void bind_mix(Grid<const float> a, bool a_adjoint, Grid<const float> b, bool b_adjoint, Grid<float> out, int threads) {
  const Index floats = field_of(out).points;
  require(floats % 2 == 0 && field_of(a).points == floats && field_of(b).points == floats &&
              a.shape(!a_adjoint) == b.shape(b_adjoint) && out.shape(0) == a.shape(a_adjoint) &&
              out.shape(1) == b.shape(!b_adjoint),
          "the spectra do not fit together");
  mix({a.data(), Index(a.shape(0)), Index(a.shape(1)), a_adjoint},
      {b.data(), Index(b.shape(0)), Index(b.shape(1)), b_adjoint}, floats, out.data(), threads);
}

const Bindings bindings{[](nb::module_& module) {
  module.def("tables", &bind_tables);
  module.def("analyze", &bind_analyze);
  module.def("synthesize", &bind_synthesize);
  module.def("compress", &bind_compress);
  module.def("expand", &bind_expand);
  module.def("multiply_lines", &bind_multiply_lines, WithoutGil());
  module.def("mix", &bind_mix, WithoutGil());
}};

}  // namespace
}  // namespace picp::python
