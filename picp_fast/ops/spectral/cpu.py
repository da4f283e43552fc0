"""The spectral layer's steps on the C++ kernels."""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from picp_fast.ops import memory, native
from picp_fast.ops.spectral.basis import Basis

MOST_MODES = 96  # per corner; past this, full FFTs are faster
_LINE = 16  # floats in a cache line, and in the widest vector


def analyze(x: Tensor, basis: Basis, gate: Tensor | None, gated: Tensor | None, spectrum: Tensor) -> None:
    native.call("analyze", _tables(basis, native.current_instruction_set())[0], x, gate, gated, spectrum)


def mix(a: Tensor, a_adjoint: bool, b: Tensor, b_adjoint: bool, out: Tensor) -> None:
    native.call("mix", a, a_adjoint, b, b_adjoint, out)


def synthesize(
    spectrum: Tensor,
    basis: Basis,
    x: Tensor | None,
    skip: Tensor | None,
    bias: Tensor | None,
    gelu: bool,
    out: Tensor,
    slope: Tensor | None,
) -> None:
    tables, rows = _tables(basis, native.current_instruction_set())
    batch, channels, *_, modes, _ = spectrum.shape
    workspace = memory.empty((batch * rows, _pitch(channels * modes * 2)), spectrum)
    native.call("synthesize", tables, spectrum, workspace, x, skip, bias, gelu, out, slope)


@lru_cache(maxsize=64)
def _tables(basis: Basis, instruction_set: str) -> tuple[object, int]:
    """The tables, as that instruction set's library holds them, and the rows of workspace per sample."""
    axes = range(len(basis.grid) - 1)
    leading = [np.vstack([cos, sin[1:]], dtype=np.float32) for cos, sin in map(basis.leading_tables, axes)]
    last = basis.last_table()
    tables = native.call(
        "tables",
        leading,
        [basis.slots(axis) for axis in axes],
        _aligned(last.T, len(last) + -len(last) % _LINE),
        _aligned(last, _pitch(basis.grid[-1] + _LINE)),
    )
    return tables, math.prod(len(table) for table in leading)


def _pitch(floats: int) -> int:
    """An odd number of cache lines, so that a column spreads over the cache's sets."""
    return (-(-floats // _LINE) | 1) * _LINE


def _aligned(table: NDArray[np.float64], pitch: int) -> Tensor:
    # Torch aligns its memory to cache lines, and NumPy does not.
    return torch.from_numpy(np.pad(table, [(0, 0), (0, pitch - table.shape[1])])).contiguous().float()
