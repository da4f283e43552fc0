"""The Triton kernel for the gradients of Σ c R by u and k, where c is the cotangent of the residual R.

With w = c · scale, a face between the points i and j adds k_face (u_j - u_i)(w_i - w_j) to that sum, unless
another axis pins them. A point is a tuple of tiles (u, k, c).
"""

import triton
import triton.language as tl

from picp_fast.ops.diffusion.triton_columns import beside, face_mean, load, locate, share_of, weights


@triton.jit
def _add_face(
    gradients: tl.tuple,
    point: tl.tuple,
    other: tl.tuple,
    scale: tl.tensor,
    other_scale: tl.tensor,
    counted: tl.tensor,
    HARMONIC: tl.constexpr,
) -> tl.tuple:
    du, dk = gradients
    u, k, c = point
    other_u, other_k, other_c = other
    w_rise = tl.where(counted, other_c * other_scale - c * scale, 0.0)
    share = share_of(k, other_k)
    slope = 2 * share * share if HARMONIC else 0.5
    return du + face_mean(k, other_k, HARMONIC) * w_rise, dk - slope * (other_u - u) * w_rise


@triton.jit
def _add_gradients(
    gradients: tl.tuple,
    before: tl.tuple,
    point: tl.tuple,
    after: tl.tuple,
    axis: tl.tuple,
    i: tl.tensor,
    points: int,
    pinned_elsewhere: tl.tensor,
    HARMONIC: tl.constexpr,
) -> tl.tuple:
    """Adds the derivatives of a point's two faces and its boundaries on one axis."""
    scale, conductance, ghost, _ = weights(axis, i, points)
    gradients = _add_face(
        gradients, point, before, scale, weights(axis, i - 1, points)[0], ~pinned_elsewhere, HARMONIC
    )
    du, dk = _add_face(
        gradients, point, after, scale, weights(axis, i + 1, points)[0], ~pinned_elsewhere, HARMONIC
    )
    u, k, c = point
    boundary = tl.where(pinned_elsewhere & (scale != 0), 0.0, c * conductance)
    return du - boundary * k, dk + boundary * (ghost - u)


@triton.jit
def _pinned(axis: tl.tuple, i: tl.tensor, points: int, PINS: tl.constexpr) -> tl.tensor:
    return weights(axis, i, points)[0] == 0 if PINS and axis is not None else tl.zeros(i.shape, tl.int1)


@triton.jit
def _load_point(fields: tl.tuple, at: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    return load(fields[0] + at, VECTOR), load(fields[1] + at, VECTOR), load(fields[2] + at, VECTOR)


@triton.jit(do_not_specialize=["columns", "depth", "height", "vectors"])
def gather_gradients(
    u_at: tl.tensor,
    k_at: tl.tensor,
    c_at: tl.tensor,
    du_at: tl.tensor,
    dk_at: tl.tensor,
    u_stride: tl.int64,
    k_stride: tl.int64,
    c_stride: tl.int64,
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
    """Each point gathers the derivatives of its own faces and boundaries."""
    sample, first_z, y, vector = locate(columns, depth, height, vectors, STEPS, BLOCK)
    lane = tl.arange(0, VECTOR)[None, :]
    x, width = vector * VECTOR + lane, vectors * VECTOR
    plane = tl.cast(height, tl.int64) * width
    at = first_z * plane + y.to(tl.int64) * width + vector * VECTOR
    fields = u_at + sample * u_stride, k_at + sample * k_stride, c_at + sample * c_stride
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
            front = _load_point(fields, at - tl.where(y > 0, width, 0), VECTOR)
            back = _load_point(fields, at + tl.where(y < height - 1, width, 0), VECTOR)
            sums = _add_gradients(sums, front, point, back, y_axis, y, height, x_pins | z_pins, HARMONIC)
        u_left, u_right = beside(fields[0] + at, point[0], vector, vectors)
        k_left, k_right = beside(fields[1] + at, point[1], vector, vectors)
        c_left, c_right = beside(fields[2] + at, point[2], vector, vectors)
        left, right = (u_left, k_left, c_left), (u_right, k_right, c_right)
        du, dk = _add_gradients(sums, left, point, right, x_axis, x, width, y_pins | z_pins, HARMONIC)

        out = sample * depth * plane + at + lane
        tl.store(du_at + out, du, mask=z < depth)
        if dk_at is not None:
            tl.store(dk_at + out, dk, mask=z < depth)
        if z_axis is not None:
            at, below, point = next_at, point, above
