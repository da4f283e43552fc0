"""Which channels and planes of a sample are shown. Each view is a column of the figure."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from picp_fast.plots.domains import Domain, Plane, Points
from picp_fast.plots.sample import Array, checked_index

type Slice = float | tuple[int | str, float]

_AXES = "xyzw"


class View(NamedTuple):
    name: str
    domain: Domain
    channel: int | slice
    cut: tuple[Any, ...] = ()  # indexes the grid


def grid_views(
    grid: Sequence[int], names: dict[int, str], chosen: Slice | None, lengths: Sequence[float]
) -> list[View]:
    """A view for each of the named channels, or three of a single channel in 3D."""
    if len(grid) > len(_AXES):
        raise ValueError(f"expected a grid of at most {len(_AXES)} axes, got {tuple(grid)}")
    positions = [size // 2 for size in grid]
    if chosen is not None:
        normal, index = _axis_and_position(chosen, len(grid))
        positions[normal] = checked_index(f"the slice along {_AXES[normal]}", index, grid[normal])
        cuts = [(channel, normal) for channel in names]
    elif len(grid) == 3 and len(names) == 1:
        cuts = [(channel, normal) for channel in names for normal in (2, 1, 0)]
    else:  # a vector's component is seen in a plane that holds its direction
        cuts = [(channel, 1 if channel == 2 and len(grid) == 3 else 2) for channel in names]
    views = []
    for channel, normal in cuts:
        across, upward, *_ = (axis for axis in range(len(grid)) if axis != normal)
        fixed = {axis: at for axis, at in enumerate(positions) if axis not in (across, upward)}
        name = names[channel] + "".join(f", {_AXES[axis]} index {at}" for axis, at in fixed.items())
        aspect = float(np.clip(lengths[upward] / lengths[across], 1 / 8, 2))
        cut = tuple(fixed.get(axis, slice(None)) for axis in range(len(grid)))
        views.append(View(name, Plane(aspect, (_AXES[across], _AXES[upward])), channel, cut))
    return views


def point_views(
    points: Array, triangles: Array | None, names: dict[int, str], chosen: Slice | None
) -> list[View]:
    """A slice through points in 3D shows those that lie nearest to its plane."""
    if chosen is None:
        return [View(name, Points(points, triangles), channel) for channel, name in names.items()]
    normal, position = _axis_and_position(chosen, len(points))
    distances = np.abs(points[normal] - position)
    one_layer = round(len(distances) ** (2 / 3))
    (near,) = np.nonzero(distances <= np.partition(distances, one_layer - 1)[one_layer - 1])
    domain = Points(np.delete(points[:, near], normal, 0), labels="xyz".replace(_AXES[normal], ""))
    suffix = f", {_AXES[normal]} ≈ {np.median(points[normal, near]):.3g}"
    return [View(name + suffix, domain, channel, (near,)) for channel, name in names.items()]


def _axis_and_position(chosen: Slice, dimensions: int) -> tuple[int, float]:
    match chosen if isinstance(chosen, tuple | list) else (2, chosen):
        case [axis, Real() as position]:
            for number in range(dimensions):
                if axis in (number, _AXES[number]):
                    return number, position
    raise ValueError(f'expected a slice such as ("z", 4), on one of {dimensions} axes, got {chosen!r}')
