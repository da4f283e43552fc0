"""Two-dimensional flows on a torus: the Taylor-Green vortex, and forced Navier-Stokes from random fields."""

import math

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from picp_fast.physics import Channel, Vorticity
from picp_fast.physics.waves import Waves
from picp_fast.scenarios.scenario import Array, Randoms, Samples, Scenario, stacked

_VISCOSITY, _TIME_STEP, _SNAPSHOTS = 1e-3, 0.5, 8


def _draw_vortices(randoms: Randoms, resolution: int) -> Samples:
    """The vortices do not carry their own vorticity anywhere, so they only decay, here for unit time."""
    points, xs, ys = 2 * np.pi * np.arange(resolution) / resolution, [], []
    for random in randoms:
        amplitude, viscosity = random.uniform(0.5, 2), 1 / random.uniform(10, 100)
        wavenumber = random.integers(1, 4)
        initial = amplitude * np.outer(*np.cos(wavenumber * points + random.uniform(0, 2 * np.pi, (2, 1))))
        xs.append([initial, viscosity])
        ys.append([initial * np.exp(-2 * viscosity * wavenumber**2)])
    return stacked(xs), stacked(ys)


def _forcing(x: Tensor) -> Tensor:
    first, second = (
        2 * torch.pi / n * torch.arange(n, dtype=torch.float64, device=x.device) for n in x.shape[2:]
    )
    phase = first[:, None] + second
    return 0.1 * (phase.sin() + phase.cos())


def _draw_flows(randoms: Randoms, resolution: int) -> Samples:
    x = stacked([[_initial_vorticity(random, resolution)] for random in randoms])
    substeps = max(4, math.ceil(resolution / 16))  # at a speed of 0.1, the flow moves 0.8 spacings in each
    return x, roll_out(x, _forcing(x).float(), _VISCOSITY, _TIME_STEP, _SNAPSHOTS, substeps)


def _initial_vorticity(random: np.random.Generator, resolution: int) -> Array:
    """Gaussian, with mean 0 and the covariance 2 · 7³ (49 - Δ)^-2.5, on the waves that `roll_out` keeps."""
    k = np.minimum(np.arange(resolution), resolution - np.arange(resolution))
    squared, kept = k[:, None] ** 2 + k**2, 3 * np.maximum.outer(k, k) < resolution
    amplitudes = np.sqrt(2 * 7**3) * (49 + 4 * np.pi**2 * squared) ** -1.25 * (squared > 0)
    # The coarsest grids keep no wave, and a field of zeros has no relative error.
    waves = fft.fft2(amplitudes * (kept | (squared == 1)) * random.standard_normal(squared.shape))
    return waves.real + waves.imag


def roll_out(
    initial: Tensor, forcing: Tensor, viscosity: float, time_step: float, snapshots: int, substeps: int
) -> Tensor:
    """Pseudo-spectral on the unit torus, with the 2/3 rule. Runge-Kutta 4, with the viscous decay exact."""
    grid, dt = initial.shape[2:], time_step / substeps
    waves, force = Waves(grid, 1.0, initial), dt * torch.fft.rfft2(forcing)
    across, along = torch.arange(grid[0])[:, None], torch.arange(grid[1] // 2 + 1)
    kept = (3 * across.minimum(grid[0] - across) < grid[0]) & (3 * along < grid[1])
    half, minus_dt = (
        factor.to(force.dtype)
        for factor in (torch.exp(-viscosity * dt / 2 * waves.squared), -dt * kept.double())
    )

    def change(spectra: Tensor) -> Tensor:
        return torch.addcmul(force, minus_dt, torch.fft.rfft2(waves.advection(spectra)))

    w, result = torch.fft.rfft2(initial), []
    for _ in range(snapshots):
        for _ in range(substeps):
            a, w = half * change(w), half * w
            b = change(w.add(a, alpha=1 / 2))
            c = change(w.add(b, alpha=1 / 2))
            d = change(half * (w + c))
            w = (half * w.add(a.add_(b + c, alpha=2), alpha=1 / 6)).add_(d, alpha=1 / 6)
        result.append(torch.fft.irfft2(w, grid))
    return torch.cat(result, 1)


TAYLOR_GREEN = Scenario(
    name="taylor-green",
    physics=Vorticity(viscosity=Channel(1), time_step=1.0, extent=2 * np.pi),
    dimensions=2,
    resolution=64,
    input_names=("initial vorticity", "viscosity"),
    output_names=("vorticity",),
    log_inputs=(1,),
    draw=_draw_vortices,
)
VORTICITY = Scenario(
    name="vorticity",
    physics=Vorticity(_VISCOSITY, _TIME_STEP, forcing=_forcing),
    dimensions=2,
    resolution=64,
    input_names=("initial vorticity",),
    output_names=tuple(f"vorticity, t = {_TIME_STEP * (1 + step):g}" for step in range(_SNAPSHOTS)),
    log_inputs=(),
    draw=_draw_flows,
)
