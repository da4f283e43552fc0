"""The arrays of a file. Each format's own library reads it, and nothing here unpickles an object."""

import math
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from picp_fast.io import arrays, layouts
from picp_fast.io.arrays import Array, Box, Read, Values, blamed_on, require_memory, sizes_of

_CF_ATTRIBUTES = "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"
# Values are read as stored, for `Array.decode`. xarray's `open_groups` ignores `decode_cf=False`.
_RAW: dict[str, Any] = dict.fromkeys(("mask_and_scale", "decode_times", "decode_timedelta"), False)
_NETCDF_UNWRITTEN = {"int16": {"_FillValue": -32767}, "int32": {"_FillValue": -2147483647}}
_MATLAB_TYPES = {"double": "f8", "single": "f4", "logical": "?"} | {
    name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")
}
_MANY_ARRAYS = 32  # parsing the index of a file with more, again for every batch, would take quadratic time


def arrays_in(path: Path) -> list[Array]:
    """The arrays of a file or a Zarr store, whose extension tells its format."""
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(f"cannot tell the format of {path}: expected one of {', '.join(READERS)}")
    with blamed_on(path):
        return list(reader(path))


def _npy(path: Path) -> Iterator[Array]:
    with path.open("rb") as file:
        shape, dtype, strides = _numpy_header(file)
        stored = path.stat().st_size - file.tell()
    is_short = not dtype.hasobject and stored < math.prod(shape) * dtype.itemsize
    cut_short_at = stored // max(strides, default=1) if is_short else None

    def opened() -> Any:
        return nullcontext(np.asarray(np.load(path, mmap_mode="r")).__getitem__)

    yield Array(path, "", shape, dtype, opened, strides, cut_short_at=cut_short_at)


def _npz(path: Path) -> Iterator[Array]:
    """`numpy.load` would hold a whole array, so each is read as a stream."""

    @contextmanager
    def opened(member: str) -> Iterator[Read]:
        with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            _, dtype, strides = _numpy_header(stream)
            yield partial(_read_stream, stream, stream.tell(), dtype, strides)

    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if (name := member.removesuffix(".npy")) != member:
                with archive.open(member) as stream:
                    shape, dtype, strides = _numpy_header(stream)
                yield Array(path, name, shape, dtype, partial(opened, member), strides, is_stream=True)


def _numpy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any], list[int]]:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_column_major, dtype = read_header(file)
    faster = [shape[:axis] if is_column_major else shape[axis + 1 :] for axis in range(len(shape))]
    return shape, dtype, [dtype.itemsize * math.prod(sizes) for sizes in faster]


def _read_stream(stream: IO[bytes], origin: int, dtype: np.dtype[Any], strides: Any, box: Box) -> Values:
    """Reads from the box's first value to its last, in halves if the gaps between them are too large."""
    sizes = sizes_of(box)
    span = dtype.itemsize + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if span > math.prod(sizes) * dtype.itemsize + arrays.PIECE_BYTES:
        axis = max(range(len(box)), key=lambda axis: (sizes[axis] > 1, strides[axis]))
        middle = box[axis].start + sizes[axis] // 2
        parts = slice(box[axis].start, middle), slice(middle, box[axis].stop)
        halves = ((*box[:axis], part, *box[axis + 1 :]) for part in parts)
        return np.concatenate([_read_stream(stream, origin, dtype, strides, b).copy() for b in halves], axis)
    stream.seek(origin + sum(part.start * stride for part, stride in zip(box, strides, strict=True)))
    return np.ndarray(sizes, dtype, stream.read(span), strides=strides)


def _torch(path: Path) -> Iterator[Array]:
    require_memory(path.stat().st_size, path)  # torch's map is writable, so the system counts all of it
    can_map = is_archive = zipfile.is_zipfile(path)  # not before torch 1.6
    if can_map:
        with zipfile.ZipFile(path) as archive:
            can_map = all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())

    def load() -> dict[str, Tensor]:
        try:
            return dict(_leaves(torch.load(path, "cpu", weights_only=True, mmap=can_map)))
        except pickle.UnpicklingError as error:
            if not is_archive:  # which torch 2.16 refuses, whatever it holds
                raise ValueError(
                    "it is not in the format that torch has written since 1.6, and unpickling it could run "
                    "code. If you trust it, load it with torch.load(weights_only=False), and save its "
                    "tensors again"
                ) from error
            raise ValueError(
                "it holds more than tensors in dicts, lists and tuples, and unpickling the rest could run "
                "code. Save NumPy arrays with numpy.savez"
            ) from error

    tensors = load()
    opened = _opener(path, load, len(tensors))
    for name, tensor in tensors.items():
        shape, dtype = tuple(tensor.shape), _as_numpy(tensor.new_empty(0)).dtype
        yield Array(path, name, shape, dtype, partial(opened, name), tensor.stride(), is_stream=not can_map)


