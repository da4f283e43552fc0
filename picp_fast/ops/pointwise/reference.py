"""The pointwise layers in plain PyTorch."""

import torch
from torch import Tensor

from picp_fast.ops import activations


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weights, points = weight.expand(x.shape[0], -1, -1), x.flatten(2)  # einsum would transpose both fields
    y = torch.bmm(weights, points) if bias is None else torch.baddbmm(bias[:, None], weights, points)
    return y.view(x.shape[0], weight.shape[0], *x.shape[2:])


def mlp(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, residual: Tensor | None, gate: Tensor | None,
    hidden: int, last: int,
) -> Tensor:  # fmt: skip
    return add_residual(linear(activations.apply(linear(x, w1, b1), hidden), w2, b2), residual, gate, last)


def add_residual(y: Tensor, residual: Tensor | None, gate: Tensor | None, activation: int) -> Tensor:
    if residual is not None and gate is not None:
        y = y + (gate.view(-1, *[1] * (y.ndim - 2)) * residual).to(y.dtype)
    return activations.apply(y, activation)


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.view(-1, *[1] * (y.ndim - 2))
