"""The spectral convolution as a module."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from picp_fast import ops
from picp_fast._utils.checks import checked_count


class SpectralConv(nn.Module):
    """Multiplies each of a field's lowest Fourier modes by a learned complex matrix, and drops the others.

    Maps `(batch, in_channels, *grid)` to `(batch, out_channels, *grid)`, on any grid with one axis per
    entry of `modes`. An entry m keeps the frequencies -m..m-1, and 0..m-1 on the last axis.

    `weight` is `(in_channels, out_channels, *frequencies, 2)`, in ascending frequency. Its real and imaginary
    parts are a real axis, so that fused optimisers, `.to()`, DDP and safetensors treat it like any other.
    """

    def __init__(self, in_channels: int, out_channels: int, modes: int | Sequence[int]) -> None:
        super().__init__()
        self.in_channels = checked_count("in_channels", in_channels)
        self.out_channels = checked_count("out_channels", out_channels)
        self.modes = checked_modes(modes)
        frequencies = [2 * m for m in self.modes[:-1]] + [self.modes[-1]]
        self.weight = nn.Parameter(torch.empty(self.in_channels, self.out_channels, *frequencies, 2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Li et al.'s initialisation: small, so that a block starts near its 1x1 convolution."""
        nn.init.uniform_(self.weight, 0, 1 / (self.in_channels * self.out_channels))

    def forward(self, x: Tensor, output_shape: Sequence[int] | None = None) -> Tensor:
        """`output_shape` evaluates the result on another grid of the same domain."""
        return ops.spectral_conv(x, self.weight, output_shape=output_shape)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, modes={self.modes}"


def checked_modes(modes: int | Sequence[int]) -> tuple[int, ...]:
    per_axis = tuple(modes) if isinstance(modes, Sequence) else (modes,)
    if not 1 <= len(per_axis) <= 3:
        raise ValueError(f"expected modes for one to three axes, such as (12, 12), got {modes!r}")
    return tuple(checked_count("modes", m) for m in per_axis)
