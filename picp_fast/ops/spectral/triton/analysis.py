"""Points to modes. The last axis goes first, and the one before it follows in the same kernel."""

from functools import lru_cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops import launch, memory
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
def _times_i(z: tl.tensor) -> tl.tensor:
    """z is `(planes, frequencies, columns)`, with real and imaginary parts in turn."""
    real, imaginary = tl.split(z.reshape(z.shape[0], z.shape[1], z.shape[2] // 2, 2))
    return tl.join(-imaginary, real).reshape(z.shape)


@triton.jit
def _mode_rows(
    spectrum: tl.tensor, slots: tl.tensor, plane: tl.tensor, column: tl.tensor, planes: int,
    MODES: tl.constexpr, COLUMNS: tl.constexpr, FREQUENCIES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Pointers to `(planes, frequencies, columns)` of a spectrum, for one sign's slots, and their mask."""
    slot = tl.load(slots + tl.arange(0, FREQUENCIES))[None, :, None]
    plane, column = plane[:, None, None], column[None, None, :]
    kept = (slot >= 0) & (plane < planes) & (column < COLUMNS)
    return spectrum + (plane * MODES + slot) * COLUMNS + column, kept


@triton.jit
def _analyze(
    x: tl.tensor, gate: tl.tensor, gated: tl.tensor, last: tl.tensor, leading: tl.tensor, slots: tl.tensor,
    out: tl.tensor, planes: int,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, MODES: tl.constexpr, COLUMNS: tl.constexpr,
    TILE_PLANES: tl.constexpr, TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr,
    TILE_COLUMNS: tl.constexpr, FREQUENCIES: tl.constexpr, STEPS: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """`(planes, HEIGHT, WIDTH)` to `(planes, MODES, COLUMNS)`. An axis without a table is left as it is.

    Several planes share a tile, so that both products are tall enough for the matrix units.
    """
    COLUMN_TILES: tl.constexpr = (COLUMNS + TILE_COLUMNS - 1) // TILE_COLUMNS
    LINES: tl.constexpr = TILE_PLANES * TILE_HEIGHT
    column_tile, group = tl.program_id(0) % COLUMN_TILES, (tl.program_id(0) // COLUMN_TILES).to(tl.int64)
    column = column_tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    line, across, down = tl.arange(0, LINES), tl.arange(0, TILE_WIDTH), tl.arange(0, TILE_HEIGHT)
    wave = tl.arange(0, 2 * FREQUENCIES)
    if last is not None and WIDTH <= TILE_WIDTH:
        last_tile = load_table(last, column[None, :], across[:, None], WIDTH)
    if leading is not None and HEIGHT <= TILE_HEIGHT:
        leading_tile = load_table(leading, wave[None, :], down[:, None], HEIGHT)

    for step in range(STEPS):
        first = (group * STEPS + step) * TILE_PLANES
        sums = tl.zeros((TILE_PLANES * TILE_COLUMNS, 2 * FREQUENCIES), tl.float32)
        for top in range(0, HEIGHT, TILE_HEIGHT):
            plane, row = first + line // TILE_HEIGHT, top + line % TILE_HEIGHT
            lines, present = (plane * HEIGHT + row)[:, None], ((plane < planes) & (row < HEIGHT))[:, None]
            if last is None:
                z = tl.load(x + lines * WIDTH + column[None, :], present & (column < WIDTH)[None, :], 0.0)
            else:
                z = tl.zeros((LINES, TILE_COLUMNS), tl.float32)
                for left in range(0, WIDTH, TILE_WIDTH):
                    at = lines * WIDTH + (left + across)[None, :]
                    inside = present & (left + across < WIDTH)[None, :]
                    values = tl.load(x + at, inside, 0.0)
                    if gate is not None:
                        values *= tl.load(gate + at, inside, 0.0)
                        tl.store(gated + at, values, inside & (column_tile == 0))
                    if WIDTH > TILE_WIDTH:
                        last_tile = load_table(last, column[None, :], left + across[:, None], WIDTH)
                    z += product(split(values), last_tile, EXACT)
            if leading is None:
                tl.store(out + lines * COLUMNS + column[None, :], z, present & (column < COLUMNS)[None, :])
            else:
                z = z.reshape(TILE_PLANES, TILE_HEIGHT, TILE_COLUMNS).permute(0, 2, 1)
                if HEIGHT > TILE_HEIGHT:
                    leading_tile = load_table(leading, wave[None, :], top + down[:, None], HEIGHT)
                sums += product(
                    split(z.reshape(TILE_PLANES * TILE_COLUMNS, TILE_HEIGHT)), leading_tile, EXACT
                )

        if leading is not None:  # X(±k) = cos(k) ∓ i sin(k)
            cos, sin = tl.split(sums.reshape(TILE_PLANES, TILE_COLUMNS, FREQUENCIES, 2).permute(0, 2, 1, 3))
            turned, each = _times_i(sin), first + tl.arange(0, TILE_PLANES)
            plus, kept = _mode_rows(out, slots, each, column, planes, MODES, COLUMNS, FREQUENCIES)
            tl.store(plus, cos - turned, kept)
            minus, kept = _mode_rows(out, slots + PADDING, each, column, planes, MODES, COLUMNS, FREQUENCIES)
            tl.store(minus, cos + turned, kept)


@lru_cache(maxsize=256)
def _tiles(
    planes: int,
    height: int,
    width: int,
    columns: int,
    highest: int | None,
    last: bool,
    gated: bool,
    hopper: bool,
) -> dict[str, Any]:
    """Both products are 64 or 128 rows tall, which is what the H100's matrix instructions take."""
    tile_columns = tile_size(columns, 64)
    if highest is None:
        tile_planes, tile_height = 64, 1
    else:
        tile_planes = 64 // tile_columns
        tall = hopper and highest < 32
        tile_height = snug_tile_size(height, 16 if tile_columns == 16 else 64 if tall else 32)
    tile_width = snug_tile_size(width, 64 if tile_columns == 16 else 32)
    # Only the innermost loop is pipelined. If a plane is a single tile, that is the loop over planes.
    single = last and height <= tile_height and width <= tile_width
    return {
        "TILE_PLANES": tile_planes,
        "TILE_HEIGHT": tile_height,
        "TILE_WIDTH": tile_width,
        "TILE_COLUMNS": tile_columns,
        "FREQUENCIES": tile_size(2 * (highest or 0) + 2, 128) // 2,
        "STEPS": 8 if single and planes >= 4096 * tile_planes else 1,
        "num_stages": 2 if gated and hopper else 3,  # a gate doubles the loads, and a third stage would spill
    }


def _reduce(
    x: Tensor, gate: Tensor | None, gated: Tensor | None, last: Axis | None, leading: Axis | None,
    out: Tensor, height: int, width: int, modes: int, columns: int, precise: bool,
) -> None:  # fmt: skip
    planes = x.numel() // (height * width)
    highest, hopper = leading and leading.highest, launch.card(x).hopper
    tiles = _tiles(planes, height, width, columns, highest, last is not None, gate is not None, hopper)
    groups = count_tiles(planes, tiles["TILE_PLANES"] * tiles["STEPS"])
    launch.launch(
        _analyze,
        groups * count_tiles(columns, tiles["TILE_COLUMNS"]),
        x, gate, gated, last and last.analysis, leading and leading.analysis, leading and leading.slots,
        out, planes,
        HEIGHT=height, WIDTH=width, MODES=modes, COLUMNS=columns, EXACT=precise, **tiles,
    )  # fmt: skip


def analyze(x: Tensor, basis: Basis, gate: Tensor | None, gated: Tensor | None, spectrum: Tensor) -> None:
    *axes, last = tables(basis, x)
    batch, channels, *grid, width = x.shape
    _, _, *modes, last_modes, _ = spectrum.shape
    columns, precise = 2 * last_modes, exact(x)

    def next_output(floats: int) -> Tensor:
        return memory.empty((batch, channels, *grid, floats), spectrum) if axes else spectrum

    leading, height, kept = None, 1, 1
    # A fused program takes whole planes, so a few large ones would leave most of the card idle.
    if axes and grid[-1] * width <= max(1 << 14, x.numel() // (4 * launch.multiprocessors(x))):
        leading, height, kept = axes.pop(), grid.pop(), modes.pop()
    out = next_output(kept * columns)
    _reduce(x, gate, gated, last, leading, out, height, width, kept, columns, precise)
    while axes:
        columns *= kept
        leading, height, kept = axes.pop(), grid.pop(), modes.pop()
        partial, out = out, next_output(kept * columns)
        _reduce(partial, None, None, None, leading, out, height, columns, kept, columns, precise)
