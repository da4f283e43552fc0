"""Arithmetic that the Triton layers share: matrix products of float32 accuracy, and activations."""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from picp_fast._utils import private
from picp_fast.ops import activations

PADDING = tl.constexpr(128)  # of a table, on both axes: no tile is larger
_GELU, _RELU, _SILU = map(tl.constexpr, (activations.GELU, activations.RELU, activations.SILU))


def exact(x: Tensor) -> bool:
    """Whether products on x need float32's accuracy. If not, TF32 has at least the digits asked for."""
    return x.dtype == torch.float32 and private.matmul_precision() != "tf32"


def tile_size(size: int, largest: int) -> int:
    """The smallest tile that covers `size` and that the matrix units take, up to `largest`."""
    return max(16, min(1 << (size - 1).bit_length(), largest))


def snug_tile_size(size: int, largest: int) -> int:
    """The largest tile, up to `largest`, whose last one wastes little more than the smallest tile's would."""
    tile = tile_size(size, largest)
    while count_tiles(size, tile) * tile > 1.2 * count_tiles(size, 16) * 16:
        tile //= 2
    return tile


def count_tiles(size: int, tile: int) -> int:
    """How many tiles cover `size`."""
    return -(-size // tile)  # triton.cdiv takes ten times as long on the host


@triton.jit
def split(x: tl.tensor) -> tl.tuple:
    """x as its nearest TF32 number, which has 11 significant bits, and the rest."""
    x = x.to(tl.float32)
    head = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return head, x - head


@triton.jit
def product(a: tl.tuple, b: tl.tuple, EXACT: tl.constexpr) -> tl.tensor:
    """The product of two split matrices: three TF32 products if `EXACT`, or else one.

    The matrix units round their sums toward zero, so the small terms go first, and callers add up
    long sums outside. Splitting is separate so that an operand used in a loop is split only once.
    """
    if EXACT:
        small = tl.dot(a[0], b[1], input_precision="tf32")
        small = tl.dot(a[1], b[0], small, input_precision="tf32")
        result = tl.dot(a[0], b[0], small, input_precision="tf32")
    else:
        result = tl.dot(a[0], b[0], input_precision="tf32")
    return result


def split_table(table: NDArray[np.float64]) -> NDArray[np.float32]:
    """A constant `(rows, depth)` as `(rows, 2, depth)`: split ahead of time, and padded to need no masks."""
    table = np.pad(table, [(0, -size % PADDING.value) for size in table.shape])
    fraction, exponent = np.frexp(table)
    head = np.ldexp(np.round(np.ldexp(fraction, 11)), exponent - 11)
    return np.ascontiguousarray(np.stack([head, table - head], axis=1), dtype=np.float32)


@triton.jit
def load_table(table: tl.tensor, rows: tl.tensor, depths: tl.tensor, DEPTH: tl.constexpr) -> tl.tuple:
    """A tile of a table whose sums have `DEPTH` terms, split. Give the indices the tile's two axes."""
    PITCH: tl.constexpr = (DEPTH + PADDING - 1) // PADDING * PADDING
    heads = table + rows * (2 * PITCH) + depths
    return tl.load(heads), tl.load(heads + PITCH)


@triton.jit
def load_matrix(
    matrix: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Those rows and columns of a matrix, with zeros outside it."""
    inside = (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :]
    offsets = rows.to(tl.int64)[:, None] * ROW_STRIDE + columns.to(tl.int64)[None, :] * COLUMN_STRIDE
    return tl.load(matrix + offsets, inside, 0.0)


@triton.jit
def gelu(z: tl.tensor) -> tl.tuple:
    """The exact GELU and its slope, by the fits in csrc/activation.h. An unused one costs nothing."""
    a = tl.minimum(tl.abs(z), 6.0, propagate_nan=tl.PropagateNan.ALL)
    p = ((-2.83490733e-6 * a + 3.93776281e-5) * a - 0.000186179956) * a - 0.000136937017
    p = (((p * a + 0.00706342091) * a - 0.0524961788) * a - 0.459208197) * a - 1.15110521
    tail = tl.exp2(p * a - 1.0)
    r = ((-1.41677161e-5 * a + 0.000175453645) * a - 0.000714130091) * a - 0.000586723987
    r = (((r * a + 0.0196879562) * a - 0.109205973) * a - 0.636592717) * a - 0.797884869
    # The products with zero give torch's NaNs: the slope at either infinity, and the value at -inf.
    left = tail * (r * a + (0.0 * z + 1.0))
    return z * (z > 0) - a * tail, tl.where(z < 0, left, 1.0 - left)


@triton.jit
def _silu(z: tl.tensor) -> tl.tuple:
    decay = tl.exp(-tl.abs(z))
    larger = 1.0 / (1.0 + decay)  # of sigmoid(z) and 1 - sigmoid(z)
    sigmoid = tl.where(z < 0, decay * larger, larger)
    return z * sigmoid, sigmoid + z * (decay * larger * larger)


@triton.jit
def _tanh(z: tl.tensor) -> tl.tuple:
    decay, square = tl.exp(-2.0 * tl.abs(z)), z * z
    inverse = 1.0 / (1.0 + decay)
    far = tl.where(z < 0, decay - 1.0, 1.0 - decay) * inverse
    # Near 0 that difference cancels, and Taylor's series does not.
    near = z + z * square * (((62 / 2835 * square - 17 / 315) * square + 2 / 15) * square - 1 / 3)
    return tl.where(square < 0.09, near, far), 4.0 * decay * inverse * inverse


@triton.jit
def activate(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The value and the slope of an activation, by its number in `activations.py`."""
    if ACTIVATION == _GELU:
        value, slope = gelu(z)
    elif ACTIVATION == _RELU:
        value, slope = tl.where(z <= 0, 0.0, z), tl.where(z <= 0, 0.0, 1.0)  # a NaN passes, as in torch
    elif ACTIVATION == _SILU:
        value, slope = _silu(z)
    else:
        value, slope = _tanh(z)
    return value, slope


@triton.jit
def store_activated(
    out: tl.tensor, slope: tl.tensor, at: tl.tensor, z: tl.tensor, inside: tl.tensor, ACTIVATION: tl.constexpr
) -> None:
    """Stores z, through its activation if it has one, and that one's slope if there is a place for it."""
    if ACTIVATION != 0:
        z, slopes = activate(z, ACTIVATION)
        if slope is not None:
            tl.store(slope + at, slopes, inside)
    tl.store(out + at, z, inside)
