"""The 1x1 convolution, and with it the end of a Fourier block."""

from functools import lru_cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops import launch
from picp_fast.ops.triton_math import (
    count_tiles,
    exact,
    load_matrix,
    load_table,
    product,
    snug_tile_size,
    split,
    store_activated,
    tile_size,
)

_PROGRAMS = 8  # per multiprocessor


@triton.jit(do_not_specialize=["lines", "steps"])
def _affine(
    out: tl.tensor, slope: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, modes: tl.tensor,
    table: tl.tensor, lines: int, steps: int,
    POINTS: tl.constexpr, WIDTH: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr, INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr, ACTIVATION: tl.constexpr,
    TILE_WIDTH: tl.constexpr, TILE_INPUTS: tl.constexpr, TILE_OUTPUTS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """out[o, line, n] = f(Σ_k modes[o, line, k] table[n, k] + Σ_i weight[o, i] x[i, line, n] + bias[o]).

    Both sums are `(points, outputs)` products, so they meet in registers. A program keeps its tiles of the
    table and the weight while it walks down `steps` lines.
    """
    OUTPUT_TILES: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    WIDTH_TILES: tl.constexpr = (WIDTH + TILE_WIDTH - 1) // TILE_WIDTH
    LINES: tl.constexpr = (POINTS + WIDTH - 1) // WIDTH  # per sample
    program = tl.program_id(0)
    output = program % OUTPUT_TILES * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    across = program // OUTPUT_TILES % WIDTH_TILES * TILE_WIDTH + tl.arange(0, TILE_WIDTH)
    first = program // OUTPUT_TILES // WIDTH_TILES * steps  # under `lines`, so it fits 32 bits
    channel, column = tl.arange(0, TILE_INPUTS), tl.arange(0, TILE_COLUMNS)
    if modes is not None and COLUMNS <= TILE_COLUMNS:
        waves = load_table(table, across[:, None], column[None, :], COLUMNS)
    if x is not None and INPUTS <= TILE_INPUTS:
        weights = split(load_matrix(weight, channel, output, INPUTS, OUTPUTS, INPUT_STRIDE, OUTPUT_STRIDE))

    for step in range(tl.minimum(lines - first, steps)):
        sample, line = tl.cast((first + step) // LINES, tl.int64), tl.cast((first + step) % LINES, tl.int64)
        point = (line * WIDTH + across)[:, None]
        inside = (across < WIDTH)[:, None]
        if POINTS % WIDTH != 0:
            inside &= point < POINTS
        z = tl.zeros((TILE_WIDTH, TILE_OUTPUTS), tl.float32)
        if modes is not None:
            rows = modes + ((sample * OUTPUTS + output[None, :]) * LINES + line) * COLUMNS
            for start in range(0, COLUMNS, TILE_COLUMNS):
                k = start + column[:, None]
                if COLUMNS > TILE_COLUMNS:
                    waves = load_table(table, across[:, None], start + column[None, :], COLUMNS)
                z += product(
                    waves, split(tl.load(rows + k, (k < COLUMNS) & (output < OUTPUTS)[None, :], 0.0)), EXACT
                )
        if x is not None:
            for start in range(0, INPUTS, TILE_INPUTS):
                i = start + channel
                if INPUTS > TILE_INPUTS:
                    weights = split(
                        load_matrix(weight, i, output, INPUTS, OUTPUTS, INPUT_STRIDE, OUTPUT_STRIDE)
                    )
                values = tl.load(
                    x + (sample * INPUTS + i[None, :]) * POINTS + point, inside & (i < INPUTS)[None, :], 0.0
                )
                z += product(split(values), weights, EXACT)
        if bias is not None:
            z += tl.load(bias + output, output < OUTPUTS)[None, :]
        at = (sample * OUTPUTS + output[None, :]) * POINTS + point
        inside = inside & (output < OUTPUTS)[None, :]
        store_activated(out, slope, at, z, inside, ACTIVATION)


@lru_cache(maxsize=256)
def _tiles(width: int, inputs: int, outputs: int, columns: int, hopper: bool) -> dict[str, Any]:
    tile_width, tile_outputs = snug_tile_size(width, 64), tile_size(outputs, 64 if hopper else 32)
    return {
        "TILE_WIDTH": tile_width,
        "TILE_INPUTS": tile_size(inputs, 64 if tile_width == 64 else 32),
        "TILE_OUTPUTS": tile_outputs,
        "TILE_COLUMNS": tile_size(columns, 32),
        "num_warps": max(tile_width * max(tile_outputs, 32) // 512, 1) if tile_width < 64 else 4,
        "num_stages": 3,
    }


def affine(
    x: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    modes: Tensor | None = None,
    table: Tensor | None = None,
    activation: int = 0,
    slope: Tensor | None = None,
) -> None:
    """`modes` holds, for each line of `out`, the amplitudes of the waves in the synthesis `table`."""
    batch, outputs = out.shape[:2]
    points = out.numel() // (batch * outputs)
    width = 64 if modes is None else out.shape[-1]
    lines = batch * count_tiles(points, width)
    inputs = 1 if weight is None else weight.shape[1]
    output_stride, input_stride = (0, 0) if weight is None else weight.stride()
    columns = 1 if modes is None else modes.numel() // (lines * outputs)
    tiles = _tiles(width, inputs, outputs, columns, launch.card(out).hopper)
    per_line = count_tiles(width, tiles["TILE_WIDTH"]) * count_tiles(outputs, tiles["TILE_OUTPUTS"])
    # Long walks pay for loading the constant tiles, as long as there are programs to fill the card.
    steps = min(
        count_tiles(lines * per_line, _PROGRAMS * launch.multiprocessors(out)), tiles["TILE_OUTPUTS"] // 2
    )
    launch.launch(
        _affine,
        count_tiles(lines, steps) * per_line,
        out, slope, x, weight, bias, modes, table, lines, steps,
        POINTS=points, WIDTH=width, INPUTS=inputs, OUTPUTS=outputs, COLUMNS=columns,
        INPUT_STRIDE=input_stride, OUTPUT_STRIDE=output_stride, ACTIVATION=activation, EXACT=exact(out),
        **tiles,
    )  # fmt: skip
