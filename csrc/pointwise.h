// Layers that act on each point's channels alone: the 1x1 convolution and the two-layer head.
#pragma once

#include "tile.h"

namespace picp {

// A layer's weight (outputs, inputs) and bias (outputs), or their gradients.
template <class T>
struct Affine {
  T *weight, *bias;
};

// out = weight x + bias. The bias may be null.
void linear(Index samples, Field<const float> x, Strided weight, const float* bias, Field<float> out, int threads);

// The parameters' gradients for `linear`, given the gradient g of its output.
void linear_gradients(Index samples, Field<const float> g, Field<const float> x, Affine<float> gradients,
                      int threads);

// second(gelu(first(x))). The hidden layer exists only tile by tile, in both directions.
struct Mlp {
  Index hidden;
  Affine<const float> first, second;
};

void mlp(Index samples, Field<const float> x, Mlp layers, Field<float> out, int threads);

// x_gradient may be absent.
void mlp_backward(Index samples, Field<const float> g, Field<const float> x, Mlp layers, Field<float> x_gradient,
                  Affine<float> first_gradients, Affine<float> second_gradients, int threads);

}  // namespace picp
