#include "elasticity.h"

#include "python/batch.h"

namespace picp::python {
namespace {

void residual(Batch u, Batch modulus, std::optional<Batch> load, const std::vector<float>& couplings, BatchOutput out,
              int threads) {
  const int d = int(u.ndim()) - 2;
  require((d == 2 || d == 3) && int(u.shape(1)) == d, "elasticity: u is not (batch, dimensions, *grid)");
  require(int(couplings.size()) == d * d << d, "elasticity: the couplings do not fit the grid");
  require(modulus.ndim() == u.ndim() && modulus.shape(0) == u.shape(0) && modulus.shape(1) == 1,
          "elasticity: the modulus is not (batch, 1, *grid)");
  require_shape_of(u, out);
  const bool nodal = modulus.shape(2) == u.shape(2);
  std::array<Index, 3> nodes{};
  for (int axis = 0; axis < d; ++axis) {
    nodes[axis] = u.shape(2 + axis);
    require(nodes[axis] >= 2 && Index(modulus.shape(2 + axis)) == nodes[axis] - !nodal,
            "elasticity: the modulus is neither on the nodes nor on the elements");
  }
  elasticity::residual(
      {Index(u.shape(0)), d, nodes, couplings.data(), nodal, fields(u), fields(modulus), fields(u, load)}, out.data(),
      threads);
}

Bindings bindings{[](nb::module_& m) {
  using nb::arg;
  m.def("elasticity_residual", &residual, arg(), arg(), arg().none(), arg(), arg(), arg(), WithoutGil());
}};

}  // namespace
}  // namespace picp::python
