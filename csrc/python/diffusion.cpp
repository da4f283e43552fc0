#include "diffusion.h"

#include "python/batch.h"

namespace picp::python {
namespace {

diffusion::Problem<float> problem(const Batch& u, const Batch& k, const std::vector<float>& numbers, bool harmonic) {
  int dimensions = int(u.ndim()) - 2;
  require(1 <= dimensions && dimensions <= 3 && u.shape(1) == 1, "diffusion: u is not (batch, 1, *grid)");
  require(int(numbers.size()) == 9 * dimensions, "diffusion: the stencil does not fit the grid");
  stencil::Grid<float> grid{Index(u.shape(0)), dimensions, {}};
  for (int axis = 0; axis < dimensions; ++axis) {
    const float* n = &numbers[9 * axis];
    grid.axes[3 - dimensions + axis] = {
        Index(u.shape(2 + axis)), {n[0], n[1], n[2], n[3]}, {n[4], n[5], n[6], n[7]}, {n[8], 0, 0, 0}};
  }
  return {grid, harmonic, samples_of(u), samples_of(u, k)};
}

bool residual(Batch u, Batch k, std::optional<Batch> source, float uniform_source, std::optional<Batch> truth,
              float weight, const std::vector<float>& stencil, bool harmonic, BatchOutput out, int threads) {
  require_shape_of(u, out);
  return diffusion::residual(problem(u, k, stencil, harmonic), {samples_of(u, source), uniform_source},
                             samples_of(u, truth), {out.data(), nullptr, weight}, threads);
}

void gradients(Batch u, Batch k, Batch cotangent, const std::vector<float>& stencil, bool harmonic,
               BatchOutput u_gradient, std::optional<BatchOutput> k_gradient, int threads) {
  require_shape_of(u, u_gradient);
  if (k_gradient) require_shape_of(u, *k_gradient);
  diffusion::gradients(problem(u, k, stencil, harmonic), samples_of(u, cotangent), u_gradient.data(),
                       data_or_null(k_gradient), threads);
}

Bindings bindings{[](nb::module_& m) {
  using nb::arg;
  m.def("diffusion_residual", &residual, arg(), arg(), arg().none(), arg(), arg().none(), arg(), arg(), arg(), arg(),
        arg(), WithoutGil());
  m.def("diffusion_gradients", &gradients, arg(), arg(), arg(), arg(), arg(), arg(), arg().none(), arg(), WithoutGil());
}};

}  // namespace
}  // namespace picp::python
