"""The spectral layer in plain PyTorch, on full FFTs. Spectra here are complex tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from picp_fast.ops.pointwise.reference import add_bias, linear
from picp_fast.ops.spectral.basis import Basis, layer_bases


def spectral_conv(
    x: Tensor,
    weight: Tensor,
    skip: Tensor | None,
    bias: Tensor | None,
    output_grid: Sequence[int],
    gelu: bool,
    listed: Sequence[int],
) -> Tensor:
    source, target = layer_bases(x.shape[2:], output_grid, weight.shape[2:-1], listed)
    if len(x) == 0:  # FFT libraries refuse an empty batch; the sum keeps the result in the graph
        y = x.new_zeros(0, weight.shape[1], *output_grid) + (x.sum() + weight.sum())
    else:
        mixed = torch.einsum("bi...,io...->bo...", analyze(x, source), torch.complex(*weight.unbind(-1)))
        y = synthesize(mixed, target)
    y = add_bias(y if skip is None else y + linear(x, skip, None), bias)
    return functional.gelu(y) if gelu else y


def analyze(x: Tensor, basis: Basis) -> Tensor:
    """The transform that `basis` describes."""
    spectrum = torch.fft.rfft(x)[..., : len(basis.frequencies[-1])]
    if basis.normalized:
        spectrum = spectrum * _by_frequency(basis, x, 1 / math.prod(basis.grid), 2 / math.prod(basis.grid))
    for axis in range(-len(basis.grid), -1):
        spectrum = torch.fft.fft(spectrum, dim=axis).index_select(axis, _bins(basis, axis, x))
    return spectrum


def synthesize(spectrum: Tensor, basis: Basis) -> Tensor:
    """The adjoint of `analyze`: the real part of Σ gain(k) · X[k] exp(2πi k·n / grid)."""
    for axis in range(-len(basis.grid), -1):
        shape = list(spectrum.shape)
        shape[axis] = basis.grid[axis]
        spectrum = spectrum.new_zeros(shape).index_copy(axis, _bins(basis, axis, spectrum), spectrum)
        spectrum = torch.fft.ifft(spectrum, dim=axis, norm="forward")
    # irfft counts a bin twice unless it is its own mirror image. Those must be real: cuFFT and the
    # CPU's libraries disagree on what to do otherwise.
    own, paired = [1 / math.prod(basis.grid)] * 2 if basis.normalized else (1, 0.5)
    real, imaginary = spectrum.real, spectrum.imag
    spectrum = torch.complex(
        real * _by_frequency(basis, real, own, paired), imaginary * _by_frequency(basis, real, 0, paired)
    )
    return torch.fft.irfft(spectrum, n=basis.grid[-1], norm="forward")


def _bins(basis: Basis, axis: int, like: Tensor) -> Tensor:
    kept = basis.frequencies[axis]
    if isinstance(kept, range):  # made on the device, which a CUDA graph can capture
        return torch.arange(kept.start, kept.stop, device=like.device) % basis.grid[axis]
    return torch.tensor(kept, device=like.device) % basis.grid[axis]


def _by_frequency(basis: Basis, like: Tensor, own: float, paired: float) -> Tensor:
    """For the last axis: `own` where a frequency is its own mirror image, and `paired` elsewhere."""
    size = basis.grid[-1]
    values = torch.full((len(basis.frequencies[-1]),), paired, dtype=like.dtype, device=like.device)
    values[:: size if size % 2 else size // 2].fill_(own)
    return values
