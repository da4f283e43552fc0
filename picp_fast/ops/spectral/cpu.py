"""The spectral layer's steps on the C++ kernels."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from picp_fast.ops import memory, native
from picp_fast.ops.spectral import blocks
from picp_fast.ops.spectral.basis import Basis

_MOST_MODES = 96  # per corner; past this, full FFTs are faster
_LINE = 16  # floats in a cache line, and in the widest vector


class _Tables(NamedTuple):
    """As one instruction set's library holds them."""

    waves: object
    rows: int  # of workspace, per sample
    shapes: object = None  # of blocks, if the waves are for their moments and not for points
    moments: int = 0


def takes(basis: Basis) -> bool:
    return basis.suits_tables(_MOST_MODES) or blocks.cheapest(basis) is not None


def analyze(x: Tensor, basis: Basis, gate: Tensor | None, gated: Tensor | None, spectrum: Tensor) -> None:
    tables = _tables(basis, native.current_instruction_set())
    if tables.shapes is not None:
        moments = memory.empty((*x.shape[:2], tables.moments), x)
        native.call("compress", tables.shapes, x, gate, gated, moments)
        x, gate, gated = moments, None, None
    native.call("analyze", tables.waves, x, gate, gated, spectrum)


def mix(a: Tensor, a_adjoint: bool, b: Tensor, b_adjoint: bool, out: Tensor) -> None:
    native.call("mix", a, a_adjoint, b, b_adjoint, out)


def synthesize(
    spectrum: Tensor,
    basis: Basis,
    x: Tensor | None,
    skip: Tensor | None,
    bias: Tensor | None,
    activation: int,
    out: Tensor,
    slope: Tensor | None,
) -> None:
    tables = _tables(basis, native.current_instruction_set())
    batch, channels, *_, modes, _ = spectrum.shape
    workspace = memory.empty((batch * tables.rows, _pitch(channels * modes * 2)), spectrum)
    if tables.shapes is None:
        native.call(
            "synthesize", tables.waves, spectrum, workspace, x, skip, bias, int(activation), out, slope
        )
    else:
        moments = memory.empty((batch, channels, tables.moments), spectrum)
        native.call("synthesize", tables.waves, spectrum, workspace, None, None, None, 0, moments, None)
        native.call("expand", tables.shapes, moments, x, skip, bias, int(activation), out, slope)


@lru_cache(maxsize=64)
def _tables(basis: Basis, instruction_set: str) -> _Tables:
    if (cut := blocks.cheapest(basis)) is not None:
        shapes, waves = map(_handed_over, cut.tables())
        return _Tables(waves, 0, shapes, cut.moments)
    axes = range(len(basis.grid) - 1)
    leading = [np.vstack([cos, sin[1:]], dtype=np.float32) for cos, sin in map(basis.leading_tables, axes)]
    waves = _handed_over(basis.last_table(), leading, [basis.slots(axis) for axis in axes])
    return _Tables(waves, math.prod(map(len, leading)) if leading else 0)


def _handed_over(
    last: NDArray[np.float64], leading: Sequence[NDArray[np.float32]] = (), slots: Sequence[list[int]] = ()
) -> object:
    columns, size = last.shape
    across = columns + -columns % _LINE if columns <= 4 * _LINE else _pitch(columns)
    return native.call(
        "tables", leading, slots, _aligned(last.T, across), _aligned(last, _pitch(size + _LINE))
    )


def _pitch(floats: int) -> int:
    """An odd number of cache lines, so that a column spreads over the cache's sets."""
    return (-(-floats // _LINE) | 1) * _LINE


def _aligned(table: NDArray[np.float64], pitch: int) -> Tensor:
    # Torch aligns its memory to cache lines, and NumPy does not.
    return torch.from_numpy(np.pad(table, [(0, 0), (0, pitch - table.shape[1])])).contiguous().float()
