"""A small complex matrix product for each mode, on weights as they are stored.

Modes are contiguous in memory, so each thread takes one and keeps a tile of its product in registers.
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops import launch, memory
from picp_fast.ops.triton_math import count_tiles


# `modes` repeats `MODES` at run time. With a constant in the mask, loads widen to two modes a thread.
@triton.jit(do_not_specialize=["rows", "depth", "modes"])
def _mix(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, rows: int, depth: int, modes: int,
    COLUMNS: tl.constexpr, MODES: tl.constexpr, A_ADJOINT: tl.constexpr, B_ADJOINT: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILE_MODES: tl.constexpr, UNROLL: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """out[part] = a b, summed over `SPAN` of the depth. Tiles are (modes, rows, columns, 2)."""
    COLUMN_TILES: tl.constexpr = (COLUMNS + TILE_COLUMNS - 1) // TILE_COLUMNS
    MODE_TILES: tl.constexpr = (MODES + TILE_MODES - 1) // TILE_MODES
    # Programs of the same modes are neighbours, so that they meet each other's loads in the cache.
    program, row_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(rows, TILE_ROWS)
    column = (program % COLUMN_TILES * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, None, :, None]
    program //= COLUMN_TILES
    row = (program % row_tiles * TILE_ROWS + tl.arange(0, TILE_ROWS))[None, :, None, None]
    program //= row_tiles
    mode = (program % MODE_TILES * TILE_MODES + tl.arange(0, TILE_MODES))[:, None, None, None]
    part, pair = program // MODE_TILES, tl.arange(0, 2)[None, None, None, :]

    start = part * SPAN
    left = a + 2 * ((start * rows + row if A_ADJOINT else row * depth + start) * MODES + mode) + pair
    right = (
        b + 2 * ((column * depth + start if B_ADJOINT else start * COLUMNS + column) * MODES + mode) + pair
    )
    real = tl.zeros((TILE_MODES, TILE_ROWS, TILE_COLUMNS), tl.float32)
    imaginary = tl.zeros((TILE_MODES, TILE_ROWS, TILE_COLUMNS), tl.float32)
    for _ in tl.range(tl.minimum(depth - start, SPAN).to(tl.int32), loop_unroll_factor=UNROLL):
        a_real, a_imaginary = tl.split(tl.load(left, (row < rows) & (mode < modes)))
        b_real, b_imaginary = tl.split(tl.load(right, (column < COLUMNS) & (mode < modes)))
        if A_ADJOINT:
            a_imaginary = -a_imaginary
        if B_ADJOINT:
            b_imaginary = -b_imaginary
        real = real + a_real * b_real - a_imaginary * b_imaginary
        imaginary = imaginary + a_real * b_imaginary + a_imaginary * b_real
        left += 2 * MODES * (tl.cast(rows, tl.int64) if A_ADJOINT else 1)
        right += 2 * MODES * (1 if B_ADJOINT else COLUMNS)
    at = out + 2 * (((part * rows + row) * COLUMNS + column) * MODES + mode) + pair
    tl.store(at, tl.join(real, imaginary), (row < rows) & (column < COLUMNS) & (mode < modes))


@lru_cache(maxsize=256)
def _plan(
    rows: int, columns: int, depth: int, modes: int, multiprocessors: int
) -> tuple[int, int, dict[str, Any]]:
    """The number of parts, the programs for each, and the constants."""
    tiles = {
        "TILE_ROWS": 8,
        "TILE_COLUMNS": 4,
        "TILE_MODES": 16,
        "UNROLL": 4,
        "num_warps": 1,
        "num_stages": 1,
    }
    programs = count_tiles(rows, tiles["TILE_ROWS"]) * count_tiles(columns, tiles["TILE_COLUMNS"])
    programs *= count_tiles(modes, tiles["TILE_MODES"])
    # A weight's gradient is a small product summed over the whole batch: split the sum to fill the card.
    span = 64 if programs * tiles["num_warps"] < 8 * multiprocessors else 4096
    return count_tiles(depth, span), programs, tiles | {"COLUMNS": columns, "MODES": modes, "SPAN": span}


def mix(a: Tensor, a_adjoint: bool, b: Tensor, b_adjoint: bool, out: Tensor) -> None:
    (rows, columns, *_), depth = out.shape, b.shape[b_adjoint]
    modes = out.numel() // (2 * rows * columns)
    parts, programs, constants = _plan(rows, columns, depth, modes, launch.multiprocessors(a))
    partial = out if parts == 1 else memory.empty((parts, *out.shape), out)
    launch.launch(
        _mix, parts * programs, a, b, partial, rows, depth, modes,
        A_ADJOINT=a_adjoint, B_ADJOINT=b_adjoint, **constants,
    )  # fmt: skip
    if parts > 1:
        torch.sum(partial, 0, out=out)
