"""A temporary copy of arrays whose fields cannot be read one by one.

In a column-major file each field is spread over all of it, and a compressed one decodes many fields together.
Reading those field by field takes quadratic time. So they are read once, tile by tile, and each tile is
stored with its fields apart.
"""

import math
import os
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np

from picp_fast._utils import host
from picp_fast.io.arrays import Array, Box, Values, blamed_on, cut, replaced, sizes_of

TILE_BYTES = 2**25


class Unpacked:
    """The file has no name, so the system removes it however the process ends."""

    def __init__(self) -> None:
        self._folder = host.scratch_folder()
        self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(
        self, array: Array, box: Box, axis: int, advance: Callable[[int], object]
    ) -> Callable[[Box], Values]:
        """Copy `box`, and give a function that reads the same box for a range of `axis`."""
        order = [axis, *(other for other in array.order if other != axis)]
        tiles: dict[int, list[tuple[Box, int]]] = {}  # with their offsets, by first field
        dtype = array.dtype
        for tile, values in _tiles(array, box):
            dtype = values.dtype
            offset = self._append(values.transpose(order), array)
            tiles.setdefault(tile[axis].start, []).append((tile, offset))
            advance(values.size)
        starts, inverse = sorted(tiles), np.argsort(order)

        def read(wanted: Box) -> Values:
            fields = wanted[axis]
            out = np.empty([sizes_of(wanted)[other] for other in order], dtype)
            first, end = bisect_right(starts, fields.start) - 1, bisect_right(starts, fields.stop - 1)
            for start in starts[first:end]:
                for tile, offset in tiles[start]:
                    part = slice(max(start, fields.start), min(tile[axis].stop, fields.stop))
                    within = replaced(tile, axis, part)
                    target = out[tuple(_shifted(within[other], wanted[other].start) for other in order)]
                    offset += (part.start - start) * target[0].nbytes
                    stored = os.pread(self._file.fileno(), target.nbytes, offset)
                    target[...] = np.frombuffer(stored, dtype).reshape(target.shape)
            return out.transpose(inverse)

        return read

    def _append(self, values: Values, source: Array) -> int:
        offset, rest = self._file.tell(), np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        try:
            while len(rest):
                rest = rest[self._file.write(rest.data) :]
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror}: cannot unpack {source} into {self._folder}. "
                "Set TMPDIR to a folder with more room",
            ) from error
        return offset


def _tiles(array: Array, box: Box) -> Iterator[tuple[Box, Values]]:
    """Whole granules, in the order in which they are stored."""
    steps = list(array.granule)
    for axis in reversed(array.order):
        size = math.prod(map(min, steps, sizes_of(box))) * array.dtype.itemsize
        steps[axis] *= max(1, TILE_BYTES // size)
        if steps[axis] < sizes_of(box)[axis]:
            break
        steps[axis] = array.shape[axis]
    inverse = np.argsort(array.order)
    with blamed_on(array), array.opened() as read:
        for parts in product(*(cut(box[axis], steps[axis]) for axis in array.order)):
            tile = tuple(parts[position] for position in inverse)
            yield tile, read(tile)


def _shifted(part: slice, origin: int) -> slice:
    return slice(part.start - origin, part.stop - origin)
