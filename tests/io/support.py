"""Files as other programs write them."""

import h5py
import numpy as np
import safetensors.torch
import scipy.io
import torch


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


WRITERS = {
    "plain.h5": hdf5,
    "chunked.HDF5": lambda path, arrays: hdf5(path, arrays, chunks=True),
    "gzip.h5": lambda path, arrays: hdf5(path, arrays, compression="gzip", shuffle=True),
    "plain.npz": numpy_archive(np.savez),
    "compressed.NPZ": numpy_archive(np.savez_compressed),
    "zip.pt": lambda path, arrays: torch.save(tensors(arrays), path),
    "legacy.pth": lambda path, arrays: torch.save(
        tensors(arrays), path, _use_new_zipfile_serialization=False
    ),
    "five.mat": lambda path, arrays: scipy.io.savemat(path, arrays),
    "compressed.MAT": lambda path, arrays: scipy.io.savemat(path, arrays, False, do_compression=True),
    "seven.mat": matlab_73,
    "seven-gzip.mat": lambda path, arrays: matlab_73(path, arrays, compression="gzip"),
    "plain.safetensors": lambda path, arrays: safetensors.torch.save_file(
        {name: values.contiguous() for name, values in tensors(arrays).items()}, path
    ),
}


def write(folder, name, **arrays):
    WRITERS[name](folder / name, arrays)
    return folder / name


def assert_holds(data, *expected):
    """As a batch, field by field, and as a DataLoader asks."""
    expected = [torch.as_tensor(np.ascontiguousarray(values, "f4")) for values in expected]
    order = [len(data) - 1, *range(len(data) - 1)]
    assert len(data) == len(expected[0])
    assert data.shapes == tuple(values.shape[1:] for values in expected)
    torch.testing.assert_close(list(data[:]), expected, rtol=0, atol=0)
    for index, loaded in zip(order, data.__getitems__(order), strict=True):
        for item in (loaded, data[index]):
            torch.testing.assert_close(list(item), [values[index] for values in expected], rtol=0, atol=0)
            assert all(part.is_contiguous() for part in item)
