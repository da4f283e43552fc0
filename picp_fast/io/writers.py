"""Predictions and bands as files: one HDF5 file for all samples, or a VTK file for each."""

import errno
import io
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from pyevtk.vtk import VtkFile, VtkImageData

from picp_fast._utils.files import replacing, staging, writing
from picp_fast.io.arrays import Values
from picp_fast.io.layouts import GRID, even_spacing
from picp_fast.io.meshes import VERSION, VERSION_NOTE, MeshFiles, write_mesh

FORMAT = "picp_fast bands"
_RAGGED_VERSION = 2  # of an HDF5 file with a group for each sample
_EVEN = "write HDF5: a VTK image needs even spacing, and"

Write = Callable[[int, Mapping[str, Values]], None]  # a batch's first row, and its arrays by name


@dataclass(frozen=True)
class Header:
    """What is written beside the arrays."""

    indices: Sequence[int]  # of the samples, in the user's files
    lines: Callable[[Sequence[int]], list[Values]]  # the points' positions along each axis of a grid
    alpha: float | None
    is_ragged: bool = False  # the samples differ in size
    meshes: MeshFiles | None = None  # that the samples lie on


@contextmanager
def hdf5_writer(path: Path, header: Header) -> Iterator[Write]:
    """Gives a function that writes a batch. The file replaces `path` once all are written."""
    with replacing(path) as partial, _DeferredErrors(partial, "w+") as raw:
        with h5py.File(raw, "w") as file:

            def write(row: int, arrays: Mapping[str, Values]) -> None:
                with writing(path):
                    if not len(file):
                        _begin(file, header, arrays, shutil.disk_usage(partial).free)
                    for offset in range(len(arrays["prediction"])) if header.is_ragged else ():
                        group = file.create_group(f"samples/{header.indices[row + offset]:06}")
                        group.update({name: values[offset] for name, values in arrays.items()})
                        _write_positions(group, header, row + offset, arrays["prediction"].shape[2:])
                    for name, values in arrays.items() if not header.is_ragged else ():
                        file[name][row : row + len(values)] = values
                    raw.raise_error()

            yield write
        with writing(path):
            raw.raise_error()


class _DeferredErrors(io.FileIO):
    """HDF5 crashes the process after a failed write. So this file keeps the error until it is asked."""

    _error: OSError | None = None

    def write(self, data: Any, /) -> int:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error
        return len(data)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = error
            return 0

    def raise_error(self) -> None:
        if self._error is not None:
            raise self._error


def _begin(file: Any, header: Header, arrays: Mapping[str, Values], room: int) -> None:
    file.attrs.update(format=FORMAT, version=_RAGGED_VERSION if header.is_ragged else VERSION)
    if header.alpha is not None:
        file.attrs["alpha"] = header.alpha
    count = len(header.indices)
    if not header.is_ragged:
        if count * sum(values[0].nbytes for values in arrays.values()) > room:
            raise OSError(errno.ENOSPC, "")
        _write_positions(file, header, 0, arrays["prediction"].shape[2:])
        for name, values in arrays.items():
            file.create_dataset(name, (count, *values.shape[1:]), values.dtype)
    file["index"] = np.asarray(header.indices, np.int64)


def _write_positions(group: Any, header: Header, row: int, grid: Sequence[int]) -> None:
    if header.meshes is not None and grid:
        group["points"] = header.meshes.points(row)
    elif grid:
        group.update(
            {f"coordinates/{axis}": line for axis, line in zip(GRID, header.lines(grid), strict=False)}
        )


def read_band(path: Path, index: int | None) -> dict[str, Any]:
    """One sample of a bands file, by its number in the input: its arrays as a batch, and its places."""
    path.open("rb").close()  # for the system's own error
    if not (h5py.is_hdf5(path) and is_bands_file(path)):
        raise ValueError(f"{path} is not a file from picp predict --out")
    with h5py.File(path) as file:
        if file.attrs["version"] > _RAGGED_VERSION:
            raise ValueError(f"{path} has format version {file.attrs['version']}: upgrade picp_fast")
        indices = file["index"][:].tolist()
        if index is not None and index not in indices:
            raise ValueError(f"{path} holds the samples {indices[0]} to {indices[-1]}, but not {index}")
        row = 0 if index is None else indices.index(index)
        group, part = (file[f"samples/{indices[row]:06}"], ()) if "samples" in file else (file, row)
        found = {
            name: group[name][part][None]
            for name in ("prediction", "center", "lower", "upper")
            if name in group
        }
        places = {"points": group["points"][:]} if "points" in group else {}
        lines = [line[:] for line in group.get("coordinates", {}).values()]
        return found | places | {"coordinates": lines, "index": indices[row]}


