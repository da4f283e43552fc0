"""Start-up, each command on an HDF5 file, and `pf.train` against a bare loop.

python -m bench.commands [--fields 400] [--grid 64 64] [--epochs 3] [--only commands|loops]
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor

import picp_fast as pf
from picp_fast.training import relative_l2


def _write(path: Path, fields: int, grid: list[int]) -> None:
    generator = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        x, y = (file.create_dataset(name, (fields, 1, *grid), "f4") for name in "xy")
        for index in range(fields):
            values = 1 + generator.random(grid, "f4")
            x[index, 0], y[index, 0] = values, np.roll(values, 1)


def _commands(folder: Path, training: int, epochs: int) -> Iterator[tuple[str, list[object]]]:
    yield "import torch", ["-c", "import torch"]
    yield "import picp_fast", ["-c", "import picp_fast"]
    picp, data = ["-c", "from picp_fast_cli import app; app()"], folder / "data.h5"
    yield "picp --help", [*picp, "--help"]
    yield "picp info", [*picp, "info"]
    model, calibration, physics = (folder / name for name in ("model", "calibration", "physics.toml"))
    physics.write_text('equation = "diffusion"\ncoefficient = { channel = 0 }')
    yield "picp train", [*picp, "train", data, "--fields", f":{training}", "--epochs", epochs, "--out", model]
    rest = [data, "--fields", f"{training}:", "--model", model]
    yield "picp calibrate", [*picp, "calibrate", *rest, "--physics", physics, "--out", calibration]
    rest += ["--calibration", calibration]
    yield "picp evaluate", [*picp, "evaluate", *rest]
    yield "picp predict --out", [*picp, "predict", *rest, "--out", folder / "bands.h5"]
    yield "picp predict --vtk", [*picp, "predict", *rest, "--vtk", folder / "images"]


def _run(arguments: list[object]) -> str:
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        errors = process.stderr.read().decode() if process.stderr else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(errors)
    # A child's peak starts at its parent's.
    is_own = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{usage.ru_maxrss / 2**10:8.0f} MiB" if is_own else ""


def _bare_loop(model: pf.FNO, x: Tensor, y: Tensor, epochs: int, batch_size: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), weight_decay=1e-5, fused=True)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(batch_size):
            optimizer.zero_grad()
            relative_l2(model(x[batch]), y[batch]).mean().backward()
            optimizer.step()


def _in_this_process(data: pf.FieldFiles, epochs: int) -> Iterator[tuple[str, Callable[[], object]]]:
    x, y = data[:]
    model = pf.FNO(1, 1, [min(12 if x.ndim < 5 else 8, points // 2) for points in x.shape[2:]])
    batch_size = min(20, max(1, 2**21 // x[0].numel()))
    _bare_loop(model, x[:batch_size], y[:batch_size], 1, batch_size)  # loads libraries
    train = partial(pf.train, model, epochs=epochs, batch_size=batch_size, progress=False)
    yield "a bare loop", partial(_bare_loop, model, x, y, epochs, batch_size)
    yield "pf.train, tensors", partial(train, x, y)
    yield "pf.train, file", partial(train, data)
    yield "the model alone", torch.no_grad()(lambda: [model(part).shape for part in x.split(batch_size)])


def _show(name: str, work: Callable[[], object]) -> None:
    start = time.perf_counter()
    note = work()
    print(
        f"{name:<20}{time.perf_counter() - start:8.2f} s{note if isinstance(note, str) else ''}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fields", type=int, default=400, help="half train, and half serve all else")
    parser.add_argument("--grid", type=int, nargs="+", default=[64, 64])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--only", choices=["commands", "loops"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        _write(path := Path(name, "data.h5"), options.fields, options.grid)
        if options.only != "loops":
            for title, arguments in _commands(Path(name), options.fields // 2, options.epochs):
                _show(title, partial(_run, arguments))
        if options.only != "commands":
            data = pf.FieldFiles(path, fields=slice(options.fields // 2), dimensions=len(options.grid))
            for title, work in _in_this_process(data, options.epochs):
                _show(title, work)


if __name__ == "__main__":
    main()
