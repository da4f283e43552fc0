"""The second half of a Fourier block, for a spectrum that a layer of any design has made."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from picp_fast.ops import activations, dispatch, elementwise, memory, pointwise
from picp_fast.ops.layer import FusedLayer, Gradients
from picp_fast.ops.spectral import passes
from picp_fast.ops.spectral.transforms import basis_of, transform


def _side(x: Tensor, modes: Sequence[int], normalized: bool, backend: str) -> Any:
    basis = basis_of(x.shape[2:], modes, normalized)
    return passes.side(basis, dispatch.implementation("spectral", backend, x))


def _before_activation(
    x: Tensor, spectrum: Tensor, skip: Tensor, bias: Tensor | None, modes: Sequence[int], normalized: bool
) -> Tensor:
    field = transform(spectrum, range(2, x.ndim), x.shape[2:], modes, normalized, adjoint=True)
    return field + pointwise.linear(x, skip, bias)


def _forward(
    x: Tensor, spectrum: Tensor, skip: Tensor, bias: Tensor | None, modes: Sequence[int], normalized: bool,
    activation: int, training: bool, backend: str,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    slope = memory.empty((*spectrum.shape[:2], *x.shape[2:]), x) if activation and training else None
    return _side(x, modes, normalized, backend).synthesize(spectrum, x, skip, bias, activation, slope), slope


def _fake(x: Tensor, spectrum: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    *_, activation, training, _ = arguments
    y = x.new_empty(*spectrum.shape[:2], *x.shape[2:])
    return y, y.new_empty(y.shape) if activation and training else None


def _backward(
    g: Tensor, x: Tensor, spectrum: Tensor, skip: Tensor, bias: Tensor | None, slope: Tensor | None,
    modes: Sequence[int], normalized: bool, activation: int, wanted: Sequence[bool], backend: str,
) -> Gradients:  # fmt: skip
    kernels = dispatch.implementation("pointwise", backend, x)
    dz = g if slope is None else memory.empty(g.shape, g)
    dspectrum = _side(x, modes, normalized, backend).analyze(g, slope, None if slope is None else dz)
    dx = memory.empty(x.shape, x) if wanted[0] else None
    if dx is not None:
        kernels.linear(dz, skip.T, None, dx)
    return dx, dspectrum, *(kernels.linear_gradients(dz, x) if any(wanted[2:]) else (None, None))


# finish(x, (spectrum, skip, bias), modes, normalized, activation) is the adjoint `transform` of the spectrum
# along the grid's axes, plus the 1x1 convolution of x and the bias, through the activation.
finish = FusedLayer(
    "finish_block",
    parameters=("Tensor spectrum", "Tensor skip", "Tensor? bias"),
    options=("SymInt[] modes", "bool normalized", "int activation"),
    saved=1,
    reference=lambda *arguments: activations.apply(_before_activation(*arguments[:-1]), arguments[-1]),
    composed=lambda *arguments: elementwise.activate(_before_activation(*arguments[:-2]), *arguments[-2:]),
    forward=_forward,
    fake=_fake,
    backward=_backward,
)
