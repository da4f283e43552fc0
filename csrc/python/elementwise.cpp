#include "elementwise.h"

#include "python/field.h"

namespace picp::python {
namespace {

using Values = Grid<const float>;

const float* values_like(const std::optional<Values>& tensor, const Grid<float>& out) {
  require(!tensor || tensor->size() == out.size(), "the tensors differ in size");
  return data_or_null(tensor);
}

void bind_gelu(Values z, std::optional<Values> a, std::optional<Values> b, int order, Grid<float> out, int threads) {
  gelu_derivative(out.size(), values_like(z, out), order, {values_like(a, out), values_like(b, out)}, out.data(),
                  threads);
}

void bind_dropout(Values x, Tensor<const std::int32_t, 1> keys, std::int32_t threshold, float scale, Grid<float> out,
                  int threads) {
  require(keys.size() == 3, "dropout takes three keys");
  const auto key = [&](int i) { return std::uint32_t(keys.data()[i]); };
  dropout(out.size(), values_like(x, out), {key(0), key(1), key(2)}, threshold, scale, out.data(), threads);
}

const Bindings bindings{[](nb::module_& module) {
  module.def("gelu", &bind_gelu, WithoutGil());
  module.def("dropout", &bind_dropout, WithoutGil());
}};

}  // namespace
}  // namespace picp::python
