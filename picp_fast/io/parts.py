"""One array as fields: cut as the user asked, checked, and with its axes in a batch's order."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from picp_fast.io.arrays import (
    BFLOAT16,
    Box,
    Read,
    Strided,
    Values,
    Whole,
    blamed_on,
    replaced,
    require_memory,
    sizes_of,
)
from picp_fast.io.axes import GRID, LETTERS
from picp_fast.io.catalog import Match
from picp_fast.io.ranges import Cuts, picked
from picp_fast.io.unpacked import Unpacked


class Part:
    """The fields of one array. If it has no axis of fields, it is one field, or stands for `count`."""

    def __init__(self, match: Match, axes: str, cuts: Cuts) -> None:
        array, self.wildcards = match
        self.array, self.axes = array, axes
        if len(axes) != len(array.shape):
            raise ValueError(f"{array} is shaped {array.shape}: expected the axes {axes}")
        # In a layout that we know, an array is constant along the axes that it lacks.
        if array.axes is None and (absent := set(cuts) - set(axes)):
            raise ValueError(f"cannot cut {array} along {min(absent)}: its axes are {axes}")
        self.axis = axes.index("n") if "n" in axes else None
        self.count = 1 if self.axis is None else array.shape[self.axis]
        self.ranges = {
            axis: picked(cuts.get(axis, slice(None)), size, f"entries along {axis} of {array}")
            if size > 1 or axis not in GRID
            else range(1)
            for axis, size in zip(axes, array.shape, strict=True)
        }
        self.sizes = {axis: len(chosen) for axis, chosen in self.ranges.items() if axis != "n"}
        self.box = tuple(slice(chosen[0], chosen[-1] + 1) for chosen in self.ranges.values())
        self._steps: Any = (*(slice(None, None, chosen.step) for chosen in self.ranges.values()), ...)
        self._order = sorted(range(len(axes)), key=lambda position: LETTERS.index(axes[position]))
        self._unpacked: Read | None = None
        self._check_header()

    @property
    def is_lazy(self) -> bool:
        return self.axis is None or self.count == 1 or self.array.is_lazy_along(self.axis)

    def box_of(self, fields: slice) -> Box:
        return self.box if self.axis is None else replaced(self.box, self.axis, fields)

    def unpack(self, fields: slice, store: Unpacked, advance: Callable[[int], object]) -> None:
        assert self.axis is not None
        self._unpacked = store.add(self.array, self.box_of(fields), self.axis, advance)

    @contextmanager
    def opened(self) -> Iterator[Read]:
        with ExitStack() as stack:
            with blamed_on(self.array):
                read = self._unpacked or stack.enter_context(self.array.opened())
            yield read
            with blamed_on(self.array):  # closing may check a checksum
                stack.close()

    def read(self, read: Read, fields: slice, dtype: np.dtype[Any]) -> Values:
        """(fields or 1, channels, *grid), in which the channels run over t, then c, then d."""
        try:
            pieces = [np.asarray(read(box))[self._steps] for box in self._pieces(self.box_of(fields))]
        except Exception:
            with blamed_on(self.name_of(fields.start, fields.stop)):
                raise
        stored = np.concatenate(pieces, self.axes.index("t")) if len(pieces) > 1 else pieces[0]
        stored = stored.transpose(self._order)
        if stored.dtype == BFLOAT16:
            stored = (stored["bfloat16"].astype(np.uint32) << 16).view(np.float32)
        with np.errstate(over="ignore"):
            values = np.require(stored, dtype, ["C", "WRITEABLE", "ALIGNED"])
        values = values.reshape(1 if self.axis is None else len(values), self.channels, *self.grid.values())
        if stored.dtype.kind == "f" and not np.isfinite(values).all():
            row = int(np.isfinite(values).reshape(len(values), -1).all(1).argmin())
            was_finite = np.isfinite(stored.reshape(len(values), -1)[row]).all()
            found = "NaN" if np.isnan(values[row]).any() else "an infinity"
            found = f"a value too large for {dtype}" if was_finite else found
            raise ValueError(f"{self.name_of(fields.start + row, fields.start + row + 1)} holds {found}")
        return values

    @property
    def channels(self) -> int:
        return math.prod(self.sizes.get(axis, 1) for axis in "tcd")

    @property
    def grid(self) -> dict[str, int]:
        return {axis: self.sizes[axis] for axis in GRID if axis in self.sizes}

    def name_of(self, start: int, stop: int) -> str:
        if self.axis is None:
            return str(self.array)
        which = f"field {start}" if stop == start + 1 else f"fields {start} to {stop - 1}"
        return f"{which} of {self.array}"

    def _pieces(self, box: Box) -> list[Box]:
        """Time steps that lie apart are read one by one, since a whole trajectory may not fit in memory."""
        time = self.axes.find("t")
        if time < 0 or self.ranges["t"].step == 1 or not self.is_lazy:
            return [box]
        if next(axis for axis in self.array.order if axis != self.axis) != time:
            return [box]
        return [replaced(box, time, slice(step, step + 1)) for step in self.ranges["t"]]

    def _check_header(self) -> None:
        array = self.array
        first_piece = self._pieces(self.box_of(slice(0, 1)))[0]
        held = array.shape if isinstance(array, Whole) else sizes_of(first_piece)
        size = math.prod(held) * array.dtype.itemsize + 4 * math.prod(self.sizes.values())
        require_memory(size, f"one field of {array}, which is shaped {array.shape},")
        if isinstance(array, Strided) and array.decoder is None:
            length = array.path.stat().st_size
            if array.end > length:
                first = 0
                if self.axis is not None and array.is_lazy_along(self.axis):
                    first = max(0, length - array.offset) // (array.strides[self.axis] * array.dtype.itemsize)
                raise ValueError(
                    f"{self.name_of(first, first + 1)} is cut short: the file is truncated, with "
                    f"{length:,} of at least {array.end:,} bytes"
                )
