// The gradients of a pointwise layer's weight and bias: sums over all points of all samples.
#pragma once

#include <span>
#include <vector>

#include "matmul.h"

namespace picp {

// One thread's part of weight[o, i] = sum of g[o] x[i], and of bias[o] = sum of g[o].
// Tiles are summed in float and added up in double, since a field can have millions of points.
class GradientSum {
 public:
  GradientSum(Index outputs, Index inputs);

  // Each row of g and x must end in zeros up to a whole vector.
  void add(Rows<const float> g, Rows<const float> x, Index length, Lookahead& ahead);

  // Adds up the threads' parts, in order.
  static void total(std::span<const GradientSum> parts, float* weight, float* bias);

 private:
  Index outputs_, inputs_;
  std::vector<double> weight_;  // block by block, as the registers hold it
  std::vector<double> bias_;
};

}  // namespace picp
