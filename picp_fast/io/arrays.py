"""An array in a file, known by its header, and the ways to read a part of it.

Nothing is mapped, since mapped pages count as resident. No file stays open between reads, so forked
workers share nothing, and a folder may hold more files than a process can open.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from picp_fast._utils import host

Box = tuple[slice, ...]  # a start and a stop on each axis
Values = NDArray[Any]
Read = Callable[[Box], Values]
Decoder = Callable[[Any], AbstractContextManager[Any]]  # from a file to a compressed stream in it

BFLOAT16 = np.dtype([("bfloat16", "<u2")])  # which NumPy lacks
WINDOW_BYTES = 2**18  # up to here, reading the gaps in a strided box costs less than skipping them


@dataclass(frozen=True, kw_only=True)
class Array:
    path: Path
    name: str  # empty if the file is this one array
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axes: str | None = None  # a letter for each, if the file's layout tells
    coordinates: Mapping[str, "Array"] = field(default_factory=dict)  # of the points, by axis

    def __str__(self) -> str:
        return f"{self.name!r} in {self.path}" if self.name else str(self.path)

    def opened(self) -> AbstractContextManager[Read]:
        raise NotImplementedError

    def is_lazy_along(self, axis: int) -> bool:
        """Whether one index of `axis` can be read without reading most of the others."""
        return False

    @property
    def order(self) -> list[int]:
        """The axes as they are stored, the slowest first."""
        return list(range(len(self.shape)))

    @property
    def granule(self) -> tuple[int, ...]:
        """The shape of the pieces that are decoded as one."""
        return (1,) * len(self.shape)

    @property
    def whole(self) -> Box:
        return tuple(slice(0, size) for size in self.shape)


@dataclass(frozen=True, kw_only=True)
class Strided(Array):
    """Plain bytes from `offset` on, in the file or in the stream that `decoder` gives."""

    offset: int
    strides: tuple[int, ...]  # in elements
    decoder: Decoder | None = None

    @contextmanager
    def opened(self) -> Iterator[Read]:
        with self.path.open("rb") as file, (self.decoder or nullcontext)(file) as stream:
            yield partial(self._read, stream)

    def is_lazy_along(self, axis: int) -> bool:
        slower = self.order[: self.order.index(axis)]
        return self.decoder is None and all(self.shape[other] == 1 for other in slower)

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def end(self) -> int:
        return self.offset + self._span(self.shape) * self.dtype.itemsize

    def _span(self, sizes: tuple[int, ...]) -> int:
        return 1 + sum((size - 1) * stride for size, stride in zip(sizes, self.strides, strict=True))

    def _read(self, file: Any, box: Box) -> Values:
        sizes, itemsize = sizes_of(box), self.dtype.itemsize
        span = self._span(sizes)
        if span > math.prod(sizes) and span * itemsize > WINDOW_BYTES:
            axis = next(axis for axis in self.order if sizes[axis] > 1)
            step = max(1, WINDOW_BYTES // (self.strides[axis] * itemsize))
            step = min(step, sizes[axis] - 1)
            parts = [replaced(box, axis, part) for part in cut(box[axis], step)]
            # Copies, which let go of the gaps.
            return np.concatenate([self._read(file, part).copy("K") for part in parts], axis)
        first = sum(part.start * stride for part, stride in zip(box, self.strides, strict=True))
        buffer = np.empty(span * itemsize, np.uint8)
        file.seek(self.offset + first * itemsize)
        if file.readinto(buffer) < len(buffer):
            raise EOFError("the file ends too early")
        return np.ndarray(sizes, self.dtype, buffer, strides=[stride * itemsize for stride in self.strides])


@dataclass(frozen=True, kw_only=True)
class Whole(Array):
    """An array that its library can only load at once."""

    load: Callable[[], Values]

    @contextmanager
    def opened(self) -> Iterator[Read]:
        values = self.load()
        yield lambda box: values[box]


def dense_strides(shape: tuple[int, ...], column_major: bool = False) -> tuple[int, ...]:
    return tuple(math.prod(shape[:axis] if column_major else shape[axis + 1 :]) for axis in range(len(shape)))


def sizes_of(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def replaced(box: Box, axis: int, part: slice) -> Box:
    return (*box[:axis], part, *box[axis + 1 :])


def cut(whole: slice, step: int) -> list[slice]:
    """`whole`, cut at the multiples of `step`."""
    starts = range(whole.start // step * step, whole.stop, step)
    return [slice(max(start, whole.start), min(start + step, whole.stop)) for start in starts]


def require_memory(size: int, what: object) -> None:
    memory = host.memory_bytes()
    if size > memory:
        raise MemoryError(
            f"reading {what} takes {size / 2**30:,.1f} GiB, and this machine has {memory / 2**30:,.1f} GiB"
        )


@contextmanager
def blamed_on(what: object) -> Iterator[None]:
    """Libraries meet a damaged file with errors of every kind, and seldom name it."""
    try:
        yield
    except (MemoryError, FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:
        raise ValueError(
            f"cannot read {what}, which may be truncated or damaged: {str(error) or type(error).__name__}"
        ) from error
