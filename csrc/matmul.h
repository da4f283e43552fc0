// The matrix product that the transforms and the pointwise layers are made of.
#pragma once

#include "index.h"

namespace picp {

class Lookahead;

// A matrix whose rows are contiguous and `pitch` floats apart.
template <class T>
struct Rows {
  T* data;
  Index pitch;

  T* operator[](Index row) const { return data + row * pitch; }
  Rows from(Index row, Index column) const { return {data + row * pitch + column, pitch}; }
  operator Rows<const T>() const { return {data, pitch}; }
};

// A matrix that is read one element at a time, so any strides will do.
struct Strided {
  const float* data;
  Index row_stride, column_stride;

  Strided transposed() const { return {data, column_stride, row_stride}; }
};

enum class Write { assign, add };

// c (m x n) = a (m x k) * b (k x n), or c += that. Each row of b must be readable up to a whole
// number of vectors; what lies past column n does not matter.
void matmul(Index m, Index n, Index k, Strided a, Rows<const float> b, Rows<float> c, Lookahead* = nullptr,
            Write = Write::assign);

// The same, where each element of a is two floats: one for the even columns of b, and one for the odd.
void matmul_by_pairs(Index m, Index n, Index k, Rows<const float> a, Rows<const float> b, Rows<float> c, Lookahead*,
                     Write);

// Two products for the price of one: c = a b, and `images` the same with the odd terms of each sum negated.
void matmul_with_images(Index m, Index n, Index k, Strided a, Rows<const float> b, Rows<float> c, Rows<float> images);

// c = a b in half the operations, where b's rows are even and odd about their middle, in turn.
void symmetric_matmul(Index m, Index n, Index k, Strided a, Rows<const float> b, Rows<float> c, Lookahead*);

// A pitch for scratch rows of `length` floats: an odd number of cache lines, so that a column of
// them spreads over all the cache's sets. Fields often have strides that are powers of two.
constexpr Index scratch_pitch(Index length) { return (ceil_div(length, 16) | 1) * 16; }

}  // namespace picp
