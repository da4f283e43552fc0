// The activations, to float32's precision. Each is made from a batch z, and gives its value() and its slope().
// Where z is not finite they agree with torch, so that an overflow does not pass unseen.
#pragma once

#include <cmath>
#include <numbers>

#include "batch.h"
#include "layer.h"

namespace picp {

// 0 where z is finite, and NaN elsewhere.
PICP_INLINE Floats zero_if_finite(Floats z) { return z - z; }

PICP_INLINE Batch sizes_up_to(float limit, const Batch& z) {
  return batch_of([&](int i) PICP_INLINE_LAMBDA { return min(splat(limit), abs(z[i])); });
}

struct Identity {
  Batch z;

  PICP_INLINE Batch value() const { return z; }
  PICP_INLINE Batch slope() const { return polynomial(z, 1.f); }
};

struct Relu {
  Batch z;

  PICP_INLINE Batch value() const {
    return batch_of([&](int i) PICP_INLINE_LAMBDA { return max(Floats{}, z[i]); });
  }
  PICP_INLINE Batch slope() const {
    return batch_of([&](int i) PICP_INLINE_LAMBDA { return z[i] <= 0 ? Floats{} : splat(1.f); });
  }
};

// exp(-rate |z|), and exactly 0 where that would be denormal.
PICP_INLINE Batch decay(const Batch& z, float rate) {
  const float halvings = rate * std::numbers::log2e_v<float>, limit = 125 / halvings;
  const Batch size = sizes_up_to(limit, z);
  const Batch power = exp2(batch_of([&](int i) PICP_INLINE_LAMBDA { return size[i] * -halvings; }));
  return batch_of([&](int i) PICP_INLINE_LAMBDA { return size[i] < limit ? power[i] : Floats{}; });
}

// z σ(z), where σ(|z|) = 1 / (1 + e) and σ(-|z|) = e / (1 + e) with e = exp(-|z|).
struct Silu {
  Batch z, e = decay(z, 1);

  PICP_INLINE Floats sigmoid(int i) const { return (z[i] < 0 ? e[i] : splat(1.f)) / (1.f + e[i]); }
  PICP_INLINE Batch value() const {
    return batch_of([&](int i) PICP_INLINE_LAMBDA { return z[i] * sigmoid(i); });
  }
  PICP_INLINE Batch slope() const {
    return batch_of([&](int i) PICP_INLINE_LAMBDA { return sigmoid(i) + z[i] * e[i] / ((1.f + e[i]) * (1.f + e[i])); });
  }
};

// tanh |z| = (1 - e) / (1 + e) with e = exp(-2 |z|). Near 0 that cancels, and the Taylor series takes over.
struct Tanh {
  Batch z;

  PICP_INLINE Batch value() const {
    const Batch e = decay(z, 2), square = batch_of([&](int i) PICP_INLINE_LAMBDA { return z[i] * z[i]; });
    const Batch series = polynomial(square, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
    return batch_of([&](int i) PICP_INLINE_LAMBDA {
      return square[i] > 0.09f ? flip_signs((1.f - e[i]) / (1.f + e[i]), z[i]) : z[i] * series[i];
    });
  }
  PICP_INLINE Batch slope() const {
    return batch_of([t = value()](int i) PICP_INLINE_LAMBDA { return 1.f - t[i] * t[i]; });
  }
};

#if defined(__AVX512F__)

// A function of |z| that rises to 1/2, as a polynomial on each of 32 pieces. Two vectors hold a coefficient
// for all of them, and one instruction looks it up. AVX2 could look up 8, but early Zen cores do so slowly.
template <int Degree>
class Pieces {
 public:
  // Each piece interpolates f at its Chebyshev points. The last, from `end` on, is constant.
  Pieces(double (*f)(double), double end) : width_(end / (count - 1.5)) {
    for (int piece = 0; piece < count - 1; ++piece) {
      double at[Degree + 1], sums[Degree + 1] = {};
      const double origin = centred ? piece * double(width_) : 0;
      for (int i = 0; i <= Degree; ++i)
        at[i] = (piece + std::cos(std::numbers::pi * (i + 0.5) / (Degree + 1)) / 2) * width_ - origin;
      for (int i = 0; i <= Degree; ++i) {
        double lagrange[Degree + 1] = {f(origin + at[i])};
        for (int j = 0; j <= Degree; ++j)
          for (int n = Degree; j != i && n >= 0; --n)
            lagrange[n] = ((n ? lagrange[n - 1] : 0) - at[j] * lagrange[n]) / (at[i] - at[j]);
        for (int n = 0; n <= Degree; ++n) coefficients_[n][piece] = float(sums[n] += lagrange[n]);
      }
    }
    coefficients_[0][count - 1] = 0.5f;
  }

