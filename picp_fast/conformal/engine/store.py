"""Rows of tensors, one for each sample: in memory up to a limit, and in a file beyond it."""

import math
import os
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils import host
from picp_fast._utils.files import PathLike

MEMORY_LIMIT = 1 << 29

Columns = dict[str, Tensor]  # each is (samples, ...)
Layout = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # of one row

_SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 18, 1 << 25
_SMALL_STORE = 1 << 23
_WORTH_SKIPPING = 1 << 14  # bytes, which take as long to read as one more call does
_ALIGNMENT = 64
_NO_BYTES: np.ndarray = np.empty(0, np.uint8)


class Segment(NamedTuple):
    """Consecutive rows of one layout."""

    first: int  # its first row's number in the store
    rows: int
    offset: int
    layout: Layout
    places: dict[str, range]  # of each column's bytes in a row
    pitch: int

    @staticmethod
    def of(first: int, rows: int, offset: int, layout: Layout) -> "Segment":
        """Wide types come first, so that all are aligned."""
        places, size = {}, 0
        for name, (dtype, shape) in sorted(layout.items(), key=lambda item: -item[1][0].itemsize):
            places[name] = range(size, size := size + dtype.itemsize * math.prod(shape))
        pitch = size + -size % max(dtype.itemsize for dtype, _ in layout.values())
        return Segment(first, rows, offset, layout, places, pitch)

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.pitch


class Store:
    """It only grows, and an append that fails leaves it as it was.

    Its rows get that `share` of the memory limit. Its own file has no name, so the system removes it however
    the process ends.
    """

    def __init__(
        self, memory_limit: float, folder: PathLike | None, share: float = 0.5, file: FileIO | None = None
    ) -> None:
        if not isinstance(memory_limit, int | float | np.number) or not memory_limit >= 0:
            raise ValueError(f"memory_limit must be a number of bytes, got {memory_limit!r}")
        limit = int(memory_limit if memory_limit <= MEMORY_LIMIT else min(memory_limit, host.memory_bytes()))
        self.block_bytes = min(max(limit // 32, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        self.file, self.segments = file, list[Segment]()
        self._folder, self._held, self._room = folder, _NO_BYTES, int(share * limit)

    def __len__(self) -> int:
        return self.segments[-1].first + self.segments[-1].rows if self.segments else 0

    @property
    def end(self) -> int:
        return self.segments[-1].end if self.segments else 0

    def close(self) -> None:
        if self.file is not None:
            self.file.close()
        self._held, self.file, self.segments = _NO_BYTES, None, []

    def append(self, columns: Mapping[str, Tensor]) -> Segment:
        layout = {name: (values.dtype, tuple(values.shape[1:])) for name, values in columns.items()}
        extends, end = bool(self.segments) and self.segments[-1].layout == layout, self.end
        rows = len(next(iter(columns.values())))
        new = Segment.of(len(self), rows, end if extends else end + -end % _ALIGNMENT, layout)
        if self.file is None and new.end <= self._room:
            if new.end > len(self._held):  # a large store is never copied
                held = _bytes(min(2 * new.end, self._room) if new.end <= _SMALL_STORE else self._room)
                held[:end] = self._held[:end]
                self._held = held
            _pack(columns, new, self._held[new.offset : new.end])
        else:
            self._spill(columns, new)
        if extends:
            self.segments[-1] = self.segments[-1]._replace(rows=self.segments[-1].rows + rows)
        else:
            self.segments.append(new)
        return new

    def read(self, name: str, rows: range, part: slice | None = None, most: int = 0) -> Iterator[Tensor]:
        """A column in blocks, or as (samples, rows, last axis), that `part` of those rows.

        A block has at most that many bytes, or one sample, and may be the store's own memory.
        """
        start = rows.start
        while start < rows.stop:
            segment = self.segments[bisect_right(self.segments, start, key=lambda s: s.first) - 1]
            (dtype, shape), place, pitch = segment.layout[name], segment.places[name], segment.pitch
            if part is not None:
                size = shape[-1] * dtype.itemsize
                place = place[part.start * size : part.stop * size]
                shape = (part.stop - part.start, shape[-1])
            skips = self.file is None or pitch - len(place) > _WORTH_SKIPPING
            count = max((most or self.block_bytes) // max(len(place) if skips else pitch, 1), 1)
            count = min(count, rows.stop - start, segment.first + segment.rows - start)
            offset, start = segment.offset + (start - segment.first) * pitch, start + count
            if skips and self.file is not None:
                raw = _bytes(count, len(place))
                for row, target in enumerate(raw):
                    self._load(target.data, offset + row * pitch + place.start)
            else:
                raw = self.read_bytes(offset, offset + count * pitch).reshape(count, pitch)
                raw = raw[:, place.start : place.stop]
            yield torch.from_numpy(raw).view(dtype).view(count, *shape)

    def take(self, rows: range) -> Columns:
        """All columns of some rows that one `append` could have written, in new memory."""
        layout = self.segments[bisect_right(self.segments, rows[-1], key=lambda s: s.first) - 1].layout
        return {name: torch.cat([*self.read(name, rows)]) for name in layout}

    def read_bytes(self, start: int, stop: int) -> np.ndarray:
        if self.file is None:
            return self._held[start:stop]
        self._load((raw := _bytes(stop - start)).data, start)
        return raw

    def _spill(self, columns: Mapping[str, Tensor], new: Segment) -> None:
        folder = Path(self._folder or host.scratch_folder())
        with naming(folder):
            if self.file is None:
                folder.mkdir(parents=True, exist_ok=True)
                file = cast(FileIO, tempfile.TemporaryFile(buffering=0, dir=folder))  # noqa: SIM115
                try:
                    _write(file, self._held[: self.end], 0)
                except OSError:
                    file.close()
                    raise
                self.file, self._held = file, _NO_BYTES
                weakref.finalize(self, file.close)
            step = max(self.block_bytes // new.pitch, 1)
            for first in range(0, new.rows, step):
                raw = _bytes(min(step, new.rows - first) * new.pitch)
                _pack({name: values[first : first + step] for name, values in columns.items()}, new, raw)
                _write(self.file, raw, new.offset + first * new.pitch)

    def _load(self, target: memoryview, offset: int) -> None:
        assert self.file is not None
        self.file.seek(offset)
        while target:
            if not (size := self.file.readinto(target)):
                raise OSError("a file of scores was cut short while in use")
            target = target[size:]


@contextmanager
def naming(folder: Path) -> Iterator[None]:
    """Errors of writing say where, and what to do."""
    try:
        yield
    except OSError as error:
        advice = "while storing calibration data. Make room there, or choose another folder than"
        raise OSError(error.errno, f"{error.strerror} {advice}", str(folder)) from error


def _bytes(*shape: int) -> np.ndarray:
    """Pages cost nothing until they are written, and NumPy asks for huge ones."""
    return np.empty(shape, np.uint8)


def _pack(columns: Mapping[str, Tensor], segment: Segment, raw: np.ndarray) -> None:
    for name, place in segment.places.items():
        values, target = columns[name], raw.reshape(-1, segment.pitch)[:, place.start : place.stop]
        torch.from_numpy(target).view(values.dtype).view(values.shape).copy_(values.detach())


def _write(file: FileIO, raw: np.ndarray, offset: int) -> None:
    rest = raw.data
    file.seek(offset)
    while rest:
        rest = rest[os.write(file.fileno(), rest) :]
