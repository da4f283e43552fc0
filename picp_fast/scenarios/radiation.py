"""A hot plate that radiates, and conducts better as it warms, solved on a grid twice as fine."""

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from picp_fast.physics import Channel, Dirichlet, Equation
from picp_fast.scenarios.random_fields import heaters, smooth
from picp_fast.scenarios.scenario import Array, Randoms, Samples, Scenario, stacked

_ITERATIONS = 30  # each takes off more than a third of the error


def _draw(randoms: Randoms, resolution: int) -> Samples:
    x = stacked([_inputs(random, 2 * resolution - 1) for random in randoms])
    return x[..., ::2, ::2].contiguous(), solve(x[:, :1], x[:, 1:], _ITERATIONS)[..., ::2, ::2].contiguous()


def _inputs(random: np.random.Generator, nodes: int) -> list[Array]:
    return [5 * np.exp(0.5 * smooth(random, nodes, [0.2, 0.2])), 4 * heaters(random, nodes, 2)]


def solve(emissivity: Tensor, source: Tensor, iterations: int) -> Tensor:
    """In Kirchhoff's variable w = u + u³/3 the equation is Δw = emissivity · u⁴ - source.

    Each iteration solves for w in a sine series, with a constant slope in place of the radiation's.
    """
    emissivity, source = emissivity[..., 1:-1, 1:-1], source[..., 1:-1, 1:-1]
    inner = source.shape[-1]
    waves = torch.tensor(fft.dst(np.eye(inner), 1, norm="ortho"), dtype=source.dtype)
    rates = (torch.pi * torch.arange(1, inner + 1, dtype=source.dtype)) ** 2
    w = u = torch.zeros_like(source)
    for _ in range(iterations):
        cube, conductivity = u**3, 1 + u * u
        slope = (
            (2 * emissivity * cube / conductivity).amax((2, 3), keepdim=True).clamp_min(10)
        )  # half the largest
        right = source - emissivity * cube * u + slope * w
        w = waves @ (waves @ right @ waves / (rates[:, None] + rates + slope)) @ waves
        root = (1.5 * w + (1 + 2.25 * w * w).sqrt()).log().div_(3).exp_()  # Cardano's
        u = root - 1 / root
    return torch.nn.functional.pad(u, [1, 1, 1, 1])


RADIATION = Scenario(
    name="radiation",
    physics=Equation(
        "d_dx((1 + u**2) * d_dx(u)) + d_dy((1 + u**2) * d_dy(u)) - emissivity * u**4 + source",
        {"emissivity": Channel(0), "source": Channel(1)},
        boundary=Dirichlet(0.0),
        layout="node",
    ),
    dimensions=2,
    resolution=32,
    input_names=("emissivity", "heat source"),
    output_names=("temperature",),
    log_inputs=(0,),
    draw=_draw,
)
