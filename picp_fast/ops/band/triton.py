"""Bounds and their sums on Triton. Tensors are (samples, channels, points)."""

import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops import launch, memory
from picp_fast.ops.triton_math import count_tiles

_BLOCK, _STEPS = 512, 8


def bounds(low: Tensor, high: Tensor, scale: Tensor, q: Tensor, lower: Tensor, upper: Tensor) -> None:
    _, channels, points = low.shape
    blocks = count_tiles(points, _BLOCK)
    launch.launch(
        _bounds_kernel,
        len(low) * channels * blocks,
        *(low, high, scale, q, lower, upper, _strides(scale), _strides(q), channels, points, blocks),
        BLOCK=_BLOCK,
    )


def band_sums(
    lower: Tensor,
    upper: Tensor,
    prediction: Tensor,
    y: Tensor,
    mask: Tensor | None,
    interior: Tensor | None,
    sums: Tensor,
) -> None:
    """Each program writes its own part, so that the order of the sum is fixed."""
    samples, channels, points = y.shape
    blocks = count_tiles(points, _BLOCK * _STEPS)
    parts = memory.empty((samples, channels, blocks, sums.shape[2]), sums)
    launch.launch(
        _sums_kernel,
        samples * channels * blocks,
        *(lower, upper, prediction, y, mask, interior, parts, points, blocks),
        BLOCK=_BLOCK,
        STEPS=_STEPS,
        num_warps=8,
    )
    sums.copy_(parts.sum(2))


def _strides(x: Tensor) -> tuple[int, ...]:
    return tuple(stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True))


@triton.jit
def _next_up(v: tl.tensor) -> tl.tensor:
    bits = tl.where(v == 0, 0, v.to(tl.int32, bitcast=True))
    return tl.where(v < float("inf"), (bits + (bits >> 31 | 1)).to(tl.float32, bitcast=True), v)


@triton.jit
def _bounds_kernel(
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    q: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    scale_strides: tl.tuple,
    q_strides: tl.tuple,
    channels: int,
    points: tl.int64,
    blocks: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) // blocks
    point = tl.program_id(0).to(tl.int64) % blocks * BLOCK + tl.arange(0, BLOCK)
    sample, channel, at, present = row // channels, row % channels, row * points + point, point < points
    q += sample * q_strides[0] + channel * q_strides[1]
    scale += sample * scale_strides[0] + channel * scale_strides[1]
    above = _next_up(tl.load(q + point * q_strides[2], present, 0))
    radius = (above + 2.0**-20 * tl.abs(above)) * tl.load(scale + point * scale_strides[2], present, 1)
    tl.store(lower + at, -_next_up(radius - tl.load(low + at, present, 0)), present)
    tl.store(upper + at, _next_up(radius + tl.load(high + at, present, 0)), present)


@triton.jit
def _sums_kernel(
    lower: tl.tensor,
    upper: tl.tensor,
    prediction: tl.tensor,
    truth: tl.tensor,
    mask: tl.tensor,
    interior: tl.tensor,
    parts: tl.tensor,
    points: tl.int64,
    blocks: int,
    BLOCK: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    zeros, wide_zeros = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float64)
    counted, covered, inner, inner_covered = zeros, zeros, zeros, zeros
    widths, squares, misses, errors, sizes = wide_zeros, wide_zeros, wide_zeros, wide_zeros, wide_zeros
    for step in range(STEPS):
        point = (program % blocks * STEPS + step) * BLOCK + tl.arange(0, BLOCK)
        at, counts = program // blocks * points + point, point < points
        if mask is not None:
            counts &= tl.load(mask + at, counts, 0) != 0
        inside = counts
        if interior is not None:
            inside &= tl.load(interior + point, counts, 0) != 0
        low = tl.load(lower + at, counts, 0)
        high = tl.load(upper + at, counts, 0)
        y = tl.load(truth + at, counts, 0)
        covers = (low <= y) & (y <= high)
        counted += counts.to(tl.int32)
        covered += (counts & covers).to(tl.int32)
        inner += inside.to(tl.int32)
        inner_covered += (inside & covers).to(tl.int32)
        width = tl.maximum(high - low, 0.0, propagate_nan=tl.PropagateNan.ALL).to(tl.float64)
        error, size = (tl.load(prediction + at, counts, 0) - y).to(tl.float64), y.to(tl.float64)
        widths += width
        squares += width * width
        misses += tl.maximum(tl.maximum(low - y, y - high), 0.0).to(tl.float64)
        errors += error * error
        sizes += size * size
    results = counted, covered, inner, inner_covered, widths, squares, misses, errors, sizes
    for index in tl.static_range(len(results)):
        tl.store(parts + program * len(results) + index, tl.sum(results[index]).to(tl.float64))
