"""FitzHugh and Nagumo's activator and inhibitor in a closed square, solved on a grid twice as fine."""

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from picp_fast.physics import Channel, Equation, Neumann
from picp_fast.scenarios.random_fields import smooth
from picp_fast.scenarios.scenario import Array, Randoms, Samples, Scenario, stacked

_DIFFUSIVITIES, _SIDE, _TIME_STEP, _SNAPSHOTS = (1e-3, 5e-3), 2.0, 0.25, 4


def _draw(randoms: Randoms, resolution: int) -> Samples:
    x = stacked([_inputs(random, 2 * resolution) for random in randoms])
    y = roll_out(x[:, :2], x[:, 2], substeps=4)
    return torch.nn.functional.avg_pool2d(x, 2), torch.nn.functional.avg_pool2d(y, 2)


def _inputs(random: np.random.Generator, cells: int) -> list[Array | float]:
    u, v = (size * smooth(random, 2 * cells + 1, [0.1, 0.1])[1::2, 1::2] for size in (0.5, 0.2))
    return [u, v, random.uniform(-0.1, 0.1)]


def roll_out(state: Tensor, k: Tensor, substeps: int) -> Tensor:
    """Strang's splitting: diffusion is exact in a cosine series, and the reaction is of third order."""
    cells, dt = state.shape[-1], _TIME_STEP / substeps
    waves, rates = fft.dct(np.eye(cells), norm="ortho"), (np.pi / _SIDE * np.arange(cells)) ** 2
    half_steps = [waves * np.exp(-dt / 2 * diffusivity * rates) @ waves.T for diffusivity in _DIFFUSIVITIES]
    spread = torch.tensor(np.array(half_steps).round(12), dtype=state.dtype)  # rounded, to hold no denormals

    def reaction(state: Tensor) -> Tensor:
        u, v = state.unbind(1)
        difference = u - v
        return torch.stack([difference - u**3 - k, difference], 1)

    snapshots = []
    for _ in range(_SNAPSHOTS):
        for _ in range(substeps):
            first = reaction(state := spread @ state @ spread)
            third = reaction(state.add(reaction(state.add(first, alpha=dt / 3)), alpha=2 * dt / 3))
            state = spread @ state.add(first.add_(third, alpha=3), alpha=dt / 4) @ spread
        snapshots.append(state)
    return torch.cat(snapshots, 1)


REACTION_DIFFUSION = Scenario(
    name="reaction-diffusion",
    physics=Equation(
        {"u": "Du * laplace(u) + u - u**3 - k - v", "v": "Dv * laplace(v) + u - v"},
        {"Du": _DIFFUSIVITIES[0], "Dv": _DIFFUSIVITIES[1], "k": Channel(2)},
        time_step=_TIME_STEP,
        boundary=Neumann(0.0),
        extent=_SIDE,
    ),
    dimensions=2,
    resolution=32,
    input_names=("initial activator", "initial inhibitor", "k"),
    output_names=tuple(
        f"{name}, t = {_TIME_STEP * (1 + step):g}"
        for step in range(_SNAPSHOTS)
        for name in ("activator", "inhibitor")
    ),
    log_inputs=(),
    draw=_draw,
)
