"""An approximate inverse for any Jacobian: the exact one, if its coefficients were the same everywhere.

Such an operator only scales each wave. The waves are Fourier's along a periodic axis, and otherwise the
eigenvectors of the second difference under the variable's own boundary conditions. The factors follow from
the Jacobian's response to single points, so nothing need be known about the equation.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from picp_fast.ops import dispatch
from picp_fast.physics.nonlinear.operator import Axis, Linear, Operator, per_sample

_LONGEST_DENSE = 1024  # a longer axis is treated as periodic, which costs a few more iterations
_PROBED_AT = 0.5, 0.3, 0.7  # of each axis


class _Basis(NamedTuple):
    analysis: Tensor  # (points, waves)
    synthesis: Tensor
    cosines: Tensor  # (points, waves) in float64: each wave at its distance from the first point, or last


class Preconditioner:
    """About (shift - J)⁻¹, for the Jacobian J at a state `like` this one, and a shift for each sample."""

    def __init__(
        self, operator: Operator, jacobian: Linear, like: Tensor, shift: Tensor | None = None
    ) -> None:
        self._free, self._grid = operator.free, like.shape[2:]
        self._periods = {
            dim: axis.period or axis.points
            for dim, axis in enumerate(operator.axes[0], start=2)
            if axis.period or axis.points > _LONGEST_DENSE
        }
        self._bases = [
            {
                d: _basis(a, like.dtype, like.device)
                for d, a in enumerate(axes, start=2)
                if d not in self._periods
            }
            for axes in operator.axes
        ]
        # (batch, *waves, equations, variables). A variable's waves mean nothing in another's basis.
        matrices = -torch.stack([self._factors(jacobian, like, v) for v in range(like.shape[1])], -1)
        alike = [[list(a) == list(b) for a in operator.axes] for b in operator.axes]
        matrices = matrices.movedim(1, -2) * torch.tensor(alike, device=matrices.device)
        if shift is not None:
            matrices.diagonal(0, -2, -1).add_(per_sample(shift.to(matrices.device), matrices[..., 0]))
        dtype = like.dtype.to_complex() if self._periods else like.dtype
        self._inverse = _inverse(matrices).movedim((-2, -1), (1, 2)).to(dtype).contiguous().to(like.device)

    def __call__(self, values: Tensor) -> Tensor:
        waves = self._fourier(self._dense(values, "analysis"))
        waves = (
            self._inverse[:, 0] * waves if waves.shape[1] == 1 else (self._inverse * waves[:, None]).sum(2)
        )
        if self._periods:
            waves = torch.fft.irfftn(waves, list(self._periods.values()), list(self._periods))
        for dim, period in self._periods.items():
            if period < self._grid[dim - 2]:  # the last point repeats the first
                waves = torch.cat([waves, waves.narrow(dim, 0, 1)], dim)
        values = self._dense(waves, "synthesis")
        return values if self._free is None else values * self._free

    def _dense(self, values: Tensor, matrix: str) -> Tensor:
        if not self._bases[0]:
            return values
        parts = list(values.split(1, 1))
        for variable, bases in enumerate(self._bases):
            for dim, basis in bases.items():
                parts[variable] = _along(parts[variable], dim, getattr(basis, matrix))
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def _fourier(self, values: Tensor) -> Tensor:
        return (
            torch.fft.rfftn(values, list(self._periods.values()), list(self._periods))
            if self._periods
            else values
        )

    def _factors(self, jacobian: Linear, like: Tensor, variable: int) -> Tensor:
        """What each equation makes of each wave of this variable, in float64: long waves nearly cancel."""
        dims, probe = tuple(range(2, like.ndim)), torch.zeros_like(like)
        stencil = torch.zeros_like(self._one_period(like))
        for share in _PROBED_AT:
            place = [int(share * self._periods.get(dim, like.shape[dim])) for dim in dims]
            probe[:, variable].movedim(0, -1)[tuple(place)] = 1
            stencil += self._one_period(jacobian(probe)).roll([-index for index in place], dims)
            probe.zero_()
        stencil = dispatch.widened(stencil / len(_PROBED_AT))

        # The stencil's sum is unreliable where coefficients vary. The response to a constant takes its place.
        probe[:, variable] = 1
        level = jacobian(probe)
        for dim in self._bases[variable]:
            level = level.narrow(dim, level.shape[dim] // 4, level.shape[dim] - level.shape[dim] // 4 * 2)
        level = dispatch.widened(level.mean(dims, keepdim=True))
        level = level * (
            level.abs() > 4 * torch.finfo(like.dtype).eps * stencil.abs().amax(dims, keepdim=True)
        )

        total = stencil.sum(dims, keepdim=True)
        for dim, basis in self._bases[variable].items():
            stencil = _along(stencil, dim, basis.cosines)
        changes = self._fourier(stencil) - total
        return changes * (changes.abs() > 1e-14 * changes.abs().amax(dims, keepdim=True)) + level

    def _one_period(self, values: Tensor) -> Tensor:
        for dim, period in self._periods.items():
            values = values.narrow(dim, 0, period)
        return values


def _along(values: Tensor, dim: int, matrix: Tensor) -> Tensor:
    if dim == values.ndim - 1:
        return values @ matrix
    return (matrix.T @ values.flatten(dim + 1)).view(values.shape)


def _inverse(matrices: Tensor) -> Tensor:
    """A wave that the operator does not see, such as a constant between Neumann boundaries, is left alone."""
    if matrices.shape[-1] == 1:
        return torch.where(matrices != 0, 1 / matrices, 0)
    inverse, singular = torch.linalg.inv_ex(matrices)
    inverse[singular != 0] = torch.linalg.pinv(matrices[singular != 0].nan_to_num(0, 0, 0))
    return inverse


@lru_cache(maxsize=32)
def _basis(axis: Axis, dtype: torch.dtype, device: torch.device) -> _Basis:
    points = axis.points
    matrix = np.eye(points, k=1) + np.eye(points, k=-1) - 2 * np.eye(points)
    for row, weights in (matrix[0], axis.lower), (matrix[-1, ::-1], axis.upper):
        row[: len(weights or ())] += (weights or ())[:points]
    free = slice(axis.lower is None, points - (axis.upper is None))
    inner = matrix[free, free]
    # Weighted by the points' volumes, the matrix is symmetric.
    roots = np.cumprod(np.r_[1, np.sqrt(np.diag(inner, 1) / np.diag(inner, -1))])[: len(inner), None]
    eigenvalues, vectors = np.linalg.eigh(roots * inner / roots.T)

    analysis, synthesis, angles = (
        np.zeros((points, points)),
        np.zeros((points, points)),
        np.full(points, np.pi),
    )
    analysis[free, free], synthesis[free, free] = roots * vectors, (vectors / roots).T
    angles[free] = 2 * np.arcsin(np.sqrt(np.where(eigenvalues < -1e-12, -eigenvalues / 4, 0).clip(max=1)))
    distances = np.minimum(np.arange(points), points - np.arange(points))
    with torch.inference_mode(False):
        cosines = torch.tensor(np.cos(np.outer(distances, angles)), device=dispatch.float64_device(device))
        forward, back = (torch.tensor(m, dtype=dtype, device=device) for m in (analysis, synthesis))
    return _Basis(forward, back, cosines)
