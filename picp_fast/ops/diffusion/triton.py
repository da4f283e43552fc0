"""The diffusion residual and its gradients on Triton. `columns.py` says how threads cover the grid."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops.diffusion.columns import Axis, Tiles, beside, load, locate, walk, weights

# (dimensions, VECTOR): (STEPS, warps)
_RESIDUAL_TILES = {(1, 1): (1, 8), (1, 4): (1, 4), (2, 1): (8, 4), (2, 4): (4, 4), (3, 1): (8, 8), (3, 4): (8, 8)}
_GRADIENT_TILES = {(1, 1): (1, 8), (1, 4): (1, 4), (2, 1): (4, 4), (2, 4): (4, 4), (3, 1): (4, 8), (3, 4): (4, 4)}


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
) -> bool:
    # Reading the flag waits for the kernel, which a graph capture forbids.
    capturing = u.is_cuda and torch.cuda.is_current_stream_capturing()
    fault = u.new_empty((), dtype=torch.int32) if capturing else u.new_zeros((), dtype=torch.int32)
    strides = [0 if t is None else t.stride(0) for t in (u, k, source, truth)]
    arguments = u, k, source, truth, out, fault, *strides, uniform_source, weight
    walk(_residual, _RESIDUAL_TILES, stencil, *arguments, HARMONIC=harmonic)
    return capturing or not fault.item()


def gradients(
    u: Tensor,
    k: Tensor,
    cotangent: Tensor,
    stencil: Sequence[float],
    harmonic: bool,
    u_gradient: Tensor,
    k_gradient: Tensor | None = None,
) -> None:
    arguments = u, k, cotangent, u_gradient, k_gradient, u.stride(0), k.stride(0), cotangent.stride(0)
    walk(_gradients, _GRADIENT_TILES, stencil, *arguments, HARMONIC=harmonic)


@triton.jit
def _face_mean(k: tl.tensor, other: tl.tensor, HARMONIC: tl.constexpr) -> tl.tensor:
    # Dividing first keeps the product of two permeabilities in m² from underflowing.
    return (k + k) * (other / (k + other)) if HARMONIC else 0.5 * (k + other)


@triton.jit
def _flux(u0: tl.tensor, k0: tl.tensor, u1: tl.tensor, k1: tl.tensor, HARMONIC: tl.constexpr) -> tl.tensor:
    return _face_mean(k0, k1, HARMONIC) * (u1 - u0)


@triton.jit
def _add_axis(r: tl.tensor, pinned: tl.tensor, along: Tiles, inflow: tl.tensor, u: tl.tensor, k: tl.tensor, PINS: tl.constexpr) -> Tiles:
    """Adds an axis's term to r. The first axis to pin a point starts its sum afresh, and shuts the free ones out."""
    scale, conductance, ghost, supply = along
    term = scale * inflow + (conductance * k * (ghost - u) + supply)
    if PINS:
        pins = scale == 0
        r = tl.where(pins == pinned, r + term, tl.where(pins, term, r))
        pinned |= pins
    else:
        r += term
    return r, pinned


