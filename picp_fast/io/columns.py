"""The arrays that one key names, as one run of fields, and the pairing of such runs."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import numpy as np

from picp_fast.io.arrays import Values
from picp_fast.io.catalog import Match
from picp_fast.io.parts import Part
from picp_fast.io.ranges import Cuts


class Column:
    """The parts that one key names, end to end."""

    def __init__(self, key: str, matches: Sequence[Match], axes: str, cuts: Cuts) -> None:
        self.key, self.axes, self.cuts = key, axes, cuts
        self.parts = [Part(match, axes, cuts) for match in matches]
        self.first = self.parts[0]
        for part in self.parts:
            if part.sizes != self.first.sizes or part.array.axes != self.first.array.axes:
                raise ValueError(
                    f"{part.array} is shaped {part.array.shape} and {self.first.array} "
                    f"{self.first.array.shape}: expected fields of one shape, with the axes {axes}"
                )
        self.set_counts([part.count for part in self.parts])

    def set_counts(self, counts: Sequence[int]) -> None:
        self.counts, self._starts = list(counts), [0, *accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def spans(self, start: int, stop: int) -> Iterator[tuple[Part, slice]]:
        """The parts that hold these fields, each with its own range of them."""
        for index in range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1)):
            first, end = self._starts[index : index + 2]
            yield self.parts[index], slice(max(start, first) - first, min(stop, end) - first)

    def read(self, runs: Sequence[range], dtype: np.dtype[Any]) -> Iterator[tuple[int, Values]]:
        """Pieces of the runs, each with its number of fields. Only one file is open at a time."""
        with ExitStack() as stack:
            current = None
            for run in runs:
                for part, fields in self.spans(run.start, run.stop):
                    if part is not current:
                        stack.close()
                        current, read = part, stack.enter_context(part.opened())
                    yield fields.stop - fields.start, part.read(read, fields, dtype)


def align(columns: Sequence[Column]) -> None:
    """Repeat the arrays that a file's fields share, and check that field i is the same in all columns."""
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
                f"{column.key} has {len(column)} field(s) and {longest.key} has {len(longest)}, from "
                f"{column.first.array.path} on: expected the same number"
            )


def _check_pairing(one: Column, other: Column) -> None:
    """A file that is missing from one column would shift every later field."""
    files = [{part.array.path for part in column.parts} for column in (one, other)]
    share_files = bool(files[0] & files[1])
    if share_files and (odd := files[0] ^ files[1]):
        raise ValueError(f"{min(odd)} holds only one of {one.key} and {other.key}")
    if min(len(one.parts), len(other.parts)) == 1:
        return

    def label(part: Part) -> object:
        return part.wildcards or (
            part.array.path if share_files else re.findall(r"\d+", part.array.path.stem)
        )

    for a, b, count_a, count_b in zip(one.parts, other.parts, one.counts, other.counts, strict=False):
        if label(a) != label(b) or count_a != count_b:
            raise ValueError(
                f"{a.array}, with {count_a} field(s), would be paired with {b.array}, with {count_b}: "
                "expected the same names and counts. Is a file missing?"
            )
