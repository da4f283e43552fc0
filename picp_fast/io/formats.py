"""The arrays of a file, from its headers alone. Nothing here unpickles an object."""

import json
import math
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from picp_fast.io import matlab
from picp_fast.io.arrays import (
    BFLOAT16,
    Array,
    Decoder,
    Strided,
    Values,
    Whole,
    blamed_on,
    dense_strides,
    require_memory,
)

_SAFETENSORS_TYPES = {"BOOL": np.dtype(bool), "BF16": BFLOAT16, "C64": np.dtype("<c8")} | {
    f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}")
    for kind in "FIU"
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("F", 8)
}


def arrays_in(path: Path) -> list[Array]:
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(f"cannot tell the format of {path}: expected one of {', '.join(READERS)}")
    with blamed_on(path):
        return list(reader(path))


def _npy(path: Path) -> Iterator[Array]:
    with path.open("rb") as file:
        yield _numpy_array(path, "", file)


def _npz(path: Path) -> Iterator[Array]:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name == member.filename:
                continue
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(_data_offset(file, member))
                yield _numpy_array(path, name, file)
            else:
                with archive.open(member) as stream:
                    yield _numpy_array(path, name, stream, partial(_member, member.filename))


@contextmanager
def _member(name: str, file: IO[bytes]) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(file) as archive, archive.open(name) as stream:
        yield stream


def _numpy_array(path: Path, name: str, file: IO[bytes], decoder: Decoder | None = None) -> Array:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, column_major, dtype = read_header(file)
    strides = dense_strides(shape, column_major)
    return Strided(
        path=path, name=name, shape=shape, dtype=dtype, offset=file.tell(), strides=strides, decoder=decoder
    )


def _data_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """A zip member's bytes follow a header of 30 bytes, which ends with the lengths of two more parts."""
    file.seek(member.header_offset + 26)
    return member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


def _safetensors(path: Path) -> Iterator[Array]:
    """The library would map the file. Its header is a length, and that much JSON."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        if 8 + length > path.stat().st_size:
            raise EOFError("its header is longer than the file")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
        if (dtype := _SAFETENSORS_TYPES.get(entry["dtype"])) is None:
            continue
        if min([start, *shape]) < 0 or stop - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the header gives {name!r} the shape {shape} and {stop - start} bytes")
        offset = 8 + length + start
        yield Strided(
            path=path, name=name, shape=shape, dtype=dtype, offset=offset, strides=dense_strides(shape)
        )


def _torch(path: Path) -> Iterator[Array]:
    """On the meta device torch reads no values, and notes where each storage starts."""
    records = _plain_records(path)
    if not records:
        require_memory(path.stat().st_size, path)
    for name, tensor in _torch_tensors(path, "meta" if records else "cpu").items():
        dtype = _as_numpy(torch.empty(0, dtype=tensor.dtype)).dtype
        header: dict[str, Any] = {"path": path, "name": name, "shape": tuple(tensor.shape), "dtype": dtype}
        storage = tensor.untyped_storage()
        start = getattr(storage, "_checkpoint_offset", -1)
        if records.get(start) == storage.nbytes() and not tensor.is_neg():
            offset = start + int(tensor.storage_offset()) * dtype.itemsize
            yield Strided(**header, offset=offset, strides=tensor.stride())
        else:
            yield Whole(**header, load=partial(_load_tensor, path, name))


def _plain_records(path: Path) -> dict[int, int]:
    """The size of each uncompressed, little-endian record, by offset. torch wrote no zip before 1.6."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return {}
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if any(m.filename.endswith("/byteorder") and archive.read(m) != b"little" for m in members):
                return {}
            stored = (member for member in members if member.compress_type == zipfile.ZIP_STORED)
            return {_data_offset(file, member): member.file_size for member in stored}


def _torch_tensors(path: Path, device: str) -> dict[str, Tensor]:
    try:
        return dict(_leaves(torch.load(path, device, weights_only=True)))
    except pickle.UnpicklingError as error:
        raise ValueError(
            "it holds more than tensors in dicts, lists and tuples, and unpickling the rest could run code. "
            "Save NumPy arrays with numpy.savez"
        ) from error


def _leaves(value: object, *keys: object) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        yield "/".join(map(str, keys)), value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, *keys, key)


def _load_tensor(path: Path, name: str) -> Values:
    return _as_numpy(_torch_tensors(path, "cpu")[name])


def _as_numpy(tensor: Tensor) -> Values:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.uint16).numpy().view(BFLOAT16)
    return tensor.numpy(force=True)


def _hdf5(path: Path) -> Iterator[Array]:
    from picp_fast.io import hdf5

    return hdf5.arrays_in(path)


def _matlab(path: Path) -> Iterator[Array]:
    from picp_fast.io import hdf5

    return (hdf5 if hdf5.is_hdf5(path) else matlab).arrays_in(path)  # version 7.3 is HDF5


READERS: dict[str, Callable[[Path], Iterator[Array]]] = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), _hdf5),
    ".npy": _npy,
    ".npz": _npz,
    **dict.fromkeys((".pt", ".pth"), _torch),
    ".mat": _matlab,
    ".safetensors": _safetensors,
}
