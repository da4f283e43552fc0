#include "../select.h"

#include <algorithm>

#include "python/binding.h"

namespace picp::python {
namespace {

template <class T>
void check(const std::vector<Index>& ranks, Index length, Index slices, const Tensor<T, 2>& out) {
  require(std::ranges::all_of(ranks, [&](Index rank) { return 1 <= rank && rank <= length; }),
          "ranks must lie between 1 and the length");
  require(out.shape(0) == ranks.size() && Index(out.shape(1)) == slices, "out must be (ranks, slices)");
}

template <class T>
void rows(Tensor<const T, 2> x, std::vector<Index> ranks, double margin, Tensor<T, 2> out, int threads) {
  check(ranks, x.shape(1), x.shape(0), out);
  require(margin >= 0, "the margin must not be negative");
  select_rows(x.data(), x.shape(0), x.shape(1), ranks, margin, out.data(), threads);
}

template <class T>
void columns(Tensor<const T, 3> x, std::vector<Index> ranks, Tensor<T, 2> out, int threads) {
  check(ranks, x.shape(1), x.shape(0) * x.shape(2), out);
  require(x.shape(1) <= INT32_MAX, "a column's count must fit a lane");
  select_columns(x.data(), x.shape(0), x.shape(1), x.shape(2), ranks, out.data(), threads);
}

Bindings bindings{[](nb::module_& m) {
  m.def("select_float_rows", &rows<float>, WithoutGil());
  m.def("select_double_rows", &rows<double>, WithoutGil());
  m.def("select_float_columns", &columns<float>, WithoutGil());
  m.def("select_double_columns", &columns<double>, WithoutGil());
}};

}  // namespace
}  // namespace picp::python
