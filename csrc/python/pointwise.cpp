#include "pointwise.h"

#include "python/field.h"

namespace picp::python {
namespace {

template <class T>
Affine<T> affine_of(const Tensor<T, 2>& weight, const Tensor<T, 1>& bias, Index outputs, Index inputs) {
  require_weight(weight, outputs, inputs);
  return {weight.data(), bias_of(bias, outputs)};
}

using Weight = Tensor<const float, 2>;
using Bias = Tensor<const float, 1>;

Mlp mlp_of(Weight w1, Bias b1, Weight w2, Bias b2, int activation, Index inputs, Index outputs) {
  const Index hidden = b1.size();
  require(hidden > 0, "the hidden layer is empty");
  return {hidden, affine_of(w1, b1, hidden, inputs), affine_of(w2, b2, outputs, hidden), activation_of(activation)};
}

void bind_linear(Grid<const float> x, Matrix weight, std::optional<Bias> bias, Grid<float> out, int threads) {
  const auto from = field_of(x);
  const auto to = field_like(out, x);
  linear(x.shape(0), from, weight_of(weight, to.channels, from.channels), bias ? bias_of(*bias, to.channels) : nullptr,
         to, threads);
}

void bind_linear_gradients(Grid<const float> g, Grid<const float> x, Tensor<float, 2> weight, Tensor<float, 1> bias,
                           int threads) {
  const auto inputs = field_of(x), upstream = field_like(g, x);
  linear_gradients(x.shape(0), upstream, inputs, affine_of(weight, bias, upstream.channels, inputs.channels), threads);
}

void bind_mlp(Grid<const float> x, Weight w1, Bias b1, Weight w2, Bias b2, std::optional<Grid<const float>> residual,
              std::optional<Bias> gate, int hidden, int last, Grid<float> out, std::optional<Grid<float>> slope,
              int threads) {
  const auto from = field_of(x);
  const auto to = field_like(out, x);
  require(residual.has_value() == gate.has_value(), "a residual has a gate");
  mlp(x.shape(0), from, mlp_of(w1, b1, w2, b2, hidden, from.channels, to.channels),
      {twin_of(residual, out), gate ? bias_of(*gate, to.channels) : nullptr},
      {b2.data(), activation_of(last), to, twin_of(slope, out)}, threads);
}

void bind_residual_backward(Grid<const float> g, std::optional<Grid<const float>> slope, Grid<const float> residual,
                            Bias gate, std::optional<Grid<float>> gated, Grid<float> dresidual, Tensor<float, 1> dgate,
                            int threads) {
  const auto upstream = field_of(g);
  require(slope.has_value() == gated.has_value(), "a slope needs a place for its result");
  residual_backward(g.shape(0), upstream, twin_of(slope, g),
                    {twin_of(std::optional(residual), g), bias_of(gate, upstream.channels)}, twin_of(gated, g),
                    twin_of(std::optional(dresidual), g), bias_of(dgate, upstream.channels), threads);
}

void bind_mlp_backward(Grid<const float> g, Grid<const float> x, Weight w1, Bias b1, Weight w2, Bias b2, int hidden,
                       std::optional<Grid<float>> dx, Tensor<float, 2> dw1, Tensor<float, 1> db1, Tensor<float, 2> dw2,
                       Tensor<float, 1> db2, int threads) {
  const auto inputs = field_of(x), upstream = field_like(g, x);
  const Mlp layers = mlp_of(w1, b1, w2, b2, hidden, inputs.channels, upstream.channels);
  mlp_backward(x.shape(0), upstream, inputs, layers, twin_of(dx, x),
               affine_of(dw1, db1, layers.hidden, inputs.channels),
               affine_of(dw2, db2, upstream.channels, layers.hidden), threads);
}

const Bindings bindings{[](nb::module_& module) {
  module.def("linear", &bind_linear, WithoutGil());
  module.def("linear_gradients", &bind_linear_gradients, WithoutGil());
  module.def("mlp", &bind_mlp, WithoutGil());
  module.def("residual_backward", &bind_residual_backward, WithoutGil());
  module.def("mlp_backward", &bind_mlp_backward, WithoutGil());
}};

}  // namespace
}  // namespace picp::python
