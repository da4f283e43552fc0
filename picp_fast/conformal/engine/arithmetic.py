"""Arithmetic on batches, `(samples, channels, *grid)`, that is quick and repeats bit for bit."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from picp_fast.ops import memory
from picp_fast.ops.dispatch import exporting, shape_of

_LONGEST_SUM = 1 << 14


def output_like(values: Tensor) -> Tensor | None:
    """For `out=`. On the CPU fresh pages cost several times what an elementwise operation does."""
    return None if exporting() else memory.empty(values.shape, values)


def absolute(values: Tensor) -> Tensor:
    return torch.abs(values, out=output_like(values))


def flat(values: Tensor) -> Tensor:
    """(samples, channels, points), for a grid with any number of axes, or none."""
    return values.flatten(2) if values.ndim > 2 else values[..., None]


def grid_sum(values: Tensor) -> Tensor:
    """(samples, channels, 1), with the same bits in any batch and on any number of threads.

    Torch shares a long sum among threads only if it is the only one.
    """
    rows = flat(values)
    if exporting() or rows.shape[2] <= _LONGEST_SUM:
        return rows.sum(2, keepdim=True)
    whole = rows.shape[2] - rows.shape[2] % _LONGEST_SUM
    parts = rows[..., :whole].unflatten(2, (-1, _LONGEST_SUM)).sum(3)
    return grid_sum(parts) + rows[..., whole:].sum(2, keepdim=True)


def grid_mean(values: Tensor) -> Tensor:
    """The grid's axes stay, with a length of 1."""
    means = grid_sum(values) / math.prod(shape_of(values)[2:])
    return means.view(*values.shape[:2], *[1] * (values.ndim - 2))


def per_channel(values: Sequence[float], like: Tensor) -> Tensor:
    return like.new_tensor(values).view(-1, *[1] * (like.ndim - 2))