def is_bands_file(path: Path) -> bool:
    """Whether one of these writers made the file."""
    if not h5py.is_hdf5(path):
        with path.open("rb") as image:
            start = image.read(4096)
            image.seek(max(0, path.stat().st_size - 64))
            return VERSION_NOTE.encode() in start + image.read()
    with h5py.File(path) as file:
        return str(file.attrs.get("format")) == FORMAT


def images_in(folder: Path) -> list[Path]:
    """The files that ParaView would open as one series with those of `vtk_writer`."""
    return [path for path in folder.glob("field_*.vt[iu]") if re.fullmatch(r"field_\d+", path.stem)]


@contextmanager
def vtk_writer(folder: Path, header: Header) -> Iterator[Write]:
    """Gives a function that writes a batch. Once all are written, they replace an earlier series."""
    with staging(folder / "field_.vti") as partial:
        partial.mkdir()

        def write(row: int, arrays: Mapping[str, Values]) -> None:
            for offset in range(len(arrays["prediction"])):
                sample = {name: values[offset] for name, values in arrays.items()}
                if "upper" in sample:
                    sample["width"] = np.maximum(sample["upper"] - sample["lower"], 0)
                name = f"field_{header.indices[row + offset]:06}.{'vtu' if header.meshes else 'vti'}"
                with writing(folder / name):
                    if meshes := header.meshes:
                        batch = {key: values[None] for key, values in sample.items()}
                        write_mesh(partial / name, meshes.mesh(row + offset), batch, on_cells=meshes.on_cells)
                    else:
                        _write_image(partial / name, sample, header)

        yield write
        for earlier in images_in(folder):
            earlier.unlink()
        for image in images_in(partial):
            image.replace(folder / image.name)


def _write_image(path: Path, arrays: Mapping[str, Values], header: Header) -> None:
    """Point data, with a component for each channel. VTK runs through components first, then x, y and z."""
    grid, alpha = arrays["prediction"].shape[1:], header.alpha
    if not 1 <= len(grid) <= len(GRID):
        raise ValueError(f"a VTK image has 1 to 3 axes, and the prediction has {len(grid)}")
    lines = header.lines(grid)
    lines = [*lines, *[np.zeros(1)] * (len(GRID) - len(lines))]
    extent = {"start": (0, 0, 0), "end": [len(line) - 1 for line in lines]}
    spacing = [even_spacing(line, _EVEN, axis) for axis, line in zip(GRID, lines, strict=True)]
    notes = {VERSION_NOTE: VERSION} | ({} if alpha is None else {"alpha": alpha})

    image = VtkFile(str(path.with_suffix("")), VtkImageData)
    with image.xml.stream as stream:
        image.openGrid(origin=[float(line[0]) for line in lines], spacing=spacing, **extent)
        image.openData("Field")
        for name, value in notes.items():
            image.xml.openElement("DataArray")
            image.xml.addAttributes(Name=name, type="Float64", NumberOfTuples=1, format="ascii")
            image.xml.addText(str(value)).closeElement("DataArray")
        image.closeData("Field")
        image.openPiece(**extent)
        image.openData("Point", scalars="prediction")
        for name, values in arrays.items():
            image.addHeader(name, values.dtype.name, values[0].size, len(values))
        image.closeData("Point")
        image.closePiece()
        image.closeGrid()
        for values in arrays.values():
            # pyevtk's appendData makes a Python object of every value.
            image.appendHeader(values.dtype.name, values[0].size, len(values))
            stream.write(np.ascontiguousarray(values.T).data)
        image.save()
