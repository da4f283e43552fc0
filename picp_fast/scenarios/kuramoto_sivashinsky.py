"""The chaotic Kuramoto-Sivashinsky equation on a circle, solved on a grid at least four times as fine."""

import math

import numpy as np
import torch
from scipy import fft

from picp_fast.physics import Equation
from picp_fast.scenarios.random_fields import periodic
from picp_fast.scenarios.scenario import Array, Randoms, Samples, Scenario

_LENGTH, _TIME_STEP, _SNAPSHOTS = 32.0, 1.0, 10
_WARM_UP = 20.0  # after which a state lies on the attractor


def _draw(randoms: Randoms, resolution: int) -> Samples:
    finer = max(4, math.ceil(96 / resolution))
    u = np.array([periodic(random, finer * resolution, 1, 0.05) for random in randoms])
    states = [advance(u - u.mean(1, keepdims=True), _WARM_UP, 80)]
    for _ in range(_SNAPSHOTS):
        states.append(advance(states[-1], _TIME_STEP, 8))
    stored = torch.tensor(np.stack(states, 1)[..., ::finer], dtype=torch.float32)
    return stored[:, :1].contiguous(), stored[:, 1:].contiguous()


def advance(u: Array, time: float, steps: int) -> Array:
    """Pseudo-spectral, by Cox and Matthews' exponential Runge-Kutta 4."""
    points, dt = u.shape[-1], time / steps
    k = 2 * np.pi / _LENGTH * np.arange(points // 2 + 1)
    growth = dt * (k**2 - k**4)
    z = growth + np.exp(
        1j * np.pi * (np.arange(16)[:, None] + 0.5) / 16
    )  # a mean on a circle cancels nothing
    half, first, middle, last = (
        dt * weight.mean(0).real
        for weight in (
            (np.exp(z / 2) - 1) / z,
            (np.exp(z) * (4 - 3 * z + z**2) - 4 - z) / z**3,
            (np.exp(z) * (z - 2) + 2 + z) * 2 / z**3,
            (np.exp(z) * (4 - z) - 4 - 3 * z - z**2) / z**3,
        )
    )
    decay, slope = np.exp(growth / 2), -0.5j * k * (3 * np.arange(len(k)) < points)

    def advection(waves: Array) -> Array:
        return slope * fft.rfft(fft.irfft(waves, points) ** 2)

    w = fft.rfft(u)
    for _ in range(steps):
        a = advection(w)
        b = advection(stage := decay * w + half * a)
        c = advection(decay * w + half * b)
        d = advection(decay * stage + half * (2 * c - a))
        w = decay**2 * w + first * a + middle * (b + c) + last * d
    return fft.irfft(w, points)


KURAMOTO_SIVASHINSKY = Scenario(
    name="kuramoto-sivashinsky",
    physics=Equation(
        "-d_dx(u**2) / 2 - d2_dx2(u) - d4_dx4(u)",
        time_step=_TIME_STEP,
        extent=_LENGTH,
        layout="node-open",
        order=4,
    ),
    dimensions=1,
    resolution=64,
    input_names=("initial state",),
    output_names=tuple(f"state, t = {_TIME_STEP * (1 + step):g}" for step in range(_SNAPSHOTS)),
    log_inputs=(),
    draw=_draw,
)