def _safetensors(path: Path) -> Iterator[Array]:
    from safetensors import safe_open

    def load(framework: str) -> dict[str, Any]:
        file = safe_open(path, framework)
        return {name: file.get_slice(name) for name in file.offset_keys()}

    slices = load("numpy")
    # NumPy's map is read-only, so the file may be larger than memory. But only torch has the short floats.
    framework = "pt" if any(s.get_dtype().startswith(("BF", "F8")) for s in slices.values()) else "numpy"
    opened = _opener(path, partial(load, framework), len(slices))
    for name, values in load(framework).items():
        if all(shape := tuple(values.get_shape())):
            dtype = _as_numpy(values[(slice(0, 1),) * len(shape)]).dtype
            yield Array(path, name, shape, dtype, partial(opened, name))


def _matlab(path: Path) -> Iterator[Array]:
    """Before version 7.3, which is HDF5, SciPy loads a variable whole. The format limits one to 2 GiB."""
    import h5py
    import scipy.io

    def load(variable: str) -> dict[str, Values]:
        return dict(_leaves(scipy.io.loadmat(path, variable_names=[variable])[variable], variable))

    if h5py.is_hdf5(path):
        yield from _hdf5(path)
        return
    for variable, shape, kind in scipy.io.whosmat(path):
        if kind == "struct":
            members = {name: (values.shape, values.dtype) for name, values in load(variable).items()}
        else:
            members = {variable: (shape, np.dtype(_MATLAB_TYPES[kind]))} if kind in _MATLAB_TYPES else {}
        opened = _opener(path, partial(load, variable), len(members))
        for name, (shape, dtype) in members.items():
            yield Array(path, name, shape, dtype, partial(opened, name), range(len(shape)), is_stream=True)


def _opener(path: Path, load: Callable[[], Mapping[str, Any]], count: int) -> Callable[[str], Any]:
    """`Array.open`, by name, for a library that loads or maps `count` arrays of a file at once."""
    # By the file's state, since a map of a file that has shrunk crashes the process.
    cached = lru_cache(int(count > _MANY_ARRAYS))(lambda size, modified: load())

    @contextmanager
    def opened(name: str) -> Iterator[Read]:
        state = path.stat()
        values = cached(state.st_size, state.st_mtime_ns)[name]
        yield lambda box: _as_numpy(values[box])

    return opened


def _leaves(value: Any, *keys: object) -> Iterator[tuple[str, Any]]:
    """The arrays in nested dicts, lists, tuples and MATLAB structs, each named by its path."""
    if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
        value = dict(zip(value.dtype.names, value.item(), strict=True))
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, *keys, key)
    elif isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.layout == torch.strided):
        yield "/".join(map(str, keys)), value


def _as_numpy(values: Any) -> Values:
    if isinstance(values, Tensor):
        is_short = values.is_floating_point() and values.itemsize < 4 and values.dtype != torch.float16
        values = (values.float() if is_short else values).numpy(force=True)
        values.flags.writeable = False  # it may be mapped
    return np.asarray(values)


