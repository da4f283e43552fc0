#include "elasticity.h"

#include "python/batch.h"

namespace picp::python {
namespace {

// `scalars` lie on the nodes of u or on its elements.
elasticity::Problem<float> problem(const Batch& u, const auto& scalars, const std::vector<float>& couplings) {
  const int d = int(u.ndim()) - 2;
  require((d == 2 || d == 3) && int(u.shape(1)) == d, "elasticity: u is not (batch, dimensions, *grid)");
  require(int(couplings.size()) == d * d << d, "elasticity: the couplings do not fit the grid");
  require(scalars.ndim() == u.ndim() && scalars.shape(0) == u.shape(0) && scalars.shape(1) == 1,
          "elasticity: a scalar field is not (batch, 1, *grid)");
  const bool nodal = scalars.shape(2) == u.shape(2);
  std::array<Index, 3> nodes{};
  for (int axis = 0; axis < d; ++axis) {
    nodes[axis] = u.shape(2 + axis);
    require(nodes[axis] >= 2 && Index(scalars.shape(2 + axis)) == nodes[axis] - !nodal,
            "elasticity: a scalar field is neither on the nodes nor on the elements");
  }
  return {Index(u.shape(0)), d, nodes, couplings.data(), nodal, samples_of(u), {}};
}

void residual(Batch u, Batch modulus, std::optional<Batch> load, const std::vector<float>& couplings, BatchOutput out,
              int threads) {
  auto given = problem(u, modulus, couplings);
  given.modulus = samples_of(modulus);
  require_shape_of(u, out);
  elasticity::Load<float> components;
  if (const auto all = samples_of(u, load); all.data && u.size())
    for (int a = 0; a < given.dimensions; ++a)
      components[a].samples = {all.data + a * (u.size() / u.shape(0) / u.shape(1)), all.stride};
  elasticity::residual(given, components, {out.data()}, threads);
}

void products(Batch u, Batch v, const std::vector<float>& couplings, BatchOutput out, int threads) {
  const auto given = problem(u, out, couplings);
  require(!given.nodal, "elasticity: the products lie on the elements");
  elasticity::products(given, samples_of(u, v), out.data(), threads);
}

Bindings bindings{[](nb::module_& m) {
  using nb::arg;
  m.def("elasticity_residual", &residual, arg(), arg(), arg().none(), arg(), arg(), arg(), WithoutGil());
  m.def("elasticity_products", &products, WithoutGil());
}};

}  // namespace
}  // namespace picp::python
