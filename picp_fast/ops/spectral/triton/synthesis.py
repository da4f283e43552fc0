"""Modes to points. The last axis goes last: with the axis before it, or with the rest of a block."""

import math
from functools import lru_cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops import launch, memory
from picp_fast.ops.pointwise.triton.affine import affine
from picp_fast.ops.spectral.basis import Basis
from picp_fast.ops.spectral.triton.tables import Axis, tables
from picp_fast.ops.triton_math import (
    PADDING,
    count_tiles,
    exact,
    load_table,
    product,
    snug_tile_size,
    split,
    tile_size,
)


@triton.jit
def _synthesize(
    spectrum: tl.tensor, leading: tl.tensor, slots: tl.tensor, last: tl.tensor, out: tl.tensor, planes: int,
    MODES: tl.constexpr, COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    TILE_PLANES: tl.constexpr, TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr,
    TILE_COLUMNS: tl.constexpr, FREQUENCIES: tl.constexpr, SPAN: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """`(planes, MODES, COLUMNS)` to `(planes, HEIGHT, WIDTH)`, the adjoint of `_analyze`.

    Without a `last` table the columns stay as they are; with one they must fit a tile. A program takes
    `SPAN` rows of each of its planes.
    """
    COLUMN_TILES: tl.constexpr = (COLUMNS + TILE_COLUMNS - 1) // TILE_COLUMNS
    SPANS: tl.constexpr = (HEIGHT + SPAN - 1) // SPAN
    LINES: tl.constexpr = TILE_PLANES * TILE_HEIGHT
    program = tl.program_id(0)
    column = program % COLUMN_TILES * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    start, group = program // COLUMN_TILES % SPANS * SPAN, (program // COLUMN_TILES // SPANS).to(tl.int64)
    line, across, down = tl.arange(0, LINES), tl.arange(0, TILE_WIDTH), tl.arange(0, TILE_HEIGHT)
    wave = tl.arange(0, 2 * FREQUENCIES)
    if last is not None and WIDTH <= TILE_WIDTH:
        last_tile = load_table(last, across[None, :], column[:, None], PADDING)
    if SPAN <= TILE_HEIGHT:
        leading_tile = load_table(leading, start + down[None, :], wave[:, None], PADDING)

    # The amplitude of cos(k t) is X(k) + X(-k), and that of sin(k t) is i (X(k) - X(-k)). Each element
    # gathers its own two terms: interleaving them afterwards took a quarter longer.
    flat, sine = tl.arange(0, TILE_PLANES * TILE_COLUMNS)[None, :], wave[:, None] % 2
    own = program % COLUMN_TILES * TILE_COLUMNS + flat % TILE_COLUMNS
    plus_slot, minus_slot = tl.load(slots + wave[:, None] // 2), tl.load(slots + PADDING + wave[:, None] // 2)
    plus_sign = tl.where((sine == 1) & (own % 2 == 0), -1.0, 1.0)
    minus_sign = tl.where((sine == 1) & (own % 2 == 1), -1.0, 1.0)

    first = group * TILE_PLANES
    base = spectrum + first * (MODES * COLUMNS) + (flat // TILE_COLUMNS * (MODES * COLUMNS) + (own ^ sine))
    kept = (own < COLUMNS) & (first + flat // TILE_COLUMNS < planes)
    plus = tl.load(base + plus_slot * COLUMNS, kept & (plus_slot >= 0), 0.0)
    minus = tl.load(base + minus_slot * COLUMNS, kept & (minus_slot >= 0), 0.0)
    amplitudes = split((plus * plus_sign + minus * minus_sign).T)

    for offset in range(0, SPAN, TILE_HEIGHT):
        top = start + offset
        if SPAN > TILE_HEIGHT:
            leading_tile = load_table(leading, top + down[None, :], wave[:, None], PADDING)
        z = product(amplitudes, leading_tile, EXACT).reshape(TILE_PLANES, TILE_COLUMNS, TILE_HEIGHT)
        z = z.permute(0, 2, 1).reshape(LINES, TILE_COLUMNS)
        plane, row = first + line // TILE_HEIGHT, top + line % TILE_HEIGHT
        lines = out + (plane * HEIGHT + row)[:, None] * WIDTH
        present = ((plane < planes) & (row < HEIGHT))[:, None]
        if last is None:
            tl.store(lines + column[None, :], z, present & (column < WIDTH)[None, :])
        else:
            modes = split(z)
            for left in range(0, WIDTH, TILE_WIDTH):
                point = left + across[None, :]
                if WIDTH > TILE_WIDTH:
                    last_tile = load_table(last, point, column[:, None], PADDING)
                tl.store(lines + point, product(modes, last_tile, EXACT), present & (point < WIDTH))


@lru_cache(maxsize=256)
def _tiles(height: int, width: int, columns: int, highest: int, last: bool) -> dict[str, Any]:
    tile_columns = tile_size(columns, 64)
    tile_height = snug_tile_size(height, 64 if tile_columns == 32 and width <= 64 and highest < 32 else 32)
    return {
        "TILE_PLANES": 64 // tile_columns,
        "TILE_HEIGHT": tile_height,
        "TILE_WIDTH": snug_tile_size(width, 64),
        "TILE_COLUMNS": tile_columns,
        "FREQUENCIES": tile_size(2 * highest + 2, 128) // 2,
        "SPAN": min(count_tiles(height, tile_height) * tile_height, 128),
        "num_stages": 2 if 64 < width <= 128 else 1,
    }


def _expand(
    spectrum: Tensor, leading: Axis, last: Axis | None, out: Tensor,
    modes: int, columns: int, height: int, width: int, precise: bool,
) -> None:  # fmt: skip
    tiles = _tiles(height, width, columns, leading.highest, last is not None)
    planes = spectrum.numel() // (modes * columns)
    groups = count_tiles(planes, tiles["TILE_PLANES"])
    launch.launch(
        _synthesize,
        groups * count_tiles(height, tiles["SPAN"]) * count_tiles(columns, tiles["TILE_COLUMNS"]),
        spectrum, leading.synthesis, leading.slots, last and last.synthesis, out, planes,
        MODES=modes, COLUMNS=columns, HEIGHT=height, WIDTH=width, EXACT=precise, **tiles,
    )  # fmt: skip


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
    *axes, last = tables(basis, out)
    modes, grid, precise = spectrum.shape[2:-1], basis.grid, exact(out)
    bare = x is None and bias is None and not activation
    for axis, leading in enumerate(axes):
        columns = 2 * math.prod(modes[axis + 1 :])
        if bare and axis == len(axes) - 1 and columns <= 64:
            _expand(spectrum, leading, last, out, modes[axis], columns, grid[axis], grid[-1], precise)
            return
        partial = memory.empty((*out.shape[: axis + 3], columns), spectrum)
        _expand(spectrum, leading, None, partial, modes[axis], columns, grid[axis], columns, precise)
        spectrum = partial
    affine(x, skip, bias, out, spectrum, last.synthesis, activation, slope)
