"""Gaussian random fields on the unit square and cube."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy import fft

from picp_fast.scenarios.scenario import Array


def smooth(random: np.random.Generator, resolution: int, lengths: Sequence[float]) -> Array:
    """A field at nodes with mean 0 and covariance exp(-s²/2), where s is the distance in `lengths`.

    It is a finite Fourier series, so a generator gives the same function at every resolution.
    """
    bases = []
    for length in lengths:
        period = 1 + 6 * length  # no wrap, and no wave left out, changes a covariance by 10⁻⁶
        waves = 2 * np.pi / period * np.arange(int(period / length) + 1)
        power = np.exp(-((waves * length) ** 2) / 2) * np.where(waves > 0, 2, 1)
        phases, amplitudes = np.outer(np.linspace(0, 1, resolution), waves), np.sqrt(power / power.sum())
        bases.append(np.hstack([amplitudes * np.cos(phases), amplitudes * np.sin(phases)]))
    field = random.standard_normal([basis.shape[1] for basis in bases])
    for basis in bases:
        field = np.einsum("k...,ik->...i", field, basis)  # not BLAS, whose threads would fight torch's
    return field


def matern(random: np.random.Generator, resolution: int, length: float) -> Array:
    """A field at cell centres with mean 0 and covariance (1 + s) exp(-s), s = √3 · distance / length.

    It is a corner of a periodic field, on a torus so large that the wrap changes no covariance by 10⁻⁶.
    """
    amplitudes = _amplitudes(resolution, length)
    noise = random.standard_normal((len(amplitudes), len(amplitudes)))
    # With a real, even spectrum, the real plus the imaginary part of a transform of real noise has the wanted
    # covariance (a Hartley transform). Each axis is cropped as soon as it is transformed.
    waves = fft.fft(fft.rfft(amplitudes * noise)[:, :resolution], axis=0)[:resolution]
    return waves.real + waves.imag


@lru_cache(maxsize=4)
def _amplitudes(resolution: int, length: float) -> Array:
    period = fft.next_fast_len(int(resolution * max(1 + 10 * length, 2)), real=True)
    # Summing the images keeps the spectrum positive, which cutting the covariance at half a period would not.
    lags = np.arange(-period, period) / resolution
    s = np.sqrt(3) * np.hypot(lags[:, None], lags) / length
    covariance = ((1 + s) * np.exp(-s)).reshape(2, period, 2, period).sum(axis=(0, 2))
    return np.sqrt(fft.fft2(covariance).real.clip(min=0)) / period
