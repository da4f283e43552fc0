"""The spectral convolution, alone or as a whole Fourier block.

Each backend provides three steps, on spectra stored as `(batch, channels, *modes, 2)` in float32:

- `analyze(x, basis, gate, gated, spectrum)`: the truncated transform of x, or of `gated = x * gate`;
- `mix(a, a_adjoint, b, b_adjoint, out)`: a matrix product over the first two axes, for each mode;
- `synthesize(spectrum, basis, x, skip, bias, gelu, out, slope)`: the transform's adjoint, plus the 1x1
  convolution of x and the bias, through GELU, whose slope is kept if there is a place for it.

The backward pass is the same three steps with the two bases exchanged.
"""

from collections.abc import Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from picp_fast.ops import dispatch, memory
from picp_fast.ops.layer import FusedLayer, Gradients, check_field, check_parameter
from picp_fast.ops.spectral import fft, reference
from picp_fast.ops.spectral.basis import Basis, layer_bases

_LARGEST_TABLE = 1 << 22  # modes times points on one axis; larger tables fall out of every cache


def spectral_conv(
    x: Tensor,
    weight: Tensor,
    skip: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    gelu: bool = False,
    output_shape: Sequence[int] | None = None,
    frequencies: Sequence[Sequence[tuple[int, int]]] | None = None,
) -> Tensor:
    """`irfftn(weight · rfftn(x)) + skip · x + bias`, through GELU if asked, on the kept modes alone.

    x is `(batch, inputs, *grid)` on one to three axes. `weight` is `(inputs, outputs, *modes, 2)`, real and
    imaginary parts last. On a leading axis of K modes, entry j is frequency j - K//2; on the last it is j.
    Modes that a grid cannot hold are left out. `skip` is `(outputs, inputs)`. `output_shape` evaluates the
    result on another grid of the same domain.

    `frequencies` serves other conventions: for each leading axis, and each entry of the weight along it, the
    frequency that it reads and the frequency that it writes.
    """
    if not 4 <= weight.ndim <= 6 or weight.shape[-1] != 2 or weight.numel() == 0:
        raise ValueError(
            "expected a non-empty real weight of shape (inputs, outputs, *modes, 2) with one to three "
            f"axes of modes, got {tuple(weight.shape)}"
        )
    inputs, outputs = weight.shape[:2]
    check_field(x, inputs, axes=weight.ndim - 3)
    check_parameter("skip weight", skip, outputs, inputs)
    check_parameter("bias", bias, outputs)
    grid = smallest = output_grid = tuple(x.shape[2:])
    if output_shape is not None:
        output_grid = tuple(output_shape)
        if len(output_grid) != len(grid) or min(output_grid) < 1:
            raise ValueError(f"expected an output_shape of {len(grid)} positive sizes, got {output_grid}")
        if skip is not None and output_grid != grid:
            raise ValueError(f"a skip needs the output on the input's grid {grid}, got {output_grid}")
        smallest = tuple([min(sizes) for sizes in zip(grid, output_grid, strict=True)])
    weight = _cropped(weight, smallest, leading=frequencies is None)
    listed = [] if frequencies is None else _listed(frequencies, weight.shape[2:-2], grid, output_grid)
    return _spectral_conv(x, (weight, skip, bias), output_grid, gelu, listed)


