"""The residual of linear elasticity on Triton.

Each thread owns a column of nodes along the first axis, and climbs the layers of elements around it. So
nothing is scattered, and the sums have one order. Corners and modes are tuples, numbered as in `element.py`.
All loops over them are unrolled, and the compiler then shares the loads and sums of adjacent elements.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops import launch
from picp_fast.ops.elasticity import reference

_TILES = {2: (16, 4), 3: (16, 8)}  # by dimensions: nodes in a column, and warps


def residual(
    u: Tensor, modulus: Tensor, load: Tensor | None, couplings: Sequence[float], out: Tensor
) -> None:
    batch, dimensions, depth, *across = u.shape
    if depth >= 1 << 30 or math.prod(across) >= 1 << 30:
        raise ValueError(f"on a GPU, an axis or a layer must have fewer than 2³⁰ nodes, got {u.shape[2:]}")
    steps, warps = _TILES[dimensions]
    columns, block = batch * -(-depth // steps) * math.prod(across), 32 * warps
    launch.launch(
        _residual,
        -(-columns // block),
        *(u, modulus, load, out, u.stride(0), modulus.stride(0), 0 if load is None else load.stride(0)),
        *(columns, depth, math.prod(across[:-1]), across[-1], tuple(couplings)),
        D=dimensions,
        NODAL=modulus.shape[2] == depth,
        STEPS=steps,
        BLOCK=block,
        num_warps=warps,
    )


def products(u: Tensor, v: Tensor, element: tuple[float, ...], out: Tensor) -> None:
    """On a GPU, this is one matrix product."""
    out.copy_(reference.products(u, v, element))


@triton.jit
def _modes(layers: tl.tuple, offsets: tl.tuple) -> tl.tuple:
    """Loads an element's corners from its two `layers`, at `offsets` within them, and gives their modes."""
    COUNT: tl.constexpr = 2 * len(offsets)
    v: tl.tuple = ()
    for m in tl.static_range(COUNT):
        v += (tl.load(layers[m % 2] + offsets[m // 2]),)
    # Each pass transforms the lowest bit and makes it the highest, so all end in their places.
    for _ in tl.static_range(2 + COUNT // 8):
        sums: tl.tuple = ()
        differences: tl.tuple = ()
        for m in tl.static_range(0, COUNT, 2):
            sums += (v[m + 1] + v[m],)
            differences += (v[m + 1] - v[m],)
        v = sums + differences
    return v


@triton.jit
def _forces(u: tl.tuple, couplings: tl.tuple, A: tl.constexpr, CORNER: tl.constexpr) -> tl.tuple:
    """The force along axis A at an even corner of an element, and at the corner above it."""
    D: tl.constexpr = len(u)
    f: tl.tuple = ()
    for m in tl.static_range(1 << D):
        total = couplings[((A * D + A) << D) + m] * u[A][m] if m > 0 else 0.0
        for b in tl.static_range(D):
            if ((m >> A) ^ (m >> b)) & 1:
                total += couplings[((A * D + b) << D) + m] * u[b][m ^ (1 << A) ^ (1 << b)]
        f += (total,)
    for axis in tl.static_range(D - 1, 0, -1):
        halved: tl.tuple = ()
        for m in tl.static_range(1 << axis):
            halved += (f[m] + f[m + (1 << axis)] if (CORNER >> axis) & 1 else f[m] - f[m + (1 << axis)],)
        f = halved
    return f[0] - f[1], f[0] + f[1]


@triton.jit
def _edge(i: tl.tensor, points: int, BEFORE: tl.constexpr) -> tl.tuple:
    """The ends of the edge before or after node i. Beyond the boundary, both are the node."""
    return (tl.maximum(i - 1, 0), i) if BEFORE else (i, tl.minimum(i + 1, points - 1))


@triton.jit
def _inverse_share(i: tl.tensor, points: int) -> tl.tensor:
    return tl.where((i == 0) | (i == points - 1), 2.0, 1.0)


@triton.jit(do_not_specialize=["columns", "depth", "height", "width"])
def _residual(
    u_at: tl.tensor,
    modulus_at: tl.tensor,
    load_at: tl.tensor,
    out_at: tl.tensor,
    u_stride: tl.int64,
    modulus_stride: tl.int64,
    load_stride: tl.int64,
    columns: tl.tensor,
    depth: int,
    height: int,
    width: int,
    couplings: tl.tuple,
    D: tl.constexpr,
    NODAL: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """R = load - K u / volume. A 2D grid has height 1. Spare threads repeat the last column."""
    column = tl.minimum(tl.program_id(0).to(columns.dtype) * BLOCK + tl.arange(0, BLOCK), columns - 1)
    slab, slabs = column // width // height, (depth + STEPS - 1) // STEPS
    sample, first_z = (slab // slabs).to(tl.int64), (slab % slabs * STEPS).to(tl.int32)
    y, x = (column // width % height).to(tl.int32), (column % width).to(tl.int32)
    plane = tl.cast(height, tl.int64) * width
    points = depth * plane
    u_at, modulus_at = u_at + sample * u_stride, modulus_at + sample * modulus_stride
    scale = _inverse_share(x, width) * (_inverse_share(y, height) if D == 3 else 1.0)

    zero = tl.zeros([BLOCK], tl.float32)
    zeros = (zero, zero, zero) if D == 3 else (zero, zero)
    handed: tl.tuple = zeros
    for step in range(-1, STEPS):
        z = first_z + step
        z0, z1 = tl.minimum(tl.maximum(z, 0), depth - 1), tl.minimum(z + 1, depth - 1)
        here, handed = handed, zeros
        for corner in tl.static_range(0, 1 << D, 2):  # which corner of the element this column is
            x0, x1 = _edge(x, width, corner >> (D - 1))
            exists = (z0 < z1) & (x0 < x1)
            if D == 3:
                y0, y1 = _edge(y, height, corner & 2)
                exists &= y0 < y1
                offsets: tl.tuple = y0 * width + x0, y1 * width + x0, y0 * width + x1, y1 * width + x1
                row = z0.to(tl.int64) * (height - 1) + y0
            else:
                offsets, row = (x0, x1), z0.to(tl.int64)
            if NODAL:
                total = _modes((modulus_at + z0 * plane, modulus_at + z1 * plane), offsets)[0]
                modulus = tl.where(exists, total * (1.0 / (1 << D)), 0.0)
            else:
                modulus = tl.load(modulus_at + row * (width - 1) + x0, exists, 0.0)

            u: tl.tuple = ()
            for a in tl.static_range(D):
                u += (_modes((u_at + a * points + z0 * plane, u_at + a * points + z1 * plane), offsets),)
            lower: tl.tuple = ()
            upper: tl.tuple = ()
            for a in tl.static_range(D):
                forces = _forces(u, couplings, a, corner)
                lower += (here[a] + modulus * forces[0],)
                upper += (handed[a] + modulus * forces[1],)
            here, handed = lower, upper

        owned = (step >= 0) & (z < depth)
        for a in tl.static_range(D):
            at = a * points + z0 * plane + (y * width + x)
            r = here[a] * (scale * -_inverse_share(z, depth))
            if load_at is not None:
                r += tl.load(load_at + sample * load_stride + at)
            tl.store(out_at + sample * D * points + at, r, owned)
