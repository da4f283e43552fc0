// What the bindings share. Tensors arrive as DLPack capsules, so nothing links to libtorch.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <stdexcept>
#include <vector>

#include "index.h"

namespace picp::python {

namespace nb = nanobind;

// nanobind refuses a tensor of another type, rank, layout or device. Sizes are the binding's to check.
template <class T, int Rank>
using Tensor = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
template <class T, int Rank>
using OptionalTensor = std::optional<Tensor<T, Rank>>;

template <class Array>
auto* data_or_null(const std::optional<Array>& tensor) {
  return tensor ? tensor->data() : nullptr;
}

// The Python layer gives the helpful errors. These checks keep a fault there from corrupting memory.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Each binding source defines one of these, to add its functions when the module loads.
struct Bindings {
  using Define = void (*)(nb::module_&);
  explicit Bindings(Define define) { all().push_back(define); }
  static std::vector<Define>& all() {
    static std::vector<Define> definitions;
    return definitions;
  }
};

}  // namespace picp::python
