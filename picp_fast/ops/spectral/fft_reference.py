"""The portable path's transforms on FFTs, for very many modes. Unlike `fft.py` they are differentiable."""

import math

import torch
from torch import Tensor

from picp_fast.ops.spectral.basis import Basis


def transform(x: Tensor, basis: Basis) -> Tensor:
    """The transform that `basis` describes, as a complex tensor `(batch, channels, *modes)`."""
    if _is_lowest(basis):
        spectrum = torch.fft.rfft(x)[..., : len(basis.frequencies[-1])]
    else:
        spectrum = torch.fft.fft(x).index_select(-1, _bins(basis, -1, x))
    if basis.normalized:
        spectrum = spectrum * _by_frequency(basis, x, 1 / math.prod(basis.grid), 2 / math.prod(basis.grid))
    for axis in range(-len(basis.grid), -1):
        spectrum = torch.fft.fft(spectrum, dim=axis).index_select(axis, _bins(basis, axis, x))
    return spectrum


def adjoint(spectrum: Tensor, basis: Basis) -> Tensor:
    """The adjoint of `transform`: the real part of Σ gain(k) · X[k] exp(2πi k·n / grid)."""
    lowest, points = _is_lowest(basis), math.prod(basis.grid)
    if basis.normalized and not lowest:
        spectrum = spectrum * _by_frequency(basis, spectrum.real, 1 / points, 2 / points)
    for axis in range(-len(basis.grid), -1 if lowest else 0):
        shape = list(spectrum.shape)
        shape[axis] = basis.grid[axis]
        spectrum = spectrum.new_zeros(shape).index_copy(axis, _bins(basis, axis, spectrum), spectrum)
        spectrum = torch.fft.ifft(spectrum, dim=axis, norm="forward")
    if not lowest:
        return spectrum.real
    # irfft counts a bin twice unless it is its own mirror image. Those must be real: cuFFT and the
    # CPU's libraries disagree on what to do otherwise.
    own, paired = [1 / points] * 2 if basis.normalized else (1, 0.5)
    parts = [
        part * _by_frequency(basis, part, gain, paired)
        for part, gain in ((spectrum.real, own), (spectrum.imag, 0))
    ]
    return torch.fft.irfft(torch.complex(*parts), n=basis.grid[-1], norm="forward")


def _is_lowest(basis: Basis) -> bool:
    """Whether the last axis keeps the first bins of a real FFT."""
    return basis.frequencies[-1] == range(len(basis.frequencies[-1]))


def _bins(basis: Basis, axis: int, like: Tensor) -> Tensor:
    return basis.wavenumbers(axis, like.device) % basis.grid[axis]


def _by_frequency(basis: Basis, like: Tensor, own: float, paired: float) -> Tensor:
    """For the last axis: `own` where a frequency is its own mirror image, and `paired` elsewhere."""
    size = basis.grid[-1]
    k = basis.wavenumbers(-1, like.device)
    return torch.full(k.shape, paired, dtype=like.dtype, device=like.device).masked_fill(
        2 * k % size == 0, own
    )
