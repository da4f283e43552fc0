// A steady equation with all its boundaries. This mirrors picp_fast/physics/solvers/system.py, which gives the meaning
// of each name. A kernel takes the interior, and the boundaries that it does not know are then added on their layers.
#pragma once

#include <algorithm>
#include <span>

#include "grid.h"

namespace picp::steady {

using stencil::Samples, stencil::Output;

// A grid of fewer than three dimensions has leading axes of one point.
struct Shape : std::array<Index, 3> {
  Index count() const { return (*this)[0] * (*this)[1] * (*this)[2]; }
};

// A scalar on a boundary, with strides between samples and along the boundary's two axes. Without data it is `uniform`.
template <class T>
struct Values {
  T uniform = 0;
  const T* data = nullptr;
  std::array<Index, 3> strides{};

  bool zero() const { return !data && uniform == 0; }
  T at(Index row, Index column) const { return data ? data[row * strides[1] + column * strides[2]] : uniform; }
};

enum class Kind { dirichlet, neumann, robin, periodic, twin };

struct Face {
  int axis;  // of the three
  bool upper;
  double gap, spacing;
  Kind kind;

  bool pins() const { return kind == Kind::dirichlet && gap == 0; }
  double share() const { return kind == Kind::dirichlet || kind == Kind::periodic ? 1 : gap + 0.5; }
  double width() const { return share() * spacing; }
  // The two axes along the boundary.
  int rows() const { return axis == 0; }
  int columns() const { return 2 - (axis == 2); }
};

template <class T>
struct Boundary : Face {
  std::array<Values<T>, 3> value;  // for each component
  Values<T> transfer;
};

template <class T>
using Sources = std::array<stencil::Source<T>, 3>;

template <class T>
struct System {
  Index batch;
  int dimensions;
  Shape points;
  std::array<Boundary<T>, 6> faces;  // of which a grid has the first 2 · dimensions
  Samples<T> k;
  bool harmonic;       // diffusion's face mean
  const T* couplings;  // elasticity's element, and null for diffusion
  bool nodal;          // whether k lies on the points, or else on elasticity's elements

  int channels() const { return couplings ? dimensions : 1; }
  Index size() const { return channels() * points.count(); }
  auto boundaries() const { return std::span(faces).first(2 * dimensions); }
  auto boundaries() { return std::span(faces).first(2 * dimensions); }

  System sample(Index index) const {
    System one = *this;
    one.batch = 1, one.k = {k[index]};
    auto select = [=](Values<T>& values) { values.data = Samples<T>{values.data, values.strides[0]}[index]; };
    for (auto& boundary : one.boundaries()) select(boundary.transfer), std::ranges::for_each(boundary.value, select);
    return one;
  }

  System homogeneous() const {
    System zeroed = *this;
    for (auto& boundary : zeroed.boundaries()) boundary.value = {};
    return zeroed;
  }

  bool floats() const {
    return std::ranges::none_of(boundaries(),
                                [](auto& w) { return w.kind == Kind::dirichlet || w.kind == Kind::robin; });
  }
};

// The residual of a batch. Returns whether k was positive and finite, as `free_residual` does.
bool residual(const System<float>& system, Samples<float> u, const Sources<float>& source, float* out, int threads);

// The rest take one sample.

// The residual of a u that is constrained. It means nothing at pinned points.
template <class T>
bool free_residual(const System<T>& system, const T* u, const Sources<T>& source, Output<T> out, int threads);

template <class T>
void constrain(const System<T>& system, T* u, int threads);

template <class T>
void fold(const System<T>& system, T* field, int threads);

// Diffusion's bound of the interior, with `spare` as scratch.
void interior_bound(const System<float>& system, float* spare, float* bound, int threads);

// Adds the boundaries to a bound of the interior, and inverts it. A pinned point gets zero, and so never moves.
void invert_bound(const System<float>& system, float* bound, int threads);

// Each component's volumes.
void volumes(const System<float>& system, float* out, int threads);

// A whole field as the source of each component.
template <class T>
Sources<T> as_source(const System<T>& system, const T* field) {
  Sources<T> source;
  for (int c = 0; c < system.channels(); ++c) source[c].samples.data = field + c * system.points.count();
  return source;
}

}  // namespace picp::steady
