// A steady equation as picp_fast/physics/solvers/cpu.py passes it.
#pragma once

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "python/batch.h"
#include "steady.h"

namespace picp::python {

// A number or a tensor, or one of those for each component.
template <class T>
using Scalar = std::variant<double, BatchOf<T>>;
template <class T>
using Components = std::variant<double, std::vector<Scalar<T>>, BatchOf<T>>;

// dim, end, gap, spacing, kind, value and transfer.
template <class T>
using Boundaries = std::vector<std::tuple<int, int, double, double, std::string_view, Components<T>, Components<T>>>;

// Calls body(component, number, tensor, first element) for each of `count` components, with a null tensor for a number.
template <class T>
void for_each_component(const Components<T>& values, int count, auto body) {
  const auto* list = std::get_if<1>(&values);
  require(!list || int(list->size()) == count, "steady: a vector has the wrong number of components");
  for (int c = 0; c < count; ++c) {
    const double* number = list ? std::get_if<double>(&(*list)[c]) : std::get_if<double>(&values);
    const BatchOf<T>* tensor = list ? std::get_if<1>(&(*list)[c]) : std::get_if<2>(&values);
    require(number || (tensor->ndim() > 2 && int(tensor->shape(1)) == (list ? 1 : count)),
            "steady: a tensor has the wrong number of components");
    body(c, T(number ? *number : 0), tensor, number ? nullptr : tensor->data() + (list ? 0 : c) * tensor->stride(1));
  }
}

// The batch and grid of u, but one point along the dimension `flat`.
void require_grid_of(const auto& u, const auto& tensor, std::size_t flat = 1) {
  bool fits = tensor.ndim() == u.ndim();
  for (std::size_t dim = 0; fits && dim < u.ndim(); ++dim)
    fits = dim == 1 || tensor.shape(dim) == (dim == flat ? 1 : u.shape(dim));
  require(fits, "steady: a tensor is on another grid");
}

template <class T>
steady::Sources<T> sources_of(const BatchOf<T>& u, const Components<T>& values) {
  steady::Sources<T> sources;
  for_each_component<T>(values, int(u.shape(1)), [&](int c, T number, const BatchOf<T>* tensor, const T* data) {
    if (tensor) require_grid_of(u, *tensor);
    sources[c] = {{data, tensor ? samples_of(*tensor).stride : 0}, number};
  });
  return sources;
}

// Elasticity has `couplings`, and diffusion none.
template <class T>
steady::System<T> system_of(const BatchOf<T>& u, const BatchOf<T>& k, const Boundaries<T>& boundaries, bool harmonic,
                            const std::vector<T>& couplings) {
  const int d = int(u.ndim()) - 2;
  const bool elastic = !couplings.empty();
  require(1 + elastic <= d && d <= 3 && int(u.shape(1)) == (elastic ? d : 1) && int(boundaries.size()) == 2 * d &&
              (!elastic || int(couplings.size()) == d * d << d),
          "steady: the equation does not fit u");
  require_grid_of(u, k);
  steady::System<T> system{
      Index(u.shape(0)), d, {{1, 1, 1}}, {}, samples_of(k), harmonic, elastic ? couplings.data() : nullptr, true};

  constexpr std::string_view kinds[] = {"dirichlet", "neumann", "robin", "periodic", "twin"};
  for (int w = 0; w < 2 * d; ++w) {
    const auto& [dim, end, gap, spacing, kind, value, transfer] = boundaries[w];
    const int axis = 3 - d + w / 2;
    require((system.points[axis] = u.shape(2 + w / 2)) > elastic, "steady: an axis has too few points");
    auto& boundary = system.faces[w];
    boundary = {{axis, w % 2 == 1, gap, spacing, steady::Kind(std::ranges::find(kinds, kind) - kinds)}, {}, {}};
    auto read = [&](const Components<T>& given, int count, steady::Values<T>* values) {
      for_each_component<T>(given, count, [&](int c, T number, const BatchOf<T>* tensor, const T* data) {
        values[c] = {number, data};
        if (!tensor) return;
        require_grid_of(u, *tensor, 2 + w / 2);
        auto stride = [&](int along) { return along < 3 - d ? 0 : tensor->stride(along + d - 1); };
        values[c].strides = {tensor->stride(0), stride(boundary.rows()), stride(boundary.columns())};
      });
    };
    read(value, system.channels(), boundary.value.data()), read(transfer, 1, &boundary.transfer);
  }
  return system;
}

}  // namespace picp::python
