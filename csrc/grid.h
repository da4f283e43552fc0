// The grids, inputs and outputs of the stencils.
#pragma once

#include <array>

#include "index.h"

namespace picp::stencil {

// These two mirror picp_fast/ops/diffusion/stencil.py, which gives their meaning.
template <class T>
struct Weights {
  T scale, conductance, ghost, supply;
};

template <class T>
struct Axis {
  Index points = 1;
  Weights<T> first{1, 0, 0, 0}, last = first, inner = first;

  const Weights<T>& at(Index i) const { return i == 0 ? first : i == points - 1 ? last : inner; }
};

// A grid of fewer than three dimensions has leading axes of one point.
template <class T>
struct Grid {
  Index batch;
  int dimensions;
  std::array<Axis<T>, 3> axes;

  Index points() const { return axes[0].points * axes[1].points * axes[2].points; }
};

// A batch of contiguous samples. With a stride of zero they are one sample.
template <class T>
struct Samples {
  const T* data = nullptr;
  Index stride = 0;

  const T* operator[](Index sample) const { return data ? data + sample * stride : nullptr; }
};

// One component of a source: `samples` if they have data, and otherwise `uniform`.
template <class T>
struct Source {
  Samples<T> samples;
  T uniform = 0;
};

// Where a residual R goes. Given a `gain`, which is laid out like it, `data` gets the relaxed u + weight · gain · R.
template <class T>
struct Output {
  T* data;
  const T* gain = nullptr;
  T weight = 0;
};

}  // namespace picp::stencil
