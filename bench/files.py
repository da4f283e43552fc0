"""Reading samples from each format, against the format's own library and a plain read of the file.

python -m bench.files [--samples 16] [--grid 128 128 128] [-k TEXT]

Files are in the page cache. Each reader opens its file, and gives every sample as contiguous float32.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import safetensors.numpy
import scipy.io
import torch
import xarray

import picp_fast as pf
from bench.timing import timed
from picp_fast.conformal.engine.batch import samples_at_once


def _hdf5(path: Path, x: Any, **options: Any) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, **options)


def _dataset(x: Any) -> xarray.Dataset:
    return xarray.Dataset({"x": ([f"dim_{axis}" for axis in range(x.ndim)], x)})


def _open_hdf5(path: Path) -> Any:
    return h5py.File(path)["x"]


def _open_npy(path: Path) -> Any:
    return np.load(path, mmap_mode="r")


# How each is written, and how its library opens it for slicing: mapped where it can, else whole.
FORMATS: dict[str, tuple[Callable[[Path, Any], object], Callable[[Path], Any]]] = {
    "plain.h5": (_hdf5, _open_hdf5),
    "chunked.h5": (partial(_hdf5, chunks=True), _open_hdf5),
    "lzf by sample.h5": (lambda p, x: _hdf5(p, x, chunks=(1, *x.shape[1:]), compression="lzf"), _open_hdf5),
    "lzf across samples.h5": (partial(_hdf5, compression="lzf"), _open_hdf5),
    "version 3.nc": (
        lambda p, x: _dataset(x).to_netcdf(p, engine="scipy"),
        lambda p: xarray.open_dataset(p, engine="scipy")["x"],
    ),
    "version 4.nc": (
        lambda p, x: _dataset(x).to_netcdf(p, engine="h5netcdf"),
        lambda p: xarray.open_dataset(p, engine="h5netcdf")["x"],
    ),
    "by sample.zarr": (
        lambda p, x: _dataset(x).to_zarr(
            p, consolidated=False, encoding={"x": {"chunks": (1, *x.shape[1:])}}
        ),
        lambda p: xarray.open_dataset(p, engine="zarr", consolidated=False)["x"],
    ),
    "plain.npy": (np.save, _open_npy),
    "float64.npy": (lambda p, x: np.save(p, x.astype("f8")), _open_npy),
    "column-major.npy": (lambda p, x: np.save(p, np.asfortranarray(x)), _open_npy),
    "plain.npz": (lambda p, x: np.savez(p, x=x), lambda p: np.load(p)["x"]),
    "compressed.npz": (lambda p, x: np.savez_compressed(p, x=x), lambda p: np.load(p)["x"]),
    "plain.pt": (
        lambda p, x: torch.save({"x": torch.from_numpy(x)}, p),
        lambda p: torch.load(p, mmap=True, weights_only=True)["x"].numpy(),
    ),
    "version 5.mat": (lambda p, x: scipy.io.savemat(p, {"x": x}), lambda p: scipy.io.loadmat(p)["x"]),
    "plain.safetensors": (
        lambda p, x: safetensors.numpy.save_file({"x": x}, p),
        lambda p: safetensors.safe_open(p, "numpy").get_slice("x"),
    ),
}


def _ours(path: Path, axes: str, batches: list[slice]) -> None:
    data = pf.FieldFiles(path, axes=axes, outputs=False)
    for batch in batches:
        data[batch]


def _library(path: Path, batches: list[slice]) -> None:
    values = FORMATS[path.name][1](path)
    for batch in batches:
        np.require(values[batch], "f4", ["C", "OWNDATA"])


def _plain_read(path: Path, size: int) -> None:
    buffer = bytearray(size)
    for part in filter(Path.is_file, [path, *path.rglob("*")]):
        with part.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--grid", type=int, nargs="+", default=[128] * 3)
    parser.add_argument("-k", default="", help="only the formats whose names hold this")
    options = parser.parse_args()
    x = np.random.default_rng(0).integers(0, 16, (options.samples, 1, *options.grid), "u1").astype("f4")
    step, axes = samples_at_once(x[0].size), "ncxyz"[: x.ndim]
    batches = [slice(start, min(start + step, len(x))) for start in range(0, len(x), step)]
    print(f"{x.nbytes / 2**20:.0f} MiB, in ms    picp_fast   library  plain read")
    for name in (name for name in FORMATS if options.k in name):
        with tempfile.TemporaryDirectory() as folder:
            FORMATS[name][0](path := Path(folder, name), x)
            readers = partial(_ours, path, axes, batches), partial(_library, path, batches)
            times = [timed(read)[0] for read in (*readers, partial(_plain_read, path, x[:step].nbytes))]
            print(f"{name:<22}" + "".join(f"{1e3 * value:>10.1f}" for value in times), flush=True)


if __name__ == "__main__":
    main()
