"""The spectral layer and the whole FNO, against the classic implementation and neuraloperator."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import picp_fast as pf
from bench import peers
from bench.case import GPU_BATCH_FACTOR, Case, Contest, Run
from bench.timing import captured


@dataclass(frozen=True)
class Shape:
    batch: int
    width: int
    grid: tuple[int, ...]
    modes: int

    def __str__(self) -> str:
        return f"{self.batch}, {self.width}, {'x'.join(map(str, self.grid))}, {self.modes}"

    @property
    def values(self) -> int:
        return self.batch * self.width * math.prod(self.grid)

    @property
    def weights(self) -> int:
        return self.width**2 * (2 * self.modes) ** len(self.grid)

    @property
    def unchecked(self) -> tuple[str, ...]:
        """On an odd leading axis neuraloperator 2.0.0 shifts every frequency by one, for the same work."""
        return ("neuraloperator",) if any(size % 2 for size in self.grid[:-1]) else ()

    @property
    def layer_flops(self) -> float:
        """Two transforms, by the cheaper of folded real tables and an FFT, and the complex products."""
        tables, kept = 0.0, 1.0
        for size in sorted(self.grid, reverse=True):
            tables += kept * 2 * self.modes
            kept *= min(1, 2 * self.modes / size)
        transform = min(tables, 2.5 * math.log2(math.prod(self.grid)))
        return self.values * (2 * transform + 4 * self.width * kept)


SHAPES = [
    Shape(20, 32, (64, 64), 12),
    Shape(1, 32, (64, 64), 12),
    Shape(8, 32, (85, 85), 12),
    Shape(4, 64, (256, 256), 16),
    Shape(20, 64, (1024,), 16),
    Shape(4, 32, (32, 32, 32), 12),
    Shape(1, 32, (64, 64, 64), 8),
    Shape(2, 20, (64, 64, 40), 8),
]
UNTUNED = [
    Shape(3, 100, (47, 53), 10),
    Shape(50, 16, (16, 16), 6),
    Shape(1, 24, (421, 421), 24),
    Shape(8, 32, (128, 128), 60),
    Shape(16, 32, (8192,), 64),
    Shape(4, 32, (4096,), 1024),
    Shape(1, 20, (10007,), 100),
    Shape(1, 16, (65536,), 256),
    Shape(1, 16, (512, 512), 128),
    Shape(1, 12, (23, 97, 19), 5),
]


def inference(model: nn.Module, x: Tensor, graph: bool) -> Run:
    return torch.no_grad()(partial(model, x))


def both_ways(model: nn.Module, x: Tensor, graph: bool) -> Run:
    x = x.detach().requires_grad_()
    return lambda: torch.autograd.grad(model(x), [x, *model.parameters()], x.detach())[0]


def training_step(model: nn.Module, x: Tensor, graph: bool) -> Run:
    # Torch has no fused Adam for complex parameters.
    groups = [
        {"params": [p for p in model.parameters() if not p.is_complex()], "fused": True},
        {"params": [p for p in model.parameters() if p.is_complex()]},
    ]
    optimizer = torch.optim.Adam([group for group in groups if group["params"]], 1e-4, capturable=graph)

    def step() -> Tensor:
        optimizer.zero_grad()
        prediction = model(x)
        nn.functional.mse_loss(prediction, x).backward()
        optimizer.step()
        return prediction.detach()

    return step


Work = Callable[[nn.Module, Tensor, bool], Run]


def ours(whole: bool, shape: Shape, device: torch.device, **options: Any) -> tuple[Tensor, Any]:
    """An input, and our layer or model."""
    torch.manual_seed(0)
    modes = (shape.modes,) * len(shape.grid)
    with device:
        x = torch.randn(shape.batch, 1 if whole else shape.width, *shape.grid)
        model = (
            pf.FNO(1, 1, modes, shape.width, **options)
            if whole
            else pf.SpectralConv(shape.width, shape.width, modes)
        )
    if device.type == "cuda":  # cuFFT departs from the CPU's result where these modes are not Hermitian
        for layer in model.modules():
            if isinstance(layer, pf.SpectralConv):
                layer.weight.data[..., 0, :] = 0
    return x, model


def contenders(
    whole: bool, shape: Shape, device: torch.device, **options: Any
) -> tuple[Tensor, dict[str, nn.Module]]:
    """An input, and each library's layer or model with the same weights."""
    x, model = ours(whole, shape, device, **options)
    classic = peers.ClassicFNO if whole else peers.ClassicLayer
    models = {"ours": model, "classic": classic(model)}
    models["classic compiled"] = torch.compile(classic(model), dynamic=False)
    if peers.HAVE_NEURALOPERATOR:
        models["neuraloperator"] = (peers.neuraloperator_fno if whole else peers.neuraloperator_layer)(model)
    return x, models


def least_work(work: Work, whole: bool, shape: Shape) -> dict[str, Any]:
    """The `flops` and `bytes` that give a contest's floor."""
    flops, floats = shape.layer_flops, 2 * shape.values + shape.weights
    if whole:  # the first block works on the input's few channels; the others read their input twice
        flops = 3.5 * flops + shape.values * 2 * (3 * shape.width + 128)
        floats = 11 * shape.values + 4 * shape.weights
    if work is training_step:
        flops, floats = 2.5 * flops, 2 * floats + 7 * 4 * shape.weights
    elif work is both_ways:
        flops, floats = 2 * flops, 2 * floats + shape.weights
    return {"flops": flops, "bytes": 4 * floats}


def contest(work: Work, whole: bool, shape: Shape, device: torch.device, graph: bool = False) -> Contest:
    x, models = contenders(whole, shape, device)
    runs = {name: work(model, x, graph) for name, model in models.items()}
    if graph:
        runs = {name: captured(run) for name, run in runs.items()}
    return Contest(runs.pop("ours"), runs, unchecked=shape.unchecked, **least_work(work, whole, shape))


WORKS: list[tuple[str, Work, bool, dict[str, float]]] = [
    ("layer forward", inference, False, {"cpu": 8, "cuda": 4.5}),
    ("layer forward and backward", both_ways, False, {"cpu": 6, "cuda": 4}),
    ("model inference", inference, True, {"cpu": 5, "cuda": 5}),
    ("model training step", training_step, True, {"cpu": 4, "cuda": 4}),
]


def sized_for(device: torch.device, shapes: list[Shape]) -> list[Shape]:
    factor = GPU_BATCH_FACTOR if device.type == "cuda" else 1
    return [replace(shape, batch=factor * shape.batch) for shape in shapes]


def cases(device: torch.device) -> Iterator[Case]:
    groups = [("", sized_for(device, SHAPES), False), (", untuned", sized_for(device, UNTUNED), False)]
    if device.type == "cuda":
        groups += [(", small batch", SHAPES, False), (", small batch in a graph", SHAPES, True)]
    for suffix, shapes, graph in groups:
        for name, work, whole, targets in WORKS:
            for shape in shapes:
                target = None if suffix else targets[device.type]
                yield Case(
                    name + suffix, str(shape), target, partial(contest, work, whole, shape, device, graph)
                )
