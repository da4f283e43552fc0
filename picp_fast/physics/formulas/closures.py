"""Boundary conditions as ghost points. Lengths are in spacings, and count inward from the boundary."""

from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from picp_fast._utils import private
from picp_fast.ops.formula.ghosts import Ghosts, Number

_POLYNOMIAL_POINTS = 4
# By the first point's distance, the value on the boundary: weights of points, and of the outward slope.
_ON_BOUNDARY = {0.0: ((1.0,), 0.0), 0.5: ((1.0,), 0.5), 1.0: ((4 / 3, -1 / 3), 2 / 3)}


class _Table(NamedTuple):
    """Rows of weights for the points, and for the given value or slope: the boundary's, then each ghost's."""

    weights: tuple[tuple[float, ...], ...]
    gains: tuple[float, ...]


def ghosts(
    kind: Literal["value", "slope"],
    gap: float,
    spacing: float,
    width: int,
    polynomial: bool,
    value: Number = 0.0,
    transfer: Number | None = None,
) -> Ghosts:
    """`width` ghosts for u = value, for ∂u/∂n = value, or with a `transfer` for ∂u/∂n = transfer (value - u).

    `gap` is the first point's distance from the boundary. Ghosts mirror the points, which also gives a higher
    derivative its further conditions. Or they lie on a `polynomial`, which is accurate to fourth order.
    """
    (on_boundary, *weights), (by_slope, *gains) = _table(kind, gap, width, polynomial)
    if transfer is None:
        return Ghosts(weights, gains if kind == "value" else [gain * spacing for gain in gains], value)
    rate = transfer * spacing / (1 + transfer * spacing * by_slope)  # slope = rate · (value - on_boundary)
    mixed = [
        [weight - gain * rate * share for weight, share in zip(row, on_boundary, strict=True)]
        for row, gain in zip(weights, gains, strict=True)
    ]
    return Ghosts(mixed, [gain * rate for gain in gains], value)


def straight(width: int) -> Ghosts:
    """Ghosts on the line through the last two points."""
    return Ghosts([(2.0 + j, -1.0 - j) for j in range(width)], [0.0] * width)


def mirrored(gap: float, width: int) -> Ghosts:
    """Ghosts that repeat points, so that a positive coefficient stays positive."""
    return ghosts("slope", min(gap, 0.5), 1.0, width, polynomial=False)


@private.assume_constant_result
def _table(kind: str, gap: float, width: int, polynomial: bool) -> _Table:
    return _kept_table(kind, gap, width, polynomial)


@cache
def _kept_table(kind: str, gap: float, width: int, polynomial: bool) -> _Table:
    places = [0.0, *(gap - 1 - j for j in range(width))]
    rows = _polynomial(kind, gap, places) if polynomial else _mirror(kind, gap, places)
    return _Table(tuple(tuple(row[:-1]) for row in rows), tuple(row[-1] for row in rows))


def _mirror(kind: str, gap: float, places: list[float]) -> list[list[float]]:
    near, by_slope = _ON_BOUNDARY[gap]
    rows = np.zeros((len(places), max(len(near), int(-places[-1] - gap) + 1) + 1))
    for row, place in zip(rows, places, strict=True):
        if place:
            row[[int(-place - gap), -1]] = (-1, 2) if kind == "value" else (1, -2 * place)
        elif kind == "value":
            row[-1] = 1
        else:
            row[: len(near)], row[-1] = near, by_slope
    return rows.tolist()


def _polynomial(kind: str, gap: float, places: list[float]) -> list[list[float]]:
    powers, pinned = np.arange(_POLYNOMIAL_POINTS + 1), kind == "value" and not gap
    points = (gap + powers[:, None]) ** powers
    if pinned:  # the first point holds the value already
        return [[*row, 0.0] for row in (np.array(places)[:, None] ** powers @ np.linalg.inv(points)).tolist()]
    points[-1] = (powers == 0) if kind == "value" else -1.0 * (powers == 1)
    return (np.array(places)[:, None] ** powers @ np.linalg.inv(points)).tolist()
