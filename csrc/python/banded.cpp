#include "banded.h"

#include <algorithm>

#include "python/binding.h"

namespace picp::python {
namespace {

void multiply(Tensor<const float, 3> x, Tensor<const std::int32_t, 2> columns, Tensor<const float, 2> weights,
              Tensor<float, 3> out, int threads) {
  const banded::Matrix matrix{Index(out.shape(1)), Index(x.shape(1)), Index(columns.shape(0)), columns.data(),
                              weights.data()};
  require(out.shape(0) == x.shape(0) && out.shape(2) == x.shape(2) && columns.shape(1) == out.shape(1) &&
              weights.shape(0) == columns.shape(0) && weights.shape(1) == columns.shape(1),
          "banded: the shapes do not fit");
  require(std::all_of(columns.data(), columns.data() + columns.size(),
                      [&](Index column) { return 0 <= column && column < matrix.width; }),
          "banded: a column lies outside the axis");
  banded::multiply(matrix, x.data(), x.shape(0), x.shape(2), out.data(), threads);
}

Bindings bindings{[](nb::module_& m) { m.def("banded", &multiply, WithoutGil()); }};

}  // namespace
}  // namespace picp::python
