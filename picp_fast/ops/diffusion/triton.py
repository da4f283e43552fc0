"""The diffusion residual and its gradients on Triton. `triton_columns.py` says how threads cover a grid."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops.diffusion.triton_columns import Tile, beside, face_mean, load, locate, walk, weights
from picp_fast.ops.diffusion.triton_gradients import gather_gradients
from picp_fast.ops.dispatch import capturing

_RESIDUAL_TILES = {
    (1, 1): Tile(1, 8),
    (1, 4): Tile(1, 4),
    (2, 1): Tile(8, 4),
    (2, 4): Tile(2, 8),
    (3, 1): Tile(8, 4),
    (3, 4): Tile(4, 4),
}
_GRADIENT_TILES = {
    (1, 1): Tile(1, 8),
    (1, 4): Tile(1, 4),
    (2, 1): Tile(4, 4),
    (2, 4): Tile(4, 4),
    (3, 1): Tile(4, 8),
    (3, 4): Tile(4, 4),
}


def residual(
    u: Tensor,
    k: Tensor,
    source: Tensor | None,
    uniform_source: float,
    truth: Tensor | None,
    weight: float,
    stencil: Sequence[float],
    harmonic: bool,
    out: Tensor,
) -> Tensor | bool:
    """A flag: whether any k is not positive and finite."""
    # Reading the flag waits for the kernel, which a graph capture forbids.
    captured = capturing(u)
    fault = u.new_empty((), dtype=torch.int32) if captured else u.new_zeros((), dtype=torch.int32)
    strides = [0 if t is None else t.stride(0) for t in (u, k, source, truth)]
    arguments = k, source, truth, out, fault, *strides, uniform_source, weight
    walk(_residual, _RESIDUAL_TILES, stencil, u, *arguments, HARMONIC=harmonic)
    return False if captured else fault


def gradients(
    u: Tensor,
    k: Tensor,
    cotangent: Tensor,
    stencil: Sequence[float],
    harmonic: bool,
    u_gradient: Tensor,
    k_gradient: Tensor | None = None,
) -> None:
    arguments = k, cotangent, u_gradient, k_gradient, u.stride(0), k.stride(0), cotangent.stride(0)
    walk(gather_gradients, _GRADIENT_TILES, stencil, u, *arguments, HARMONIC=harmonic)


@triton.jit
def _flux(u0: tl.tensor, k0: tl.tensor, u1: tl.tensor, k1: tl.tensor, HARMONIC: tl.constexpr) -> tl.tensor:
    return face_mean(k0, k1, HARMONIC) * (u1 - u0)


@triton.jit
def _add_axis(
    r: tl.tensor,
    pinned: tl.tensor,
    along: tl.tuple,
    inflow: tl.tensor,
    u: tl.tensor,
    k: tl.tensor,
    PINS: tl.constexpr,
) -> tl.tuple:
    """Adds an axis's term. The first axis to pin a point starts r afresh, and shuts out those that do not."""
    scale, conductance, ghost, supply = along
    term = scale * inflow + (conductance * k * (ghost - u) + supply)
    if PINS:
        pins = scale == 0
        r = tl.where(pins == pinned, r + term, tl.where(pins, term, r))
        pinned |= pins
    else:
        r += term
    return r, pinned


@triton.jit(do_not_specialize=["columns", "depth", "height", "vectors"])
def _residual(
    u_at: tl.tensor,
    k_at: tl.tensor,
    source_at: tl.tensor,
    truth_at: tl.tensor,
    out_at: tl.tensor,
    fault: tl.tensor,
    u_stride: tl.int64,
    k_stride: tl.int64,
    source_stride: tl.int64,
    truth_stride: tl.int64,
    uniform_source: float,
    weight: float,
    columns: tl.tensor,
    depth: int,
    height: int,
    vectors: int,
    z_axis: tl.tuple,
    y_axis: tl.tuple,
    x_axis: tl.tuple,
    HARMONIC: tl.constexpr,
    PINS: tl.constexpr,
    VECTOR: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """R = f + div(k grad u), or |truth - u| / (1 + weight |R|). A plane hands its upper flux to the next."""
    sample, first_z, y, vector = locate(columns, depth, height, vectors, STEPS, BLOCK)
    lane = tl.arange(0, VECTOR)[None, :]
    width = vectors * VECTOR
    plane = tl.cast(height, tl.int64) * width
    at = first_z * plane + y.to(tl.int64) * width + vector * VECTOR
    u_at, k_at = u_at + sample * u_stride + at, k_at + sample * k_stride + at
    along_x = weights(x_axis, vector * VECTOR + lane, width)

    u, k = load(u_at, VECTOR), load(k_at, VECTOR)
    if z_axis is not None:
        below = tl.where(first_z > 0, -plane, 0)
        lower = _flux(load(u_at + below, VECTOR), load(k_at + below, VECTOR), u, k, HARMONIC)
    all_valid = tl.full(u.shape, True, tl.int1)

    for step in range(STEPS):
        z = first_z + step
        r = tl.zeros_like(u) + uniform_source
        if source_at is not None:
            r = load(source_at + sample * source_stride + at, VECTOR)
        if truth_at is not None:
            error = tl.abs(load(truth_at + sample * truth_stride + at, VECTOR) - u)
        pinned = tl.zeros(z.shape, tl.int1)

        if z_axis is not None:
            above = tl.where(z < depth - 1, plane, 0)
            u_above, k_above = load(u_at + above, VECTOR), load(k_at + above, VECTOR)
            upper = _flux(u, k, u_above, k_above, HARMONIC)
            r, pinned = _add_axis(r, pinned, weights(z_axis, z, depth), upper - lower, u, k, PINS)
        if y_axis is not None:
            front, back = tl.where(y > 0, -width, 0), tl.where(y < height - 1, width, 0)
            inflow = _flux(u, k, load(u_at + back, VECTOR), load(k_at + back, VECTOR), HARMONIC)
            inflow += _flux(u, k, load(u_at + front, VECTOR), load(k_at + front, VECTOR), HARMONIC)
            r, pinned = _add_axis(r, pinned, weights(y_axis, y, height), inflow, u, k, PINS)
        u_left, u_right = beside(u_at, u, vector, vectors)
        k_left, k_right = beside(k_at, k, vector, vectors)
        inflow = _flux(u, k, u_right, k_right, HARMONIC) - _flux(u_left, k_left, u, k, HARMONIC)
        r, pinned = _add_axis(r, pinned, along_x, inflow, u, k, PINS)

        if truth_at is not None:
            r = error / (1 + weight * tl.abs(r))
        valid = (k > 0) & (k < float("inf"))
        all_valid &= valid
        tl.store(out_at + sample * depth * plane + at + lane, tl.where(valid, r, float("nan")), z < depth)
        if z_axis is not None:
            u_at, k_at, at, u, k, lower = u_at + above, k_at + above, at + above, u_above, k_above, upper
    tl.store(fault + tl.zeros(u.shape, tl.int32), 1, ~all_valid)
