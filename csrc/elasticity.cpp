// Each lane holds one element. Sums and differences along each axis turn its corners into modes, in which the
// 24 x 24 element matrix has 45 entries. Bit a of a corner's or a mode's number belongs to axis a.
#include "elasticity.h"

#include <atomic>
#include <cmath>

#include "stencil.h"

namespace picp::elasticity {

using namespace stencil;

namespace {

template <int D, class V>
using Corners = std::array<V, 1 << D>;

template <int D>
PICP_INLINE void to_modes(auto& v) {
  unroll<D>([&](auto axis) PICP_INLINE_LAMBDA {
    unroll<1 << D>([&](auto m) PICP_INLINE_LAMBDA {
      constexpr int bit = 1 << decltype(axis)::value;
      if constexpr (!(m & bit)) {
        const auto lower = v[m], upper = v[m | bit];
        v[m] = upper + lower, v[m | bit] = upper - lower;
      }
    });
  });
}

// The modes of the force along axis A.
template <int D, int A, class V>
PICP_INLINE Corners<D, V> force(const auto& u, const auto& couplings, V modulus) {
  Corners<D, V> f{};
  unroll<(1 << D) - 1>([&](auto i) PICP_INLINE_LAMBDA {
    constexpr int m = i + 1;  // a translation takes no force
    V sum = couplings[((A * D + A) << D) + m] * u[A][m];
    unroll<D>([&](auto b) PICP_INLINE_LAMBDA {
      if constexpr ((m >> A ^ m >> b) & 1) sum += couplings[((A * D + b) << D) + m] * u[b][m ^ 1 << A ^ 1 << b];
    });
    f[m] = modulus * sum;
  });
  return f;
}

// Undoes the modes along the first axis that is left. The upper corners' forces wait in `carried` for the next element
// on that axis, and the lower corners' are joined by those that the previous element left there.
template <int D, class T>
PICP_INLINE auto carry_over(const auto& f, T* carried, bool first) {
  Corners<D - 1, Vector<T>> lower;
  unroll<1 << (D - 1)>([&](auto m) PICP_INLINE_LAMBDA {
    lower[m] = f[2 * m] - f[2 * m + 1] + (first ? Vector<T>{} : load(carried + m * lanes_of<T>));
    store(carried + m * lanes_of<T>, f[2 * m] + f[2 * m + 1]);
  });
  return lower;
}

// The modes of the elements whose lowest corners are at `row`. Their other rows lie `above` and `behind`.
template <int D, class T, bool Tail>
PICP_INLINE auto modes_at(Span<T, Tail> span, const T* row, Index above, Index behind) {
  constexpr int rows = 1 << (D - 1);
  Corners<D, Vector<T>> v;
  unroll<rows>([&](auto m) PICP_INLINE_LAMBDA {
    const T* from = row + (m & 1 ? above : 0) + (m & 2 ? behind : 0);
    v[m] = span.load(from), v[m + rows] = span.right(from, v[m]);
  });
  to_modes<D>(v);
  return v;
}

// A layer is the nodes at one index of the first axis, with the elements whose lowest corners they are. This takes
// a `strip` of its rows, and repeats the row before only for the forces that it hands over. With no data in `out`,
// the whole strip is only for those.
template <int D, class T>
bool layer(const Problem<T>& problem, const Load<T>& load, Index sample, Index z, Range strip, T* buffer,
           const Output<T> out) {
  using V = Vector<T>;
  const Index depth = problem.nodes[0], height = D == 3 ? problem.nodes[1] : 1, width = problem.nodes[D - 1];
  const Index points = depth * height * width, pitch = round_up(width, lanes_of<T>);
  const Index first_row = std::max<Index>(strip.begin - 1, 0);
  constexpr int rows = 1 << (D - 1);
  const T *modulus = problem.modulus[sample], *forces[D];
  unroll<D>([&](auto a) { forces[a] = load[a].samples[sample]; });
  PositiveCheck<T> check;

  for (Index y = first_row; y < strip.end; ++y) {
    const bool last_layer = z == depth - 1, last_row = D == 3 && y == height - 1;
    const Index offset = (z * height + y) * width;
    const Index above = last_layer ? 0 : height * width, behind = last_row ? 0 : width;
    const T row_scale = (z == 0 || last_layer ? 2 : 1) * (D == 3 && (y == 0 || last_row) ? 2 : 1);
    const T* u = problem.u[sample] + offset;
    V previous[D] = {};

    // Past the far boundaries there are no elements, which a modulus of zero expresses.
    auto element_modulus = [&](auto span) PICP_INLINE_LAMBDA {
      if (problem.nodal) check.add(span.filled(span.load(modulus + offset), 1));
      if (last_layer || last_row) return V{};
      const decltype(span) elements{span.x, span.count - span.tail};
      if (!problem.nodal) return elements.load(modulus + (D == 3 ? z * (height - 1) + y : z) * (width - 1));
      return elements.filled(modes_at<D>(span, modulus + offset, above, behind)[0] * (T(1) / (1 << D)), 0);
    };

    for_each_span<T>(Range{0, width}, width, [&](auto span) PICP_INLINE_LAMBDA {
      const V e = element_modulus(span);
      std::array<Corners<D, V>, D> modes;
      unroll<D>([&](auto a) PICP_INLINE_LAMBDA { modes[a] = modes_at<D>(span, u + a * points, above, behind); });
      V scale = splat(row_scale);  // a node on a boundary has half the volume
      if (span.x == 0) scale = lane_numbers<T>() == 0 ? 2 * scale : scale;
      if (span.tail) scale = lane_numbers<T>() == span.count - 1 ? 2 * scale : scale;

      unroll<D>([&](auto a) PICP_INLINE_LAMBDA {
        auto slot = [&](Index row)
                        PICP_INLINE_LAMBDA { return buffer + ((row * pitch + span.x) * D + a * lanes_of<T>)*rows; };
        const auto face = carry_over<D>(force<D, a>(modes, problem.couplings, e), slot(1 + y - first_row), z == 0);
        Corners<1, V> edge;
        if constexpr (D == 3)
          edge = carry_over<2>(face, slot(0), y == 0);
        else
          edge = face;
        const V upper = edge[0] + edge[1], node = edge[0] - edge[1] + shift_in(previous[a], upper);
        previous[a] = upper;
        if (!out.data || y < strip.begin) return;
        const Index at = (sample * D + a) * points + offset;
        V r = (forces[a] ? span.load(forces[a] + offset) : splat(load[a].uniform)) - scale * node;
        if (out.gain) r = span.load(u + a * points) + out.weight * span.load(out.gain + at) * r;
        span.store(out.data + at, r);
      });
    });
  }
  return check.passed();
}

template <int D, class T>
bool run(const Problem<T>& problem, const Load<T>& load, Output<T> out, int threads) {
  const Index depth = problem.nodes[0], height = D == 3 ? problem.nodes[1] : 1, width = problem.nodes[D - 1];
  if (problem.batch == 0) return true;
  threads = threads_for(threads, double(D << D) * problem.batch * depth * height * width);
  // Strips keep the carried forces in cache, and make each thread's block about square, so that it repeats the least.
  const Index square = Index(std::sqrt(double(threads) * height / depth / problem.batch));
  const Index strips = std::clamp<Index>(std::max(square, height * width >> 13), 1, ceil_div(height, 4));
  std::atomic<bool> positive = true;
  parallel(threads, [&](Worker worker) {
    static thread_local Scratch<T> scratch;
    T* const buffer = scratch.reserve((2 + ceil_div(height, strips)) * round_up(width, lanes_of<T>) * D << (D - 1));
    const auto [first, last] = worker.share(problem.batch * strips * depth);
    // A share that starts within a strip repeats the layer below.
    for (Index i = first - (first % depth > 0); i < last; ++i) {
      const Index strip = i / depth % strips;
      const Range rows{height * strip / strips, height * (strip + 1) / strips};
      if (!layer<D>(problem, load, i / depth / strips, i % depth, rows, buffer, i < first ? Output<T>{} : out))
        positive = false;
    }
  });
  return positive;
}

template <int D>
void products_of_rows(const Problem<float>& problem, Samples<float> v, float* out, Worker worker) {
  const Index depth = problem.nodes[0], height = D == 3 ? problem.nodes[1] : 1, width = problem.nodes[D - 1];
  const Index points = depth * height * width, rows = height - (D == 3);
  const auto [first, last] = worker.share(problem.batch * (depth - 1) * rows);
  for (Index i = first; i < last; ++i) {
    const Index sample = i / rows / (depth - 1), offset = (i / rows % (depth - 1) * height + i % rows) * width;
    for_each_span<float>(Range{0, width}, width, [&](auto span) PICP_INLINE_LAMBDA {
      auto modes_of = [&](const float* samples, int a) PICP_INLINE_LAMBDA {
        return modes_at<D>(span, samples + a * points + offset, height * width, width);
      };
      std::array<Corners<D, Floats>, D> modes;
      unroll<D>([&](auto a) PICP_INLINE_LAMBDA { modes[a] = modes_of(problem.u[sample], a); });
      Floats total{};
      unroll<D>([&](auto a) PICP_INLINE_LAMBDA {
        const auto f = force<D, a>(modes, problem.couplings, splat(1.f)), other = modes_of(v[sample], a);
        unroll<(1 << D) - 1>([&](auto m) PICP_INLINE_LAMBDA { total += f[m + 1] * other[m + 1]; });
      });
      decltype(span){span.x, span.count - span.tail}.store(out + i * (width - 1), total);
    });
  }
}

}  // namespace

template <class T>
bool residual(const Problem<T>& problem, const Load<T>& load, Output<T> out, int threads) {
  return problem.dimensions == 2 ? run<2>(problem, load, out, threads) : run<3>(problem, load, out, threads);
}

template bool residual(const Problem<float>&, const Load<float>&, Output<float>, int);
template bool residual(const Problem<double>&, const Load<double>&, Output<double>, int);

void products(const Problem<float>& problem, Samples<float> v, float* out, int threads) {
  const auto& nodes = problem.nodes;
  const double points = double(problem.batch) * nodes[0] * nodes[1] * (problem.dimensions == 3 ? nodes[2] : 1);
  parallel(threads_for(threads, (problem.dimensions << problem.dimensions) * points), [&](Worker worker) {
    (problem.dimensions == 2 ? products_of_rows<2> : products_of_rows<3>)(problem, v, out, worker);
  });
}

}  // namespace picp::elasticity
