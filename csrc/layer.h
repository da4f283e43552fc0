// The inputs and outputs of the spectral and pointwise layers.
#pragma once

#include "matmul.h"

namespace picp {

// A run of points of one sample, with all its channels.
struct Tile {
  Index sample, start, length;
};

// A contiguous (samples, channels, points) tensor. Null stands for an absent one.
template <class T>
struct Field {
  T* data = nullptr;
  Index channels = 0, points = 0;

  explicit operator bool() const { return data; }
  Rows<T> operator[](Tile tile) const { return {data + tile.sample * channels * points + tile.start, points}; }
};

// Python passes these as their numbers.
enum class Activation { none, gelu, relu, silu, tanh };

// The last step of a layer: out = activation(sums + bias), with the activation's slope if asked.
struct Epilogue {
  const float* bias = nullptr;
  Activation activation = Activation::none;
  Field<float> out, slope;
};

}  // namespace picp
