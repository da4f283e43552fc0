"""Gradients that are sums over points: of a 1x1 convolution's weight and bias, and of a residual's gate."""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops import launch, memory
from picp_fast.ops.triton_math import count_tiles, exact, product, split, tile_size


@triton.jit(do_not_specialize=["tiles", "parts"])
def _linear_gradients(
    g: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, tiles: int, parts: int,
    POINTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    TILE_POINTS: tl.constexpr, TILE_INPUTS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """weight[part, o, i] = Σ g[o] x[i] and bias[part, o] = Σ g[o], over every `parts`-th tile of points."""
    INPUT_TILES: tl.constexpr = (INPUTS + TILE_INPUTS - 1) // TILE_INPUTS
    OUTPUT_TILES: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    PER_SAMPLE: tl.constexpr = (POINTS + TILE_POINTS - 1) // TILE_POINTS
    program = tl.program_id(0)
    i = (program % INPUT_TILES * TILE_INPUTS + tl.arange(0, TILE_INPUTS))[None, :]
    output = program // INPUT_TILES % OUTPUT_TILES * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    o, part = output[:, None], program // INPUT_TILES // OUTPUT_TILES
    weight_sums = tl.zeros((TILE_OUTPUTS, TILE_INPUTS), tl.float32)
    bias_sums = tl.zeros((TILE_OUTPUTS,), tl.float32)
    for tile in range(part, tiles, parts):
        sample = tl.cast(tile // PER_SAMPLE, tl.int64)
        point = tl.cast(tile % PER_SAMPLE, tl.int64) * TILE_POINTS + tl.arange(0, TILE_POINTS)
        across, down = point[None, :], point[:, None]
        upstream = tl.load(
            g + (sample * OUTPUTS + o) * POINTS + across, (o < OUTPUTS) & (across < POINTS), 0.0
        )
        inputs = tl.load(x + (sample * INPUTS + i) * POINTS + down, (i < INPUTS) & (down < POINTS), 0.0)
        weight_sums += product(split(upstream), split(inputs), EXACT)
        bias_sums += tl.sum(upstream.to(tl.float32), 1)
    tl.store(weight + (part * OUTPUTS + o) * INPUTS + i, weight_sums, (o < OUTPUTS) & (i < INPUTS))
    tl.store(bias + part * OUTPUTS + output, bias_sums, (output < OUTPUTS) & (program % INPUT_TILES == 0))


@lru_cache(maxsize=256)
def _tiles(inputs: int, outputs: int, hopper: bool) -> tuple[dict[str, Any], int]:
    """The constants, and how many programs a multiprocessor should get."""
    tiles = {"TILE_INPUTS": tile_size(inputs, 64), "TILE_OUTPUTS": tile_size(outputs, 64), "num_stages": 3}
    if max(inputs, outputs) > 32:
        return tiles | {"TILE_POINTS": 64 if hopper else 32, "num_warps": 4}, 2
    return tiles | {"TILE_POINTS": 32, "num_warps": 2}, 4


def linear_gradients(g: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    (batch, inputs), outputs = x.shape[:2], g.shape[1]
    points = x.numel() // (batch * inputs)
    tiles, resident = _tiles(inputs, outputs, launch.card(x).hopper)
    count = batch * count_tiles(points, tiles["TILE_POINTS"])
    blocks = count_tiles(inputs, tiles["TILE_INPUTS"]) * count_tiles(outputs, tiles["TILE_OUTPUTS"])
    # Partial sums, and no atomics: the result is then the same on every run.
    parts = min(count, count_tiles(resident * launch.multiprocessors(x), blocks))
    weight = memory.empty((parts, outputs, inputs), x, torch.float32)
    bias = memory.empty((parts, outputs), weight)
    launch.launch(
        _linear_gradients, parts * blocks, g, x, weight, bias, count, parts,
        POINTS=points, INPUTS=inputs, OUTPUTS=outputs, EXACT=exact(x), **tiles,
    )  # fmt: skip
    return weight.sum(0), bias.sum(0)


@triton.jit
def _residual_backward(
    g: tl.tensor, slope: tl.tensor, residual: tl.tensor, gate: tl.tensor, gated: tl.tensor,
    dresidual: tl.tensor, dgate: tl.tensor, POINTS: tl.constexpr, CHANNELS: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    RUNS: tl.constexpr = (POINTS + RUN - 1) // RUN
    program = tl.program_id(0).to(tl.int64)
    plane, point = program // RUNS, program % RUNS * RUN + tl.arange(0, RUN)
    at, inside = plane * POINTS + point, point < POINTS
    upstream = tl.load(g + at, inside, 0.0).to(tl.float32)
    if slope is not None:
        upstream *= tl.load(slope + at, inside, 0.0)
        tl.store(gated + at, upstream, inside)
    tl.store(dresidual + at, upstream * tl.load(gate + plane % CHANNELS), inside)
    tl.store(dgate + program, tl.sum(upstream * tl.load(residual + at, inside, 0.0)))


def residual_backward(
    g: Tensor, slope: Tensor | None, residual: Tensor, gate: Tensor, gated: Tensor | None, dresidual: Tensor
) -> Tensor:
    batch, channels = g.shape[:2]
    points = g.numel() // (batch * channels)
    run = tile_size(points, 2048)
    dgate = memory.empty((batch, channels, count_tiles(points, run)), gate)
    launch.launch(
        _residual_backward, dgate.numel(), g, slope, residual, gate, gated, dresidual, dgate,
        POINTS=points, CHANNELS=channels, RUN=run,
    )  # fmt: skip
    return dgate.sum((0, 2))
