#include "../band.h"

#include "python/binding.h"

namespace picp::python {
namespace {

using Input = Tensor<const float, 3>;

template <class... Others>
void require_alike(const Input& first, const Others&... others) {
  for (int axis = 0; axis < 3; ++axis)
    require(((others.shape(axis) == first.shape(axis)) && ...), "the tensors must have one shape");
}

Broadcast broadcast(const Input& values, const Input& to) {
  for (int axis = 0; axis < 3; ++axis)
    require(values.shape(axis) == 1 || values.shape(axis) == to.shape(axis), "each axis must be whole or 1");
  return {values.data(), Index(values.shape(0)), Index(values.shape(1)), Index(values.shape(2))};
}

void write_bounds(Input low, Input high, Input scale, Input q, Tensor<float, 3> lower, Tensor<float, 3> upper,
                  int threads) {
  require_alike(low, high, lower, upper);
  bounds(low.data(), high.data(), broadcast(scale, low), broadcast(q, low), low.shape(0), low.shape(1), low.shape(2),
         lower.data(), upper.data(), threads);
}

void write_sums(Input lower, Input upper, Input prediction, Input truth, OptionalTensor<const bool, 3> mask,
                OptionalTensor<const bool, 1> interior, Tensor<double, 3> sums, int threads) {
  const Index rows = lower.shape(0) * lower.shape(1), points = lower.shape(2);
  require_alike(lower, upper, prediction, truth);
  if (mask) require_alike(lower, *mask);
  require(!interior || Index(interior->size()) == points, "the interior must have one flag for each point");
  require(Index(sums.size()) == rows * band_sum_count, "each row needs room for its sums");
  band_sums(lower.data(), upper.data(), prediction.data(), truth.data(), data_or_null(mask), data_or_null(interior),
            rows, points, sums.data(), threads);
}

Bindings bindings{[](nb::module_& m) {
  m.def("bounds", &write_bounds, WithoutGil());
  m.def("band_sums", &write_sums, WithoutGil());
}};

}  // namespace
}  // namespace picp::python
