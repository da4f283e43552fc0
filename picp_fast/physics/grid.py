"""Where the points of a grid lie."""

import operator
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from picp_fast.physics.fields import finite_number
from picp_fast.physics.solvers import Line

type Layout = Literal["cell", "node", "node-open"]
type Extent = float | Sequence[float]

# A layout is the gap, in spacings, from the lower boundary to the first point and from the last to the upper.
GAPS: dict[Layout, tuple[float, float]] = {"cell": (0.5, 0.5), "node": (0.0, 0.0), "node-open": (0.0, 1.0)}


def checked_layout(layout: Layout) -> Layout:
    if layout not in GAPS:
        raise ValueError(f"unknown layout {layout!r}: expected one of {', '.join(GAPS)}")
    return layout


def checked_extent(extent: Extent) -> Extent:
    if isinstance(extent, Sequence) and not isinstance(extent, str):
        return tuple(map(_checked_length, extent))
    return _checked_length(extent)


def _checked_length(length: object) -> float:
    if (checked := finite_number("extent", length)) <= 0:
        raise ValueError(f"extent must be a positive length, or one for each axis, got {length}")
    return checked


def positions(
    grid: Sequence[int], layout: Layout = "cell", extent: Extent = 1.0
) -> list[NDArray[np.float64]]:
    """For each axis, the coordinates of its points."""
    return [(np.arange(line.points) + line.lower_gap) * line.spacing for line in lines(grid, layout, extent)]


def lines(grid: Sequence[int], layout: Layout, extent: Extent) -> list[Line]:
    grid = [operator.index(points) for points in grid]  # numbers, under torch.compile too
    lengths = [extent] * len(grid) if isinstance(extent, float | int) else extent
    if len(lengths) != len(grid):
        raise ValueError(f"extent has {len(lengths)} length(s), but the grid {tuple(grid)} is {len(grid)}D")
    if layout != "cell" and min(grid) < 2:
        raise ValueError(f"the {layout!r} layout needs at least 2 points on each axis, got {tuple(grid)}")
    lower, upper = GAPS[layout]
    along = [
        Line(points, length / (points - 1 + lower + upper), lower, upper)
        for points, length in zip(grid, lengths, strict=True)
    ]
    if not all(1e-18 < line.spacing < 1e18 for line in along):  # 1/h² must fit float32
        raise ValueError(f"extent={extent} gives a spacing outside 1e-18 to 1e18: choose another unit")
    return along
