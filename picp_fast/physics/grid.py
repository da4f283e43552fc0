"""Where the points of a grid lie."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from picp_fast.physics.fields import finite_number

Layout: TypeAlias = Literal["cell", "node", "node-open"]
Extent: TypeAlias = float | Sequence[float]

# A layout is the gap, in spacings, from the lower wall to the first point and from the last to the upper.
GAPS: dict[Layout, tuple[float, float]] = {"cell": (0.5, 0.5), "node": (0.0, 0.0), "node-open": (0.0, 1.0)}


class Line(NamedTuple):
    """The points along one axis. Gaps are in spacings."""

    points: int
    spacing: float
    lower_gap: float
    upper_gap: float


def checked_extent(extent: Extent) -> Extent:
    per_axis = isinstance(extent, Sequence) and not isinstance(extent, str)
    lengths = [finite_number("extent", length) for length in (extent if per_axis else [extent])]  # type: ignore[union-attr]
    if not lengths or min(lengths) <= 0:
        raise ValueError(f"extent must be a positive length, or one for each axis, got {extent!r}")
    return tuple(lengths) if per_axis else lengths[0]


def lines(grid: Sequence[int], layout: Layout, extent: Extent) -> list[Line]:
    lengths = [extent] * len(grid) if isinstance(extent, float | int) else extent
    if len(lengths) != len(grid):
        raise ValueError(f"extent has {len(lengths)} length(s), but the grid {tuple(grid)} is {len(grid)}D")
    if layout != "cell" and min(grid) < 2:
        raise ValueError(f"the {layout!r} layout needs at least 2 points on each axis, got {tuple(grid)}")
    lower, upper = GAPS[layout]
    return [
        Line(points, length / (points - 1 + lower + upper), lower, upper)
        for points, length in zip(grid, lengths, strict=True)
    ]
