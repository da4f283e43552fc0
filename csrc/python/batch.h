// How the stencils take their tensors.
#pragma once

#include <algorithm>

#include "grid.h"
#include "python/binding.h"

namespace picp::python {

// (batch, channels, *grid), with any batch stride: a channel of a larger tensor, or one sample for all, needs no copy.
template <class T>
using BatchOf = nb::ndarray<const T, nb::device::cpu>;
template <class T>
using BatchOutputOf = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Batch = BatchOf<float>;
using BatchOutput = BatchOutputOf<float>;

void require_shape_of(const auto& u, const auto& tensor) {
  require(std::equal(u.shape_ptr(), u.shape_ptr() + u.ndim(), tensor.shape_ptr(), tensor.shape_ptr() + tensor.ndim()),
          "stencil: the tensors differ in shape");
}

template <class T>
stencil::Samples<T> samples_of(const BatchOf<T>& tensor) {
  Index packed = 1;
  for (auto dim = tensor.ndim() - 1; dim >= 1; packed *= tensor.shape(dim--))
    require(tensor.size() == 0 || tensor.shape(dim) == 1 || tensor.stride(dim) == packed,
            "stencil: a sample is strided");
  return {tensor.data(), tensor.stride(0)};
}

// An optional tensor of the shape of u.
inline stencil::Samples<float> samples_of(const Batch& u, const std::optional<Batch>& tensor) {
  if (!tensor) return {};
  require_shape_of(u, *tensor);
  return samples_of(*tensor);
}

}  // namespace picp::python
