"""The arrays that one key names, as one column of samples, and the pairing of such columns."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from picp_fast._utils.progress import progress_bar
from picp_fast.io.arrays import Array, Box, Read, Values, blamed_on, require_memory, require_real, sizes_of
from picp_fast.io.catalog import Key
from picp_fast.io.layouts import GRID, LETTERS
from picp_fast.io.unpacking import Scratch

_UNWRITTEN = 9.969209968386869e36  # what NetCDF gives for a float that was never written


class Run(NamedTuple):
    """Neighbouring samples, which are read together, and which of their chosen time steps to read."""

    samples: range
    steps: slice = slice(None)


class Part:
    """The samples of one array, cut as the user asked. Without an axis of samples, it is one sample."""

    def __init__(self, array: Array, wildcards: tuple[str, ...], axes: str, key: Key) -> None:
        if len(axes) != len(array.shape):
            raise ValueError(f"{array} is shaped {array.shape}: expected the axes {axes}")
        self.array, self.wildcards, self.axes = array, wildcards, axes
        letters = dict(zip(array.dimensions, axes, strict=False))
        cuts = {letters.get(name, name): cut for name, cut in key.cuts.items()}
        if "n" in cuts:
            raise ValueError(f"cannot cut {array} along its samples: choose those with --fields")
        self.ranges = {
            axis: picked(cuts.get(axis, slice(None)), size, f"entries along {axis} of {array}")
            if size > 1 or axis not in GRID
            else range(1)
            for axis, size in zip(axes, array.shape, strict=True)
        }
        self.keeps_missing = False  # as NaN, where they would otherwise be refused
        self.count = len(self.ranges.get("n", range(1)))
        self.sizes = {axis: len(chosen) for axis, chosen in self.ranges.items() if axis != "n"}
        self.grid = {axis: self.sizes[axis] for axis in GRID if axis in self.sizes}
        self._order = sorted(range(len(axes)), key=lambda position: LETTERS.index(axes[position]))
        self._skips: Any = (*(slice(None, None, chosen.step) for chosen in self.ranges.values()), ...)

    def positions(self, letters: str) -> list[int]:
        """Where those of these axes lie that the array has."""
        return [self.axes.index(letter) for letter in letters if letter in self.axes]

    def boxes(self, run: Run) -> list[Box]:
        """What holds the run. Time steps that lie apart get a box each, since those between may not fit."""
        steps = self.ranges.get("t", range(1))[run.steps]
        is_apart = steps.step > 1 and self.array.is_lazy_along(self.positions("nt"))
        pieces = [range(step, step + 1) for step in steps] if is_apart else [steps]
        chosen = (self.ranges | {"n": run.samples, "t": piece} for piece in pieces)
        return [tuple(slice(ranges[a][0], ranges[a][-1] + 1) for a in self.axes) for ranges in chosen]

    def check_header(self, steps: slice) -> None:
        """Refuse a sample that cannot fit in memory, and a file that is truncated."""
        array, values = self.array, sum(math.prod(sizes_of(box)) for box in self.boxes(Run(range(1), steps)))
        size = max(values, math.prod(array.chunks or ())) * array.dtype.itemsize + 8 * values
        require_memory(size, f"one sample of {array}, which is shaped {array.shape},")
        if (first := array.cut_short_at) is not None:
            first = first if self.axes.find("n") in array.order[:1] else 0
            raise ValueError(f"{self.name_of(range(first, first + 1))} is cut short: the file is truncated")

    def read(self, read: Read, run: Run, dtype: np.dtype[Any]) -> Values:
        """(samples or 1, channels, *grid), in which the channels run over t, then c, then d."""
        try:
            pieces = []
            for box in self.boxes(run):
                if list((piece := np.asarray(read(box))).shape) != sizes_of(box):
                    raise EOFError("not all of its values were written")
                pieces.append(piece[self._skips])
            stored = np.concatenate(pieces, self.axes.index("t")) if len(pieces) > 1 else pieces[0]
            decoded = self.array.decode(stored)
        except Exception:
            with blamed_on(self.name_of(run.samples)):
                raise
        require_real(stored.dtype, self.array)
        with np.errstate(over="ignore"):
            values = np.require(decoded.transpose(self._order), dtype, ["C", "WRITEABLE", "ALIGNED", "E"])
        values = values.reshape(len(values) if "n" in self.axes else 1, -1, *self.grid.values())
        if not -math.inf < values.min() <= values.max() < _UNWRITTEN / 2:  # a quick look, which a NaN fails
            self._check_values(values, stored.transpose(self._order).reshape(values.shape), run.samples)
        return values

    def name_of(self, samples: range) -> str:
        """Where these samples are stored, for a message."""
        which = f"sample {samples[0]}" if len(samples) == 1 else f"samples {samples[0]} to {samples[-1]}"
        return f"{which} of {self.array}" if "n" in self.axes else str(self.array)

    def _check_values(self, values: Values, stored: Values, samples: range) -> None:
        is_missing = np.isnan(values) | (values == _UNWRITTEN)
        is_faulty = np.isinf(values) | is_missing
        if self.keeps_missing:  # unless a whole channel is
            values[is_missing] = np.nan
            is_faulty &= ~is_missing | is_missing.all(tuple(range(2, values.ndim)), keepdims=True)
        if not is_faulty.any():
            return
        point = np.unravel_index(is_faulty.argmax(), values.shape)
        if not np.isfinite(stored[point]):
            found = "NaN" if np.isnan(stored[point]) else "an infinity"
        elif np.isinf(values[point]):
            found = f"a value too large for {values.dtype}"
        else:
            found = f"a missing value (stored as {stored[point]:g})"
        can_mask = is_missing[point] and not self.keeps_missing and not is_missing[point[:2]].all()
        advice = ". To leave such points out, give --mask-missing" if can_mask else ""
        raise ValueError(f"{self.name_of(samples[point[0] :][:1])} holds {found}{advice}")


class Column:
    """The parts that one key names, end to end."""

    def __init__(self, key: Key, axes: str) -> None:
        self.key, self.axes = key, axes
        self.parts = [Part(*match, axes, key) for match in zip(key.arrays, key.wildcards, strict=True)]
        self.first = self.parts[0]
        for part in self.parts:
            sizes = [{axis: p.sizes[axis] for axis in p.sizes.keys() - p.grid} for p in (part, self.first)]
            if sizes[0] != sizes[1] or part.array.axes != self.first.array.axes:
                raise self.mismatch(part)
        self.odd_grid = next((part for part in self.parts if part.grid != self.first.grid), None)
        self.set_counts([part.count for part in self.parts])

    def mismatch(self, part: Part) -> ValueError:
        """The error for a part that does not go with the first."""
        return ValueError(
            f"{part.array} is shaped {part.array.shape} and {self.first.array} {self.first.array.shape}: "
            f"expected samples of one shape, or on a grid of their own that x and y share, with the axes "
            f"{self.axes}"
        )

    def part_of(self, sample: int) -> Part:
        """The part that holds this sample."""
        return self.parts[bisect_right(self._starts, sample) - 1]

    def set_counts(self, counts: Sequence[int]) -> None:
        """How many samples each part stands for."""
        self.counts, self._starts = list(counts), [0, *accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def spans(self, samples: range) -> Iterator[tuple[Part, range]]:
        """The parts that hold these samples, each with its own range of them."""
        starts = self._starts
        for index in range(bisect_right(starts, samples[0]) - 1, bisect_right(starts, samples[-1])):
            first, end = starts[index : index + 2]
            yield self.parts[index], range(max(samples[0], first) - first, min(samples[-1] + 1, end) - first)

    def read(self, runs: Sequence[Run], dtype: np.dtype[Any]) -> Iterator[tuple[int, Values]]:
        """Pieces of the runs, each with its number of samples. Only one file is open at a time."""
        with ExitStack() as stack:
            current = None
            for run in runs:
                for part, samples in self.spans(run.samples):
                    if part is not current:
                        stack.close()
                        with blamed_on(part.name_of(samples)):
                            current, read = part, stack.enter_context(part.array.open())
                    yield len(samples), part.read(read, Run(samples, run.steps), dtype)


def picked(part: slice, size: int, what: str) -> range:
    """Unlike a Python slice, a range that reaches past the end is an error: samples would go missing."""
    chosen = range(size)[part]
    if not chosen or chosen.step < 0 or any(abs(end or 0) > size for end in (part.start, part.stop)):
        text = ":".join("" if end is None else str(end) for end in (part.start, part.stop))
        raise ValueError(f"the range {text} does not lie within the {size} {what}")
    return chosen


def unpack(columns: Sequence[Column], samples: range, axes: str, progress: bool) -> None:
    """Copy the parts in which one index of `axes` cannot be read alone to a temporary file."""
    pending = []
    for part, own in (span for column in columns for span in column.spans(samples)):
        if not part.array.is_lazy_along(positions := part.positions(axes)):
            boxes = part.boxes(Run(own))
            box = tuple(slice(a.start, b.stop) for a, b in zip(boxes[0], boxes[-1], strict=True))
            pending.append((part, box, positions))
    if pending:
        scratch, total = Scratch(), sum(math.prod(sizes_of(box)) for _, box, _ in pending)
        with progress_bar("unpacking", total, visible=progress) as update:
            for part, box, positions in pending:
                part.array = scratch.unpack(part.array, box, positions, lambda size: update(advance=size))


def align(columns: Sequence[Column]) -> None:
    """Repeat the arrays that a file's samples share, and check that sample i is the same in all columns."""
    longest = max(columns, key=len)
    for column in columns:
        if len(column) < len(longest) and "n" not in column.axes and not column.first.wildcards:
            if len(column.parts) == len(longest.parts):
                column.set_counts(longest.counts)
            elif len(column.parts) == 1:
                column.set_counts([len(longest)])
        _check_pairing(column, longest)
        if len(column) != len(longest):
            raise ValueError(
                f"{column.key.text} has {len(column)} sample(s) and {longest.key.text} has {len(longest)}, "
                f"from {column.first.array.path} on: expected the same number"
            )
    if mixed := next((column for column in columns if column.odd_grid), None):
        for column in (column for column in columns if column.first.grid):
            for start in {*accumulate(column.counts[:-1], initial=0), *accumulate(mixed.counts[:-1])}:
                if column.part_of(start).grid != mixed.part_of(start).grid:
                    raise mixed.mismatch(mixed.odd_grid or mixed.first)


def _check_pairing(one: Column, other: Column) -> None:
    """A file that is missing from one column would shift every later sample."""
    files = [{part.array.path for part in column.parts} for column in (one, other)]
    share_files = bool(files[0] & files[1])
    if share_files and (odd := files[0] ^ files[1]):
        raise ValueError(f"{min(odd)} holds only one of {one.key.text} and {other.key.text}")
    if min(len(one.parts), len(other.parts)) == 1:
        return

    def label(part: Part) -> object:
        return part.wildcards or (
            part.array.path if share_files else re.findall(r"\d+", part.array.path.stem)
        )

    for a, b, count_a, count_b in zip(one.parts, other.parts, one.counts, other.counts, strict=False):
        if label(a) != label(b) or count_a != count_b:
            raise ValueError(
                f"{a.array}, with {count_a} sample(s), would be paired with {b.array}, with {count_b}: "
                "expected the same names and counts. Is a file missing?"
            )
