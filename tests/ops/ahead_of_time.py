"""Compiles, with no GPU, every Triton kernel that the ops launch: `python -m tests.ops.ahead_of_time 90`.

The ops run on CPU tensors with launches turned into compilations. Prints one JSON line per kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import picp_fast as pf
from bench.layers import SHAPES
from picp_fast.ops import launch
from picp_fast.ops.band import band_sums, bounds
from picp_fast.ops.histogram import add_histogram


def model(width, grid, modes, batch=1, outputs=1, dtype=torch.float32):
    fno = pf.FNO(1, outputs, (modes,) * len(grid), width, layers=3).to(dtype)
    fno(torch.zeros(batch, 1, *grid, dtype=dtype)).sum().backward()
    fno.blocks[0].spectral(torch.zeros(batch, width, *grid, dtype=dtype))


def channel_mlp(width):
    x, first, second = torch.zeros(1, width, 4096), torch.nn.Linear(width, 16), torch.nn.Linear(16, width)
    tensors = x.requires_grad_(), *first.parameters(), *second.parameters(), x, second.bias
    pf.ops.mlp(*tensors, gelu=True).sum().backward()


def dropout_and_second_derivatives():
    x = torch.zeros(1, 1, 64, 64, requires_grad=True)
    (slope,) = torch.autograd.grad(pf.FNO(1, 1, (12, 12), dropout=0.1)(x).sum(), x, create_graph=True)
    slope.sum().backward()


def selection():
    for dtype in (torch.float32, torch.float64):
        scores = torch.zeros(200, 4096, dtype=dtype)
        for dim in (None, 0, 1):
            pf.ops.kth_value(scores, 181, dim)


def bands_and_histograms():
    x = torch.zeros(2, 3, 64, 64)
    bounds(x, x, x, x[:1, :, :1, :1]), bounds(x, x, torch.ones(()), x[:1])
    band_sums(x, x, x, x, None, None), band_sums(x, x, x, x, x > 0, x[0, 0] > 0)
    for scores in x.view(6, -1), x.view(6, -1).double():
        add_histogram(torch.zeros(1, 16).long(), scores, *torch.zeros(2, 6).long(), 4)


def diffusion():
    physics = pf.Diffusion(coefficient=pf.Channel(0), source=1.0)
    for grid in [(1024,), (64, 64), (32, 32, 32)]:
        x, u = (torch.ones(2, 1, *grid, requires_grad=True) for _ in range(2))
        with suppress(ValueError):  # no kernel ran, so its verdict on the coefficient is not written
            physics(x, u).sum().backward()
        with torch.no_grad(), suppress(ValueError):
            physics.score(x, u, u, 1.0)


def elasticity_and_differences():
    for grid in [(64, 64), (32, 32, 32)]:
        u = torch.ones(2, len(grid), *grid)
        pf.Elasticity()(None, u), pf.FiniteDifferences(4).laplacian(u)


def main_configurations():
    for shape in SHAPES:
        model(shape.width, shape.grid, shape.modes, batch=min(shape.batch, 8))
    channel_mlp(32), dropout_and_second_derivatives(), selection(), diffusion(), elasticity_and_differences()
    bands_and_histograms()


def largest_tiles():
    model(64, (128, 128), 63, outputs=64)
    model(130, (60, 64), 30)
    model(16, (16, 16), 4, dtype=torch.bfloat16)


def compile_all(architecture):
    target, seen, current = GPUTarget("cuda", architecture, 32), set(), {}
    driver = {
        "get_current_device": lambda: 0,
        "get_current_stream": lambda _: 0,
        "get_current_target": lambda: target,
    }
    triton.runtime.driver.set_active(SimpleNamespace(**driver))

    def compile_only(kernel, programs, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=(programs,), **constants)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
                file.write(compiled.asm["cubin"])
                file.flush()
                usage = subprocess.check_output(
                    [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
                )
            sizes = {"shared": compiled.metadata.shared, "spilled": int(re.search(r"STACK:(\d+)", usage)[1])}
            print(
                json.dumps(
                    {"kernel": kernel.__name__, **sizes, **current, "constants": constants}, default=str
                )
            )

    launch.launch, launch.INTERPRETED = compile_only, True
    launch.card = lambda _: launch.Card(132, hopper=architecture == 90)
    with pf.backend("triton"):
        for work in (main_configurations, largest_tiles):
            current["main"] = work is main_configurations
            work()


if __name__ == "__main__":
    compile_all(int(sys.argv[1]))
