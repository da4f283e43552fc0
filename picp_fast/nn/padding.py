"""The zeros that an FNO puts after each axis, kept the same share of the domain on every grid."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Self

import torch
from torch import Tensor

from picp_fast._utils.checks import checked_count
from picp_fast.ops import dispatch

Padding = int | float | tuple[float, ...]


def checked_padding(padding: object, axes: int) -> Padding:
    """A number of points, a fraction, or a fraction for each axis."""
    if isinstance(padding, Integral):
        return checked_count("padding", padding, least=0)
    per_axis = isinstance(padding, Sequence)
    given = list(padding) if isinstance(padding, Sequence) else [padding] * axes
    fractions = [
        float(f) if isinstance(f, Real) and (f == 0 or not isinstance(f, Integral)) else math.nan
        for f in given
    ]
    if len(fractions) != axes or not all(0 <= fraction <= 1 for fraction in fractions):
        raise ValueError(
            "padding must be a fraction of each axis from 0.0 to 1.0, such as 0.125, a sequence of "
            f"{axes} such fractions, or an integer number of points, got {padding!r}"
        )
    return tuple(fractions) if per_axis else fractions[0]


@dataclass
class Points:
    """A padding that was given in points. They are the training grid's, and other grids get as large a share.

    That grid is the one of the first call with gradients. Until then, the first call's stands in for it.
    """

    count: int
    grid: tuple[int, ...] | None = None
    trained: bool = False
    lost: bool = False  # the weights were trained, but came without their grid

    def on(self, grid: Sequence[int]) -> list[int]:
        """The points to add to each axis of `grid`."""
        if not (self.trained or dispatch.exporting()):
            self.trained = torch.is_grad_enabled() and not self.lost
            if self.trained or self.grid is None:
                self.grid = tuple(grid)
        if self.grid is None or tuple(grid) == self.grid:
            return [self.count] * len(grid)
        if self.lost:
            raise ValueError(f"the model ran on {self.grid} and now on {tuple(grid)}, but {self._advice()}")
        return [round(self.count * size / trained) for size, trained in zip(grid, self.grid, strict=True)]

    def state(self, axes: int) -> Tensor | None:
        """The count and the training grid. Zeros stand for untrained weights."""
        numbers = [self.count, *self.grid] if self.trained and self.grid else [0] * (1 + axes)
        return None if self.lost else torch.tensor(numbers, device="cpu")

    def loaded(self, state: Tensor | None) -> "Points":
        """What replaces this when weights arrive with `state`."""
        if state is None:
            lost = Points(self.count, lost=True)
            warnings.warn(lost._advice(), stacklevel=2)
            return lost
        stored, *grid = (round(number) for number in state.tolist())
        if stored:
            return Points(stored, tuple(grid), trained=True)
        return Points(self.count) if self.trained or self.lost else self

    def _advice(self) -> str:
        return (
            f"these weights do not record the grid that they were trained on, and padding={self.count} is "
            f"right only there. To run on any grid, give the FNO its padding as a fraction: "
            f"`model.padding = {self.count} / n`, for a training grid of n points per axis"
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy that averages the weights is never trained itself, and needs their grid too
