"""Waves in shallow water on a torus, from a random surface and current, solved on a grid twice as fine."""

import math

import numpy as np
import torch
from torch import Tensor

from picp_fast.physics import Equation
from picp_fast.scenarios.random_fields import periodic
from picp_fast.scenarios.scenario import Randoms, Samples, Scenario, stacked

_GRAVITY, _VISCOSITY, _TIME_STEP, _SNAPSHOTS = 1.0, 5e-3, 0.1, 4
_NAMES = "depth", "velocity along x", "velocity along y"


def _draw(randoms: Randoms, resolution: int) -> Samples:
    x = stacked(
        [[mean + 0.1 * periodic(random, 2 * resolution, 2, 0.15) for mean in (1, 0, 0)] for random in randoms]
    )
    # At a speed of 1.5, the fastest wave turns by 2.7 in a step. Viscosity sets the bound on finer grids.
    substeps = math.ceil(max(resolution / 4, resolution**2 / 130, 2))
    y = torch.cat([roll_out(part, substeps) for part in x.split(8)])  # so few stay in cache
    return x[..., ::2, ::2].contiguous(), y[..., ::2, ::2].contiguous()


def roll_out(initial: Tensor, substeps: int) -> Tensor:
    """Pseudo-spectral with the 2/3 rule, in the vector-invariant form, by Runge-Kutta 4."""
    points, dt = initial.shape[-1], _TIME_STEP / substeps
    numbers = np.fft.fftfreq(points, 1 / points)[:, None]
    factor, waves = 2j * np.pi * numbers * (3 * abs(numbers) < points), np.fft.fft(np.eye(points), axis=0)
    slope, viscous = (
        torch.tensor(np.fft.ifft(f * waves, axis=0).real, dtype=initial.dtype)
        for f in (factor, _VISCOSITY * factor**2)
    )

    def rate(state: Tensor) -> Tensor:
        h, u, v = state
        vorticity, head = slope @ v - u @ slope.T, (u * u).addcmul_(v, v).div_(2).add_(h, alpha=_GRAVITY)
        change = torch.empty_like(state)
        torch.add(-slope @ (h * u), (h * v) @ slope, out=change[0])  # the matrix is antisymmetric
        torch.add(viscous @ state[1:], state[1:] @ viscous, out=change[1:])
        change[1].addcmul_(vorticity, v).sub_(slope @ head)
        change[2].addcmul_(vorticity, u, value=-1).sub_(head @ slope.T)
        return change

    state, snapshots = initial.transpose(0, 1).contiguous(), list[Tensor]()
    for _ in range(_SNAPSHOTS):
        for _ in range(substeps):
            a = rate(state)
            b = rate(state.add(a, alpha=dt / 2))
            c = rate(state.add(b, alpha=dt / 2))
            d = rate(state.add(c, alpha=dt))
            state = state.add(a.add_(d).add_(b.add_(c), alpha=2), alpha=dt / 6)
        snapshots += state.unbind()
    return torch.stack(snapshots, 1)


SHALLOW_WATER = Scenario(
    name="shallow-water",
    physics=Equation(
        {
            "h": "-d_dx(h * u) - d_dy(h * v)",
            "u": "-u * d_dx(u) - v * d_dy(u) - g * d_dx(h) + nu * laplace(u)",
            "v": "-u * d_dx(v) - v * d_dy(v) - g * d_dy(h) + nu * laplace(v)",
        },
        {"g": _GRAVITY, "nu": _VISCOSITY},
        time_step=_TIME_STEP,
        layout="node-open",
        order=4,
    ),
    dimensions=2,
    resolution=32,
    input_names=tuple(f"initial {name}" for name in _NAMES),
    output_names=tuple(
        f"{name}, t = {_TIME_STEP * (1 + step):.1f}" for step in range(_SNAPSHOTS) for name in _NAMES
    ),
    log_inputs=(),
    draw=_draw,
)
