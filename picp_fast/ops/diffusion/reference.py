"""The diffusion residual in plain PyTorch: the specification of the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from picp_fast.ops import dispatch
from picp_fast.ops.diffusion.stencil import Axis, Weights, unflatten


def residual(
    u: Tensor, k: Tensor, source: Tensor | float, stencil: Sequence[float], harmonic: bool
) -> Tensor:
    total, mismatch = (
        source if isinstance(source, Tensor) else torch.full_like(u, source),
        torch.zeros_like(u),
    )
    for dim, axis in enumerate(unflatten(stencil), start=2 - u.ndim):
        (u0, u1), (k0, k1) = _sides(u, dim), _sides(k, dim)
        closed = torch.zeros_like(u.narrow(dim, 0, 1))  # the boundary's flux is in the weights
        before, after = _sides(torch.cat([closed, face_mean(k0, k1, harmonic) * (u1 - u0), closed], dim), dim)
        inflow = after - before

        scale, conductance, ghost, supply = _weights(axis, dim, u)
        term = scale * inflow + conductance * k * (ghost - u) + supply
        total, mismatch = total + term, mismatch + torch.where(scale == 0, term, 0)
    return torch.where(pinned(stencil, u), mismatch, total)


def face_mean(k0: Tensor, k1: Tensor, harmonic: bool) -> Tensor:
    # Not 2 k0 k1 / (k0 + k1): permeabilities in m² are small enough for the product to underflow.
    return 2 * k0 * (k1 / (k0 + k1)) if harmonic else (k0 + k1) / 2


def score(residual: Tensor, u: Tensor, truth: Tensor, weight: float) -> Tensor:
    return (truth - u).abs() / (1 + weight * residual.abs())


def pinned(stencil: Sequence[float], u: Tensor) -> Tensor:
    """A mask, shaped as the grid, of the points whose value is prescribed."""
    mask = u.new_zeros((), dtype=torch.bool)
    for dim, axis in enumerate(unflatten(stencil), start=2 - u.ndim):
        mask = mask | (_weights(axis, dim, u)[0] == 0)
    return mask


def _sides(field: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    faces = field.shape[dim] - 1
    return field.narrow(dim, 0, faces), field.narrow(dim, 1, faces)


def _weights(axis: Axis, dim: int, u: Tensor) -> list[Tensor]:
    """The members of `Weights` at each point of an axis, shaped to broadcast against `u`."""
    points = dispatch.shape_of(u)[dim]
    point = torch.arange(points, device=u.device).view(-1, *[1] * (-1 - dim))
    at_first, at_last = point == 0, point == points - 1
    return [
        u.new_full(point.shape, inner).masked_fill(at_first, first).masked_fill(at_last, last)
        for first, inner, last in zip(axis.first, Weights(axis.scale), axis.last, strict=True)
    ]
