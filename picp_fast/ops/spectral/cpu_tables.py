"""A basis's tables, as `csrc/spectral.h` describes them."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from picp_fast.ops import native
from picp_fast.ops.spectral import blocks
from picp_fast.ops.spectral.basis import Basis

_LINE = 16  # floats in a cache line, and in the widest vector


class Tables(NamedTuple):
    """For one direction, as one instruction set's library holds them."""

    waves: object  # or the shapes of blocks
    rows: int = 0  # of workspace, per sample
    moments: int = 0  # of a line that is cut into blocks, and
    between: Tensor | None = None  # the matrix between those and its modes


@lru_cache(maxsize=128)
def tables(basis: Basis, synthesis: bool, instruction_set: str) -> Tables:
    if (cut := blocks.cheapest(basis)) is not None:
        shapes, between = cut.tables()
        between = between if synthesis else between.T
        return Tables(_handed_over(synthesis, shapes), 0, cut.moments, _aligned(between, between.shape[1]))

    *sizes, size = basis.grid
    leading = []
    for axis, points in enumerate(sizes):
        cos, sin = _centred_waves(range(basis.highest(axis) + 1), points)
        leading.append(_in_turn(sin, cos)[1:])
    cos, sin = _centred_waves(basis.frequencies[-1], size)
    slots = [basis.slots(axis) for axis in range(len(sizes))]
    waves = _handed_over(synthesis, _in_turn(cos, -sin), _phases(basis), leading, slots)
    return Tables(waves, math.prod(map(len, leading)))


def pitch(floats: int) -> int:
    """An odd number of cache lines, so that a column spreads over the cache's sets."""
    return (-(-floats // _LINE) | 1) * _LINE


def _centred_waves(frequencies: Sequence[int], size: int) -> NDArray[np.float64]:
    """The cosines and the sines, `(2, modes, size)`, of angles measured from the middle of an axis."""
    return _on_circle(np.outer(frequencies, 2 * np.arange(size) - (size - 1)), size)


def _on_circle(steps: NDArray[np.int64], per_half_turn: int) -> NDArray[np.float64]:
    angles = np.pi * ((steps + per_half_turn) % (2 * per_half_turn) - per_half_turn) / per_half_turn
    waves = np.stack([np.cos(angles), np.sin(angles)])
    return np.where(np.abs(waves) < 1e-15, 0, waves)  # or gradients that should vanish become noise


def _phases(basis: Basis) -> Tensor:
    factors = []
    for frequencies, size in zip(basis.frequencies, basis.grid, strict=True):
        cos, sin = _on_circle(np.array(frequencies) * (size - 1), size)
        factors.append(cos - 1j * sin)
    phases = reduce(np.multiply.outer, factors) * basis.gains()
    return _aligned(phases.view(np.float64).reshape(1, -1), 2 * phases.size + _LINE)[0]


def _in_turn(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.stack([first, second], axis=1).reshape(2 * len(first), -1)


def _first_half(table: NDArray[np.float64]) -> NDArray[np.float64]:
    """For sums of mirror images, in which a point in the middle counts twice."""
    size = table.shape[1]
    return table[:, : -(-size // 2)] * np.where(2 * np.arange(-(-size // 2)) == size - 1, 0.5, 1)


def _handed_over(
    synthesis: bool, last: NDArray[np.float64], phases: Tensor | None = None,
    leading: Sequence[NDArray[np.float64]] = (), slots: Sequence[list[int]] = (),
) -> Any:  # fmt: skip
    (columns, size), sizes = last.shape, [table.shape[1] for table in leading]
    padded = _aligned(last, size + _LINE) if synthesis else _aligned(_first_half(last).T, columns)
    waves = [(table if synthesis else _first_half(table)).astype(np.float32) for table in leading]
    return native.call("tables", size, columns, synthesis, padded, phases, sizes, waves, slots)


def _aligned(table: NDArray[np.float64], floats: int) -> Tensor:
    """With rows of at least so many floats. Torch aligns its memory to cache lines, and NumPy does not."""
    padded = floats + -floats % _LINE if floats <= 4 * _LINE else pitch(floats)
    return torch.from_numpy(np.pad(table, [(0, 0), (0, padded - table.shape[1])])).contiguous().float()
