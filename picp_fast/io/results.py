"""Predictions and bands as files: one HDF5 file for all fields, or a VTK image for each."""

import errno
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from pyevtk.vtk import VtkFile, VtkImageData

from picp_fast._utils.files import replacing, writing
from picp_fast.io.arrays import Values
from picp_fast.io.axes import GRID

FORMAT, VERSION = "picp_fast bands", 1

Write = Callable[[int, Mapping[str, Values]], None]  # a batch's first row, and its arrays by name


@dataclass(frozen=True)
class Header:
    indices: Sequence[int]  # of the fields, in the user's files
    lines: Callable[[Sequence[int]], list[Values]]  # the points' positions along each axis of a grid
    alpha: float | None


@contextmanager
def hdf5_writer(path: Path, header: Header) -> Iterator[Write]:
    """HDF5 cannot close a file after a failed write. So it only lays the file out, and we fill it in."""
    with replacing(path) as partial:
        offsets: dict[str, int] = {}

        def write(row: int, arrays: Mapping[str, Values]) -> None:
            with writing(path):
                if not offsets:
                    offsets.update(_lay_out(partial, header, arrays))
                with partial.open("rb+") as file:
                    for name, values in arrays.items():
                        file.seek(offsets[name] + row * values[0].nbytes)
                        file.write(np.ascontiguousarray(values).data)

        yield write


def _lay_out(path: Path, header: Header, arrays: Mapping[str, Values]) -> dict[str, int]:
    count, grid = len(header.indices), arrays["prediction"].shape[2:]
    size = count * (8 + sum(values[0].nbytes for values in arrays.values())) + 8 * sum(grid) + 2**16
    if size > shutil.disk_usage(path.parent).free:
        raise OSError(errno.ENOSPC, "")
    with path.open("wb") as file:
        file.truncate(size)  # fails now if files may not be this large
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with h5py.File(path, "w") as file:
        file.attrs.update(format=FORMAT, version=VERSION)
        if header.alpha is not None:
            file.attrs["alpha"] = header.alpha
        file["index"] = np.asarray(header.indices, np.int64)
        for axis, line in zip(GRID, header.lines(grid), strict=False):
            file[f"coordinates/{axis}"] = line
        return {
            name: file.create_dataset(name, (count, *v.shape[1:]), v.dtype, dcpl=creation).id.get_offset()
            for name, v in arrays.items()
        }


def is_bands_file(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path) as file:
        return str(file.attrs.get("format")) == FORMAT


@contextmanager
def vtk_writer(folder: Path, header: Header) -> Iterator[Write]:
    """ParaView opens the numbered files as one series."""

    def write(row: int, arrays: Mapping[str, Values]) -> None:
        lines = header.lines(arrays["prediction"].shape[2:])
        for offset in range(len(arrays["prediction"])):
            field = {name: values[offset] for name, values in arrays.items()}
            if "upper" in field:
                field["width"] = np.maximum(field["upper"] - field["lower"], 0)
            path = folder / f"field_{header.indices[row + offset]:06}.vti"
            with writing(path), replacing(path) as partial:
                _write_image(partial, field, lines, header.alpha)

    yield write


def _write_image(
    path: Path, field: Mapping[str, Values], lines: Sequence[Values], alpha: float | None
) -> None:
    """Point data, with a component for each channel. VTK runs through components first, then x, y and z."""
    if not 1 <= len(lines) <= len(GRID):
        raise ValueError(f"a VTK image has 1 to 3 axes, and the prediction has {len(lines)}")
    lines = [*lines, *[np.zeros(1)] * (len(GRID) - len(lines))]
    extent = {"start": (0, 0, 0), "end": [len(line) - 1 for line in lines]}
    spacing = list(map(_spacing, GRID, lines))
    notes = {"picp_fast_bands_version": VERSION} | ({} if alpha is None else {"alpha": alpha})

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
        for name, values in field.items():
            image.addHeader(name, values.dtype.name, values[0].size, len(values))
        image.closeData("Point")
        image.closePiece()
        image.closeGrid()
        for values in field.values():
            # pyevtk's appendData makes a Python object of every value.
            image.appendHeader(values.dtype.name, values[0].size, len(values))
            stream.write(np.ascontiguousarray(values.T).data)
        image.save()


def _spacing(axis: str, line: Values) -> float:
    spacing = (float(line[-1]) - float(line[0])) / (len(line) - 1) if len(line) > 1 else 1.0
    even = float(line[0]) + spacing * np.arange(len(line))
    if not math.isfinite(spacing) or not np.abs(line - even).max() < 0.05 * abs(spacing):
        raise ValueError(
            f"a VTK image needs even spacing, and the points along {axis} are uneven: write HDF5"
        )
    return spacing
