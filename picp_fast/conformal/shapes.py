"""The shapes of the samples that a calibration has seen, and so of those that it holds for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from picp_fast._utils.checks import FieldError
from picp_fast._utils.group import Group

Shape = tuple[Any, ...]
"""(channels, *grid), with None on the grid's axes if it differs from sample to sample."""


@dataclass
class Shapes:
    """While it `learns`, the shape widens to take in each sample. Afterwards a sample must fit it."""

    shape: Shape = ()
    learns: bool = False
    needs_one_grid: bool = False
    points: tuple[int, int] | None = None  # the fewest and the most that a sample had

    @property
    def vary(self) -> bool:
        return None in self.shape

    def check(self, shape: Sequence[int], indices: Sequence[int]) -> None:
        """Of each sample of a batch."""
        if shape == self.shape:
            return
        joined = self._joined(tuple(shape))
        if joined is None or not (self.learns or joined == self.shape):
            raise FieldError(
                indices[0] if indices else 0,
                f"has the shape {tuple(shape)}, but expected samples of shape {self.shape}: this calibration "
                "holds for one grid only. Calibrate on samples of the new grid, or on a mix of sizes",
            )
        if self.learns:
            self._learn(joined, [math.prod(shape[1:])])

    def agree(self, group: Group) -> None:
        """Learns what all processes have seen."""
        seen = sorted({own for own in group.gather((self.shape, self.points)) if own[0]}, key=str)
        self.shape = ()
        for shape, points in seen:
            if (joined := self._joined(shape)) is None:
                problem = f"the processes have samples of shape {self.shape} and {shape}"
                raise ValueError(f"{problem}: this calibration holds for one grid only")
            self._learn(joined, points or ())

    def _joined(self, other: Shape) -> Shape | None:
        if self.shape in ((), other):
            return other
        is_alike = self.shape[:1] == other[:1] and len(self.shape) == len(other)
        return (other[0], *[None] * (len(other) - 1)) if is_alike and not self.needs_one_grid else None

    def _learn(self, shape: Shape, points: Sequence[int]) -> None:
        points = [*points, *(self.points or ())]
        self.shape, self.points = shape, (min(points), max(points)) if points else None
