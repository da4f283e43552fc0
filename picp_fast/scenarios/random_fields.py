"""Random fields on the unit square and cube."""

from collections.abc import Sequence
from functools import lru_cache, reduce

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
        bases.append(_basis(np.outer(np.linspace(0, 1, resolution), waves), power))
    return _series(random, bases)


def periodic(random: np.random.Generator, resolution: int, dimensions: int, length: float) -> Array:
    """Like `smooth`, but on a torus, at the points i / resolution."""
    numbers = np.arange(int(1 / length) + 1)
    power = np.exp(-((2 * np.pi * numbers * length) ** 2) / 2) * np.where(numbers > 0, 2, 1)
    phases = 2 * np.pi / resolution * np.outer(np.arange(resolution), numbers)
    return _series(random, [_basis(phases, power)] * dimensions)


def _basis(phases: Array, power: Array) -> Array:
    amplitudes = np.sqrt(power / power.sum())
    return np.hstack([amplitudes * np.cos(phases), amplitudes * np.sin(phases)])


def _series(random: np.random.Generator, bases: Sequence[Array]) -> Array:
    field = random.standard_normal([basis.shape[1] for basis in bases])
    for basis in bases:
        field = np.einsum("k...,ik->...i", field, basis)  # not BLAS, whose threads would fight torch's
    return field


def heaters(random: np.random.Generator, resolution: int, dimensions: int) -> Array:
    """Two to five Gaussian bells at nodes, each with an integral of about 1."""
    points, source = np.linspace(0, 1, resolution), np.zeros([resolution] * dimensions)
    for _ in range(random.integers(2, 6)):
        power, width = random.uniform(0.5, 1.5), random.uniform(0.06, 0.12)
        distances = (points - random.uniform(0.15, 0.85, (dimensions, 1))) / width
        bells = np.exp(-(distances**2) / 2) / (width * np.sqrt(2 * np.pi))
        source += power * reduce(np.multiply.outer, bells)
    return source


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
