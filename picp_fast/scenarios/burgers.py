"""Burgers' equation on a circle, from random sums of sines, solved exactly by Cole and Hopf's formula."""

from functools import partial

import numpy as np
from scipy.special import softmax

from picp_fast.physics import Burgers, Channel
from picp_fast.scenarios.scenario import Array, Randoms, Samples, Scenario, stacked

_PHYSICS = Burgers(viscosity=Channel(1), time_step=0.1, layout="node-open", extent=2 * np.pi)
_TIMES = _PHYSICS.time_step * np.arange(1, 11)
_WAVES = np.arange(1, 5)


def _draw(viscosities: tuple[float, float], randoms: Randoms, resolution: int) -> Samples:
    points, ys = 2 * np.pi * np.arange(resolution) / resolution, []
    xs: list[list[Array | float]] = []
    for random in randoms:
        amplitudes = random.uniform(-1, 1, len(_WAVES)) / _WAVES
        phases = random.uniform(0, 2 * np.pi, len(_WAVES))
        viscosity = float(np.float32(np.exp(random.uniform(*np.log(viscosities)))))
        xs.append([(amplitudes * np.sin(np.outer(points, _WAVES) + phases)).sum(1), viscosity])
        ys.append([cole_hopf(amplitudes, phases, viscosity, points, time) for time in _TIMES])
    return stacked(xs), stacked(ys)


def cole_hopf(amplitudes: Array, phases: Array, viscosity: float, points: Array, time: float) -> Array:
    """The solution from u₀ = Σ a_k sin(k x + φ_k), k = 1, 2, ...: a mean of u₀(y) with the weights

        exp(-(x - y)² / 4νt - ∫u₀ / 2ν).

    They span hundreds of decades at small ν, so an FFT would lose every digit. A softmax loses none, and a
    mean cannot exceed the largest |u₀|.
    """
    waves, spread = np.arange(1, len(amplitudes) + 1), np.sqrt(2 * viscosity * time)
    reach = np.abs(amplitudes).sum() * time + 8 * spread
    step = spread / np.sqrt(1 + time * (np.abs(amplitudes) * waves).sum())  # the narrowest peak's deviation
    step = min(step, 1 / len(waves)) * 0.75
    window = np.arange(int(2 * reach / step) + 2)
    first = ((points - points.min()) / step).astype(int)
    y = points.min() - reach + step * np.arange(first.max() + len(window))
    angles = np.outer(y, waves) + phases
    initial, integral = (amplitudes * np.sin(angles)).sum(1), -(amplitudes / waves * np.cos(angles)).sum(1)

    near = first[:, None] + window
    exponent = -((points[:, None] - y[near]) ** 2 / (2 * time) + integral[near]) / (2 * viscosity)
    return (softmax(exponent, axis=1) * initial[near]).sum(1)


BURGERS_SMOOTH, BURGERS_SHOCK = (
    Scenario(
        name=f"burgers-{regime}",
        physics=_PHYSICS,
        dimensions=1,
        resolution=64,
        input_names=("initial velocity", "viscosity"),
        output_names=tuple(f"velocity, t = {time:.1f}" for time in _TIMES),
        log_inputs=(1,),
        draw=partial(_draw, viscosities),
    )
    for regime, viscosities in [("smooth", (0.05, 0.5)), ("shock", (0.001, 0.02))]
)
