#include "../histogram.h"

#include <algorithm>
#include <bit>

#include "python/binding.h"

namespace picp::python {
namespace {

template <class T>
void add(Tensor<const T, 2> x, Tensor<const Index, 1> lows, Tensor<const Index, 1> groups, int shift,
         Tensor<Index, 2> counts, int threads) {
  const Index rows = x.shape(0), group_count = counts.shape(0), bins = counts.shape(1);
  require(Index(lows.size()) == rows && Index(groups.size()) == rows, "each row needs a low and a group");
  require(group_count > 0 && bins <= 1 << 30 && std::has_single_bit(std::size_t(bins)),
          "counts must be (groups, a power of two)");
  require(0 <= shift && shift < int(8 * sizeof(T)), "the shift must be less than a key's width");
  require(std::all_of(groups.data(), groups.data() + rows, [&](Index g) { return 0 <= g && g < group_count; }),
          "each group must be a row of counts");
  histogram(x.data(), rows, x.shape(1), lows.data(), groups.data(), shift, counts.data(), group_count, bins, threads);
}

Bindings bindings{[](nb::module_& m) {
  m.def("histogram_float", &add<float>, WithoutGil());
  m.def("histogram_double", &add<double>, WithoutGil());
}};

}  // namespace
}  // namespace picp::python
