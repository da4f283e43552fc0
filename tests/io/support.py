"""Files as other programs write and read them."""

import resource
import struct
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import h5py
import meshio
import numpy as np
import safetensors.torch
import scipy.io
import torch
import xarray
import zarr


def fields(count=7, grid=(6, 5), channels=(2, 1)):
    """Small integers, which every type holds exactly."""
    generator = np.random.default_rng(0)
    return [generator.integers(1, 100, (count, c, *grid)).astype("f4") for c in channels]


def hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **options)
    return path


def matlab_73(path, arrays, **options):
    """HDF5 behind a header of 512 bytes, with the axes reversed."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values.T, **options).attrs["MATLAB_class"] = np.bytes_("single")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


def numpy_archive(save):
    def write(path, arrays):
        with path.open("wb") as file:
            save(file, **arrays)

    return write


def tensors(arrays):
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


def through_xarray(**options):
    """With dimensions whose names tell nothing."""

    def write(path, arrays):
        variables = {
            name: ([f"{name}_dim_{axis}" for axis in range(v.ndim)], v) for name, v in arrays.items()
        }
        save_xarray(path, xarray.Dataset(variables), **options)

    return write


def save_xarray(path, dataset, **options):
    if path.suffix == ".zarr":
        dataset.to_zarr(path, consolidated=False, **options)
    else:
        dataset.to_netcdf(path, **options)
    return path


def plain_zarr(path, arrays):
    zarr.save_group(path, **arrays)


WRITERS = {
    "plain.h5": hdf5,
    "chunked.HDF5": lambda path, arrays: hdf5(path, arrays, chunks=True),
    "gzip.h5": lambda path, arrays: hdf5(path, arrays, compression="gzip", shuffle=True),
    "four.nc": through_xarray(engine="h5netcdf"),
    "plain.npz": numpy_archive(np.savez),
    "compressed.NPZ": numpy_archive(np.savez_compressed),
    "zip.pt": lambda path, arrays: torch.save(tensors(arrays), path),
    "five.mat": lambda path, arrays: scipy.io.savemat(path, arrays),
    "compressed.MAT": lambda path, arrays: scipy.io.savemat(path, arrays, False, do_compression=True),
    "seven.mat": matlab_73,
    "seven-gzip.mat": lambda path, arrays: matlab_73(path, arrays, compression="gzip"),
    "plain.safetensors": lambda path, arrays: safetensors.torch.save_file(
        {name: values.contiguous() for name, values in tensors(arrays).items()}, path
    ),
}
if torch.__version__ < "2.16":  # which no longer reads that format without running code
    WRITERS["legacy.pth"] = lambda path, arrays: torch.save(
        tensors(arrays), path, _use_new_zipfile_serialization=False
    )


def write(folder, name, **arrays):
    WRITERS[name](folder / name, arrays)
    return folder / name


def assert_holds(data, *expected):
    """As a batch, sample by sample, and as a DataLoader asks."""
    expected = [torch.as_tensor(np.ascontiguousarray(values, "f4")) for values in expected]
    order = [len(data) - 1, *range(len(data) - 1)]
    assert len(data) == len(expected[0])
    assert data.shapes == tuple(values.shape[1:] for values in expected)
    torch.testing.assert_close(list(data[:]), expected, rtol=0, atol=0)
    for index, loaded in zip(order, data.__getitems__(order), strict=True):
        for item in (loaded, data[index]):
            torch.testing.assert_close(list(item), [values[index] for values in expected], rtol=0, atol=0)
            assert all(part.is_contiguous() for part in item)


def read_image(path):
    """By VTK's description of its XML format: (attributes, notes, {name: (x, y, z, components)})."""
    text, raw = path.read_bytes().split(b'<AppendedData encoding="raw">\n_', 1)
    image = ElementTree.fromstring(text + b"</VTKFile>").find("ImageData")
    attributes = {name: [*map(float, value.split())] for name, value in image.attrib.items()}
    arrays, sizes = {}, [int(last) + 1 for last in attributes["WholeExtent"][1::2]]
    for array in image.findall("Piece/PointData/DataArray"):
        start = int(array.get("offset")) + 8
        values = np.frombuffer(
            raw[start : start + struct.unpack_from("Q", raw, start - 8)[0]], array.get("type").lower()
        )
        arrays[array.get("Name")] = values.reshape(
            *sizes[::-1], int(array.get("NumberOfComponents"))
        ).transpose(2, 1, 0, 3)
    return attributes, {a.get("Name"): float(a.text) for a in image.findall("FieldData/DataArray")}, arrays


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def export(model, path, x, dynamic=None):
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=dynamic and (dynamic,)), path)
    return path


def triangles(size, seed=0):
    """The unit square, with `size` uneven points on each side, and two arrays on them."""
    generator = np.random.default_rng(seed)
    line = np.linspace(0, 1, size) ** 1.5
    points = np.array([[x, y, 0] for x in line for y in line])
    corners = np.arange(size * size).reshape(size, size)[:-1, :-1].reshape(-1, 1)
    cells = np.vstack([corners + np.array([0, 1, size]), corners + np.array([1, size + 1, size])])
    k = 1 + generator.random(len(points))
    u = k * points[:, 0] + 0.1 * generator.normal(size=len(points))
    return meshio.Mesh(points, [("triangle", cells)], {"k": k, "u": u})
