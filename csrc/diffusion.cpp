#include "diffusion.h"

#include <atomic>

#include "stencil.h"

namespace picp::diffusion {

using namespace stencil;

namespace {

constexpr double operations_per_point = 4;

template <class V>
struct Point {
  V u, k;
};

// Dividing first keeps the product of two permeabilities in m² from underflowing.
template <bool Harmonic, class V>
PICP_INLINE V face_mean(V k, V other) {
  return Harmonic ? (k + k) * (other / (k + other)) : 0.5f * (k + other);
}

template <bool Harmonic>
PICP_INLINE Floats face_mean_slope(Floats k, Floats other) {
  Floats share = other / (k + other);
  return Harmonic ? (share + share) * share : splat(0.5f);
}

template <bool Harmonic, class V>
PICP_INLINE V flux(Point<V> lower, Point<V> upper) {
  return face_mean<Harmonic>(lower.k, upper.k) * (upper.u - lower.u);
}

template <class V>
PICP_INLINE V boundary_term(const auto& weights, Point<V> p) {
  return weights.conductance * p.k * (weights.ghost - p.u) + weights.supply;
}

// Each face's flux is computed once, by the point below it, and handed to the point above: in a register along
// the row, and in a buffer of one row or one plane along the leading axes.
// A `Bare` call has no field but u and k, and fits in cache. Asking at each vector would slow it by a quarter.
template <int Dimensions, bool Harmonic, bool Bare, class T>
bool residual_share(const Problem<T> problem, const Source<T> source, Samples<T> truth, const Output<T> out,
                    Worker worker) {
  using V = Vector<T>;
  const auto& axes = problem.grid.axes;
  const Index width = axes[2].points, pitch = round_up(std::min(width, strip_width), lanes_of<T>);
  static thread_local Scratch<T> scratch;
  T* const buffer = scratch.reserve(pitch * (Dimensions == 3 ? 1 + axes[1].points : 1));

  const Weights<V> head = weights_from(axes[2], 0), tail = weights_from(axes[2], tail_of<T>(width));
  const Traffic traffic(problem.grid, out.data);
  PositiveCheck<T> check;

  for_each_row<Dimensions>(problem.grid, worker, [&](const auto row) PICP_INLINE_LAMBDA {
    const T *u = row.in(problem.u), *k = row.in(problem.k);
    const T* f = !Bare && source.samples.data ? row.in(source.samples) : nullptr;
    const T* y = !Bare && truth.data ? row.in(truth) : nullptr;
    const Index start = row.sample * problem.grid.points() + row.offset;
    T* const carried[2] = {buffer + (1 + row.at[1]) * pitch, buffer};
    const Weights<T> weights[2] = {row.weights(axes, 0), row.weights(axes, 1)};
    const bool pinned = !row.inner && (weights[0].scale == 0 || weights[1].scale == 0);
    auto point = [&](auto span, Index offset)
                     PICP_INLINE_LAMBDA { return Point<V>{span.load(u + offset), span.load(k + offset)}; };

    // Fluxes that nobody has handed over.
    for_each_leading_axis<Dimensions>([&](int a) PICP_INLINE_LAMBDA {
      if (!row.follows[a])
        for_each_span<T>(row, width, [&](auto span) PICP_INLINE_LAMBDA {
          store(carried[a] + (span.x - row.begin), flux<Harmonic>(point(span, -row.before[a]), point(span, 0)));
        });
    });
    V previous{};
    if (Index x = row.begin; x > 0)
      previous = flux<Harmonic, V>({splat(u[x - 1]), splat(k[x - 1])}, {splat(u[x]), splat(k[x])});

    for_each_span<T>(row, width, [&](auto span) PICP_INLINE_LAMBDA {
      if (!Bare) traffic.prefetch(span.x + row.ahead(), u, k);
      if (f) traffic.prefetch(span.x, f);
      if (y) traffic.prefetch(span.x, y);
      if (!Bare && out.gain) traffic.prefetch(start + span.x, out.gain);
      const Point<V> p = point(span, 0);
      check.add(span.filled(p.k, 1));

      // `total` sums the source and the free axes, `mismatch` the axes that pin the row.
      V total = f ? span.load(f) : splat(source.uniform), mismatch{};
      for_each_leading_axis<Dimensions>([&](int a) PICP_INLINE_LAMBDA {
        T* slot = carried[a] + (span.x - row.begin);
        V upper = flux<Harmonic>(p, point(span, row.after[a]));
        total += weights[a].scale * (upper - load(slot));
        store(slot, upper);
        if (!row.inner) (weights[a].scale == 0 ? mismatch : total) += boundary_term(weights[a], p);
      });

      V upper = flux<Harmonic>(p, {span.right(u, p.u), span.right(k, p.k)});
      V inflow = upper - shift_in(previous, upper), r;
      previous = upper;
      if (span.tail || span.x == 0) {
        const Weights<V>& end = span.tail ? tail : head;
        V term = end.scale * inflow + boundary_term(end, p);
        r = term + (end.scale == 0 ? mismatch : total);
        if (pinned) r = end.scale == 0 ? r : mismatch;
      } else {
        r = pinned ? mismatch : total + axes[2].inner.scale * inflow;
      }
      if (!Bare && out.gain) r = p.u + out.weight * span.load(out.gain + start) * r;
      if constexpr (std::is_same_v<T, float>)
        if (y) r = abs(span.load(y) - p.u) / (1 + out.weight * abs(r));
      Bare ? span.store(out.data + start, r) : traffic.store(span, out.data + start, r);
    });
  });
  return check.passed();
}

// With w = cotangent · scale, a face between points i and j adds k_face (u_j - u_i)(w_i - w_j) to the sum, unless
// another axis pins them. Each point gathers the derivatives of its own faces and boundaries.
template <int Dimensions, bool Harmonic>
void gradients_share(const Problem<float> problem, Samples<float> cotangent, float* u_gradient, float* k_gradient,
                     Worker worker) {
  const auto& axes = problem.grid.axes;
  const Traffic traffic(problem.grid, u_gradient, k_gradient);

  for_each_row<Dimensions>(problem.grid, worker, [&](const auto row) PICP_INLINE_LAMBDA {
    const float *u = row.in(problem.u), *k = row.in(problem.k), *c = row.in(cotangent);
    const Index start = row.sample * problem.grid.points() + row.offset;
    const Weights<float> weights[2] = {row.weights(axes, 0), row.weights(axes, 1)};
    const bool pins[2] = {!row.inner && weights[0].scale == 0, !row.inner && weights[1].scale == 0};

    for_each_span<float>(row, axes[2].points, [&](auto span) PICP_INLINE_LAMBDA {
      traffic.prefetch(span.x + row.ahead(), u, k, c);
      const Point<Floats> p{span.load(u), span.load(k)};
      const Floats own = span.load(c);
      const Weights<Floats> along = weights_from(axes[2], span.x);
      Floats du{}, dk{};
      auto add_face = [&](Point<Floats> other, Floats w_rise) PICP_INLINE_LAMBDA {
        du += face_mean<Harmonic>(p.k, other.k) * w_rise;
        dk -= face_mean_slope<Harmonic>(p.k, other.k) * (other.u - p.u) * w_rise;
      };
      auto add_boundary = [&](const auto& boundary, Floats counted) PICP_INLINE_LAMBDA {
        du -= counted * boundary.conductance * p.k;
        dk += counted * boundary.conductance * (boundary.ghost - p.u);
      };
      auto unless_pinned_end = [&](Floats v) PICP_INLINE_LAMBDA { return along.scale == 0 ? Floats{} : v; };

      for_each_leading_axis<Dimensions>([&](int a) PICP_INLINE_LAMBDA {
        if (pins[a]) add_boundary(weights[a], own);
        if (pins[1 - a]) return;
        if (!row.inner && !pins[a]) add_boundary(weights[a], unless_pinned_end(own));
        auto add_neighbour = [&](Index offset, int step) PICP_INLINE_LAMBDA {
          if (!row.inner && offset == 0) return;
          Floats w_rise = span.load(c + offset) * axes[a].at(row.at[a] + step).scale - own * weights[a].scale;
          add_face({span.load(u + offset), span.load(k + offset)}, unless_pinned_end(w_rise));
        };
        add_neighbour(-row.before[a], -1);
        add_neighbour(row.after[a], 1);
      });

      if (pins[0] || pins[1]) {
        add_boundary(along, own - unless_pinned_end(own));
      } else {
        const Floats w = own * along.scale;
        add_boundary(along, own);
        add_face({span.left(u, p.u), span.left(k, p.k)},
                 span.left(c, own) * weights_from(axes[2], span.x - 1).scale - w);
        add_face({span.right(u, p.u), span.right(k, p.k)},
                 span.right(c, own) * weights_from(axes[2], span.x + 1).scale - w);
      }
      traffic.store(span, u_gradient + start, du);
      if (k_gradient) traffic.store(span, k_gradient + start, dk);
    });
  });
}

// Runs body.operator()<Dimensions, Harmonic>(worker) on as many threads as pay.
template <class Body>
void specialised(const auto& problem, int threads, Body&& body) {
  double points = double(problem.grid.batch) * problem.grid.points();
  if (points == 0) return;
  parallel(threads_for(threads, operations_per_point * points), [&](Worker worker) {
    unroll<3>([&](auto i) {
      if (problem.grid.dimensions != i + 1) return;
      problem.harmonic ? body.template operator()<i + 1, true>(worker) : body.template operator()<i + 1, false>(worker);
    });
  });
}

}  // namespace

template <class T>
bool residual(const Problem<T>& problem, Source<T> source, Samples<T> truth, Output<T> out, int threads) {
  const bool bare = !source.samples.data && !truth.data && !out.gain && !Traffic(problem.grid, out.data).large();
  std::atomic<bool> positive = true;
  specialised(problem, threads, [&]<int Dimensions, bool Harmonic>(Worker worker) {
    constexpr bool common = Harmonic && std::is_same_v<T, float>;  // and so worth compiling twice
    const auto share =
        bare ? residual_share<Dimensions, Harmonic, common, T> : residual_share<Dimensions, Harmonic, false, T>;
    if (!share(problem, source, truth, out, worker)) positive = false;
  });
  return positive;
}

template bool residual(const Problem<float>&, Source<float>, Samples<float>, Output<float>, int);
template bool residual(const Problem<double>&, Source<double>, Samples<double>, Output<double>, int);

void gradients(const Problem<float>& problem, Samples<float> cotangent, float* u_gradient, float* k_gradient,
               int threads) {
  specialised(problem, threads, [&]<int Dimensions, bool Harmonic>(Worker worker) {
    gradients_share<Dimensions, Harmonic>(problem, cotangent, u_gradient, k_gradient, worker);
  });
}

}  // namespace picp::diffusion
