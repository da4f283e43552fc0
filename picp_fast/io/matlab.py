"""The arrays of a MAT-file of version 5 to 7. SciPy can only load one whole, and it may be 2 GB.

After 128 bytes of header come elements, each a type, a length and that many bytes. A variable is a matrix
element, perhaps inside a zlib stream, and holds further elements: flags, shape, name and column-major values.
"""

import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from picp_fast.io.arrays import Array, Decoder, Strided, dense_strides

_MATRIX, _COMPRESSED = 14, 15
_VALUE_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_STRUCT, _NUMERIC_CLASSES, _COMPLEX_FLAG = 2, range(6, 16), 0x800
_BLOCK_BYTES = 2**16


def arrays_in(path: Path) -> Iterator[Array]:
    with path.open("rb") as file:
        order = {b"IM": "<", b"MI": ">"}.get(file.read(128)[126:])
        if order is None:
            raise ValueError("expected a MAT-file of version 5 or later")
        elements, size = _Elements(path, file, order, None), path.stat().st_size
        while file.tell() < size:
            kind, length, _ = elements.tag()
            start = file.tell()
            if kind == _COMPRESSED:
                if start + length > size:
                    raise EOFError("the file ends within a variable")
                inner = replace(elements, file=_Inflated(file, start), decoder=partial(_inflated, start))
                inner.tag()
                yield from inner.matrix(None)
            elif kind == _MATRIX:
                yield from elements.matrix(None)
            file.seek(start + length)


@dataclass(frozen=True)
class _Elements:
    path: Path
    file: Any
    order: str
    decoder: Decoder | None

    def tag(self) -> tuple[int, int, int]:
        """The next element's type and length, and its length with padding."""
        (kind,) = struct.unpack(f"{self.order}I", self.file.read(4))
        if kind >> 16:  # up to four bytes share a word with their length
            return kind & 0xFFFF, kind >> 16, 4
        (length,) = struct.unpack(f"{self.order}I", self.file.read(4))
        return kind, length, -(-length // 8) * 8

    def content(self) -> bytes:
        _, length, padded = self.tag()
        return self.file.read(padded)[:length]

    def integers(self) -> list[int]:
        return np.frombuffer(self.content(), f"{self.order}u4").tolist()

    def matrix(self, name: str | None) -> Iterator[Array]:
        """Numbers, or those in a struct. A struct's members have their names from it."""
        flags = self.integers()[0]
        if flags & 0xFF not in (_STRUCT, *_NUMERIC_CLASSES):
            return
        shape, own_name = tuple(self.integers()), self.content().decode()
        name = name or own_name
        if not name:  # MATLAB's own notes
            return
        if flags & 0xFF == _STRUCT:
            yield from self._members(name) if math.prod(shape) == 1 else ()
            return
        kind, length, _ = self.tag()
        dtype = np.dtype(self.order + _VALUE_TYPES[kind])
        if length != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{name!r} has the shape {shape} and {length} bytes")
        yield Strided(
            path=self.path,
            name=name,
            shape=shape,
            dtype=np.dtype(complex) if flags & _COMPLEX_FLAG else dtype,  # to be listed, and refused
            offset=self.file.tell(),
            strides=dense_strides(shape, column_major=True),
            decoder=self.decoder,
        )

    def _members(self, name: str) -> Iterator[Array]:
        width, text = self.integers()[0], self.content()
        for start in range(0, len(text), width):
            member = text[start : start + width].partition(b"\0")[0].decode()
            _, length, _ = self.tag()
            end = self.file.tell() + length
            if length:
                yield from self.matrix(f"{name}/{member}")
            self.file.seek(end)


class _Inflated:
    """The content of the zlib stream at `start`, as a file."""

    def __init__(self, file: Any, start: int) -> None:
        self._file, self._start = file, start
        self._rewind()

    def _rewind(self) -> None:
        self._file.seek(self._start)
        self._zlib, self._position = zlib.decompressobj(), 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: float) -> None:
        if position < self._position:
            self._rewind()
        while self._position < position and self.read(int(min(position - self._position, _BLOCK_BYTES))):
            pass

    def read(self, size: int) -> bytes:
        pieces = []
        while size and not self._zlib.eof:
            source = self._zlib.unconsumed_tail or self._file.read(_BLOCK_BYTES)
            pieces.append(self._zlib.decompress(source, size))
            if not (source or pieces[-1]):
                raise EOFError("the file ends within a variable")
            size -= len(pieces[-1])
        self._position += sum(map(len, pieces))
        return b"".join(pieces)

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer.data[: len(content)] = content
        return len(content)


@contextmanager
def _inflated(start: int, file: Any) -> Iterator[_Inflated]:
    yield (stream := _Inflated(file, start))
    stream.seek(math.inf)  # the checksum is at the end
