"""The spectral convolution as a module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from picp_fast import ops
from picp_fast._utils.checks import checked_count
from picp_fast.nn.resampling import checked_shape, resampled
from picp_fast.ops.spectral import MOST_AXES, factorized_conv


class SpectralConv(nn.Module):
    """Multiplies each of a field's lowest Fourier modes by a learned complex matrix, and drops the others.

    Maps `(batch, in_channels, *grid)` to `(batch, out_channels, *grid)`, on a grid of any size.

        layer = pf.SpectralConv(32, 32, modes=(12, 12))
        y = layer(torch.randn(20, 32, 64, 64))

    Args:
        in_channels: channels of the input.
        out_channels: channels of the result.
        modes: an entry for each of the grid's one to four axes. An entry m keeps the frequencies -m..m-1,
            and 0..m-1 on the last axis.
        factorized: makes it the sum of one 1D layer along each axis, with the frequencies 0..m-1 (F-FNO).
            Its weights then grow with the sum of `modes`, and not with their product.

    `weight` is `(in_channels, out_channels, *frequencies, 2)`, in ascending frequency. If factorized, it has
    one axis of frequencies, with each grid axis's in turn. Its real and imaginary parts are a real axis, so
    that fused optimisers, `.to()`, DDP and safetensors treat it like any other.
    """

    factorized = False  # for layers that version 0.1 pickled
    weights_were_loaded = False  # lets `pf.train` tell pretrained weights from random ones

    def __init__(
        self, in_channels: int, out_channels: int, modes: int | Sequence[int], factorized: bool = False
    ) -> None:
        super().__init__()
        self.in_channels = checked_count("in_channels", in_channels)
        self.out_channels = checked_count("out_channels", out_channels)
        self.modes = checked_modes(modes)
        self.factorized = bool(factorized)
        frequencies = [sum(self.modes)] if factorized else [*(2 * m for m in self.modes[:-1]), self.modes[-1]]
        self.weight = nn.Parameter(torch.empty(self.in_channels, self.out_channels, *frequencies, 2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Li et al.'s initialisation: small, so that a block starts near its 1x1 convolution."""
        nn.init.uniform_(self.weight, 0, 1 / (self.in_channels * self.out_channels))

    def forward(self, x: Tensor, output_shape: Sequence[int] | None = None) -> Tensor:
        """`output_shape` evaluates the result on another grid of the same domain."""
        if not self.factorized:
            return ops.spectral_conv(x, self.weight, output_shape=output_shape)
        y = factorized_conv(x, self.weight, modes=self.modes)
        return y if output_shape is None else resampled(y, checked_shape(output_shape, len(self.modes)), True)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if any(key.startswith(prefix) for key in state):
            self.weights_were_loaded = True
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, modes={self.modes}"
            + ", factorized=True" * self.factorized
        )


def checked_modes(modes: int | Sequence[int]) -> tuple[int, ...]:
    """The modes as a tuple with an entry for each axis."""
    per_axis = tuple(modes) if isinstance(modes, Sequence) else (modes,)
    if not 1 <= len(per_axis) <= MOST_AXES:
        raise ValueError(f"expected modes for one to four axes, such as (12, 12), got {modes!r}")
    return tuple(checked_count("modes", m) for m in per_axis)
