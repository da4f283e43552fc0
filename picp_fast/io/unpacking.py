"""A temporary copy of arrays whose samples cannot be read one by one.

In a column-major file each sample is spread over all of it, and a compressed one decodes many samples
together. Reading those sample by sample takes quadratic time. So they are read once, tile by tile, and each
tile is stored with its samples apart.
"""

import math
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from picp_fast._utils import host
from picp_fast.io import arrays
from picp_fast.io.arrays import Array, Box, Values, blamed_on, require_real, sizes_of


class Scratch:
    """The file of the copies. It has no name, so the system removes it however the process ends."""

    def __init__(self) -> None:
        self._folder = host.scratch_folder()
        self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def unpack(self, array: Array, box: Box, axes: Sequence[int], advance: Callable[[int], object]) -> Array:
        """A copy of `array` within `box`, in which one index of `axes` can be read alone."""
        order = [*axes, *(axis for axis in array.order if axis not in axes)]
        offsets: list[tuple[Box, int]] = []
        for tile, values in _tiles(array, box):
            require_real(dtype := values.dtype, array)
            offsets.append((tile, self._append(values.transpose(order), array)))
            advance(values.size)

        inverse = np.argsort(order).tolist()

        def laid_out(box: Box, buffer: Values | None = None, offset: int = 0) -> Values:
            return np.ndarray([box[a].stop - box[a].start for a in order], dtype, buffer, offset).transpose(
                inverse
            )

        def read(mapped: Values, wanted: Box) -> Values:
            out = laid_out(wanted)
            for tile, offset in offsets:
                pairs = zip(tile, wanted, strict=True)
                shared = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
                if min(sizes_of(shared)) > 0:
                    out[_within(shared, wanted)] = laid_out(tile, mapped, offset)[_within(shared, tile)]
            return out

        return replace(array, open=lambda: nullcontext(partial(read, np.memmap(self._file, mode="r"))))

    def _append(self, values: Values, source: Array) -> int:
        offset, rest = self._file.tell(), np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        try:
            while len(rest):
                rest = rest[self._file.write(rest.data) :]
        except OSError as error:
            advice = f"cannot unpack {source} into {self._folder}. Set TMPDIR to a folder with more room"
            raise OSError(error.errno, f"{error.strerror}: {advice}") from error
        return offset


def _tiles(array: Array, box: Box) -> Iterator[tuple[Box, Values]]:
    """The box in pieces of whole chunks, in the order in which they are stored."""
    steps, sizes = list(array.chunks or [1] * len(box)), sizes_of(box)
    for axis in reversed(array.order):
        steps[axis] *= max(
            1, arrays.PIECE_BYTES // (math.prod(map(min, steps, sizes)) * array.dtype.itemsize)
        )
        if steps[axis] < sizes[axis]:
            break
        steps[axis] = array.shape[axis]
    with blamed_on(array), array.open() as read:
        for parts in product(*(_split(box[axis], steps[axis]) for axis in array.order)):
            tile = tuple(parts[position] for position in np.argsort(array.order))
            yield tile, read(tile)


def _split(whole: slice, step: int) -> list[slice]:
    """`whole`, cut at the multiples of `step`."""
    starts = range(whole.start // step * step, whole.stop, step)
    return [slice(max(start, whole.start), min(start + step, whole.stop)) for start in starts]


def _within(inner: Box, outer: Box) -> Box:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
