"""Finite differences, for the residual of an equation that is not built in."""

import math
import operator
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils import private
from picp_fast.ops import banded
from picp_fast.physics.fields import checked_solution
from picp_fast.physics.grid import Extent, Layout, checked_extent, checked_layout, lines

AXES = "xyz"


@dataclass(frozen=True)
class FiniteDifferences:
    """Derivatives of (batch, channels, *grid) fields: `d(u, "x")`, `d(u, "xy")`, `d.laplacian(u)`.

    They are central where they fit, and one-sided of the same order near boundaries. They are differentiable,
    and know no boundary condition.

    Args:
        order: of accuracy, 2 or 4.
        layout: where the points lie: "cell", "node" or "node-open", as for `Diffusion`.
        extent: the domain's length, or one for each axis.
        periodic: whether all axes wrap around, or the names of those that do, such as "x".
    """

    order: int = 2
    _: KW_ONLY
    layout: Layout = "cell"
    extent: Extent = 1.0
    periodic: bool | str = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "extent", checked_extent(self.extent))
        checked_layout(self.layout)
        if not isinstance(self.order, int) or self.order not in (2, 4):
            raise ValueError(f"order must be 2 or 4, got {self.order!r}")
        names_axes = isinstance(self.periodic, str) and not self.periodic.strip(AXES)
        if not (names_axes or isinstance(self.periodic, bool)):
            raise ValueError(f'periodic must be True, False or axes such as "xy", got {self.periodic!r}')

    def __call__(self, u: Tensor, axes: str) -> Tensor:
        """The derivative by each letter of `axes`, up to four times an axis. "x" is the grid's first."""
        u = checked_solution("u", u, "channels")
        names = AXES[: u.ndim - 2]
        if (
            not isinstance(axes, str)
            or axes.strip(names)
            or not 1 <= max([axes.count(a) for a in names]) <= 4
        ):
            raise ValueError(f"axes must name each of {', '.join(names)} at most four times, got {axes!r}")
        for axis, line in enumerate(lines(u.shape[2:], self.layout, self.extent)):
            if not (times := axes.count(names[axis])):
                continue
            wraps = self.periodic if isinstance(self.periodic, bool) else names[axis] in self.periodic
            if not wraps and line.points < times + self.order:
                raise ValueError(
                    f"the derivative {axes!r} of order {self.order} needs {times + self.order} points along "
                    f"{names[axis]}, but the grid is {tuple(u.shape[2:])}"
                )
            period = line.intervals if wraps else None
            tables = _constant(line.points, period, times, operator.index(self.order), u.dtype, u.device)
            u = banded.multiply(banded.Banded(*tables), u, 2 + axis, line.spacing**-times)
        return u

    def laplacian(self, u: Tensor) -> Tensor:
        """The sum of the second derivatives along all axes."""
        total = self(u, "xx")
        for name in AXES[1 : u.ndim - 2]:
            total += self(u, 2 * name)
        return total


@private.assume_constant_result
def _constant(*arguments: object) -> tuple[Tensor, ...]:
    return tuple(_matrix(*arguments))


@lru_cache(maxsize=64)
def _matrix(
    points: int,
    period: int | None,
    times: int,
    order: int,
    dtype: torch.dtype,
    device: torch.device,
) -> banded.Banded:
    """For a spacing of 1."""
    size, reach = times + order, (times + order - 1) // 2  # symmetry saves an even derivative one point

    def weights(first: int, count: int) -> list[float]:
        """Those of the polynomial through the points at first, first + 1, ..., and zeros up to `size`."""
        offsets, result = range(first, first + count), [0.0] * size
        for tap, offset in enumerate(offsets):
            others = [other for other in offsets if other != offset]
            term = np.polynomial.polynomial.polyfromroots(others)[times]
            result[tap] = term / math.prod(offset - other for other in others) * math.factorial(times)
        return result

    rows = np.arange(points)[:, None].repeat(size, 1)
    columns, values = rows + np.arange(size) - reach, np.tile(weights(-reach, 2 * reach + 1), (points, 1))
    if period is None:
        for row in (*range(reach), *range(points - reach, points)):
            first = 0 if row < reach else points - size
            columns[row], values[row] = first + np.arange(size), weights(first - row, size)
    columns = np.where((columns >= 0) & (columns < points), columns, columns % (period or points))
    return banded.from_entries(values, rows, columns, (points, points), dtype, device)
