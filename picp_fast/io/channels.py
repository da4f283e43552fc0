"""The channels of x or of y: where each comes from, and what it is named."""

import re
import warnings
from collections.abc import Collection, Sequence
from itertools import product
from typing import Any

import numpy as np
from torch import Tensor

from picp_fast.io.arrays import Values
from picp_fast.io.columns import Column, Run
from picp_fast.io.layouts import GRID, LEGEND

_SPLITS = r"(?i)\*|train(ing)?|test|val|valid|validation|calib|calibration"


class Channels:
    """Columns, joined along the channels. One that lacks an axis of the grid is constant along it.

    Args:
        columns: those that are read whole.
        states, steps: columns of trajectories, and the time steps to take. They come first, step by step.
        grid: the grid to fill, if no column has one.
        mixed: a column whose samples have grids of their own, which all others then follow.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        states: Sequence[Column],
        steps: range,
        grid: Sequence[int],
        mixed: Column | None,
    ) -> None:
        self.columns, self._states, self._steps = [*states, *columns], states, steps
        grids, self._mixed = [column.first.grid for column in self.columns], mixed
        self.grid = {a: max(grid.get(a, 1) for grid in grids) for a in GRID if any(a in g for g in grids)}
        self.grid = self.grid or dict(zip(GRID, grid, strict=False))
        for column in self.columns:
            for part in column.parts:
                part.check_header(self._steps_of(column))

        channels = [(c, *index) for c in self.columns for index in product(*self._indices(c))]
        ranks = [(0, step) if column in states else (1, 0) for column, step, _, _ in channels]
        self._order = sorted(range(len(channels)), key=ranks.__getitem__)
        self.names = _names([channels[position] for position in self._order])
        self.shape = (len(channels), *self.grid.values())
        if any(size not in (1, self.grid[axis]) for grid in grids for axis, size in grid.items()):
            raise ValueError(f"expected arrays on one grid, got {self} ({LEGEND})")

    def __str__(self) -> str:
        arrays = (f"{c.key.text or c.first.array} {c.first.array.shape} as {c.axes}" for c in self.columns)
        grid = "grids of several sizes" if self._mixed else f"the grid {self.shape[1:]}"
        return f"{self.shape[0]} channel(s) on {grid}, from {', '.join(arrays)}"

    def read(self, runs: Sequence[tuple[range, int]], dtype: np.dtype[Any]) -> Values:
        """(samples, channels, *grid). A run is neighbouring samples, and the time step that they start at."""
        grid = self._mixed.part_of(runs[0][0].start).grid if self._mixed and runs else self.grid
        shape, channel = (sum(len(samples) for samples, _ in runs), self.shape[0], *grid.values()), 0
        out = None
        for column in self.columns if runs else ():
            row, own = 0, column.part_of(runs[0][0].start).grid
            for count, values in column.read([Run(s, self._steps_of(column, t)) for s, t in runs], dtype):
                values = values.reshape(*values.shape[:2], *(own.get(axis, 1) for axis in grid))
                if values.shape == shape:  # the only piece, which needs no copy
                    out = values
                else:
                    out = np.empty(shape, dtype) if out is None else out
                    out[row : row + count, channel : channel + values.shape[1]] = values
                row += count
            channel += values.shape[1]
        if out is None:
            return np.empty(shape, dtype)
        return out.take(self._order, 1) if len(self._states) > 1 and len(self._steps) > 1 else out

    def _steps_of(self, column: Column, start: int = 0) -> slice:
        if column in self._states:
            return slice(start + self._steps.start, start + self._steps.stop)
        return slice(None)

    def _indices(self, column: Column) -> list[range]:
        steps, *components = (column.first.ranges.get(axis, range(1)) for axis in "tcd")
        return [self._steps if column in self._states else steps, *components]


def fill_missing(values: Tensor) -> Tensor:
    """Give each NaN of a batch its channel's mean over the sample, in place. Returns where there was none."""
    is_known = ~values.isnan()
    values.copy_(values.where(is_known, values.nanmean(tuple(range(2, values.ndim)), keepdim=True)))
    return is_known


def plain_name(name: str) -> str:
    """An array's name without what differs among files of one kind: `k_train` and `k_*` are both `k`."""
    parts = ([w for w in part.split("_") if not re.fullmatch(_SPLITS, w)] for part in name.split("/"))
    return "/".join("_".join(words) for words in parts if words)


def _names(channels: Sequence[tuple[Any, ...]]) -> tuple[str, ...]:
    """Such as `k`, `velocity[1]` and `velocity[1][t+2]`. Time counts from an array's first step here."""
    paths = {column: column.key.alias or plain_name(column.key.text) for column, *_ in channels}
    last = {path: path.rpartition("/")[2] for path in paths.values()}
    steps = {path: sorted({step for c, step, *_ in channels if paths[c] == path}) for path in last}
    ranks = {(path, step): rank for path in steps for rank, step in enumerate(steps[path])}
    is_clear = len(set(last.values())) == len(last)
    names = []
    for column, step, *components in channels:
        path, sizes = paths[column], dict(zip(column.axes, column.first.array.shape, strict=True))
        indices = [f"[{i}]" for axis, i in zip("cd", components, strict=True) if sizes.get(axis, 1) > 1]
        time = f"[t+{ranks[path, step]}]" if ranks[path, step] else ""
        names.append((last[path] if is_clear else path) + "".join(indices) + time)
    return tuple(names)


def check_names(side: str, names: Sequence[str], expected: Sequence[str], unused: Collection[str]) -> None:
    """Refuse a channel in another's place, or in place of an array that is there, but `unused`."""
    for name, wanted in zip(names, expected, strict=False):
        (array, _, index), (wanted_array, _, wanted_index) = name.partition("["), wanted.partition("[")
        is_other_component = array == wanted_array and index[:1].isdigit() and wanted_index[:1].isdigit()
        if name == wanted:
            continue
        if name in expected or wanted in names or wanted_array in unused or is_other_component:
            raise ValueError(
                f"channel {names.index(name)} of {side} is {name!r}, where the model or its calibration had "
                f"{wanted!r}: give the keys as they were, {', '.join(expected)}. To read an array under "
                f"another name, write --{side} NAME=KEY"
            )
    if renamed := [(a, b) for a, b in zip(names, expected, strict=False) if a != b]:
        warnings.warn(f"{renamed[0][0]!r} is taken for the channel {renamed[0][1]!r} of {side}", stacklevel=3)
