"""Layers that act on each point's channels alone."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from picp_fast.ops import activations, dispatch, elementwise, memory
from picp_fast.ops.layer import FusedLayer, Gradients, check_field, check_parameter
from picp_fast.ops.pointwise import reference
from picp_fast.ops.primitive import Bilinear

# A GPU holds the fused layer's inputs and outputs in registers. Past this width arithmetic dominates anyway.
_WIDEST_FUSED = {"triton": 64}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A 1x1 convolution: the same linear map on the channels of each point.

    Args:
        x: `(batch, inputs, *grid)`.
        weight: `(outputs, inputs)`, as in `nn.Linear`.
        bias: `(outputs,)`.
    """
    _, inputs = _checked_layer(weight, bias)
    check_field(x, inputs)
    return _linear(x, (weight, bias))


def mlp(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, residual: Tensor | None = None,
    gate: Tensor | None = None, *, hidden_activation: activations.Name = "gelu",
    activation: activations.Name | None = None, gelu: bool = False,
) -> Tensor:  # fmt: skip
    """Two 1x1 convolutions around an activation. The hidden layer is stored in neither direction.

    The result is `activation(linear(hidden_activation(linear(x, w1, b1)), w2, b2) + gate * residual)`.

        y = pf.ops.mlp(x, first.weight, first.bias, second.weight, second.bias)

    Args:
        x: `(batch, inputs, *grid)`.
        w1: `(hidden, inputs)`.
        b1: `(hidden,)`.
        w2: `(outputs, hidden)`.
        b2: `(outputs,)`.
        residual: shaped like the result. It comes with a `gate`.
        gate: `(outputs,)`, a factor for each channel of the residual.
        hidden_activation: "gelu", "relu", "silu" or "tanh".
        activation: one of those after the sum, or None. It needs a residual.
        gelu: True is short for `activation="gelu"`.
    """
    (hidden, inputs), (outputs, _) = _checked_layer(w1, b1), _checked_layer(w2, b2)
    check_parameter("second weight", w2, outputs, hidden)
    check_field(x, inputs)
    inner, last = activations.number(hidden_activation), activations.number(activation, gelu)
    if not inner:
        raise ValueError("expected a hidden activation: without one, the two layers are one `linear`")
    if (residual is None) != (gate is None) or (last and residual is None):
        raise ValueError("expected a residual and its gate together, and a last activation only with them")
    batch, _, *grid = dispatch.shape_of(x)
    check_parameter("residual", residual, batch, outputs, *grid)
    check_parameter("gate", gate, outputs)
    if max(inputs, outputs) > _WIDEST_FUSED.get(dispatch.choose(x, transformable=True), math.inf):
        y = linear(activations.apply(linear(x, w1, b1), inner), w2, b2)
        return reference.add_residual(y, residual, gate, last)
    return _mlp(x, (w1, b1, w2, b2, residual, gate), inner, last)


def _checked_layer(weight: Tensor, bias: Tensor | None) -> tuple[int, ...]:
    """The numbers of outputs and inputs."""
    shape = dispatch.shape_of(weight)
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"expected a non-empty weight of shape (outputs, inputs), got {tuple(shape)}")
    check_parameter("bias", bias, shape[0])
    return shape


def _output_shape(x: Tensor, weight: Tensor) -> tuple[int, ...]:
    return (x.shape[0], weight.shape[0], *x.shape[2:])


def _linear_forward(x: Tensor, weight: Tensor, bias: Tensor | None, training: bool, backend: str) -> Tensor:
    out = memory.empty(_output_shape(x, weight), x)
    dispatch.implementation("pointwise", backend, x).linear(x, weight, bias, out)
    return out


def _linear_backward(
    g: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, wanted: Sequence[bool], backend: str
) -> Gradients:
    dx = _linear_forward(g, weight.T, None, False, backend) if wanted[0] else None
    kernels = dispatch.implementation("pointwise", backend, x)
    return dx, *(kernels.linear_gradients(g, x) if any(wanted[1:]) else (None, None))


def _mlp_forward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    *parameters, hidden, last, training, backend = arguments
    out = memory.empty(_output_shape(x, parameters[2]), x)
    slope = memory.empty(out.shape, out) if last and training else None
    dispatch.implementation("pointwise", backend, x).mlp(x, *parameters, hidden, last, out, slope)
    return out, slope


def _mlp_fake(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    *parameters, _, last, training, _ = arguments
    out = x.new_empty(_output_shape(x, parameters[2]))
    return out, torch.empty_like(out) if last and training else None


def _mlp_backward(g: Tensor, x: Tensor, *arguments: Any) -> Gradients:
    *layers, residual, gate, slope, hidden, _, wanted, backend = arguments
    kernels = dispatch.implementation("pointwise", backend, x)
    dresidual = dgate = None
    if residual is not None:
        gated = None if slope is None else memory.empty(g.shape, g)
        dresidual = memory.empty(residual.shape, residual)
        dgate = kernels.residual_backward(g, slope, residual, gate, gated, dresidual)
        g = g if gated is None else gated
    dx = memory.empty(x.shape, x) if wanted[0] else None
    return dx, *kernels.mlp_backward(g, x, *layers, hidden, dx), dresidual, dgate


class _Product(Bilinear):
    def run(self, *arguments: Any) -> Tensor:
        x, weight, g, bias, _, backend = arguments
        if g is None:
            return _linear_forward(x, weight, bias, False, backend)
        if x is None:
            return _linear_forward(g, weight.T, None, False, backend)
        gradient: Tensor = dispatch.implementation("pointwise", backend, x).linear_gradients(g, x)[0]
        return gradient


def composed_linear(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """`linear` as a primitive, which has derivatives of any order."""
    return _product(x, weight, None, bias, list(_output_shape(x, weight)), backend)


def _composed_mlp(x: Tensor, *arguments: Any) -> Tensor:
    w1, b1, w2, b2, residual, gate, hidden, last, backend = arguments
    y = elementwise.activate(composed_linear(x, w1, b1, backend), hidden, backend)
    y = reference.add_residual(composed_linear(y, w2, b2, backend), residual, gate, activations.NONE)
    return elementwise.activate(y, last, backend)


_product = _Product("linear_form")
_linear = FusedLayer(
    "linear",
    parameters=("Tensor weight", "Tensor? bias"),
    reference=reference.linear,
    composed=composed_linear,
    forward=_linear_forward,
    fake=lambda x, weight, *_: x.new_empty(_output_shape(x, weight)),
    backward=_linear_backward,
)
_mlp = FusedLayer(
    "mlp.activated",
    parameters=("Tensor w1", "Tensor b1", "Tensor w2", "Tensor b2", "Tensor? residual", "Tensor? gate"),
    options=("int hidden", "int last"),
    saved=1,
    reference=reference.mlp,
    composed=_composed_mlp,
    forward=_mlp_forward,
    fake=_mlp_fake,
    backward=_mlp_backward,
)
