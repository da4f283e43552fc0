// Tables as a banded matrix.
#pragma once

#include "banded.h"
#include "python/binding.h"

namespace picp::python {

using Columns = Tensor<const std::int32_t, 2>;

inline banded::Matrix matrix_of(const Columns& columns, const Tensor<const float, 2>& weights, Index rows,
                                Index width) {
  require(Index(columns.shape(1)) == rows && columns.shape(0) > 0 && weights.shape(0) == columns.shape(0) &&
              weights.shape(1) == columns.shape(1),
          "banded: the tables do not fit");
  const banded::Matrix matrix{rows, width, Index(columns.shape(0)), columns.data(), weights.data()};
  require(banded::columns_fit(matrix), "banded: a column lies outside the axis");
  return matrix;
}

}  // namespace picp::python
