#include "steady.h"

#include <cmath>

#include "diffusion.h"
#include "elasticity.h"
#include "parallel.h"

namespace picp::steady {
namespace {

constexpr double operations_per_boundary_point = 16;  // which are scalar, and often miss the cache

// One component of a point on a boundary's layer.
struct Site {
  int component;
  Index row, column;  // on the boundary
  Index point;        // in a scalar field
  Index at, across;   // in a field of all components, and from there to the opposite layer

  auto value(const auto& boundary) const { return boundary.value[component].at(row, column); }
};

void for_each_site(const auto& system, const Face& boundary, int threads, auto body) {
  const Shape n = system.points;
  const Index strides[] = {n[1] * n[2], n[2], 1}, span = (n[boundary.axis] - 1) * strides[boundary.axis];
  const Index rows = n[boundary.rows()], columns = n[boundary.columns()], row_stride = strides[boundary.rows()];
  const Index stride = strides[boundary.columns()], start = boundary.upper ? span : 0,
              across = boundary.upper ? -span : span;
  parallel(threads_for(threads, operations_per_boundary_point * system.channels() * rows * columns),
           [&](Worker worker) {
             const auto [first, last] = worker.share(rows);
             for (int c = 0; c < system.channels(); ++c)
               for (Index row = first; row < last; ++row)
                 for (Index column = 0, point = start + row * row_stride; column < columns; ++column, point += stride)
                   body(Site{c, row, column, point, c * n.count() + point, across});
           });
}

template <class T>
stencil::Weights<double> weights(const Boundary<T>& boundary) {
  const double h = boundary.spacing, value = boundary.value[0].uniform;
  if (boundary.pins()) return {0, 2 / (h * h), value, 0};
  if (boundary.kind == Kind::dirichlet) return {1 / (h * h), 1 / (boundary.gap * (h * h)), value, 0};
  return {1 / (h * boundary.width()), 0, 0, boundary.kind == Kind::neumann ? value / boundary.width() : 0};
}

template <class T>
stencil::Axis<T> axis_between(const Boundary<T>& lower, const Boundary<T>& upper, Index points) {
  auto first = weights(lower), last = weights(upper);
  if (points == 1) {  // one cell between both boundaries, which act in parallel
    const double conductance = first.conductance + last.conductance;
    const double pull = first.conductance * first.ghost + last.conductance * last.ghost;
    first = last = {first.scale, conductance, conductance ? pull / conductance : 0, first.supply + last.supply};
  }
  auto rounded = [](auto w) { return stencil::Weights<T>{T(w.scale), T(w.conductance), T(w.ghost), T(w.supply)}; };
  return {points, rounded(first), rounded(last), {T(1 / (lower.spacing * lower.spacing)), 0, 0, 0}};
}

template <class T>
bool interior(const System<T>& system, Samples<T> u, const Sources<T>& source, Output<T> out, int threads) {
  const int d = system.dimensions;
  if (system.couplings) {
    std::array<Index, 3> nodes{};
    std::copy(system.points.end() - d, system.points.end(), nodes.begin());
    return elasticity::residual<T>({system.batch, d, nodes, system.couplings, system.nodal, u, system.k}, source, out,
                                   threads);
  }
  stencil::Grid<T> grid{system.batch, d, {}};
  for (int a = 0; a < d; ++a)
    grid.axes[3 - d + a] = axis_between(system.faces[2 * a], system.faces[2 * a + 1], system.points[3 - d + a]);
  return diffusion::residual<T>({grid, system.harmonic, u, system.k}, source[0], {}, out, threads);
}

// Calls body(site, conductance) on a boundary that exchanges with its surroundings or with the opposite layer.
template <class T>
void for_each_exchange(const System<T>& system, const Boundary<T>& boundary, int threads, auto body) {
  const T *k = system.k.data, per_width = 1 / boundary.width(), distance = boundary.gap * boundary.spacing;
  const T per_area = 1 / (boundary.spacing * boundary.spacing);
  if (boundary.kind == Kind::robin)
    for_each_site(system, boundary, threads, [=, transfer = boundary.transfer](Site s) {
      const T t = transfer.at(s.row, s.column);
      body(s, per_width * (distance > 0 ? t * (k[s.point] / (k[s.point] + t * distance)) : t));
    });
  if (boundary.kind == Kind::periodic && system.points[boundary.axis] > 1)
    for_each_site(system, boundary, threads, [=, harmonic = system.harmonic](Site s) {
      const T near = k[s.point], far = k[s.point + s.across];
      body(s, per_area * (harmonic ? 2 * near * (far / (near + far)) : (near + far) / 2));
    });
}

template <class T>
void add_boundaries(const System<T>& system, const T* u, Output<T> out, int threads) {
  auto add = [=](Site s, T term) { out.data[s.at] += out.gain ? out.weight * out.gain[s.at] * term : term; };
  for (const Boundary<T>& boundary : system.boundaries()) {
    // Diffusion's kernel knows the values that are uniform.
    const bool varies = boundary.value[0].data;
    const bool pushes = system.couplings ? !std::ranges::all_of(boundary.value, &Values<T>::zero) : varies;
    if (boundary.kind == Kind::neumann && pushes)
      for_each_site(system, boundary, threads,
                    [&, factor = T(1 / boundary.width())](Site s) { add(s, factor * s.value(boundary)); });
    if (boundary.kind == Kind::dirichlet && varies && !boundary.pins())
      for_each_site(system, boundary, threads, [&, conductance = T(weights(boundary).conductance)](Site s) {
        add(s, conductance * system.k.data[s.point] * s.value(boundary));
      });
    for_each_exchange(system, boundary, threads, [&](Site s, T conductance) {
      add(s, conductance * ((boundary.kind == Kind::periodic ? u[s.at + s.across] : s.value(boundary)) - u[s.at]));
    });
  }
  fold(system, out.data, threads);
}

template <class T>
void zero_pinned(const System<T>& system, T* field, int threads) {
  for (const auto& boundary : system.boundaries())
    if (boundary.pins()) for_each_site(system, boundary, threads, [=](Site s) { field[s.at] = 0; });
}

// Completes a `free_residual` at the points that are pinned or have twins.
void pull(const System<float>& system, const float* u, float* r, int threads) {
  auto towards = [&](const Face& boundary, auto target) {
    const float *k = system.k.data, factor = 2 / (boundary.spacing * boundary.spacing);
    for_each_site(system, boundary, threads, [=](Site s) { r[s.at] += factor * (k[s.point] * (target(s) - u[s.at])); });
  };
  for (const auto& boundary : system.boundaries())
    if (boundary.kind == Kind::twin) towards(boundary, [=](Site s) { return u[s.at + s.across]; });
  zero_pinned(system, r, threads);
  for (const auto& boundary : system.boundaries())
    if (boundary.pins()) towards(boundary, [&](Site s) { return s.value(boundary); });
}

}  // namespace

bool residual(const System<float>& system, Samples<float> u, const Sources<float>& source, float* out, int threads) {
  const bool positive = interior(system, u, source, {out}, threads);
  auto in_kernel = [](auto& w) { return (w.kind == Kind::dirichlet || w.kind == Kind::neumann) && !w.value[0].data; };
  if (!system.couplings && std::ranges::all_of(system.boundaries(), in_kernel)) return positive;

  double work = 0;
  for (const auto& boundary : system.boundaries())
    work += operations_per_boundary_point * system.size() / system.points[boundary.axis];
  // Threads share the samples, unless each boundary of one sample can keep more of them busy.
  const int inner = system.batch >= threads_for(threads, work / system.boundaries().size()) ? 1 : threads;
  parallel(threads_for(threads / inner, system.batch * work), [&](Worker worker) {
    const auto [first, last] = worker.share(system.batch);
    for (Index i = first; i < last; ++i) {
      const auto one = system.sample(i);
      add_boundaries<float>(one, u[i], {out + i * one.size()}, inner);
      pull(one, u[i], out + i * one.size(), inner);
    }
  });
  return positive;
}

template <class T>
bool free_residual(const System<T>& system, const T* u, const Sources<T>& source, Output<T> out, int threads) {
  const bool positive = interior(system, {u}, source, out, threads);
  add_boundaries(system, u, out, threads);
  return positive;
}

template <class T>
void fold(const System<T>& system, T* field, int threads) {
  for (const auto& boundary : system.boundaries())
    if (boundary.kind == Kind::twin && !boundary.upper)
      for_each_site(system, boundary, threads,
                    [=](Site s) { field[s.at] = field[s.at + s.across] = (field[s.at] + field[s.at + s.across]) / 2; });
}

// Where pinning boundaries meet, each has the weight 1 / h² that it has in the residual.
template <class T>
void constrain(const System<T>& system, T* u, int threads) {
  fold(system, u, threads);
  zero_pinned(system, u, threads);
  for (const auto& boundary : system.boundaries()) {
    if (!boundary.pins() || std::ranges::all_of(boundary.value, &Values<T>::zero)) continue;
    for_each_site(system, boundary, threads, [&](Site s) {
      double weights = 1;
      for (const Face& other : system.boundaries()) {
        const Index place = other.axis == boundary.rows() ? s.row : s.column;
        if (other.axis != boundary.axis && place == (other.upper ? system.points[other.axis] - 1 : 0) && other.pins())
          weights += std::pow(boundary.spacing / other.spacing, 2);
      }
      u[s.at] += T(s.value(boundary) / weights);
    });
  }
}

// Each row's sum of absolute values, which is its product with a chequerboard of signs.
void interior_bound(const System<float>& system, float* spare, float* bound, int threads) {
  const Shape n = system.points;
  parallel(threads_for(threads, 2.0 * n.count()), [&](Worker worker) {
    const auto [first, last] = worker.share(n.count());
    for (Index i = first, row = first / n[2]; i < last; ++row) {
      const Index parity = row / n[1] + row % n[1] - row * n[2];
      for (const Index end = std::min(last, (row + 1) * n[2]); i < end; ++i) spare[i] = (i + parity) & 1 ? -1 : 1;
    }
  });
  interior<float>(system, {spare}, {}, {bound}, threads);
  for_each_index(n.count(), threads, [=](Index i) { bound[i] = std::abs(bound[i]); });
}

void invert_bound(const System<float>& system, float* bound, int threads) {
  for (const auto& boundary : system.boundaries())
    for_each_exchange(
        system, boundary, threads,
        [=, times = boundary.kind == Kind::periodic ? 2.f : 1.f](Site s, float c) { bound[s.at] += times * c; });
  fold(system, bound, threads);
  for_each_index(system.size(), threads, [=](Index i) { bound[i] = 1 / bound[i]; });
  zero_pinned(system, bound, threads);
}

void volumes(const System<float>& system, float* out, int threads) {
  for_each_index(system.size(), threads, [=](Index i) { out[i] = 1; });
  for (const auto& boundary : system.boundaries())
    if (const float share = boundary.pins() ? 0 : boundary.share(); share != 1)
      for_each_site(system, boundary, threads, [=](Site s) { out[s.at] *= share; });
}

template bool free_residual(const System<float>&, const float*, const Sources<float>&, Output<float>, int);
template bool free_residual(const System<double>&, const double*, const Sources<double>&, Output<double>, int);
template void constrain(const System<float>&, float*, int);
template void constrain(const System<double>&, double*, int);
template void fold(const System<float>&, float*, int);

}  // namespace picp::steady
