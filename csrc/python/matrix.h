// Tables as a banded matrix.
#pragma once

#include <algorithm>
#include <span>

#include "banded.h"
#include "python/binding.h"

namespace picp::python {

using Columns = Tensor<const std::int32_t, 2>;

inline banded::Matrix matrix_of(const Columns& columns, const Tensor<const float, 2>& weights, Index rows,
                                Index width) {
  require(Index(columns.shape(1)) == rows && columns.shape(0) > 0 && weights.shape(0) == columns.shape(0) &&
              weights.shape(1) == columns.shape(1),
          "banded: the tables do not fit");
  std::uint32_t largest = 0;  // as which a negative column is too large
  for (const auto column : std::span(columns.data(), columns.size()))
    largest = std::max<std::uint32_t>(largest, column);
  require(largest < std::min<Index>(width, INT32_MAX), "banded: a column lies outside the axis");
  return {rows, width, Index(columns.shape(0)), columns.data(), weights.data()};
}

}  // namespace picp::python
