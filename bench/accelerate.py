"""`pf.accelerate` on other libraries' FNOs as their users build them, against the same model untouched."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn

import picp_fast as pf
from bench import designs, layers, peers
from bench.case import Case, Contest
from bench.layers import Shape

Build = Callable[[Shape], nn.Module]

SMALL_AND_LARGE = [Shape(8, 32, (64, 64), 12), Shape(2, 48, (160, 120), 16)]
FACTORIZED = [Shape(8, 64, (64, 64), 16), Shape(1, 32, (48, 40, 36), 8)]
FOUR_AXES = [Shape(2, 16, (16, 16, 16, 16), 4)]
MULTI_VARIABLE = [Shape(4, 32, (3, 64, 64), 12), Shape(1, 24, (5, 106, 106), 16)]
COMPILED = "neuraloperator", "factorized", "conditioned"
NEW_SHAPES = "neuraloperator", "factorized"  # a known layout, and one that has to be traced


def neuraloperator(shape: Shape, **options: object) -> nn.Module:
    from neuralop.models import FNO

    return FNO((2 * shape.modes,) * len(shape.grid), 1, 1, shape.width, **options)


def classic(shape: Shape) -> nn.Module:
    return peers.ClassicFNO(pf.FNO(1, 1, (shape.modes,) * len(shape.grid), shape.width))


def physicsnemo(shape: Shape) -> nn.Module:
    sizes = {"dimension": len(shape.grid), "latent_channels": shape.width, "num_fno_modes": shape.modes}
    return peers.import_physicsnemo().FNO(1, 1, **sizes)


class PDEBench(nn.Module):
    """Its FNO, which takes channels last and a grid, behind the others' interface."""

    def __init__(self, shape: Shape) -> None:
        from pdebench.models.fno import fno

        super().__init__()
        axes = len(shape.grid)
        self.model = getattr(fno, f"FNO{axes}d")(1, *[shape.modes] * axes, shape.width, 1)
        self.register_buffer("grid", torch.rand(shape.batch, *shape.grid, axes))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x.movedim(1, -1), self.grid).view_as(x)


def contest(work: layers.Work, build: Build, shape: Shape, device: torch.device) -> Contest:
    torch.manual_seed(0)
    model, x = build(shape).to(device), torch.randn(shape.batch, 1, *shape.grid, device=device)
    # On some grids cuFFT gives a result of its own, and a layer that depends on it is left as it is.
    fast = pf.accelerate(copy.deepcopy(model), strict=device.type == "cpu")
    return Contest(work(fast, x, False), {"the original": work(model, x, False)})


def compiled_contest(work: layers.Work, build: Build, shape: Shape, device: torch.device) -> Contest:
    """Both sides under `torch.compile`. The original also races uncompiled, where it may be faster."""
    torch.manual_seed(0)
    model, x = build(shape).to(device), torch.randn(shape.batch, 1, *shape.grid, device=device)
    fast, compiled = torch.compile(pf.accelerate(copy.deepcopy(model))), torch.compile(copy.deepcopy(model))
    originals = {"the original": work(model, x, False), "the original, compiled": work(compiled, x, False)}
    # Compiled by torch 2.13, the original is 3e-3 away from its own eager result.
    return Contest(work(fast, x, False), originals, unchecked=("the original, compiled",))


def new_shapes_contest(build: Build, shape: Shape, axis: str, device: torch.device) -> Contest:
    """Twenty calls of a newly accelerated model, each on a new batch size or grid. All checks are timed."""
    torch.manual_seed(0)
    model = build(shape).to(device)
    sizes = [
        (step + 1, 1, *shape.grid) if axis == "batch" else (shape.batch, 1, *[n + step for n in shape.grid])
        for step in range(20)
    ]
    inputs = [torch.randn(size, device=device) for size in sizes]

    @torch.no_grad()
    def run(model: nn.Module) -> Tensor:
        return torch.cat([model(x).flatten() for x in inputs])

    return Contest(lambda: run(pf.accelerate(model)), {"the original": partial(run, model)})


def cases(device: torch.device) -> Iterator[Case]:
    targets = (3, 2.5) if device.type == "cuda" else (7, 6)
    few = [layers.SHAPES[index] for index in (0, 4, 5)]
    models = [
        ("neuraloperator", "neuralop", neuraloperator, layers.SHAPES, targets),
        ("Tucker", "neuralop", partial(neuraloperator, factorization="tucker", rank=0.1), few, (None, None)),
        ("classic", "torch", classic, few, (None, None)),
        ("PDEBench", "pdebench", PDEBench, few, (None, None)),
        ("PhysicsNeMo", "physicsnemo", physicsnemo, few, (None, None)),
        ("factorized", "torch", designs.Factorized, FACTORIZED, (3, 3)),
        ("four axes", "neuralop", neuraloperator, FOUR_AXES, (3, 3)),
        ("complex", "neuralop", designs.Complex, SMALL_AND_LARGE, (3, 3)),
        ("multi-variable", "torch", designs.multi_variable, MULTI_VARIABLE, (3, 3)),
        ("conditioned", "torch", designs.Conditioned, SMALL_AND_LARGE, (3, 3)),
        ("U-FNO", "torch", designs.UFNO, [Shape(1, 36, (48, 32, 24), 8)], (3, 3)),
        ("DPOT", "torch", designs.DPOT, [Shape(8, 128, (32, 32), 16), Shape(1, 64, (256, 192), 32)], (3, 3)),
        ("The Well's baseline", "torch", designs.Centred, [Shape(4, 128, (128, 384), 8)], (3, 3)),
    ]
    works = {"inference": layers.inference, "training step": layers.training_step}
    for name, package, build, shapes, goals in models:
        for (label, work), target in zip(works.items(), goals, strict=True):
            for shape in layers.sized_for(device, shapes) if find_spec(package) else []:
                prepare = partial(contest, work, build, shape, device)
                yield Case(f"accelerate {name}, {label}", str(shape), target, prepare)
    for name, package, build, shapes, _ in models:
        shape = layers.sized_for(device, shapes)[0]
        for label, work in works.items() if name in COMPILED and find_spec(package) else []:
            prepare = partial(compiled_contest, work, build, shape, device)
            yield Case(f"accelerate {name} compiled, {label}", str(shape), None, prepare)
    shape = Shape(4, 32, (64, 64), 12)
    for name, package, build, _, _ in models:
        for axis in ("batch", "grid") if name in NEW_SHAPES and find_spec(package) else []:
            prepare = partial(new_shapes_contest, build, shape, axis, device)
            yield Case(f"accelerate {name}, 20 new shapes", f"{shape}, each {axis} new", 1, prepare)