def _hdf5(path: Path) -> Iterator[Array]:
    import h5py

    def datasets(group: Any, prefix: str, parents: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
        """Unlike `visititems`, this follows links. One that leads nowhere gives None."""
        for key, item in group.items():
            if isinstance(item, h5py.Dataset) and item.shape is not None:
                yield prefix + key, item
            elif isinstance(item, h5py.Group) and item not in (*parents, group) and key != "#refs#":
                yield from datasets(item, f"{prefix}{key}/", (*parents, group))

    with h5py.File(path) as file:
        is_reversed = path.suffix.lower() == ".mat" and file.userblock_size > 0  # MATLAB is column-major
        found = {}
        for name, dataset in datasets(file, "", ()):
            shape, chunks, strides = dataset.shape, dataset.chunks, range(0)
            if chunks and chunks[1:] == shape[1:] and not dataset.id.get_create_plist().get_nfilters():
                chunks = None  # as good as contiguous
            if is_reversed:
                shape, chunks, strides = shape[::-1], chunks and chunks[::-1], range(len(shape))
            opened, encoding = partial(_open_hdf5, path, name, is_reversed), _encoding(dataset.attrs)
            found[name] = Array(path, name, shape, dataset.dtype, opened, strides, chunks, encoding=encoding)
        yield from layouts.the_well(file, found) if layouts.is_the_well(file) else layouts.pdebench(found)


@contextmanager
def _open_hdf5(path: Path, name: str, is_reversed: bool = False) -> Iterator[Read]:
    import h5py

    # Of an uncompressed chunk that does not fit this cache, HDF5 reads only the wanted part.
    with h5py.File(path, rdcc_nbytes=2**20) as file:
        dataset = file[name]
        yield (lambda box: dataset[box[::-1]].T) if is_reversed else dataset.__getitem__


def _netcdf(path: Path) -> Iterator[Array]:
    import h5py
    import xarray

    @contextmanager
    def open_classic(name: str) -> Iterator[Read]:
        with xarray.open_dataset(path, engine="scipy", **_RAW) as dataset:
            yield lambda box: dataset.variables[name][box].values

    if h5py.is_hdf5(path):  # version 4. h5py reopens it for a batch in a fraction of xarray's time.
        groups = xarray.open_groups(path, engine="h5netcdf", phony_dims="access", **_RAW)
        return _variables(path, groups, partial(_open_hdf5, path))
    with path.open("rb") as file:
        if file.read(4) == b"CDF\x05":
            raise NotImplementedError("SciPy does not read CDF-5: convert it with nccopy -k nc4")
    groups = {"/": xarray.open_dataset(path, engine="scipy", **_RAW)}
    return _variables(path, groups, open_classic)


def _zarr(path: Path) -> Iterator[Array]:
    import xarray
    import zarr

    root = zarr.open(path, mode="r")
    members = root.members(max_depth=None) if isinstance(root, zarr.Group) else [("", root)]
    stored: dict[str, Any] = {name: member for name, member in members if isinstance(member, zarr.Array)}

    def opened(name: str) -> Any:
        return nullcontext(stored[name].__getitem__)

    if all(name and _has_dimension_names(array) for name, array in stored.items()):
        yield from _variables(
            path, xarray.open_groups(path, engine="zarr", consolidated=False, **_RAW), opened
        )
        return
    for name, array in stored.items():  # xarray opens no store without names
        header = path, name, array.shape, array.dtype, partial(opened, name)
        yield Array(*header, chunks=array.chunks, encoding=_encoding(array.attrs))


def _has_dimension_names(array: Any) -> bool:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return bool(names or not array.shape)


def _variables(path: Path, groups: Mapping[str, Any], opened: Callable[[str], Any]) -> Iterator[Array]:
    """The variables of xarray's data sets, which `groups` holds by their paths."""
    for group, dataset in groups.items():
        with dataset:
            found = {}
            for key, variable in dataset.variables.items():
                name, encoding = f"{group}/{key}".lstrip("/"), _encoding(variable.attrs)
                if path.suffix.lower() != ".zarr" and not {"_FillValue", "missing_value"} & {*variable.attrs}:
                    encoding |= _NETCDF_UNWRITTEN.get(variable.dtype.name, {})
                chunks = tuple((variable.encoding.get("preferred_chunks") or {}).values()) or None
                header = path, name, variable.shape, variable.dtype, partial(opened, name)
                found[key] = Array(*header, chunks=chunks, encoding=encoding, dimensions=variable.dims)
            yield from layouts.named_dimensions(dataset, found)


def _encoding(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that change what stored values mean."""
    found = {name: attributes[name] for name in attributes if name in _CF_ATTRIBUTES}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in found.items()}


READERS: dict[str, Callable[[Path], Iterator[Array]]] = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), _hdf5),
    **dict.fromkeys((".nc", ".nc4"), _netcdf),
    ".zarr": _zarr,
    ".npy": _npy,
    ".npz": _npz,
    **dict.fromkeys((".pt", ".pth"), _torch),
    ".mat": _matlab,
    ".safetensors": _safetensors,
}
