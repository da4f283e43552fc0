"""What a rewritten graph calls. The report shows the names of those that run on our kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from picp_fast import ops
from picp_fast.adapters import unfused
from picp_fast.ops import activations
from picp_fast.ops.spectral import finishing, mixing, transforms


def spectral(
    x: Tensor, matrices: Tensor, frequencies: Any, output_shape: Sequence[int], bias: Tensor | None,
    weight: Tensor | None = None, activation: activations.Name | None = None,
) -> Tensor:  # fmt: skip
    """A spectral layer of a known layout, with a 1x1 convolution beside it and an activation after both."""
    skip, bias = weight if weight is None else weight.flatten(1), bias if bias is None else bias.flatten()
    return ops.spectral_conv(
        x, matrices, skip, bias, activation=activation, output_shape=output_shape, frequencies=frequencies
    )


def analysis(x: Tensor, axes: Sequence[int], grid: Sequence[int], modes: Sequence[int]) -> Tensor:
    """Some modes of a real field, with their parts on a last axis."""
    return transforms.transform(x, axes, grid, modes)


def mix(a: Tensor, b: Tensor, a_order: list[int], b_order: list[int], order: list[int]) -> Tensor:
    """An einsum, whose factors in these orders are as `mixing.mix` takes them."""
    return mixing.mix(a.permute(a_order), b.permute(b_order)).permute(order)


def synthesis(
    spectrum: Tensor, axes: Sequence[int], grid: Sequence[int], modes: Sequence[int], normalized: bool,
    x: Tensor | None = None, weight: Tensor | None = None, bias: Tensor | None = None,
    activation: activations.Name | None = None,
) -> Tensor:  # fmt: skip
    """The real field of some modes. With a 1x1 convolution of x beside it, an activation can follow both."""
    if x is None or weight is None:
        return transforms.transform(spectrum, axes, grid, modes, normalized, adjoint=True)
    return finishing.finish(
        x, (spectrum, weight.flatten(1), bias), modes, normalized, activations.number(activation)
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, channels: int) -> Tensor:
    """A 1x1 convolution or a linear layer. `channels` is their axis."""
    return _moved(ops.linear(_moved(x, channels, 1), weight.flatten(1), bias), 1, channels)


def mlp(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, channels: int, hidden: activations.Name,
    residual: Tensor | None = None, gate: Tensor | None = None, activation: activations.Name | None = None,
) -> Tensor:  # fmt: skip
    """Two such layers around an activation, with a residual beside them and another activation after both."""
    if residual is not None:
        residual, gate = (
            _moved(residual, channels, 1),
            torch.ones_like(b2) if gate is None else gate.flatten(),
        )
    layers = w1.flatten(1), b1, w2.flatten(1), b2
    y = ops.mlp(
        _moved(x, channels, 1), *layers, residual, gate, hidden_activation=hidden, activation=activation
    )
    return _moved(y, 1, channels)


def gelu(x: Tensor) -> Tensor:
    """A GELU that nothing else could take in."""
    return unfused.gelu(x)


def store(module: nn.Module, name: str, weight: Tensor) -> None:
    """Leaves a weight where `weight_norm` would."""
    setattr(module, name, weight)


def as_complex(parts: Tensor, scale: float) -> Tensor:
    return transforms.as_complex(parts if scale == 1 else parts * scale)


def as_real(z: Tensor) -> Tensor:
    return torch.view_as_real(z.resolve_conj())


def parts(z: Tensor) -> list[Tensor]:
    """The real and the imaginary part, copied once for all the kernels that read them."""
    return [part.contiguous() for part in as_real(z).unbind(-1)]


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    return x if source == destination else x.movedim(source, destination)
