"""Multigrid's coarse grids, and the maps between grids.

A coarse axis has half as many spacings, rounded up, over the same length. Its points need not be among the
fine ones, so any size coarsens, and each level is the same equation on a uniform grid.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from picp_fast.ops import banded
from picp_fast.physics.solvers.boundaries import Boundary, Kind, Line
from picp_fast.physics.solvers.system import System

Matrices = dict[int, banded.Banded]  # by dim


def coarsened(lines: Sequence[Line], channels: int, unknowns: int) -> list[Sequence[Line]]:
    """The grid and its coarser ones, down to one of at most so many unknowns."""
    grids = [lines]
    while channels * math.prod(line.points for line in grids[-1]) > unknowns:
        grids.append(_coarser(grids[-1]))
    return grids


def _coarser(lines: Sequence[Line]) -> list[Line]:
    """Only the axes of about the least spacing coarsen: a point smoother is blind along the others."""
    halved = []
    for line in lines:
        intervals = -(-line.intervals // 2)
        points = line.points - line.intervals + intervals
        enough = points >= (1 if line.lower_gap else 2)
        half = line._replace(points=points, spacing=line.spacing * line.intervals / intervals)
        halved.append(half if enough else line)
    least = min(line.spacing for line, half in zip(lines, halved, strict=True) if half.points < line.points)
    return [half if line.spacing < 1.42 * least else line for line, half in zip(lines, halved, strict=True)]


class Transfer(NamedTuple):
    """Linear interpolation from the coarse grid, and its adjoint under the points' volumes."""

    up: Matrices
    down: Matrices

    # The last axis is the slowest for a kernel, so it is taken where the field is smallest.
    def prolong(self, field: Tensor) -> Tensor:
        for dim, matrix in reversed(self.up.items()):
            field = banded.multiply(matrix, field, dim)
        return field

    def restrict(self, field: Tensor) -> Tensor:
        for dim, matrix in self.down.items():
            field = banded.multiply(matrix, field, dim)
        return field


def transfer(
    fine: Sequence[Line],
    coarse: Sequence[Line],
    ends: Sequence[tuple[Kind, float]],
    dtype: torch.dtype,
    device: torch.device,
) -> Transfer:
    """`ends` has each boundary's kind and share."""
    result = Transfer({}, {})
    for axis, (line, half) in enumerate(zip(fine, coarse, strict=True)):
        if line.points > half.points:
            matrices = _interpolation(_unit(line), _unit(half), *ends[2 * axis : 2 * axis + 2], dtype, device)
            result.up[2 + axis], result.down[2 + axis] = matrices
    return result


def means(fine: Sequence[Line], coarse: Sequence[Line], dtype: torch.dtype, device: torch.device) -> Matrices:
    """Together, these give a field's mean over each coarse volume."""
    return {
        dim: _overlaps(_unit(line), _unit(half), dtype, device)
        for dim, (line, half) in enumerate(zip(fine, coarse, strict=True), start=2)
        if line.points > half.points
    }


def average(field: Tensor, fine: Sequence[Line], coarse: Sequence[Line], skip: int | None = None) -> Tensor:
    """The field's mean over each coarse volume, along all dims but `skip`."""
    for dim, matrix in means(fine, coarse, field.dtype, field.device).items():
        field = field if dim == skip else banded.multiply(matrix, field, dim)
    return field


def coarse_boundaries(fine: System, lines: Sequence[Line]) -> list[Boundary]:
    return [
        boundary._replace(
            spacing=lines[boundary.dim - 2].spacing,
            transfer=average(boundary.transfer, fine.lines, lines, boundary.dim)
            if isinstance(boundary.transfer, Tensor)
            else boundary.transfer,
        )
        for boundary in fine.boundaries
    ]


def _unit(line: Line) -> Line:
    return line._replace(spacing=1.0)  # the tables do not depend on it


@lru_cache(maxsize=128)
def _interpolation(
    fine: Line,
    coarse: Line,
    lower: tuple[Kind, float],
    upper: tuple[Kind, float],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[banded.Banded, banded.Banded]:
    rows, last = np.arange(fine.points), coarse.points - 1
    place = (rows + fine.lower_gap) * coarse.intervals / fine.intervals - coarse.lower_gap
    left = np.floor(place).astype(int)
    columns, weights = np.stack([left, left + 1]), np.stack([left + 1 - place, place - left])
    # A point beyond a boundary is the wrapped one, or mirrors the last: with its sign turned if Dirichlet.
    for (kind, _), beyond, gap in (
        (lower, columns < 0, fine.lower_gap),
        (upper, columns > last, fine.upper_gap),
    ):
        if kind == "dirichlet" and gap:
            weights[beyond] *= 1 - 1 / gap
    columns = columns % coarse.points if lower[0] == "periodic" else columns.clip(0, last)
    rows = np.broadcast_to(rows, columns.shape)

    def volumes(line: Line) -> NDArray[np.float64]:
        if line.points == 1:
            return np.ones(1)
        return np.r_[lower[1], np.ones(line.points - 2), upper[1]] / line.intervals

    adjoint = weights * volumes(fine)[rows] / volumes(coarse)[columns]
    return (
        banded.from_entries(weights, rows, columns, (fine.points, coarse.points), dtype, device),
        banded.from_entries(adjoint, columns, rows, (coarse.points, fine.points), dtype, device),
    )


@lru_cache(maxsize=128)
def _overlaps(fine: Line, coarse: Line, dtype: torch.dtype, device: torch.device) -> banded.Banded:
    edges, coarse_edges = (
        np.r_[0, (np.arange(line.points - 1) + line.lower_gap + 0.5) / line.intervals, 1]
        for line in (fine, coarse)
    )
    cuts = np.union1d(edges, coarse_edges)
    rows, columns = (np.searchsorted(ends, cuts[:-1], side="right") - 1 for ends in (coarse_edges, edges))
    shares = np.diff(cuts) / np.diff(coarse_edges)[rows]
    return banded.from_entries(shares, rows, columns, (coarse.points, fine.points), dtype, device)
