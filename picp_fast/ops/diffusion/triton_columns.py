"""How the Triton stencils cover a batch of grids.

A grid is (depth, height, width), where a 2D grid has height 1 and a 1D grid depth 1 too. Each thread owns a
column: VECTOR adjacent points of a row, over STEPS consecutive planes. Tiles are [BLOCK columns, VECTOR].
Columns are numbered across the whole batch, so no grid is too small or too odd to fill a program.

A neighbour beyond the boundary is the point itself, so every difference across it vanishes unasked, and no
load needs a mask.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops import launch
from picp_fast.ops.diffusion.stencil import NUMBERS_PER_AXIS, pins


class Tile(NamedTuple):
    steps: int
    warps: int


def walk(
    kernel: Any,
    tiles: dict[tuple[int, int], Tile],
    stencil: Sequence[float],
    u: Tensor,
    *arguments: Any,
    **constants: Any,
) -> None:
    """Launch `kernel` over the grids of `u`. `tiles` is keyed by the grid's dimensions and VECTOR.

    The kernel gets the stencil as a tuple of numbers for each axis, or None for an axis that the grid lacks.
    """
    batch, _, *grid = u.shape
    if max(grid) >= 1 << 30:
        raise ValueError(f"on a GPU, each axis must have fewer than 2³⁰ points, got {tuple(grid)}")
    dimensions = len(grid)
    axes: list[Any] = [
        tuple(stencil[i : i + NUMBERS_PER_AXIS]) for i in range(0, len(stencil), NUMBERS_PER_AXIS)
    ]
    grid[-1:-1], axes[-1:-1] = [1] * (3 - dimensions), [None] * (3 - dimensions)
    depth, height, width = grid
    vector = 4 if width % 4 == 0 else 1
    steps, warps = tiles[dimensions, vector]
    columns, block = batch * -(-depth // steps) * height * (width // vector), 32 * warps
    launch.launch(
        kernel,
        -(-columns // block),
        *(u, *arguments, columns, depth, height, width // vector, *axes),
        **constants,
        PINS=pins(stencil),
        VECTOR=vector,
        STEPS=steps,
        BLOCK=block,
        num_warps=warps,
    )


@triton.jit
def locate(
    columns: tl.tensor, depth: int, height: int, vectors: int, STEPS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Each column's sample, first plane, row, and vector within the row. Spare threads repeat the last one.

    The divisions are as wide as `columns`, which Triton passes in 64 bits only when it must.
    """
    column = tl.program_id(0).to(columns.dtype) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.minimum(column, columns - 1)
    row = column // vectors
    slab = row // height
    slabs = (depth + STEPS - 1) // STEPS
    return (slab // slabs).to(tl.int64), slab % slabs * STEPS, row % height, column % vectors


@triton.jit
def weights(axis: tl.tuple, i: tl.tensor, points: int) -> tl.tuple:
    """Scale, conductance, ghost and supply at the points `i` of an axis."""
    first, last = i <= 0, i >= points - 1
    return (
        tl.where(first, axis[0], tl.where(last, axis[4], axis[8])),
        tl.where(first, axis[1], tl.where(last, axis[5], 0.0)),
        tl.where(first, axis[2], axis[6]),
        tl.where(first, axis[3], tl.where(last, axis[7], 0.0)),
    )


@triton.jit
def load(start: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    return tl.load(start + tl.arange(0, VECTOR)[None, :])


@triton.jit
def beside(start: tl.tensor, tile: tl.tensor, vector: tl.tensor, vectors: int) -> tl.tuple:
    """The left and right neighbours of the `tile` at `start`. All but its two ends come from registers."""
    VECTOR: tl.constexpr = tile.shape[1]
    left = tl.load(start + tl.where(vector > 0, -1, 0))
    right = tl.load(start + tl.where(vector < vectors - 1, VECTOR, VECTOR - 1))
    if VECTOR == 4:
        even, odd = tl.split(tile.reshape(tile.shape[0], 2, 2))
        second, third = tl.split(odd)[0], tl.split(even)[1]
        left = tl.join(tl.join(left.reshape(second.shape), second), even).reshape(tile.shape)
        right = tl.join(odd, tl.join(third, right.reshape(third.shape))).reshape(tile.shape)
    return left, right


@triton.jit
def share_of(k: tl.tensor, other: tl.tensor) -> tl.tensor:
    """other / (k + other). A division would spend more on its range checks than on the quotient."""
    root = tl.rsqrt(k + other)
    return other * root * root


@triton.jit
def face_mean(k: tl.tensor, other: tl.tensor, HARMONIC: tl.constexpr) -> tl.tensor:
    # Dividing first keeps the product of two permeabilities in m² from underflowing.
    return (k + k) * share_of(k, other) if HARMONIC else 0.5 * (k + other)
