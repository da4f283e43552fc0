"""Rows of tensors, one for each field: in memory up to a limit, and in a file beyond it."""

import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils import host
from picp_fast._utils.files import PathLike

MEMORY_LIMIT = 1 << 29

Columns = dict[str, Tensor]  # each is (fields, ...)
Layout = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # of one row

_SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 18, 1 << 25
_SMALL_TABLE = 1 << 23
_ROW_OVERHEAD = 16  # bytes: what reads a block keeps a few numbers for each row
_WORTH_SKIPPING = 1 << 14  # bytes, which take as long to read as one more call does
_ALIGNMENT = 64


@dataclass(frozen=True)
class Space:
    """Where rows may be kept. Tables get up to 3/4 of the limit, and work on their blocks the rest."""

    memory_limit: float = MEMORY_LIMIT
    spill_folder: PathLike | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.memory_limit, Real) or not self.memory_limit >= 0:
            raise ValueError(f"memory_limit must be a number of bytes, got {self.memory_limit!r}")

    @cached_property
    def limit(self) -> int:
        return int(min(self.memory_limit, host.memory_bytes()))

    @cached_property
    def block_bytes(self) -> int:
        return min(max(self.limit // 32, _SMALLEST_BLOCK), _LARGEST_BLOCK)

    @property
    def folder(self) -> Path:
        return Path(self.spill_folder or host.scratch_folder())


class Segment(NamedTuple):
    """Consecutive rows of one layout."""

    offset: int
    rows: int
    layout: Layout

    @property
    def places(self) -> dict[str, range]:
        """Of each column's bytes in a row. Wide types come first, so that all are aligned."""
        places, start = {}, 0
        for name, (dtype, shape) in sorted(self.layout.items(), key=lambda item: -item[1][0].itemsize):
            places[name] = range(start, start := start + dtype.itemsize * math.prod(shape))
        return places

    @property
    def pitch(self) -> int:
        size = sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.layout.values())
        return size + -size % max(dtype.itemsize for dtype, _ in self.layout.values())

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.pitch

    def part(self, first: int, rows: int) -> "Segment":
        return Segment(self.offset + first * self.pitch, min(rows, self.rows - first), self.layout)


class Table:
    """It only grows, and an append that fails leaves it as it was.

    Its own file has no name, so the system removes it however the process ends.
    """

    def __init__(self, space: Space, share: float = 0.5, file: IO[bytes] | None = None) -> None:
        self.space, self.file, self.segments = space, file, list[Segment]()
        self._held, self._room = _bytes(0), int(share * space.limit)

    def __len__(self) -> int:
        return sum(segment.rows for segment in self.segments)

    @property
    def end(self) -> int:
        return self.segments[-1].end if self.segments else 0

    def close(self) -> None:
        if self.file is not None:
            self.file.close()
        self._held, self.file, self.segments = _bytes(0), None, []

    def append(self, columns: Mapping[str, Tensor]) -> Segment:
        layout = {name: (values.dtype, tuple(values.shape[1:])) for name, values in columns.items()}
        extends, end = bool(self.segments) and self.segments[-1].layout == layout, self.end
        new = Segment(end if extends else end + -end % _ALIGNMENT, len(next(iter(columns.values()))), layout)
        if self.file is None and new.end <= self._room:
            self._reserve(new.end)
            _pack(columns, new, self._held[new.offset : new.end])
        else:
            self._spill(columns, new)
        if extends:
            self.segments[-1] = self.segments[-1]._replace(rows=self.segments[-1].rows + new.rows)
        else:
            self.segments.append(new)
        return new

    def blocks(self, row_bytes: int | None = None) -> Iterator[Segment]:
        """All rows, in parts that are small enough to work on, if that much of each row is read."""
        for segment in self.segments:
            size = segment.pitch if row_bytes is None else min(row_bytes + _WORTH_SKIPPING, segment.pitch)
            step = max(self.space.block_bytes // (size + _ROW_OVERHEAD), 1)
            yield from (segment.part(first, step) for first in range(0, segment.rows, step))

    def read(self, rows: Segment, name: str, part: slice | None = None) -> Tensor:
        """A column, or that `part` of its flattened values. It may be the table's own memory."""
        (dtype, shape), place, pitch = rows.layout[name], rows.places[name], rows.pitch
        if part is not None:
            place = place[part.start * dtype.itemsize : part.stop * dtype.itemsize]
            shape = (len(place) // dtype.itemsize,)
        if self.file is not None and pitch - len(place) > _WORTH_SKIPPING:
            raw = _bytes(rows.rows, len(place))
            for row, target in enumerate(raw.numpy()):
                self._load(target.data, rows.offset + row * pitch + place.start)
        else:
            raw = self.read_bytes(rows.offset, rows.end).view(rows.rows, pitch)[:, place.start : place.stop]
        return raw.view(dtype).view(rows.rows, *shape)

    def read_bytes(self, start: int, stop: int) -> Tensor:
        if self.file is None:
            return self._held[start:stop]
        raw = _bytes(stop - start)
        self._load(raw.numpy().data, start)
        return raw

    def column(self, name: str) -> Tensor:
        """Of all rows that have it, in new memory."""
        return torch.cat([self.read(rows, name).clone() for rows in self.blocks() if name in rows.layout])

    def _reserve(self, size: int) -> None:
        """A small table takes what malloc has at hand. A large one is never copied."""
        if size > len(self._held):
            held = _bytes(min(2 * size, self._room) if size <= _SMALL_TABLE else self._room)
            held[: self.end] = self._held[: self.end]
            self._held = held

    def _spill(self, columns: Mapping[str, Tensor], new: Segment) -> None:
        with naming(self.space.folder):
            if self.file is None:
                self.space.folder.mkdir(parents=True, exist_ok=True)
                file = tempfile.TemporaryFile(buffering=0, dir=self.space.folder)  # noqa: SIM115
                try:
                    _store(file, self._held[: self.end], 0)
                except OSError:
                    file.close()
                    raise
                self.file, self._held = file, _bytes(0)
            step = max(self.space.block_bytes // new.pitch, 1)
            for first in range(0, new.rows, step):
                part = new.part(first, step)
                raw = _bytes(part.end - part.offset)
                _pack({name: values[first : first + step] for name, values in columns.items()}, part, raw)
                _store(self.file, raw, part.offset)

    def _load(self, target: memoryview, offset: int) -> None:
        assert self.file is not None
        while target:
            if not (size := os.preadv(self.file.fileno(), [target], offset)):
                raise OSError(f"a file of scores in {self.space.folder} was cut short while in use")
            target, offset = target[size:], offset + size


@contextmanager
def naming(folder: Path) -> Iterator[None]:
    """Errors of writing say where, and what to do."""
    try:
        yield
    except OSError as error:
        advice = "while storing calibration data. Make room there, or choose another folder than"
        raise OSError(error.errno, f"{error.strerror} {advice}", str(folder)) from error


def _bytes(*shape: int) -> Tensor:
    """Pages cost nothing until they are written, and NumPy asks for huge ones."""
    return torch.from_numpy(np.empty(shape, np.uint8))


@torch.inference_mode()  # the table may have been made in that mode
def _pack(columns: Mapping[str, Tensor], rows: Segment, raw: Tensor) -> None:
    raw = raw.view(rows.rows, rows.pitch)
    for name, place in rows.places.items():
        values = columns[name]
        raw[:, place.start : place.stop].view(values.dtype).view(values.shape).copy_(values)


def _store(file: IO[bytes], raw: Tensor, offset: int) -> None:
    rest = raw.numpy().data
    while rest:
        size = os.pwrite(file.fileno(), rest, offset)
        rest, offset = rest[size:], offset + size
