"""The diffusion residual f + div(k grad u), alone or fused with the conformal score."""

from collections.abc import Sequence

from torch import Tensor

from picp_fast.ops.diffusion import reference
from picp_fast.ops.diffusion.stencil import Axis


def residual(u: Tensor, k: Tensor, source: Tensor | float, axes: Sequence[Axis], harmonic: bool) -> Tensor:
    return reference.residual(u, k, source, axes, harmonic)


def score(
    u: Tensor,
    k: Tensor,
    source: Tensor | float,
    axes: Sequence[Axis],
    harmonic: bool,
    truth: Tensor,
    weight: float,
) -> Tensor:
    return reference.score(residual(u, k, source, axes, harmonic), u, truth, weight)
