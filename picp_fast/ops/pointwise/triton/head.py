"""Two 1x1 convolutions around an activation f. The hidden layer lives in registers, in both directions.

Each kernel computes it anew, in the layout where that kernel's long sum stays within a warp. A launch takes
as many hidden channels as one tile holds, from `FIRST` on, and adds to what the launch before it wrote.
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops import launch, memory
from picp_fast.ops.triton_math import (
    activate,
    count_tiles,
    exact,
    load_matrix,
    product,
    split,
    store_activated,
    tile_size,
)

FEW = tl.constexpr(4)  # so few outputs would be mostly padding on the matrix units


@triton.jit
def _locate(tile: tl.tensor, POINTS: tl.constexpr, TILE_POINTS: tl.constexpr) -> tl.tuple:
    """A tile's sample and points."""
    PER_SAMPLE: tl.constexpr = (POINTS + TILE_POINTS - 1) // TILE_POINTS
    start = tl.cast(tile % PER_SAMPLE, tl.int64) * TILE_POINTS
    return tl.cast(tile // PER_SAMPLE, tl.int64), start + tl.arange(0, TILE_POINTS)


@triton.jit(do_not_specialize=["tiles", "parts"])
def _mlp(
    x: tl.tensor, w1: tl.tensor, b1: tl.tensor, w2: tl.tensor, b2: tl.tensor, residual: tl.tensor,
    gate: tl.tensor, out: tl.tensor, slope: tl.tensor, tiles: int, parts: int, FIRST: tl.constexpr,
    ACTIVATION: tl.constexpr, LAST_ACTIVATION: tl.constexpr,
    POINTS: tl.constexpr, INPUTS: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr,
    TILE_POINTS: tl.constexpr, TILE_INPUTS: tl.constexpr, TILE_HIDDEN: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """out = w2 f(w1 x + b1) + b2, on `(points, channels)` tiles."""
    i, h, o = tl.arange(0, TILE_INPUTS), FIRST + tl.arange(0, TILE_HIDDEN), tl.arange(0, TILE_OUTPUTS)
    first = split(load_matrix(w1, i, h, INPUTS, HIDDEN, 1, INPUTS))
    offsets = tl.load(b1 + h, h < HIDDEN, 0.0)[None, :]
    if OUTPUTS > FEW:
        second = split(load_matrix(w2, h, o, HIDDEN, OUTPUTS, 1, HIDDEN))

    for tile in range(tl.program_id(0), tiles, parts):
        sample, point = _locate(tile, POINTS, TILE_POINTS)
        inputs = load_matrix(x + sample * INPUTS * POINTS, point, i, POINTS, INPUTS, 1, POINTS)
        hidden = activate(product(split(inputs), first, EXACT) + offsets, ACTIVATION)[0]
        if OUTPUTS > FEW:
            z = product(split(hidden), second, EXACT)
        else:
            z = tl.zeros((TILE_POINTS, TILE_OUTPUTS), tl.float32)
            for k in tl.static_range(OUTPUTS):
                weights = tl.load(w2 + k * HIDDEN + h, h < HIDDEN, 0.0)[None, :]
                z = tl.where(o[None, :] == k, tl.sum(hidden * weights, 1)[:, None], z)

        at = (sample * OUTPUTS + o[None, :]) * POINTS + point[:, None]
        inside = (point < POINTS)[:, None] & (o < OUTPUTS)[None, :]
        if FIRST > 0:
            z += tl.load(out + at, inside, 0.0)
        else:
            z += tl.load(b2 + o, o < OUTPUTS, 0.0)[None, :]
            if residual is not None:
                z += tl.load(gate + o, o < OUTPUTS, 0.0)[None, :] * tl.load(residual + at, inside, 0.0)
        store_activated(out, slope, at, z, inside, LAST_ACTIVATION * (FIRST + TILE_HIDDEN >= HIDDEN))


@triton.jit(do_not_specialize=["tiles", "parts"])
def _input_gradient(
    x: tl.tensor, w1: tl.tensor, b1: tl.tensor, w2: tl.tensor, g: tl.tensor, dx: tl.tensor,
    tiles: int, parts: int, FIRST: tl.constexpr, ACTIVATION: tl.constexpr,
    POINTS: tl.constexpr, INPUTS: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr,
    TILE_POINTS: tl.constexpr, TILE_INPUTS: tl.constexpr, TILE_HIDDEN: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """dx = w1ᵀ (f'(w1 x + b1) · w2ᵀ g), on `(points, channels)` tiles."""
    i, h, o = tl.arange(0, TILE_INPUTS), FIRST + tl.arange(0, TILE_HIDDEN), tl.arange(0, TILE_OUTPUTS)
    first = split(load_matrix(w1, i, h, INPUTS, HIDDEN, 1, INPUTS))
    first_back = split(load_matrix(w1, h, i, HIDDEN, INPUTS, INPUTS, 1))
    offsets = tl.load(b1 + h, h < HIDDEN, 0.0)[None, :]
    if OUTPUTS > FEW:
        second_back = split(load_matrix(w2, o, h, OUTPUTS, HIDDEN, HIDDEN, 1))

    for tile in range(tl.program_id(0), tiles, parts):
        sample, point = _locate(tile, POINTS, TILE_POINTS)
        at = (sample * INPUTS + i[None, :]) * POINTS + point[:, None]
        inside = (point < POINTS)[:, None] & (i < INPUTS)[None, :]
        slope = activate(product(split(tl.load(x + at, inside, 0.0)), first, EXACT) + offsets, ACTIVATION)[1]
        if OUTPUTS > FEW:
            upstream = load_matrix(g + sample * OUTPUTS * POINTS, point, o, POINTS, OUTPUTS, 1, POINTS)
            gradient = product(split(upstream), second_back, EXACT)
        else:
            gradient = tl.zeros_like(slope)
            for k in tl.static_range(OUTPUTS):
                upstream = tl.load(g + (sample * OUTPUTS + k) * POINTS + point, point < POINTS, 0.0)[:, None]
                gradient += upstream * tl.load(w2 + k * HIDDEN + h, h < HIDDEN, 0.0)[None, :]
        values = product(split(gradient * slope), first_back, EXACT)
        tl.store(dx + at, values if FIRST == 0 else values + tl.load(dx + at, inside), inside)


@triton.jit(do_not_specialize=["tiles", "parts"])
def _weight_gradients(
    x: tl.tensor, w1: tl.tensor, b1: tl.tensor, w2: tl.tensor, g: tl.tensor,
    dw1: tl.tensor, db1: tl.tensor, dw2: tl.tensor, tiles: int, parts: int, FIRST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    POINTS: tl.constexpr, INPUTS: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr,
    TILE_POINTS: tl.constexpr, TILE_INPUTS: tl.constexpr, TILE_HIDDEN: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """This program's part of each sum over points, on `(channels, points)` tiles."""
    part = tl.program_id(0)
    i, h, o = tl.arange(0, TILE_INPUTS), FIRST + tl.arange(0, TILE_HIDDEN), tl.arange(0, TILE_OUTPUTS)
    first = split(load_matrix(w1, h, i, HIDDEN, INPUTS, INPUTS, 1))
    offsets = tl.load(b1 + h, h < HIDDEN, 0.0)[:, None]
    if OUTPUTS > FEW:
        second_back = split(load_matrix(w2, h, o, HIDDEN, OUTPUTS, 1, HIDDEN))
    w1_sums = tl.zeros((TILE_HIDDEN, TILE_INPUTS), tl.float32)
    b1_sums = tl.zeros((TILE_HIDDEN,), tl.float32)
    w2_sums = tl.zeros((TILE_HIDDEN, TILE_OUTPUTS), tl.float32)

    for tile in range(part, tiles, parts):
        sample, point = _locate(tile, POINTS, TILE_POINTS)
        inputs = load_matrix(x + sample * INPUTS * POINTS, i, point, INPUTS, POINTS, POINTS, 1)
        hidden, slope = activate(product(first, split(inputs), EXACT) + offsets, ACTIVATION)
        if OUTPUTS > FEW:
            upstream = load_matrix(g + sample * OUTPUTS * POINTS, o, point, OUTPUTS, POINTS, POINTS, 1)
            w2_sums += product(split(hidden), split(upstream.T), EXACT)
            gradient = product(second_back, split(upstream), EXACT)
        else:
            gradient = tl.zeros_like(slope)
            for k in tl.static_range(OUTPUTS):
                upstream = tl.load(g + (sample * OUTPUTS + k) * POINTS + point, point < POINTS, 0.0)[None, :]
                w2_sums += tl.where(o[None, :] == k, tl.sum(hidden * upstream, 1)[:, None], 0.0)
                gradient += upstream * tl.load(w2 + k * HIDDEN + h, h < HIDDEN, 0.0)[:, None]
        gradient *= slope
        b1_sums += tl.sum(gradient, 1)
        w1_sums += product(split(gradient), split(inputs.T), EXACT)

    rows, kept = h[:, None], (h < HIDDEN)[:, None]
    tl.store(dw1 + (part * HIDDEN + rows) * INPUTS + i[None, :], w1_sums, kept & (i < INPUTS)[None, :])
    tl.store(db1 + part * HIDDEN + h, b1_sums, h < HIDDEN)
    tl.store(dw2 + (part * OUTPUTS + o[None, :]) * HIDDEN + rows, w2_sums, kept & (o < OUTPUTS)[None, :])


# Points and hidden channels per tile, warps, and programs per multiprocessor.
# The three columns are for up to 32 channels, for up to 64 on Hopper, and for up to 64 on other cards.
_TILES = {
    "forward": [(64, 128, 4, 3), (64, 128, 4, 2), (64, 64, 4, 2)],
    "input": [(64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 2)],
    "weights": [(32, 128, 4, 2), (64, 128, 8, 1), (16, 64, 4, 2)],
}


@lru_cache(maxsize=256)
def _tiles(kernel: str, inputs: int, hidden: int, outputs: int, hopper: bool) -> tuple[dict[str, Any], int]:
    column = 0 if max(inputs, outputs) <= 32 else 1 if hopper else 2
    points, most_hidden, warps, resident = _TILES[kernel][column]
    few = outputs <= FEW.value
    tile_hidden = tile_size(hidden, most_hidden if few else min(most_hidden, 64))
    # Four warps cover 64 rows, so eight would repeat their work. ptxas 12.8 can also miscompile that kernel.
    if warps == 8 and tile_hidden < 128:
        points, _, warps, resident = _TILES[kernel][0]
    return {
        "TILE_POINTS": points,
        "TILE_INPUTS": tile_size(inputs, 64),
        "TILE_HIDDEN": tile_hidden,
        "TILE_OUTPUTS": triton.next_power_of_2(outputs) if few else tile_size(outputs, 64),
        "num_warps": warps,
        "num_stages": 2,
    }, resident


def _plan(kernel: str, x: Tensor, w2: Tensor) -> tuple[int, int, dict[str, Any]]:
    """The number of tiles of points, the number of programs that share them, and the constants."""
    (batch, inputs, *_), (outputs, hidden) = x.shape, w2.shape
    points = x.numel() // (batch * inputs)
    tiles, resident = _tiles(kernel, inputs, hidden, outputs, launch.card(x).hopper)
    count = batch * count_tiles(points, tiles["TILE_POINTS"])
    sizes = {"POINTS": points, "INPUTS": inputs, "HIDDEN": hidden, "OUTPUTS": outputs, "EXACT": exact(x)}
    return count, min(count, resident * launch.multiprocessors(x)), sizes | tiles


def _run(kernel: Any, plan: tuple[int, int, dict[str, Any]], *tensors: Tensor | None, **options: int) -> None:
    count, parts, constants = plan
    for first in range(0, constants["HIDDEN"], constants["TILE_HIDDEN"]):
        launch.launch(kernel, parts, *tensors, count, parts, FIRST=first, **constants, **options)


def mlp(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, residual: Tensor | None, gate: Tensor | None,
    hidden: int, last: int, out: Tensor, slope: Tensor | None,
) -> None:  # fmt: skip
    tensors = x, w1, b1, w2, b2, residual, gate, out, slope
    _run(_mlp, _plan("forward", x, w2), *tensors, ACTIVATION=hidden, LAST_ACTIVATION=last)


def mlp_backward(
    g: Tensor, x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, hidden: int, dx: Tensor | None
) -> list[Tensor]:
    if dx is not None:
        _run(_input_gradient, _plan("input", x, w2), x, w1, b1, w2, g, dx, ACTIVATION=hidden)
    _, parts, _ = plan = _plan("weights", x, w2)
    partial = [memory.empty((parts, *parameter.shape), parameter) for parameter in (w1, b1, w2)]
    _run(_weight_gradients, plan, x, w1, b1, w2, g, *partial, ACTIVATION=hidden)
    return [*[sums.sum(0) for sums in partial], g.sum([0, *range(2, g.ndim)], dtype=torch.float32)]
