"""The elementwise ops on Triton."""

import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops import launch, triton_math
from picp_fast.ops.elementwise import reference

_TILE = tl.constexpr(1024)
_MULTIPLIER = tl.constexpr(reference.MULTIPLIER)


@triton.jit
def _gelu_derivative(
    z: tl.tensor, a: tl.tensor, b: tl.tensor, out: tl.tensor, count: tl.int64, ORDER: tl.constexpr
) -> None:
    """Past the slope, by the recurrence that csrc/elementwise.cpp explains."""
    at = tl.program_id(0).to(tl.int64) * _TILE + tl.arange(0, _TILE)
    x = tl.load(z + at, at < count).to(tl.float32)
    if ORDER < 2:
        y = triton_math.gelu(x)[ORDER]
    else:
        x = tl.clamp(x, -13.0, 13.0, propagate_nan=tl.PropagateNan.ALL) + (x - x)  # NaN at infinity
        before = 0.39894228 * tl.exp(-0.5 * x * x)
        now = -x * before
        for n in tl.static_range(1, ORDER - 1):
            before, now = now, -x * now - n * before
        y = ORDER * before + x * now
    if a is not None:
        y *= tl.load(a + at, at < count).to(tl.float32)
    if b is not None:
        y *= tl.load(b + at, at < count).to(tl.float32)
    tl.store(out + at, y, at < count)


@triton.jit(do_not_specialize=["threshold"])
def _dropout(
    x: tl.tensor, keys: tl.tensor, out: tl.tensor, count: tl.int64, threshold: int, scale: float
) -> None:
    at = tl.program_id(0).to(tl.int64) * _TILE + tl.arange(0, _TILE)
    bits = at.to(tl.uint32)
    for step in tl.static_range(3):
        if step == 1:
            bits ^= (at >> 32).to(tl.uint32)
        bits = (bits ^ tl.load(keys + step).to(tl.uint32, bitcast=True)) * _MULTIPLIER
        bits ^= bits >> 15
    kept = bits.to(tl.int32, bitcast=True) >= threshold
    tl.store(out + at, tl.load(x + at, at < count).to(tl.float32) * tl.where(kept, scale, 0.0), at < count)


def gelu(z: Tensor, a: Tensor | None, b: Tensor | None, order: int, out: Tensor) -> None:
    launch.launch(_gelu_derivative, _programs(z), z, a, b, out, z.numel(), ORDER=order)


def dropout(x: Tensor, keys: Tensor, threshold: int, scale: float, out: Tensor) -> None:
    launch.launch(_dropout, _programs(x), x, keys, out, x.numel(), threshold, scale)


def _programs(x: Tensor) -> int:
    return triton_math.count_tiles(x.numel(), _TILE.value)
