"""Layers that act on each point's channels alone."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from picp_fast.ops import dispatch, memory
from picp_fast.ops.layer import FusedLayer, Gradients, check_field, check_parameter
from picp_fast.ops.pointwise import reference

# A GPU holds the fused layer's inputs and outputs in registers. Past this width arithmetic dominates anyway.
WIDEST_FUSED = 128


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The 1x1 convolution of x `(batch, inputs, *grid)` with weight `(outputs, inputs)`."""
    _check_layer(weight, bias)
    check_field(x, weight.shape[1])
    return _linear(x, (weight, bias))


def mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """`linear(gelu(linear(x, w1, b1)), w2, b2)`, without storing the hidden layer in either direction."""
    _check_layer(w1, b1)
    _check_layer(w2, b2)
    check_parameter("second weight", w2, len(w2), len(w1))
    check_field(x, w1.shape[1])
    if max(w1.shape[1], len(w2)) > WIDEST_FUSED:
        return linear(functional.gelu(linear(x, w1, b1)), w2, b2)
    return _mlp(x, (w1, b1, w2, b2))


def _check_layer(weight: Tensor, bias: Tensor | None) -> None:
    if weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(f"expected a non-empty weight of shape (outputs, inputs), got {tuple(weight.shape)}")
    check_parameter("bias", bias, len(weight))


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


def _mlp_forward(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, training: bool, backend: str
) -> Tensor:
    out = memory.empty(_output_shape(x, w2), x)
    dispatch.implementation("pointwise", backend, x).mlp(x, w1, b1, w2, b2, out)
    return out


def _mlp_backward(g: Tensor, x: Tensor, *arguments: Any) -> Gradients:
    *parameters, wanted, backend = arguments
    dx = memory.empty(x.shape, x) if wanted[0] else None
    return dx, *dispatch.implementation("pointwise", backend, x).mlp_backward(g, x, *parameters, dx)


_linear = FusedLayer(
    "linear",
    parameters=("Tensor weight", "Tensor? bias"),
    reference=reference.linear,
    forward=_linear_forward,
    fake=lambda x, weight, *_: x.new_empty(_output_shape(x, weight)),
    backward=_linear_backward,
)
_mlp = FusedLayer(
    "mlp",
    parameters=("Tensor w1", "Tensor b1", "Tensor w2", "Tensor b2"),
    reference=reference.mlp,
    forward=_mlp_forward,
    fake=lambda x, w1, b1, w2, *_: x.new_empty(_output_shape(x, w2)),
    backward=_mlp_backward,
)