  PICP_INLINE Batch operator()(const Batch& z) const {
    const Batch size = sizes_up_to((count - 1) * width_, z);
    const Batch piece = batch_of([&](int i) PICP_INLINE_LAMBDA { return size[i] * per_unit_ + rounding_shift; });
    const Batch x = batch_of([&](int i) PICP_INLINE_LAMBDA {
      return centred ? size[i] - (piece[i] - rounding_shift) * width_ : size[i];
    });
    Batch sum;
    unroll<Degree + 1>([&](int step) PICP_INLINE_LAMBDA {
      const Floats low = load(coefficients_[Degree - step]), high = load(coefficients_[Degree - step] + lanes);
      sum = batch_of([&](int i) PICP_INLINE_LAMBDA {
        const Floats coefficient = permute(low, high, Ints(piece[i]));
        return step ? sum[i] * x[i] + coefficient : coefficient;
      });
    });
    return sum;
  }

 private:
  static constexpr int count = 2 * lanes;
  static constexpr bool centred = Degree > 3;  // on each piece: higher powers of |z| itself would cancel
  alignas(Floats) float coefficients_[Degree + 1][count] = {};
  float width_, per_unit_ = 1 / width_;
};

// The exact (erf) GELU, z Φ(z). Both Φ - 1/2 and gelu' - 1/2 are odd.
struct Gelu {
  Batch z;

  static double odd_part(double a) { return std::erf(a / std::numbers::sqrt2) / 2; }
  static double odd_slope(double a) {
    return odd_part(a) + a * std::exp(-a * a / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  }
  static inline const Pieces<3> values{odd_part, 5.2};
  static inline const Pieces<4> slopes{odd_slope, 6};

  PICP_INLINE Batch value() const {
    return batch_of([&, odd = values(z)](int i)
                        PICP_INLINE_LAMBDA { return in_register(0.5f * z[i]) + abs(z[i]) * odd[i]; });
  }
  PICP_INLINE Batch slope() const {
    return batch_of([&, odd = slopes(z)](int i) PICP_INLINE_LAMBDA {
      return flip_signs(odd[i], z[i]) + (0.f * z[i] + 0.5f);  // NaN at ±inf
    });
  }
};

#else

// The exact (erf) GELU, from one exponential and no division. With a = |z| and the normal tail Q(a) = 2^p(a):
//   gelu(z) = max(z, 0) - a Q(a),   gelu'(-a) = Q(a) r(a) = 1 - gelu'(a).
// p and r are minimax fits on [0, 6], weighted by Q. Past 6, Q is under 1e-9.
struct Gelu {
  Batch z, size = sizes_up_to(6, z);
  Batch tail = exp2(polynomial(size, -1.f, -1.15110521f, -0.459208197f, -0.0524961788f, 0.00706342091f,
                               -0.000136937017f, -0.000186179956f, 3.93776281e-5f, -2.83490733e-6f));

  PICP_INLINE Batch value() const {
    return batch_of([&](int i) PICP_INLINE_LAMBDA {
      const Floats positive_part = z[i] - min(z[i], Floats{});  // NaN at -inf
      return positive_part - size[i] * tail[i];
    });
  }
  PICP_INLINE Batch slope() const {
    const Batch r = polynomial(size, 1.f, -0.797884869f, -0.636592717f, -0.109205973f, 0.0196879562f, -0.000586723987f,
                               -0.000714130091f, 0.000175453645f, -1.41677161e-5f);
    return batch_of([&](int i) PICP_INLINE_LAMBDA {
      const Floats left = tail[i] * r[i] + zero_if_finite(z[i]);
      return z[i] < 0 ? left : 1.f - left;
    });
  }
};

#endif

// Calls body<Function>() with the class of an activation, so that the choice is made outside the loops.
template <class Body>
PICP_INLINE void with_activation(Activation activation, Body&& body) {
  switch (activation) {
    case Activation::none:
      return body.template operator()<Identity>();
    case Activation::gelu:
      return body.template operator()<Gelu>();
    case Activation::relu:
      return body.template operator()<Relu>();
    case Activation::silu:
      return body.template operator()<Silu>();
    case Activation::tanh:
      return body.template operator()<Tanh>();
  }
}

}  // namespace picp
