// Tensors as the fields and parameters of a layer.
#pragma once

#include "layer.h"
#include "python/binding.h"

namespace picp::python {

// A weight (outputs, inputs) with any strides, so that a transpose costs nothing.
using Matrix = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;

// (samples, channels, *grid), contiguous.
template <class T>
using Grid = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

template <class T>
Field<T> field_of(const Grid<T>& tensor) {
  require(tensor.ndim() >= 2 && tensor.size() > 0, "a field is (samples, channels, *grid), and not empty");
  return {tensor.data(), Index(tensor.shape(1)), Index(tensor.size() / (tensor.shape(0) * tensor.shape(1)))};
}

// A field with the samples and points of `other`.
template <class T, class Other>
Field<T> field_like(const Grid<T>& tensor, const Grid<Other>& other) {
  const Field<T> field = field_of(tensor);
  require(field.points == field_of(other).points && tensor.shape(0) == other.shape(0),
          "the fields differ in samples or points");
  return field;
}

// An optional field with the whole shape of `other`.
template <class T, class Other>
Field<T> twin_of(const std::optional<Grid<T>>& tensor, const Grid<Other>& other) {
  if (!tensor) return {};
  require(tensor->size() == other.size(), "the fields differ in size");
  return field_like(*tensor, other);
}

inline Activation activation_of(int number) {
  require(0 <= number && number <= int(Activation::tanh), "there is no such activation");
  return Activation(number);
}

template <class Weight>
void require_weight(const Weight& weight, Index outputs, Index inputs) {
  require(Index(weight.shape(0)) == outputs && Index(weight.shape(1)) == inputs, "a weight has the wrong shape");
}

inline Strided weight_of(const Matrix& weight, Index outputs, Index inputs) {
  require_weight(weight, outputs, inputs);
  return {weight.data(), weight.stride(0), weight.stride(1)};
}

template <class T>
T* bias_of(const Tensor<T, 1>& bias, Index outputs) {
  require(Index(bias.size()) == outputs, "a bias has the wrong size");
  return bias.data();
}

}  // namespace picp::python
