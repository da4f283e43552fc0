"""The arrays of an HDF5 file, with their axes named where the layout is PDEBench's or The Well's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
from h5py import is_hdf5

from picp_fast.io.arrays import Array, Read, Strided, dense_strides
from picp_fast.io.axes import GRID

__all__ = ["arrays_in", "is_hdf5"]

_WELL_COMPONENTS = {"t0_fields": 0, "t1_fields": 1, "t2_fields": 2}
_PDEBENCH_INCOMPRESSIBLE = {"velocity": "ntxyc", "particles": "ntxyc", "force": "nxyc"}


@dataclass(frozen=True, kw_only=True)
class Chunked(Array):
    """A dataset that only the library can decode."""

    chunks: tuple[int, ...]
    is_filtered: bool  # compressed, as a rule: a chunk is then read whole or not at all
    is_reversed: bool  # MATLAB stores its axes last to first

    @contextmanager
    def opened(self) -> Iterator[Read]:
        # Of an unfiltered chunk that does not fit this cache, HDF5 reads only the wanted part.
        with h5py.File(self.path, rdcc_nbytes=2**20) as file:
            dataset = file[self.name]
            yield (lambda box: dataset[box[::-1]].T) if self.is_reversed else dataset.__getitem__

    def is_lazy_along(self, axis: int) -> bool:
        first, *others = self.order
        holds_whole_fields = axis == first and all(self.chunks[a] >= self.shape[a] for a in others)
        return self.chunks[axis] == 1 or (holds_whole_fields and not self.is_filtered)

    @property
    def order(self) -> list[int]:
        return super().order[:: -1 if self.is_reversed else 1]

    @property
    def granule(self) -> tuple[int, ...]:
        return self.chunks


def arrays_in(path: Path) -> Iterator[Array]:
    with h5py.File(path) as file:
        is_matlab = path.suffix.lower() == ".mat" and file.userblock_size > 0
        datasets = _datasets(file.id, "", ())
        arrays = {name: _array(path, name, dataset, file, is_matlab) for name, dataset in datasets}
        if "n_spatial_dims" in file.attrs and "dimensions" in file:
            yield from _the_well(file, arrays)
        else:
            yield from _pdebench(arrays)


def _datasets(group: Any, prefix: str, parents: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """Links are followed, which `visit` does not do. The low-level API is several times as fast."""
    for key in group:
        try:
            item = h5py.h5o.open(group, key)
        except KeyError:  # a link that leads nowhere
            continue
        name = prefix + key.decode()
        if isinstance(item, h5py.h5d.DatasetID) and item.shape is not None:
            yield name, item
        elif isinstance(item, h5py.h5g.GroupID) and item not in (*parents, group) and key != b"#refs#":
            yield from _datasets(item, f"{name}/", (*parents, group))


def _array(path: Path, name: str, dataset: Any, file: Any, is_matlab: bool) -> Array:
    direction = -1 if is_matlab else 1
    shape, dtype = dataset.shape[::direction], dataset.dtype
    header = {"path": path, "name": name, "shape": shape, "dtype": dtype}
    is_plain = (
        dtype.kind in "biuf"
        and dataset.fileno == file.id.fileno
        and dataset.get_storage_size()
        and dataset.get_type() == h5py.h5t.py_create(dtype, logical=True)
    )
    if is_plain and (offset := dataset.get_offset()) is not None:
        return Strided(**header, offset=offset, strides=dense_strides(shape, column_major=is_matlab))
    creation = dataset.get_create_plist()
    chunks = creation.get_chunk() if creation.get_layout() == h5py.h5d.CHUNKED else (1,) * len(shape)
    is_filtered = creation.get_nfilters() > 0
    return Chunked(**header, chunks=chunks[::direction], is_filtered=is_filtered, is_reversed=is_matlab)


def _the_well(file: Any, arrays: Mapping[str, Array]) -> Iterator[Array]:
    """(trajectory, time, *grid, *components). Attributes say which of the first three a field varies over."""
    names = [n.decode() if isinstance(n, bytes) else n for n in file["dimensions"].attrs["spatial_dims"]]
    coordinates = {axis: arrays[f"dimensions/{name}"] for axis, name in zip(GRID, names, strict=False)}
    for name, array in arrays.items():
        group = name.partition("/")[0]
        if group != "scalars" and group not in _WELL_COMPONENTS:
            continue
        attributes = file[name].attrs
        axes = "n" * bool(attributes["sample_varying"]) + "t" * bool(attributes["time_varying"])
        if group != "scalars":
            grid = "".join(coordinates)
            if len(array.shape) < len(axes + grid) + _WELL_COMPONENTS[group]:
                # An axis that the field does not vary over may be left out, or have one point.
                grid = "".join(a for a, varies in zip(grid, attributes["dim_varying"], strict=True) if varies)
            axes += grid
        yield replace(array, axes=(axes + "cd")[: len(array.shape)], coordinates=coordinates)


def _pdebench(arrays: Mapping[str, Array]) -> Iterator[Array]:
    """Its three layouts. An array of any other file comes back as it is."""
    is_incompressible = arrays.keys() >= {*_PDEBENCH_INCOMPRESSIBLE, "t"}
    for name, array in arrays.items():
        group, _, key = name.rpartition("/")
        if key == "data":  # a group for each trajectory
            coordinates = {a: arrays[f"{group}/grid/{a}"] for a in GRID if f"{group}/grid/{a}" in arrays}
            layouts = ["t{}c"] if f"{group}/grid/t" in arrays else []
        else:
            coordinates = {a: arrays[f"{a}-coordinate"] for a in GRID if f"{a}-coordinate" in arrays}
            layouts = ["n{}", "nt{}"]
        layouts = [layout.format("".join(coordinates)) for layout in layouts if coordinates]
        if is_incompressible and name in _PDEBENCH_INCOMPRESSIBLE:
            layouts = [_PDEBENCH_INCOMPRESSIBLE[name]]
        for axes in layouts:
            if len(axes) == len(array.shape) and all(
                points.shape == (array.shape[axes.index(axis)],) for axis, points in coordinates.items()
            ):
                array = replace(array, axes=axes, coordinates=coordinates)
        yield array
