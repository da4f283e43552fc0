"""Compiles, with no GPU, the Triton kernels that the ops launch.

    python -m tests.ops.ahead_of_time 90 [--all] largest_tiles other_ops

The ops run on CPU tensors, through our launcher and Triton's, on a driver that runs nothing. A kernel that
needs too much shared memory raises, as on the card. Prints one JSON line per kernel. Without `--all`, of the
launches that differ only in the tensors' sizes, the first stands for the others.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module

import torch
import triton
from triton.backends.compiler import GPUTarget

import picp_fast as pf
from bench.layers import SHAPES, UNTUNED
from picp_fast._utils import private
from picp_fast.nn.fno import FourierBlock
from picp_fast.ops import dispatch, launch
from picp_fast.ops.band import band_sums, bounds
from picp_fast.ops.elementwise import dropout, gelu
from picp_fast.ops.histogram import add_histogram
from picp_fast.ops.pointwise.triton import residual_backward

# The most KiB that a block may have, by compute capability, from CUDA's programming guide.
SHARED_MEMORY = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
TUNED = [80, 90]  # where no kernel of the benchmarks may spill registers


def model(width, grid, modes, batch=1, outputs=1, dtype=torch.float32):
    fno = pf.FNO(1, outputs, (modes,) * len(grid), width, layers=3).to(dtype)
    fno(torch.zeros(batch, 1, *grid, dtype=dtype)).sum().backward()
    fno.blocks[0].spectral(torch.zeros(batch, width, *grid, dtype=dtype))


def block(width, grid, modes):
    x, layer = (
        torch.zeros(1, width, *grid, requires_grad=True),
        FourierBlock(width, (modes,) * len(grid), True, 0),
    )
    layer(x).sum().backward(), layer.spectral(x)


def channel_mlp(width, hidden=16, activation="gelu"):
    x, first, second = (
        torch.zeros(1, width, 4096),
        torch.nn.Linear(width, hidden),
        torch.nn.Linear(hidden, width),
    )
    tensors = x.requires_grad_(), *first.parameters(), *second.parameters(), x, second.bias
    pf.ops.mlp(*tensors, hidden_activation=activation, activation=activation).sum().backward()


def dropout_and_second_derivatives():
    x = torch.zeros(1, 1, 64, 64, requires_grad=True)
    (slope,) = torch.autograd.grad(pf.FNO(1, 1, (12, 12), dropout=0.1)(x).sum(), x, create_graph=True)
    slope.sum().backward()


def other_activations():
    for activation in "relu", "silu", "tanh":
        channel_mlp(32, activation=activation)
        x, weight = torch.zeros(1, 32, 64, 64, requires_grad=True), torch.zeros(32, 32, 24, 12, 2)
        pf.ops.spectral_conv(x, weight, torch.eye(32), torch.zeros(32), activation=activation)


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


def benchmark_shapes():
    for shape in SHAPES:
        model(shape.width, shape.grid, shape.modes, batch=min(shape.batch, 8))
    channel_mlp(32), dropout_and_second_derivatives(), other_activations()


def other_ops():
    x, one = torch.zeros(1, 1, 4096), torch.zeros(1)
    gelu(x, "triton"), dropout(x, 0.1), residual_backward(x, x, x, one, x, x)
    selection(), diffusion(), elasticity_and_differences(), bands_and_histograms()


def largest_tiles():
    block(64, (256, 256), 16), block(64, (128, 128), 63), block(130, (60, 64), 30)
    channel_mlp(64, hidden=128)


def other_shapes():
    (
        model(64, (128, 128), 63, outputs=64),
        model(130, (60, 64), 30),
        model(16, (16, 16), 4, dtype=torch.bfloat16),
    )
    for shape in UNTUNED:
        block(shape.width, shape.grid, shape.modes)


class Card:
    """Triton's driver for a card that is not there. It loads each kernel that fits, and runs none."""

    def __init__(self, architecture):
        self.target, self.utils = GPUTarget("cuda", architecture, 32), self
        self.loaded, self.launched = [], []

    def get_current_device(self):
        return -1  # what a CPU tensor gives as its device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_MEMORY[self.target.arch] * 1024}

    def launcher_cls(self, source, metadata):
        return lambda *arguments: self.launched.append((metadata, arguments[9:]))

    def load_binary(self, name, binary, shared, device):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        self.loaded.append(
            {"kernel": name, "shared": shared, "spilled": int(re.search(r"STACK:(\d+)", usage)[1])}
        )
        return name, name, 0, 0, 1024


def assert_replay_launches_the_same(card):
    """The third call is a replay. It must hand Triton's launcher the addresses of its own tensors."""
    weight = torch.zeros(16, 16)
    for x in torch.zeros(3, 1, 16, 64):
        out = pf.ops.linear(x, weight)
    (first, expected), _, (replayed, values) = card.launched[-3:]
    assert replayed is first
    assert values == (out.data_ptr(), None, x.data_ptr(), weight.data_ptr(), *expected[4:])


def compile_all(architecture, works, every_launch):
    card, ours, seen = Card(architecture), launch.launch, set()
    triton.runtime.driver.set_active(card)
    private.current_cuda_device, private.current_cuda_stream = (
        card.get_current_device,
        card.get_current_stream,
    )

    def checked(kernel, programs, *arguments, **constants):
        """Our shortcut must launch what Triton's own look-up does, with the same arguments."""
        tiles = [item for item in constants.items() if item[0].startswith(("TILE", "FREQUENCIES", "num_"))]
        tiles += [item for item in constants.items() if item[0].endswith("ACTIVATION") and item[1] > 1]
        form = kernel.fn, *tiles, *[getattr(a, "dtype", a is None) for a in arguments]
        if work == "other_ops" and architecture not in TUNED:  # these hardly use shared memory
            form = kernel.fn
        if form in seen and not every_launch:
            return
        seen.add(form)
        ours(kernel, programs, *arguments, **constants)
        ours(kernel, programs, *arguments, **constants)
        launch._compile_and_run(kernel, programs, arguments, constants)
        (short, values), (own, expected) = card.launched[-2:]
        assert short is own
        assert own.enable_fp_fusion
        assert list(values) == [a.data_ptr() if isinstance(a, torch.Tensor) else a for a in expected]
        while card.loaded:
            print(json.dumps(card.loaded.pop() | {"work": work, "constants": constants}, default=str))

    launch.launch, launch.card = checked, lambda _: launch.Card(132, hopper=architecture == 90)
    dispatch.implementation = lambda op, name, _: import_module(f"picp_fast.ops.{op}.{name}")
    with pf.backend("triton"):
        for work in works:
            globals()[work]()
        launch.launch = ours
        assert_replay_launches_the_same(card)
    assert launch._compiled, "this Triton does not give its key"


if __name__ == "__main__":
    compile_all(int(sys.argv[1]), [work for work in sys.argv[2:] if work != "--all"], "--all" in sys.argv)
