"""Exact order statistics in linear time."""

import math
import operator
from collections.abc import Sequence

from torch import Tensor

from picp_fast.ops.select import reference


def kth_value(x: Tensor, k: int | Sequence[int], dim: int | None = None) -> Tensor:
    """The k-th smallest value of all of `x`, or along `dim`. The smallest is k = 1.

    The result is an element of `x`, never an interpolation, and `x` is left as it was. A sequence of
    ranks adds a leading axis. Values among which is a NaN give NaN, as in `torch.median`.
    """
    if not isinstance(x, Tensor) or x.is_complex():
        raise TypeError(f"x must be a tensor of real numbers, got {getattr(x, 'dtype', type(x).__name__)}")
    if dim is None:
        # Order does not matter, so a permuted tensor is read as it lies in memory.
        x, dim = (x if x.is_contiguous() else x.permute(x.dim_order())).reshape(-1), 0
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"dim={dim} is out of range for a tensor of shape {tuple(x.shape)}")
    dim %= x.ndim
    before, length, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    ranks = [_checked(rank, length) for rank in (k if isinstance(k, Sequence) else [k])]
    if not ranks:
        raise ValueError("k is empty: expected at least one rank")

    x = x.reshape(math.prod(before), length, math.prod(after))
    out = reference.select(x, ranks)
    return out.view((len(ranks), *before, *after) if isinstance(k, Sequence) else (*before, *after))


def _checked(rank: int, length: int) -> int:
    if not isinstance(rank, int):  # NumPy's integers; a plain one stays symbolic under torch.compile
        try:
            rank = operator.index(rank)
        except TypeError:
            raise TypeError(f"k must be an integer or a list of integers, got {rank!r}") from None
    if not 1 <= rank <= length:
        raise ValueError(f"k={rank} is out of range: expected 1 <= k <= {length}, the number of values")
    return rank
