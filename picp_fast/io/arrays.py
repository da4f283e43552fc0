"""An array in a file, as its header describes it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from picp_fast._utils import host

Box = tuple[slice, ...]  # a start and a stop on each axis
Values = NDArray[Any]
Read = Callable[[Box], Values]  # values that are mapped from the file come back read-only

PIECE_BYTES = 2**25  # how much of an array is held at a time, where its format leaves the choice


@dataclass(frozen=True)
class Array:
    """One array of a file. `with array.open() as read: read(box)` gives a part of its stored values.

    No file stays open between reads, so forked workers share nothing, and a folder may hold more files than
    a process can open.
    """

    path: Path
    name: str  # empty if the file is this one array
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    open: Callable[[], AbstractContextManager[Read]]
    strides: Sequence[int] = ()  # only their order matters; row-major if empty
    chunks: tuple[int, ...] | None = None  # the shape of the pieces that can only be read whole
    is_stream: bool = False  # it can only be read from start to end, or loaded whole
    cut_short_at: int | None = None  # the first entry of the slowest axis that a truncated file lacks
    encoding: Mapping[str, Any] = field(default_factory=dict)  # attributes for packed and missing values
    dimensions: tuple[str, ...] = ()  # the file's own names for the axes
    axes: str | None = None  # a letter for each axis, or "?", if the file tells
    coordinates: Mapping[int, "Array"] = field(default_factory=dict)  # of the points, by axis

    def __str__(self) -> str:
        return f"{self.name!r} in {self.path}" if self.name else str(self.path)

    @property
    def order(self) -> list[int]:
        """The axes as they are stored, the slowest first."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis] if self.strides else 0)

    @property
    def marks_missing(self) -> bool:
        """Whether the file names a value, if only NaN, that means "missing"."""
        return "_FillValue" in self.encoding or "missing_value" in self.encoding

    def is_lazy_along(self, axes: Sequence[int]) -> bool:
        """Whether one index of these axes can be read without reading most of the others."""
        wanted = {axis for axis in axes if self.shape[axis] > 1}
        if self.chunks is not None:
            return all(self.chunks[axis] == 1 for axis in wanted)
        slowest = [axis for axis in self.order if self.shape[axis] > 1 and not self.is_stream]
        return wanted == set(slowest[: len(wanted)])

    def decode(self, stored: Values) -> Values:
        """What the stored values mean by the CF conventions: unpacked, and NaN where they are missing."""
        # A fill value of NaN changes nothing.
        if not (encoding := {name: value for name, value in self.encoding.items() if np.any(value == value)}):
            return stored
        import xarray

        variable = xarray.Variable("point", stored.reshape(-1), encoding)
        return xarray.decode_cf(xarray.Dataset({"values": variable}))["values"].values.reshape(stored.shape)

    def line(self) -> Values:
        """The values of an array of coordinates. Of several rows, one for each trajectory, the first."""
        with blamed_on(self), self.open() as read:
            values = self.decode(read(tuple(slice(0, size) for size in self.shape)))
        return values.reshape(-1, self.shape[-1])[0]


def sizes_of(box: Box) -> list[int]:
    """The shape of the values in a box."""
    return [part.stop - part.start for part in box]


def require_real(dtype: np.dtype[Any], array: Array) -> None:
    """Refuse text, objects and complex numbers."""
    if dtype.kind not in "biuf":
        raise ValueError(f"{array} holds {dtype.name}: expected real numbers")


def require_memory(size: int, what: object) -> None:
    """Refuse at once to read what could never fit."""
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
