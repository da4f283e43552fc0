"""The transforms on four axes or more, around kernels that take three.

The kernels see the first axis as further channels. It is transformed apart, on the small spectrum.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from picp_fast.ops import constants, memory
from picp_fast.ops.spectral import fft
from picp_fast.ops.spectral.basis import Basis, Transforms

KERNEL_AXES = 3


def inner_basis(basis: Basis) -> Basis:
    return Basis(basis.grid[1:], basis.frequencies[1:], basis.normalized)


@dataclass(frozen=True)
class OuterAxis:
    """Transforms with one more axis than `inner` takes."""

    inner: Transforms

    def analyze(
        self, x: Tensor, basis: Basis, gate: Tensor | None, gated: Tensor | None, spectrum: Tensor
    ) -> None:
        partial = _partial(spectrum, basis)
        gate, gated = (t if t is None else t.flatten(1, 2) for t in (gate, gated))
        self.inner.analyze(x.flatten(1, 2), inner_basis(basis), gate, gated, partial.flatten(1, 2))
        torch.bmm(_waves(basis, spectrum), _matrices(partial), out=_matrices(spectrum))

    def synthesize(
        self, spectrum: Tensor, basis: Basis, x: Tensor | None, skip: Tensor | None, bias: Tensor | None,
        activation: int, out: Tensor, slope: Tensor | None,
    ) -> None:  # fmt: skip
        partial, bare = _partial(spectrum, basis), x is None and bias is None and not activation
        torch.bmm(_waves(basis, spectrum).mH, _matrices(spectrum), out=_matrices(partial))
        z = out if bare else memory.empty(out.shape, spectrum)
        self.inner.synthesize(
            partial.flatten(1, 2), inner_basis(basis), None, None, None, 0, z.flatten(1, 2), None
        )
        if not bare:
            fft.finish_block(z, x, skip, bias, activation, out, slope)


def _partial(spectrum: Tensor, basis: Basis) -> Tensor:
    """A spectrum whose first axis still has its points."""
    return memory.empty((*spectrum.shape[:2], basis.grid[0], *spectrum.shape[3:]), spectrum)


def _matrices(spectrum: Tensor) -> Tensor:
    return torch.view_as_complex(spectrum).flatten(3).flatten(0, 1)


def _waves(basis: Basis, spectrum: Tensor) -> Tensor:
    """The first axis's complex table `(modes, size)`, for each sample and channel."""
    (table,) = constants.tables(_table, basis, spectrum)
    return torch.view_as_complex(table).expand(math.prod(spectrum.shape[:2]), -1, -1)


def _table(basis: Basis, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    cos, sin = basis.waves(0, dtype, device)
    return [torch.stack([cos, -sin], -1) / (basis.grid[0] if basis.normalized else 1)]
