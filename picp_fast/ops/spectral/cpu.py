"""The spectral layer's steps on the C++ kernels."""

from torch import Tensor

from picp_fast.ops import memory, native
from picp_fast.ops.spectral import blocks, cpu_tables
from picp_fast.ops.spectral.basis import Basis

_MOST_MODES = 96  # per corner; past this, full FFTs are faster,
_LONGEST_WITH_ALL_MODES = 256  # unless no axis is longer than this


def takes(basis: Basis) -> bool:
    most = _MOST_MODES if max(basis.grid) > _LONGEST_WITH_ALL_MODES else _LONGEST_WITH_ALL_MODES
    return basis.suits_tables(most) or blocks.cheapest(basis) is not None


def analyze(x: Tensor, basis: Basis, gate: Tensor | None, gated: Tensor | None, spectrum: Tensor) -> None:
    tables = cpu_tables.tables(basis, False, native.current_instruction_set())
    if tables.moments:
        moments = memory.empty((*x.shape[:2], tables.moments), x)
        native.call("compress", tables.waves, x, gate, gated, moments)
        native.call("multiply_lines", moments, tables.between, spectrum)
    else:
        native.call("analyze", tables.waves, x, gate, gated, spectrum)


def mix(a: Tensor, a_adjoint: bool, b: Tensor, b_adjoint: bool, out: Tensor) -> None:
    native.call("mix", a, a_adjoint, b, b_adjoint, out)


def synthesize(
    spectrum: Tensor, basis: Basis, x: Tensor | None, skip: Tensor | None, bias: Tensor | None,
    activation: int, out: Tensor, slope: Tensor | None,
) -> None:  # fmt: skip
    tables = cpu_tables.tables(basis, True, native.current_instruction_set())
    batch, channels, *_, modes, _ = spectrum.shape
    block = x, skip, bias, int(activation), out, slope
    if tables.moments:
        moments = memory.empty((batch, channels, tables.moments), spectrum)
        native.call("multiply_lines", spectrum, tables.between, moments)
        native.call("expand", tables.waves, moments, *block)
    else:
        workspace = memory.empty((batch * tables.rows, cpu_tables.pitch(channels * modes * 2)), spectrum)
        native.call("synthesize", tables.waves, spectrum, workspace, *block)
