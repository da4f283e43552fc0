"""How the Triton stencils cover a batch of grids.

A grid is (depth, height, width), where a 2D grid has height 1 and a 1D grid depth 1 too. Each thread owns a
column: VECTOR adjacent points of a row, over STEPS consecutive planes. Tiles are [BLOCK columns, VECTOR].
Columns are numbered across the whole batch, so no grid is too small or too odd to fill a program.

A neighbour beyond a wall is the point itself, so every difference across a wall vanishes unasked, and no
load needs a mask.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops import launch
from picp_fast.ops.diffusion.stencil import NUMBERS_PER_AXIS, pins

Axis: TypeAlias = Any  # the flattened numbers of one axis as a tuple, or None if the grid lacks it
Tiles: TypeAlias = Any  # a tuple of tiles


def walk(
    kernel: Any,
    tiles: dict[tuple[int, int], tuple[int, int]],
    stencil: Sequence[float],
    u: Tensor,
    *arguments: Any,
    **constants: Any,
) -> None:
    """Launch `kernel` over the grids of `u`. `tiles` maps (dimensions, VECTOR) to (STEPS, warps)."""
    batch, _, *grid = u.shape
    dimensions = len(grid)
    axes: list[Axis] = [tuple(stencil[i : i + NUMBERS_PER_AXIS]) for i in range(0, len(stencil), NUMBERS_PER_AXIS)]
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
def locate(columns: tl.tensor, depth: int, height: int, vectors: int, STEPS: tl.constexpr, BLOCK: tl.constexpr) -> Tiles:
    """Each column's field, first plane, row, and vector within the row. Spare threads repeat the last one."""
    column = tl.minimum(tl.program_id(0).to(columns.dtype) * BLOCK + tl.arange(0, BLOCK), columns - 1)[:, None]
    row = column // vectors
    slab = row // height
    slabs = (depth + STEPS - 1) // STEPS
    return (slab // slabs).to(tl.int64), slab % slabs * STEPS, row % height, column % vectors


@triton.jit
def weights(axis: Axis, i: tl.tensor, points: int) -> Tiles:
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
def beside(start: tl.tensor, tile: tl.tensor, vector: tl.tensor, vectors: int) -> Tiles:
    """The left and right neighbours of the `tile` at `start`. All but its two ends come from registers."""
    VECTOR: tl.constexpr = tile.shape[1]
    left = tl.load(start - (vector > 0).to(tl.int32))
    right = tl.load(start + (VECTOR - 1) + (vector < vectors - 1).to(tl.int32))
    if VECTOR == 4:
        even, odd = tl.split(tile.reshape(tile.shape[0], 2, 2))
        second, third = tl.split(odd)[0], tl.split(even)[1]
        left = tl.join(tl.join(left.reshape(second.shape), second), even).reshape(tile.shape)
        right = tl.join(odd, tl.join(third, right.reshape(third.shape))).reshape(tile.shape)
    return left, right
