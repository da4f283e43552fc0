// Layers that act on each point's channels alone: the 1x1 convolution and the two-layer head.
#pragma once

#include "layer.h"

namespace picp {

// A layer's weight (outputs, inputs) and bias (outputs), or their gradients.
template <class T>
struct Affine {
  T *weight, *bias;
};

// out = weight x + bias. The bias may be null.
void linear(Index samples, Field<const float> x, Strided weight, const float* bias, Field<float> out, int threads);

// The parameters' gradients for `linear`, given the gradient g of its output.
void linear_gradients(Index samples, Field<const float> g, Field<const float> x, Affine<float> gradients, int threads);

// second(activation(first(x))). The hidden layer exists only tile by tile, in both directions.
struct Mlp {
  Index hidden;
  Affine<const float> first, second;
  Activation activation;
};

// A field that is added to the layers' result, with a factor for each channel. It may be absent.
struct Residual {
  Field<const float> x;
  const float* gate = nullptr;
};

// finish(layers(x) + residual). The second layer's bias is the epilogue's.
void mlp(Index samples, Field<const float> x, Mlp layers, Residual residual, Epilogue finish, int threads);

// The gradients of the residual and its gate. Given the last activation's slope, g is first multiplied by it, and kept
// in `gated`.
void residual_backward(Index samples, Field<const float> g, Field<const float> slope, Residual residual,
                       Field<float> gated, Field<float> x_gradient, float* gate_gradient, int threads);

// x_gradient may be absent.
void mlp_backward(Index samples, Field<const float> g, Field<const float> x, Mlp layers, Field<float> x_gradient,
                  Affine<float> first_gradients, Affine<float> second_gradients, int threads);

}  // namespace picp
