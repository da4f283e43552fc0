#include "diffusion.h"

#include "python/binding.h"

namespace picp::python {
namespace {

// (batch, 1, *grid), with any batch stride: a channel of a larger tensor, or one field for all, needs no copy.
using Batch = nb::ndarray<const float, nb::device::cpu>;
using Output = nb::ndarray<float, nb::c_contig, nb::device::cpu>;

template <class Array>
void require_shape_of(const Batch& u, const Array& tensor) {
  require(std::equal(u.shape_ptr(), u.shape_ptr() + u.ndim(), tensor.shape_ptr(), tensor.shape_ptr() + tensor.ndim()),
          "diffusion: the tensors differ in shape");
}

stencil::Fields fields(const Batch& u, const std::optional<Batch>& tensor) {
  if (!tensor) return {};
  require_shape_of(u, *tensor);
  Index packed = 1;
  for (auto dim = u.ndim() - 1; dim >= 2; packed *= u.shape(dim--))
    require(u.size() == 0 || u.shape(dim) == 1 || tensor->stride(dim) == packed, "diffusion: a field is strided");
  return {tensor->data(), tensor->stride(0)};
}

diffusion::Problem problem(const Batch& u, const Batch& k, const std::vector<float>& numbers, bool harmonic) {
  int dimensions = int(u.ndim()) - 2;
  require(1 <= dimensions && dimensions <= 3 && u.shape(1) == 1, "diffusion: u is not (batch, 1, *grid)");
  require(int(numbers.size()) == 9 * dimensions, "diffusion: the stencil does not fit the grid");
  stencil::Grid grid{Index(u.shape(0)), dimensions, {}};
  for (int axis = 0; axis < dimensions; ++axis) {
    const float* n = &numbers[9 * axis];
    grid.axes[3 - dimensions + axis] = {
        Index(u.shape(2 + axis)), {n[0], n[1], n[2], n[3]}, {n[4], n[5], n[6], n[7]}, {n[8], 0, 0, 0}};
  }
  return {grid, harmonic, fields(u, u), fields(u, k)};
}

bool residual(Batch u, Batch k, std::optional<Batch> source, float uniform_source, std::optional<Batch> truth,
              float weight, const std::vector<float>& stencil, bool harmonic, Output out, int threads) {
  require_shape_of(u, out);
  return diffusion::residual(problem(u, k, stencil, harmonic), fields(u, source), uniform_source, fields(u, truth),
                             weight, out.data(), threads);
}

void gradients(Batch u, Batch k, Batch cotangent, const std::vector<float>& stencil, bool harmonic, Output u_gradient,
               std::optional<Output> k_gradient, int threads) {
  require_shape_of(u, u_gradient);
  if (k_gradient) require_shape_of(u, *k_gradient);
  diffusion::gradients(problem(u, k, stencil, harmonic), fields(u, cotangent), u_gradient.data(),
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
