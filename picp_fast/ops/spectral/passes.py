"""The spectral layer's passes, planned once for every backend.

Each backend provides three steps, on spectra stored as `(batch, channels, *modes, 2)` in float32:

- `analyze(x, basis, gate, gated, spectrum)`: the truncated transform of x, or of `gated = x * gate`;
- `mix(a, a_adjoint, b, b_adjoint, out)`: a matrix product over the first two axes, for each mode;
- `synthesize(spectrum, basis, x, skip, bias, activation, out, slope)`: the transform's adjoint, plus the 1x1
  convolution of x and the bias, through the activation, whose slope is kept if there is a place for it.

A basis for which its `takes(basis)` is false goes to full FFTs, and one with more than three axes to
`outer.py`. The backward pass is the same three steps with the two bases exchanged.
"""

from collections.abc import Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from picp_fast.ops import dispatch, elementwise, memory, pointwise
from picp_fast.ops.layer import FusedLayer, Gradients
from picp_fast.ops.plans import PlannedOp
from picp_fast.ops.primitive import Bilinear
from picp_fast.ops.spectral import fft, outer, reference
from picp_fast.ops.spectral.basis import LARGEST_TABLE, Basis, Transforms, layer_bases


class _Side(NamedTuple):
    """The layer's input or output: its basis, and what transforms with it."""

    basis: Basis
    modes: Sequence[int]
    transforms: Transforms

    def analyze(self, x: Tensor, gate: Tensor | None = None, gated: Tensor | None = None) -> Tensor:
        spectrum = memory.empty((*x.shape[:2], *self.modes, 2), x, torch.float32)
        self.transforms.analyze(x, self.basis, gate, gated, spectrum)
        return spectrum

    def synthesize(
        self, spectrum: Tensor, x: Tensor, skip: Tensor | None = None, bias: Tensor | None = None,
        activation: int = 0, slope: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """A field of the dtype of x."""
        through_skip = None if skip is None else x
        if self.transforms is fft:  # whose library brings its own memory for the result
            return fft.synthesized(spectrum, self.basis, through_skip, skip, bias, activation, slope).to(
                x.dtype
            )
        out = memory.empty((*spectrum.shape[:2], *self.basis.grid), x)
        self.transforms.synthesize(spectrum, self.basis, through_skip, skip, bias, activation, out, slope)
        return out


class _Plan(NamedTuple):
    source: _Side
    target: _Side
    kernels: ModuleType

    def mix(self, a: Tensor, a_adjoint: bool, b: Tensor, b_adjoint: bool) -> Tensor:
        out = memory.empty((a.shape[a_adjoint], b.shape[not b_adjoint], *self.source.modes, 2), a)
        self.kernels.mix(a, a_adjoint, b, b_adjoint, out)
        return out


def _plan(
    grid: Sequence[int], output_grid: Sequence[int], weight_shape: Sequence[int], listed: Sequence[int],
    backend: str, x: Tensor,
) -> _Plan:  # fmt: skip
    kernels = dispatch.implementation("spectral", backend, x)
    return _cached_plan(tuple(grid), tuple(output_grid), tuple(weight_shape)[2:-1], tuple(listed), kernels)


@lru_cache(maxsize=256)
def _cached_plan(
    grid: Sequence[int],
    output_grid: Sequence[int],
    modes: Sequence[int],
    listed: Sequence[int],
    kernels: ModuleType,
) -> _Plan:
    source, target = (side(basis, kernels) for basis in layer_bases(grid, output_grid, modes, listed))
    return _Plan(source, target, kernels)


@lru_cache(maxsize=256)
def side(basis: Basis, kernels: ModuleType) -> _Side:
    """A basis with the fastest transforms that a backend has for it."""
    transforms: Transforms = fft
    if len(basis.grid) > outer.KERNEL_AXES:
        inner = side(outer.inner_basis(basis), kernels).transforms
        if inner is not fft and basis.suits_tables(LARGEST_TABLE):
            transforms = outer.OuterAxis(inner)
    elif kernels.takes(basis):
        transforms = kernels
    return _Side(basis, [*map(len, basis.frequencies)], transforms)


def _forward(
    x: Tensor, weight: Tensor, skip: Tensor | None, bias: Tensor | None, output_grid: Sequence[int],
    activation: int, listed: Sequence[int], training: bool, backend: str,
) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    plan = _plan(x.shape[2:], output_grid, weight.shape, listed, backend, x)
    spectrum = plan.source.analyze(x)
    mixed, saved = plan.mix(spectrum, False, weight, False), spectrum if training else None
    del spectrum
    slope = memory.empty((*mixed.shape[:2], *output_grid), x) if activation and training else None
    return plan.target.synthesize(mixed, x, skip, bias, activation, slope), saved, slope


def _fake_forward(x: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    *_, output_grid, activation, _, training, _ = arguments
    y = x.new_empty(x.shape[0], weight.shape[1], *output_grid)
    spectrum = weight.new_empty(*x.shape[:2], *weight.shape[2:]) if training else None
    return y, spectrum, torch.empty_like(y) if activation and training else None


def _backward(
    g: Tensor, x: Tensor, weight: Tensor, skip: Tensor | None, bias: Tensor | None, spectrum: Tensor,
    slope: Tensor | None, output_grid: Sequence[int], activation: int, listed: Sequence[int],
    wanted: Sequence[bool], backend: str,
) -> Gradients:  # fmt: skip
    plan = _plan(x.shape[2:], output_grid, weight.shape, listed, backend, x)
    dx = dweight = dskip = dbias = None
    dz = g if slope is None else memory.empty(g.shape, g)
    dmixed = plan.target.analyze(g, slope, None if slope is None else dz)
    if wanted[2] or wanted[3]:
        if skip is None:
            dbias = dz.sum([0, *range(2, dz.ndim)], dtype=torch.float32)
        else:
            dskip, dbias = dispatch.implementation("pointwise", backend, x).linear_gradients(dz, x)
    if wanted[1]:
        dweight = plan.mix(spectrum, True, dmixed, False)
    if wanted[0]:
        dx = plan.source.synthesize(
            plan.mix(dmixed, False, weight, True), dz, skip if skip is None else skip.T
        )
    return dx, dweight, dskip, dbias


class _Convolution(Bilinear):
    def run(self, *arguments: Any) -> Tensor:
        x, weight, g, bias, shape, listed, backend = arguments
        x_shape, weight_shape, g_shape = (shape if t is None else t.shape for t in (x, weight, g))
        plan = _plan(x_shape[2:], g_shape[2:], weight_shape, listed, backend, g if x is None else x)
        if g is None:
            return plan.target.synthesize(
                plan.mix(plan.source.analyze(x), False, weight, False), x, bias=bias
            )
        if x is None:
            return plan.source.synthesize(plan.mix(plan.target.analyze(g), False, weight, True), g)
        return plan.mix(plan.source.analyze(x), True, plan.target.analyze(g), False)


def _composed(
    x: Tensor, weight: Tensor, skip: Tensor | None, bias: Tensor | None, output_grid: Sequence[int],
    activation: int, listed: Sequence[int], backend: str,
) -> Tensor:  # fmt: skip
    y = _convolution(x, weight, None, bias, [x.shape[0], weight.shape[1], *output_grid], listed, backend)
    if skip is not None:
        y = y + pointwise.composed_linear(x, skip, None, backend)
    return elementwise.activate(y, activation, backend)


def _overwrite(x: Tensor, weight: Tensor, skip: Tensor, bias: Tensor, activation: int, backend: str) -> None:
    plan = _plan(x.shape[2:], x.shape[2:], weight.shape, (), backend, x)
    mixed = plan.mix(plan.source.analyze(x), False, weight, False)
    plan.target.transforms.synthesize(mixed, plan.target.basis, x, skip, bias, activation, x, None)


overwrite = PlannedOp(
    "spectral_conv_",
    ["Tensor(a!) x", "Tensor weight", "Tensor skip", "Tensor bias"],
    ["int activation"],
    "()",
    _overwrite,
    lambda *_: None,
)
_convolution = _Convolution("spectral_form", ["int[] listed"])
layer = FusedLayer(
    "spectral_conv.activated",
    parameters=("Tensor weight", "Tensor? skip", "Tensor? bias"),
    options=("SymInt[] output_grid", "int activation", "int[] listed"),
    saved=2,
    reference=reference.spectral_conv,
    composed=_composed,
    forward=_forward,
    fake=_fake_forward,
    backward=_backward,
)
