#include "python/matrix.h"

namespace picp::python {
namespace {

void multiply(Tensor<const float, 3> x, Columns columns, Tensor<const float, 2> weights, float scale,
              Tensor<float, 3> out, int threads) {
  require(out.shape(0) == x.shape(0) && out.shape(2) == x.shape(2), "banded: the shapes do not fit");
  banded::multiply(matrix_of(columns, weights, out.shape(1), x.shape(1)), x.data(), x.shape(0), x.shape(2),
                   {out.data(), scale}, threads);
}

Bindings bindings{[](nb::module_& m) { m.def("banded", &multiply, WithoutGil()); }};

}  // namespace
}  // namespace picp::python
