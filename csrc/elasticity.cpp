// Each lane holds one element. Sums and differences along each axis turn its corners into modes, in which the
// 24 x 24 element matrix has 45 entries. Bit a of a corner's or a mode's number belongs to axis a.
#include "elasticity.h"

namespace picp::elasticity {

using namespace stencil;

namespace {

template <int D>
using Corners = std::array<Floats, 1 << D>;

template <int D>
PICP_INLINE void to_modes(Corners<D>& v) {
  unroll<D>([&](auto axis) PICP_INLINE_LAMBDA {
    unroll<1 << D>([&](auto m) PICP_INLINE_LAMBDA {
      constexpr int bit = 1 << decltype(axis)::value;
      if constexpr (!(m & bit)) {
        const Floats lower = v[m], upper = v[m | bit];
        v[m] = upper + lower, v[m | bit] = upper - lower;
      }
    });
  });
}

// The modes of the force along axis A.
template <int D, int A>
PICP_INLINE Corners<D> force(const std::array<Corners<D>, D>& u, const float* couplings, Floats modulus) {
  Corners<D> f{};
  unroll<(1 << D) - 1>([&](auto i) PICP_INLINE_LAMBDA {
    constexpr int m = i + 1;  // a translation takes no force
    Floats sum = couplings[((A * D + A) << D) + m] * u[A][m];
    unroll<D>([&](auto b) PICP_INLINE_LAMBDA {
      if constexpr ((m >> A ^ m >> b) & 1) sum += couplings[((A * D + b) << D) + m] * u[b][m ^ 1 << A ^ 1 << b];
    });
    f[m] = modulus * sum;
  });
  return f;
}

// Undoes the modes along the first axis that is left. The upper corners' forces wait in `handed` for the next element
// on that axis, and the lower corners' are joined by those that the previous element left there.
template <int D>
PICP_INLINE Corners<D - 1> hand_over(const Corners<D>& f, float* handed, bool first) {
  Corners<D - 1> lower;
  unroll<1 << (D - 1)>([&](auto m) PICP_INLINE_LAMBDA {
    lower[m] = f[2 * m] - f[2 * m + 1] + (first ? Floats{} : load(handed + m * lanes));
    store(handed + m * lanes, f[2 * m] + f[2 * m + 1]);
  });
  return lower;
}

// A layer is the nodes at one index of the first axis, with the elements whose lowest corners they are.
template <int D>
void layer(const Problem& problem, Index field, Index z, float* buffer, float* out) {
  const Index depth = problem.nodes[0], height = D == 3 ? problem.nodes[1] : 1, width = problem.nodes[D - 1];
  const Index points = depth * height * width, pitch = round_up(width, lanes);
  constexpr int rows = 1 << (D - 1);

  for (Index y = 0; y < height; ++y) {
    const bool last_layer = z == depth - 1, last_row = D == 3 && y == height - 1;
    const Index offset = (z * height + y) * width;
    const Index above = last_layer ? 0 : height * width, behind = last_row ? 0 : width;
    const float row_scale = (z == 0 || last_layer ? 2 : 1) * (D == 3 && (y == 0 || last_row) ? 2 : 1);
    const float* u = problem.u.data + field * problem.u.stride + offset;
    const float* modulus = problem.modulus.data + field * problem.modulus.stride;
    Floats previous[D] = {};

    auto corners = [&](auto span, const float* row) PICP_INLINE_LAMBDA {
      Corners<D> v;
      unroll<rows>([&](auto m) PICP_INLINE_LAMBDA {
        const float* from = row + (m & 1 ? above : 0) + (m & 2 ? behind : 0);
        v[m] = span.load(from), v[m + rows] = span.right(from, v[m]);
      });
      return v;
    };
    // Past the far walls there are no elements, which a modulus of zero expresses.
    auto element_modulus = [&](auto span) PICP_INLINE_LAMBDA {
      if (last_layer || last_row) return Floats{};
      const decltype(span) elements{span.x, span.count - span.tail};
      if (!problem.nodal) return elements.load(modulus + (D == 3 ? z * (height - 1) + y : z) * (width - 1));
      Corners<D> v = corners(span, modulus + offset);
      to_modes<D>(v);
      return elements.filled(v[0] * (1.f / (1 << D)), 0);
    };

    for_each_span(Range{0, width}, width, [&](auto span) PICP_INLINE_LAMBDA {
      const Floats e = element_modulus(span);
      std::array<Corners<D>, D> modes;
      unroll<D>([&](auto a) PICP_INLINE_LAMBDA { to_modes<D>(modes[a] = corners(span, u + a * points)); });
      Floats scale = splat(row_scale);  // a node on a wall has half the volume
      if (span.x == 0) scale = lane_numbers() == 0 ? 2 * scale : scale;
      if (span.tail) scale = lane_numbers() == span.count - 1 ? 2 * scale : scale;

      unroll<D>([&](auto a) PICP_INLINE_LAMBDA {
        auto slot = [&](Index row) PICP_INLINE_LAMBDA { return buffer + ((row * pitch + span.x) * D + a * lanes) * rows; };
        const auto face = hand_over<D>(force<D, a>(modes, problem.couplings, e), slot(1 + y), z == 0);
        Corners<1> edge;
        if constexpr (D == 3) edge = hand_over<2>(face, slot(0), y == 0);
        else edge = face;
        const Floats upper = edge[0] + edge[1], node = edge[0] - edge[1] + shift_in(previous[a], upper);
        previous[a] = upper;
        if (!out) return;
        const Index at = a * points + offset;
        const Floats f = problem.load.data ? span.load(problem.load.data + field * problem.load.stride + at) : Floats{};
        span.store(out + field * D * points + at, f - scale * node);
      });
    });
  }
}

template <int D>
void run(const Problem& problem, float* out, int threads) {
  const Index depth = problem.nodes[0], height = D == 3 ? problem.nodes[1] : 1, width = problem.nodes[D - 1];
  parallel(threads_for(threads, double(D << D) * problem.batch * depth * height * width), [&](Worker worker) {
    static thread_local Scratch<float> scratch;
    float* const buffer = scratch.reserve((1 + height) * round_up(width, lanes) * D << (D - 1));
    const auto [first, last] = worker.share(problem.batch * depth);
    // A share that starts within a field repeats the layer below, only for the forces that it hands over.
    for (Index i = first - (first % depth > 0); i < last; ++i)
      layer<D>(problem, i / depth, i % depth, buffer, i < first ? nullptr : out);
  });
}

}  // namespace

void residual(const Problem& problem, float* out, int threads) {
  problem.dimensions == 2 ? run<2>(problem, out, threads) : run<3>(problem, out, threads);
}

}  // namespace picp::elasticity