def _listed(
    frequencies: Sequence[Sequence[tuple[int, int]]], modes: Sequence[int], *grids: Sequence[int]
) -> list[int]:
    """The frequencies that are read and then those that are written, each as its alias nearest to 0."""
    if [len(pairs) for pairs in frequencies] != list(modes):
        raise ValueError(f"expected {list(modes)} pairs of frequencies for the weight's leading axes")
    listed = []
    for side, grid in enumerate(grids):
        for pairs, size in zip(frequencies, grid, strict=False):
            aliases = [(pair[side] + size // 2) % size - size // 2 for pair in pairs]
            if len(set(aliases)) < len(aliases):
                raise ValueError(f"expected frequencies that differ on {size} points, got {list(pairs)}")
            listed += aliases
    return listed


def _cropped(weight: Tensor, grid: Sequence[int], leading: bool) -> Tensor:
    *centred, last, _ = weight.shape[2:]
    for axis, modes in enumerate(centred if leading else []):
        if modes > grid[axis]:
            weight = weight.narrow(2 + axis, modes // 2 - grid[axis] // 2, grid[axis])
    return weight.narrow(-2, 0, grid[-1] // 2 + 1) if last > grid[-1] // 2 + 1 else weight


@lru_cache(maxsize=256)
def _plan(
    grid: Sequence[int],
    output_grid: Sequence[int],
    modes: Sequence[int],
    listed: Sequence[int],
    kernels: ModuleType,
) -> tuple[Basis, Basis, ModuleType]:
    """The two bases, and the module that transforms with them."""
    source, target = layer_bases(grid, output_grid, modes, listed)
    tables_pay = all(
        basis.highest(axis) <= min(kernels.MOST_MODES, _LARGEST_TABLE // size)
        for basis in (source, target)
        for axis, size in enumerate(basis.grid)
    )
    return source, target, kernels if tables_pay else fft


def _forward(
    x: Tensor,
    weight: Tensor,
    skip: Tensor | None,
    bias: Tensor | None,
    output_grid: Sequence[int],
    gelu: bool,
    listed: Sequence[int],
    training: bool,
    backend: str,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    kernels = dispatch.implementation("spectral", backend, x)
    (batch, inputs, *grid), (_, outputs, *modes, _) = x.shape, weight.shape
    source, target, transforms = _plan(tuple(grid), tuple(output_grid), tuple(modes), tuple(listed), kernels)

    spectrum: Tensor | None = memory.empty((batch, inputs, *modes, 2), weight)
    transforms.analyze(x, source, None, None, spectrum)
    mixed = memory.empty((batch, outputs, *modes, 2), weight)
    kernels.mix(spectrum, False, weight, False, mixed)
    spectrum = spectrum if training else None
    y = memory.empty((batch, outputs, *output_grid), x)
    slope = memory.empty(y.shape, y) if gelu and training else None
    transforms.synthesize(mixed, target, None if skip is None else x, skip, bias, gelu, y, slope)
    return y, spectrum, slope


def _fake_forward(x: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    *_, output_grid, gelu, _, training, _ = arguments
    y = x.new_empty(x.shape[0], weight.shape[1], *output_grid)
    spectrum = weight.new_empty(*x.shape[:2], *weight.shape[2:]) if training else None
    return y, spectrum, torch.empty_like(y) if gelu and training else None


def _backward(
    g: Tensor,
    x: Tensor,
    weight: Tensor,
    skip: Tensor | None,
    bias: Tensor | None,
    spectrum: Tensor,
    slope: Tensor | None,
    output_grid: Sequence[int],
    gelu: bool,
    listed: Sequence[int],
    wanted: Sequence[bool],
    backend: str,
) -> Gradients:
    kernels = dispatch.implementation("spectral", backend, x)
    source, target, transforms = _plan(x.shape[2:], g.shape[2:], weight.shape[2:-1], tuple(listed), kernels)
    dx = dweight = dskip = dbias = None

    dz = g if slope is None else memory.empty(g.shape, g)
    dmixed = memory.empty((*g.shape[:2], *weight.shape[2:]), weight)
    transforms.analyze(g, target, slope, None if slope is None else dz, dmixed)
    if wanted[2] or wanted[3]:
        if skip is None:
            dbias = dz.sum([0, *range(2, dz.ndim)], dtype=torch.float32)
        else:
            dskip, dbias = dispatch.implementation("pointwise", backend, x).linear_gradients(dz, x)
    if wanted[1]:
        dweight = memory.empty(weight.shape, weight)
        kernels.mix(spectrum, True, dmixed, False, dweight)
    if wanted[0]:
        dspectrum, dx = memory.empty(spectrum.shape, spectrum), memory.empty(x.shape, x)
        kernels.mix(dmixed, False, weight, True, dspectrum)
        through_skip = (None, None) if skip is None else (dz, skip.T)
        transforms.synthesize(dspectrum, source, *through_skip, None, False, dx, None)
    return dx, dweight, dskip, dbias


_spectral_conv = FusedLayer(
    "spectral_conv",
    parameters=("Tensor weight", "Tensor? skip", "Tensor? bias"),
    options=("SymInt[] output_grid", "bool gelu", "int[] listed"),
    saved=2,
    reference=reference.spectral_conv,
    forward=_forward,
    fake=_fake_forward,
    backward=_backward,
)
