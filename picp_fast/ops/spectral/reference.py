"""The spectral layer in plain PyTorch: the specification of the kernels, and the portable path.

The truncated transforms are real matrix products, one axis at a time. Each product takes the last axis and
puts its modes first, so no data is ever transposed, and a spectrum is `(2, *modes, batch, channels)`: real
parts, then imaginary parts. There is no complex tensor and no FFT, which ONNX, TensorRT and Inductor lack,
though outside an export a layer with very many modes is faster on FFTs, and gets them.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from picp_fast.ops import activations, constants, dispatch
from picp_fast.ops.pointwise.reference import add_bias, linear
from picp_fast.ops.spectral import fft_reference
from picp_fast.ops.spectral.basis import Basis, layer_bases

_MOST_MODES, _MOST_ON_A_LINE = 40, 24  # per corner; past this, full FFTs are faster
_LARGEST_EXPORT = 1 << 25  # modes times points on an axis: half a GiB of tables
_CHUNK_BYTES = 1 << 21  # of a large weight, so that its rearranged copy stays in a CPU's cache


def spectral_conv(
    x: Tensor,
    weight: Tensor,
    skip: Tensor | None,
    bias: Tensor | None,
    output_grid: Sequence[int],
    activation: int,
    listed: Sequence[int],
) -> Tensor:
    grid, modes = dispatch.shape_of(x)[2:], dispatch.shape_of(weight)[2:-1]
    source, target = layer_bases(grid, output_grid, modes, listed)
    y = synthesize(mix(analyze(x, source), weight), target)
    y = add_bias(y, bias) if skip is None else y + linear(x, skip, bias)
    return activations.apply(y, activation)


def analyze(x: Tensor, basis: Basis) -> Tensor:
    """The transform that `basis` describes, of x `(batch, channels, *grid)`."""
    if _needs_fft(basis, x):
        return torch.view_as_real(fft_reference.transform(x, basis)).permute(x.ndim, *range(2, x.ndim), 0, 1)
    *leading, last = tables(basis, x)
    z = last @ x.flatten(0, -2).T
    for axis, table in reversed(list(enumerate(leading))):
        real, imaginary = z.view(2, -1, x.shape[2 + axis]).unbind()
        z = torch.addmm(table[0] @ real.T, table[1], imaginary.T)
    return z.view(2, *map(len, basis.frequencies), x.shape[0], x.shape[1])


def mix(spectrum: Tensor, weight: Tensor) -> Tensor:
    """Each mode's channels times its complex matrix: one real product gives all four products of parts."""
    _, *modes, batch, inputs = spectrum.shape
    count, outputs = math.prod(modes), weight.shape[1]
    rows = spectrum.flatten(1, -3).transpose(0, 1).reshape(count, 2 * batch, inputs)
    weight = weight.flatten(2)
    if weight.is_cpu and dispatch.is_eager() and weight.nbytes > 4 * _CHUNK_BYTES:
        step = max(_CHUNK_BYTES * count // weight.nbytes, 64)
        products = torch.cat([*map(_products, rows.split(step), weight.split(2 * step, dim=2))])
    else:
        products = _products(rows, weight)
    of_real, of_imaginary = products.view(count, 2, batch, 2, outputs).unbind(1)
    (rr, ri), (ir, ii) = of_real.unbind(2), of_imaginary.unbind(2)
    return torch.stack([rr - ii, ri + ir]).view(2, *modes, batch, outputs)


def _products(rows: Tensor, weight: Tensor) -> Tensor:
    """`(modes, rows, inputs)` times `(inputs, outputs, modes · 2)` gives `(modes, rows, 2 · outputs)`."""
    # Only the outputs move: putting the modes first would take twice as long.
    matrices = weight.transpose(1, 2).contiguous().view(weight.shape[0], rows.shape[0], -1)
    return torch.bmm(rows, matrices.transpose(0, 1))


def synthesize(spectrum: Tensor, basis: Basis) -> Tensor:
    """The adjoint of `analyze`: the real part of Σ gain(k) · X[k] exp(2πi k·n / grid)."""
    if _needs_fft(basis, spectrum):
        parts = spectrum.permute(-2, -1, *range(1, spectrum.ndim - 2), 0)
        return fft_reference.adjoint(torch.view_as_complex(parts.contiguous()), basis)
    *leading, last = tables(basis, spectrum)
    z = spectrum  # flattened before each view, which otherwise ties an export to its batch size
    for table in leading:
        z = torch.bmm(z.flatten().view(table.shape[1], -1).T.expand(2, -1, -1), table)
    return (z.flatten().view(last.shape[0], -1).T @ last).view(
        spectrum.shape[-2], spectrum.shape[-1], *basis.grid
    )


def _needs_fft(basis: Basis, x: Tensor) -> bool:
    if dispatch.exporting():  # never: ONNX Runtime's FFT of a long line is right to three digits only
        for size, frequencies in zip(basis.grid, basis.frequencies, strict=True):
            if isinstance(size, int) and size * len(frequencies) > _LARGEST_EXPORT:
                raise ValueError(
                    f"an exported layer takes up to {_LARGEST_EXPORT:,} modes times points on an axis, got "
                    f"{len(frequencies):,} times {size:,}. torch.export can keep the kernels: see pf.backend"
                )
        return False
    most = _MOST_MODES if len(basis.grid) > 1 else _MOST_ON_A_LINE
    return not basis.suits_tables(most) and x.numel() > 0  # FFT libraries refuse an empty batch


def _is_fixed(basis: Basis) -> bool:
    """Whether the grid's sizes are numbers, and not the symbols of an export for any grid."""
    return all(isinstance(size, int) for size in basis.grid)


def tables(basis: Basis, x: Tensor) -> list[Tensor]:
    """A matrix for each axis, in the dtype of x and on its device."""
    return constants.tables(_build, basis, x) if _is_fixed(basis) else _build(basis, x.dtype, x.device)


def _build(basis: Basis, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """For each leading axis `(2, 2 · modes, size)`: what real parts give, and what imaginary parts give.

    Points are real, so the last axis has only the first of the two.
    """
    matrices = []
    for axis, size in enumerate(basis.grid):
        cos, sin = basis.waves(axis, dtype, device)
        if axis < len(basis.grid) - 1:
            matrices.append(torch.stack([torch.cat([cos, -sin]), torch.cat([sin, cos])]))
        elif basis.normalized:
            mirrored = 2 * basis.wavenumbers(axis, device)[:, None] % size != 0
            gain = (1 + mirrored.to(dtype)) / math.prod(basis.grid)
            matrices.append(torch.cat([gain * cos, gain * -sin]))
        else:
            matrices.append(torch.cat([cos, -sin]))
    return matrices
