// How the stencils take their tensors.
#pragma once

#include "python/binding.h"
#include "stencil.h"

namespace picp::python {

// (batch, channels, *grid), with any batch stride: a channel of a larger tensor, or one field for all, needs no copy.
using Batch = nb::ndarray<const float, nb::device::cpu>;
using BatchOutput = nb::ndarray<float, nb::c_contig, nb::device::cpu>;

template <class Array>
void require_shape_of(const Batch& u, const Array& tensor) {
  require(std::equal(u.shape_ptr(), u.shape_ptr() + u.ndim(), tensor.shape_ptr(), tensor.shape_ptr() + tensor.ndim()),
          "stencil: the tensors differ in shape");
}

inline stencil::Fields fields(const Batch& tensor) {
  Index packed = 1;
  for (auto dim = tensor.ndim() - 1; dim >= 1; packed *= tensor.shape(dim--))
    require(tensor.size() == 0 || tensor.shape(dim) == 1 || tensor.stride(dim) == packed, "stencil: a field is strided");
  return {tensor.data(), tensor.stride(0)};
}

// An optional tensor of the shape of u.
inline stencil::Fields fields(const Batch& u, const std::optional<Batch>& tensor) {
  if (!tensor) return {};
  require_shape_of(u, *tensor);
  return fields(*tensor);
}

}  // namespace picp::python
