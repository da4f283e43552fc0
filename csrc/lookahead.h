// Fetches the memory that a kernel needs next, a little at a time between pieces of arithmetic.
// A kernel that first copies a tile and then multiplies would otherwise wait and compute in turns.
#pragma once

#include <algorithm>

#include "simd.h"

namespace picp {

class Lookahead {
 public:
  // The fetches are to be spread over so many multiply-adds.
  explicit Lookahead(Index products = 1) : products_(float(products)) {}

  // Adds `rows` runs of `length` floats, `pitch` apart. There is room for four such regions.
  void add(const float* data, Index pitch, Index rows, Index length) {
    if (rows <= 0 || length <= 0) return;
    const Index lines = ceil_div(length, line);
    regions_[count_++] = {data, pitch, rows, lines};
    lines_per_product_ += float(rows * lines) / products_;
  }

  // Fetches the share that is due for so many multiply-adds.
  PICP_INLINE void advance(Index products) {
    Index due = Index(float(products) * lines_per_product_) + 1;
    while (due > 0 && count_ > 0) {
      Region& region = regions_[count_ - 1];
      const Index end = std::min(done_ + due, region.lines);
      for (Index at = done_; at < end; ++at) __builtin_prefetch(region.data + at * line, 0, 2);
      due -= end - done_, done_ = end;
      if (end < region.lines) break;
      done_ = 0, region.data += region.pitch;
      if (--region.rows == 0) --count_;
    }
  }

 private:
  static constexpr Index line = 16;  // floats
  struct Region {
    const float* data;
    Index pitch, rows, lines;
  };
  Region regions_[4];
  int count_ = 0;
  Index done_ = 0;  // lines of the current row
  float products_, lines_per_product_ = 0;
};

}  // namespace picp
