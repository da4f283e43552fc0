"""Marches the long waves of a 2D flow. They carry the error that viscosity alone does not explain."""

import torch
from torch import Tensor

from picp_fast.physics.grid import Extent
from picp_fast.physics.nonlinear.operator import per_sample
from picp_fast.physics.waves import Waves, waves_for

_HALVED_FROM = 64  # points on an axis
_TOLERANCE = 1e-2  # on the error estimates of a snapshot's steps, relative to the state
_MOST_STEPS = 1024  # a snapshot


def estimate(
    u: Tensor, initial: Tensor, viscosity: Tensor, forcing: Tensor, time_step: float, extent: Extent
) -> Tensor:
    """solution - u in the waves of a grid half as fine, and NaN where a sample failed.

    `viscosity` has one value for each sample. The other tensors are (batch, snapshots or 1, *grid).
    """
    grid = u.shape[2:]
    coarse = [points // 2 if points >= _HALVED_FROM else points for points in grid]
    rows, columns = (
        (coarse[0] - 1) // 2,
        (coarse[1] + 1) // 2,
    )  # without the shortest wave, which has no slope

    def resampled(spectra: Tensor, shape: list[int]) -> Tensor:
        out = spectra.new_zeros(*spectra.shape[:2], shape[0], shape[1] // 2 + 1)
        out[..., : rows + 1, :columns] = spectra[..., : rows + 1, :columns]
        out[..., shape[0] - rows :, :columns] = spectra[..., spectra.shape[2] - rows :, :columns]
        return out

    # Spectra are scaled as the coarse grid's own.
    shrink = coarse[0] * coarse[1] / grid.numel()
    state, force, predicted = (resampled(torch.fft.rfft2(f), coarse) * shrink for f in (initial, forcing, u))
    flow = _Flow(waves_for(extent, u.new_empty(0, 0, *coarse)), time_step)
    steps, states = torch.ones_like(viscosity), []
    rate = flow.rate(state, force)
    for _ in range(u.shape[1]):
        state, rate = flow.advance(state, rate, force, viscosity, steps)
        states.append(state)
    return torch.fft.irfft2(resampled((torch.cat(states, 1) - predicted) / shrink, list(grid)), grid)


class _Flow:
    """Pseudo-spectral with the 2/3 rule, by Runge-Kutta 4 with the viscous decay exact."""

    def __init__(self, waves: Waves, time_step: float) -> None:
        across, along = (torch.arange(count, device=waves.squared.device) for count in waves.squared.shape)
        kept = (3 * across.minimum(waves.grid[0] - across)[:, None] < waves.grid[0]) & (
            3 * along < waves.grid[1]
        )
        self._waves, self._time_step, self._minus_kept = (
            waves,
            time_step,
            -kept.to(waves.squared.dtype.to_complex()),
        )

    def rate(self, state: Tensor, force: Tensor) -> Tensor:
        return torch.addcmul(force, self._minus_kept, torch.fft.rfft2(self._waves.advection(state)))

    def advance(
        self, state: Tensor, rate: Tensor, force: Tensor, viscosity: Tensor, steps: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One snapshot on. A sample's `steps` are doubled, in place, until its error is small."""
        new, new_rate = torch.full_like(state, torch.nan), rate.clone()
        left = _norm(rate).isfinite() & _norm(state).isfinite()
        while left.any() and (count := int(steps[left].min())) <= _MOST_STEPS:
            rows = (left & (steps == count)).nonzero()[:, 0]
            found, found_rate, error = self._steps(
                state[rows], rate[rows], force[rows], viscosity[rows], count
            )
            good = error <= _TOLERANCE * torch.maximum(_norm(found).nan_to_num(0, 0), _norm(state[rows]))
            new[rows], new_rate[rows] = found.where(per_sample(good, found), torch.nan), found_rate
            left[rows], steps[rows] = ~good, torch.where(good, count, 2 * count).to(steps.dtype)
        return new, new_rate

    def _steps(
        self, w: Tensor, a: Tensor, force: Tensor, viscosity: Tensor, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        h, error = self._time_step / count, torch.zeros_like(viscosity)
        half = torch.exp(-h / 2 * per_sample(viscosity, w) * self._waves.squared).to(w.dtype)
        for _ in range(count):
            w, a = half * w, half * a
            b = self.rate(w.add(a, alpha=h / 2), force)
            c = self.rate(w.add(b, alpha=h / 2), force)
            d = self.rate(half * w.add(c, alpha=h), force)
            w = (half * w.add(a.add_(b.add_(c), alpha=2), alpha=h / 6)).add_(d, alpha=h / 6)
            a = self.rate(w, force)
            error += h / 6 * _norm(d - a)
        return w, a, error


def _norm(spectra: Tensor) -> Tensor:
    return torch.linalg.vector_norm(torch.view_as_real(spectra).flatten(1), dim=1)
