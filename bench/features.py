"""The FNO off its main path: padding, dropout, other precisions and layouts, and higher derivatives."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench import layers
from bench.case import Case, Contest, Run
from bench.layers import Shape, Work, inference, training_step

SHAPES = [Shape(10, 20, (61, 67), 12), Shape(1, 32, (24, 24, 24), 6), Shape(4, 100, (500,), 20)]


def under_autocast(work: Work, model: nn.Module, x: Tensor, graph: bool) -> Run:
    model.forward = _to_float32(torch.autocast(x.device.type, torch.bfloat16)(model.forward))
    return work(model, x, graph)


def _to_float32(forward: Any) -> Any:
    return lambda x: forward(x).float()


def in_float64(model: nn.Module, x: Tensor, graph: bool) -> Run:
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, torch.float64))
    return inference(model, x.double(), graph)


def gradient_penalty(model: nn.Module, x: Tensor, graph: bool) -> Run:
    """The parameters' gradients of a loss on the model's derivative, as in Sobolev training."""
    x = x.detach().requires_grad_()

    def step() -> Tensor:
        model.zero_grad()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope.detach()

    return step


def forward_mode(model: nn.Module, x: Tensor, graph: bool) -> Run:
    return torch.no_grad()(lambda: torch.func.jvp(model, (x,), (x,))[1])


def vectorised(model: nn.Module, x: Tensor, graph: bool) -> Run:
    return torch.no_grad()(partial(torch.vmap(model), x.unsqueeze(1)))


@dataclass(frozen=True)
class Feature:
    work: Work
    options: dict[str, Any] = field(default_factory=dict)  # of the FNO
    peers: tuple[str, ...] = ("classic",)
    tolerance: float = 1e-4
    random: bool = False


FEATURES = {
    "padding, inference": Feature(inference, {"padding": 9}),
    "padding, training step": Feature(training_step, {"padding": 9}),
    "dropout, inference": Feature(inference, {"dropout": 0.1}, random=True),
    "dropout, training step": Feature(training_step, {"dropout": 0.1}, random=True),
    "autocast, inference": Feature(partial(under_autocast, inference), tolerance=2e-2),
    "autocast, training step": Feature(partial(under_autocast, training_step), tolerance=2e-2),
    "float64, inference": Feature(in_float64),
    "second derivatives": Feature(gradient_penalty, peers=("classic", "neuraloperator")),
    "forward mode": Feature(forward_mode, peers=("classic", "neuraloperator")),
    "vmap": Feature(vectorised),
}


def contest(feature: Feature, shape: Shape, device: torch.device) -> Contest:
    x, models = layers.contenders(True, shape, device, **feature.options)
    peers = {name: feature.work(models[name], x, False) for name in feature.peers if name in models}
    unchecked = tuple(peers) if feature.random else shape.unchecked
    return Contest(feature.work(models["ours"], x, False), peers, feature.tolerance, unchecked=unchecked)


def cases(device: torch.device) -> Iterator[Case]:
    for name, feature in FEATURES.items():
        for shape in layers.sized_for(device, SHAPES):
            yield Case(f"feature: {name}", str(shape), 1, partial(contest, feature, shape, device))
