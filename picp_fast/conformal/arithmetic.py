"""Arithmetic on batches of fields, `(fields, channels, *grid)`, that is quick and repeats bit for bit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from picp_fast.ops import memory

_LONGEST_SUM = 1 << 14


def output_like(values: Tensor) -> Tensor:
    """For `out=`. On the CPU fresh pages cost several times what an elementwise operation does."""
    return memory.empty(values.shape, values)


def absolute(values: Tensor) -> Tensor:
    return torch.abs(values, out=output_like(values))


def field_sums(values: Tensor) -> Tensor:
    """(fields, channels) in float64, with the same bits in any batch and on any number of threads.

    Torch shares a long sum among threads only if it is the only one.
    """
    rows = values.reshape(*values.shape[:2], values.shape[2:].numel())
    if rows.shape[2] <= _LONGEST_SUM:
        return rows.sum(2).double()
    whole = rows.shape[2] - rows.shape[2] % _LONGEST_SUM
    parts = rows[..., :whole].unflatten(2, (-1, _LONGEST_SUM)).sum(3)
    return field_sums(parts.double()) + rows[..., whole:].sum(2)


def field_mean(values: Tensor) -> Tensor:
    """Over the grid, whose axes stay."""
    if 1 < values.shape[2:].numel() <= _LONGEST_SUM:
        return values.mean(list(range(2, values.ndim)), keepdim=True)
    means = (field_sums(values) / values.shape[2:].numel()).to(values.dtype)
    return means.view(*means.shape, *[1] * (values.ndim - 2))


def per_channel(values: Sequence[float], like: Tensor) -> Tensor:
    return like.new_tensor(values).view(-1, *[1] * (like.ndim - 2))
