"""The pointwise layers on the C++ kernels."""

from torch import Tensor

from picp_fast.ops import memory, native


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    native.call("linear", x, weight, bias, out)


def linear_gradients(g: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    weight, bias = memory.empty((g.shape[1], x.shape[1]), x), memory.empty((g.shape[1],), x)
    native.call("linear_gradients", g, x, weight, bias)
    return weight, bias


def mlp(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, residual: Tensor | None, gate: Tensor | None,
    hidden: int, last: int, out: Tensor, slope: Tensor | None,
) -> None:  # fmt: skip
    native.call("mlp", x, w1, b1, w2, b2, residual, gate, hidden, last, out, slope)


def residual_backward(
    g: Tensor, slope: Tensor | None, residual: Tensor, gate: Tensor, gated: Tensor | None, dresidual: Tensor
) -> Tensor:
    dgate = memory.empty(gate.shape, gate)
    native.call("residual_backward", g, slope, residual, gate, gated, dresidual, dgate)
    return dgate


def mlp_backward(
    g: Tensor, x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, hidden: int, dx: Tensor | None
) -> list[Tensor]:
    gradients = [memory.empty(parameter.shape, parameter) for parameter in (w1, b1, w2, b2)]
    native.call("mlp_backward", g, x, w1, b1, w2, b2, hidden, dx, *gradients)
    return gradients