@triton.jit(do_not_specialize=["columns", "depth", "vectors"])
def _residual(
    u_at: tl.tensor, k_at: tl.tensor, source_at: tl.tensor, truth_at: tl.tensor, out_at: tl.tensor, fault: tl.tensor,
    u_stride: int, k_stride: int, source_stride: int, truth_stride: int, uniform_source: float, weight: float,
    columns: tl.tensor, depth: int, height: int, vectors: int, z_axis: Axis, y_axis: Axis, x_axis: Axis,
    HARMONIC: tl.constexpr, PINS: tl.constexpr, VECTOR: tl.constexpr, STEPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """R = f + div(k grad u), or |truth - u| / (1 + weight |R|). A plane hands its upper flux to the next."""
    field, first_z, y, vector = locate(columns, depth, height, vectors, STEPS, BLOCK)
    lane = tl.arange(0, VECTOR)[None, :]
    row = vectors.to(tl.int64) * VECTOR
    plane = height * row
    at = first_z * plane + y * row + vector * VECTOR
    u_at, k_at = u_at + field * u_stride, k_at + field * k_stride
    along_x = weights(x_axis, vector * VECTOR + lane, vectors * VECTOR)

    u, k = load(u_at + at, VECTOR), load(k_at + at, VECTOR)
    if z_axis is not None:
        below = at - tl.where(first_z > 0, plane, 0)
        lower = _flux(load(u_at + below, VECTOR), load(k_at + below, VECTOR), u, k, HARMONIC)

    for step in range(STEPS):
        z = first_z + step
        r = tl.zeros_like(u) + uniform_source
        if source_at is not None:
            r = load(source_at + field * source_stride + at, VECTOR)
        if truth_at is not None:
            error = tl.abs(load(truth_at + field * truth_stride + at, VECTOR) - u)
        pinned = tl.zeros(z.shape, tl.int1)

        if z_axis is not None:
            above = at + tl.where(z < depth - 1, plane, 0)
            u_above, k_above = load(u_at + above, VECTOR), load(k_at + above, VECTOR)
            upper = _flux(u, k, u_above, k_above, HARMONIC)
            r, pinned = _add_axis(r, pinned, weights(z_axis, z, depth), upper - lower, u, k, PINS)
        if y_axis is not None:
            front, back = at - tl.where(y > 0, row, 0), at + tl.where(y < height - 1, row, 0)
            inflow = _flux(u, k, load(u_at + back, VECTOR), load(k_at + back, VECTOR), HARMONIC)
            inflow += _flux(u, k, load(u_at + front, VECTOR), load(k_at + front, VECTOR), HARMONIC)
            r, pinned = _add_axis(r, pinned, weights(y_axis, y, height), inflow, u, k, PINS)
        u_left, u_right = beside(u_at + at, u, vector, vectors)
        k_left, k_right = beside(k_at + at, k, vector, vectors)
        inflow = _flux(u, k, u_right, k_right, HARMONIC) - _flux(u_left, k_left, u, k, HARMONIC)
        r, _ = _add_axis(r, pinned, along_x, inflow, u, k, PINS)

        if truth_at is not None:
            r = error / (1 + weight * tl.abs(r))
        valid = (k > 0) & (k < float("inf"))
        tl.store(out_at + field * depth * plane + at + lane, tl.where(valid, r, float("nan")), mask=z < depth)
        tl.store(fault + tl.zeros_like(z), 1, mask=tl.min(valid.to(tl.int32), 1, keep_dims=True) == 0)
        if z_axis is not None:
            at, u, k, lower = above, u_above, k_above, upper


@triton.jit
def _add_face(gradients: Tiles, point: Tiles, other: Tiles, scale: tl.tensor, other_scale: tl.tensor, counted: tl.tensor, HARMONIC: tl.constexpr) -> Tiles:
    du, dk = gradients
    u, k, c = point
    other_u, other_k, other_c = other
    w_rise = tl.where(counted, other_c * other_scale - c * scale, 0.0)
    share = other_k / (k + other_k)
    slope = 2 * share * share if HARMONIC else 0.5
    return du + _face_mean(k, other_k, HARMONIC) * w_rise, dk - slope * (other_u - u) * w_rise


@triton.jit
def _add_gradients(
    gradients: Tiles, before: Tiles, point: Tiles, after: Tiles, axis: Axis, i: tl.tensor, points: int,
    pinned_elsewhere: tl.tensor, HARMONIC: tl.constexpr,
) -> Tiles:  # fmt: skip
    """Adds the derivatives of a point's two faces and its walls on one axis."""
    scale, conductance, ghost, _ = weights(axis, i, points)
    gradients = _add_face(gradients, point, before, scale, weights(axis, i - 1, points)[0], ~pinned_elsewhere, HARMONIC)
    du, dk = _add_face(gradients, point, after, scale, weights(axis, i + 1, points)[0], ~pinned_elsewhere, HARMONIC)
    u, k, c = point
    wall = tl.where(pinned_elsewhere & (scale != 0), 0.0, c * conductance)
    return du - wall * k, dk + wall * (ghost - u)


@triton.jit
def _pinned(axis: Axis, i: tl.tensor, points: int, PINS: tl.constexpr) -> tl.tensor:
    return weights(axis, i, points)[0] == 0 if PINS and axis is not None else tl.zeros(i.shape, tl.int1)


@triton.jit
def _load_point(fields: Tiles, at: tl.tensor, VECTOR: tl.constexpr) -> Tiles:
    return load(fields[0] + at, VECTOR), load(fields[1] + at, VECTOR), load(fields[2] + at, VECTOR)


@triton.jit(do_not_specialize=["columns", "depth", "vectors"])
def _gradients(
    u_at: tl.tensor, k_at: tl.tensor, c_at: tl.tensor, du_at: tl.tensor, dk_at: tl.tensor,
    u_stride: int, k_stride: int, c_stride: int,
    columns: tl.tensor, depth: int, height: int, vectors: int, z_axis: Axis, y_axis: Axis, x_axis: Axis,
    HARMONIC: tl.constexpr, PINS: tl.constexpr, VECTOR: tl.constexpr, STEPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of Σ c R. With w = c · scale, a face between points i and j adds k_face (u_j - u_i)(w_i - w_j)
    to that sum, unless another axis pins them. Each point gathers the derivatives of its own faces and walls.
    """
    field, first_z, y, vector = locate(columns, depth, height, vectors, STEPS, BLOCK)
    lane = tl.arange(0, VECTOR)[None, :]
    row = vectors.to(tl.int64) * VECTOR
    plane = height * row
    at = first_z * plane + y * row + vector * VECTOR
    fields = u_at + field * u_stride, k_at + field * k_stride, c_at + field * c_stride
    x, width = vector * VECTOR + lane, vectors * VECTOR
    x_pins, y_pins = _pinned(x_axis, x, width, PINS), _pinned(y_axis, y, height, PINS)

    point = _load_point(fields, at, VECTOR)
    if z_axis is not None:
        below = _load_point(fields, at - tl.where(first_z > 0, plane, 0), VECTOR)

    for step in range(STEPS):
        z = first_z + step
        z_pins = _pinned(z_axis, z, depth, PINS)
        sums = tl.zeros_like(point[0]), tl.zeros_like(point[0])
        if z_axis is not None:
            next_at = at + tl.where(z < depth - 1, plane, 0)
            above = _load_point(fields, next_at, VECTOR)
            sums = _add_gradients(sums, below, point, above, z_axis, z, depth, x_pins | y_pins, HARMONIC)
        if y_axis is not None:
            front = _load_point(fields, at - tl.where(y > 0, row, 0), VECTOR)
            back = _load_point(fields, at + tl.where(y < height - 1, row, 0), VECTOR)
            sums = _add_gradients(sums, front, point, back, y_axis, y, height, x_pins | z_pins, HARMONIC)
        u_left, u_right = beside(fields[0] + at, point[0], vector, vectors)
        k_left, k_right = beside(fields[1] + at, point[1], vector, vectors)
        c_left, c_right = beside(fields[2] + at, point[2], vector, vectors)
        left, right = (u_left, k_left, c_left), (u_right, k_right, c_right)
        du, dk = _add_gradients(sums, left, point, right, x_axis, x, width, y_pins | z_pins, HARMONIC)

        out = field * depth * plane + at + lane
        tl.store(du_at + out, du, mask=z < depth)
        if dk_at is not None:
            tl.store(dk_at + out, dk, mask=z < depth)
        if z_axis is not None:
            at, below, point = next_at, point, above
