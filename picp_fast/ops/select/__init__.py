"""Exact order statistics in linear time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from picp_fast.ops import dispatch, plans
from picp_fast.ops.select import reference

# A sample brackets the rank by this many standard deviations. A miss costs time, never exactness.
_MARGIN = 5.0
# The kernels search once for each rank. Beyond this many, one sort is faster.
_MOST_RANKS = 64
# Longer columns outgrow the cache or the registers, and are turned into rows.
_LONGEST_COLUMN = 2048


def kth_value(x: Tensor, k: int | Sequence[int], dim: int | None = None) -> Tensor:
    """The k-th smallest value of all of `x`, or along `dim`. The smallest is k = 1.

    The result is an element of `x`, never an interpolation, and `x` is left as it was. A sequence of
    ranks adds a leading axis. Values among which is a NaN give NaN, as in `torch.median`.
    """
    if not isinstance(x, Tensor) or x.is_complex():
        raise TypeError(f"x must be a tensor of real numbers, got {getattr(x, 'dtype', type(x).__name__)}")
    if type(k) is not int and isinstance(k, np.ndarray | Tensor):
        k = k.tolist()
    if dim is None:
        # Order does not matter, so a permuted tensor is read as it lies in memory.
        x, dim = (x if x.is_contiguous() else x.permute(x.dim_order())).reshape(-1), 0
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"dim={dim} is out of range for a tensor of shape {tuple(x.shape)}")
    dim %= x.ndim
    before, length, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    several = type(k) is not int and isinstance(k, Sequence)  # a quick answer for the commonest k
    ranks = [_checked(rank, length) for rank in (k if several else [k])]  # type: ignore[union-attr]
    if not ranks:
        raise ValueError("k is empty: expected at least one rank")

    x = x.reshape(math.prod(before), length, math.prod(after))
    backend = dispatch.choose(x, (torch.float32, torch.float64))
    if backend == "reference" or len(ranks) > _MOST_RANKS:
        out = reference.select(x, ranks)
    elif not plans.needs_gradient((x,)) and (planned := plans.find(_select, (x,), ranks, backend)):
        out = planned(x)
    else:
        out = _SELECT(x, ranks, backend)
    return out.view((len(ranks), *before, *after) if several else (*before, *after))


def _checked(rank: Any, length: int) -> int:
    if isinstance(rank, np.integer):
        rank = int(rank)
    if not isinstance(rank, int | torch.SymInt):
        raise TypeError(f"k must be an integer or a list of integers, got {rank!r}")
    if not 1 <= rank <= length:
        raise ValueError(f"k={rank} is out of range: expected 1 <= k <= {length}, the number of values")
    return rank  # type: ignore[return-value]


def _select(x: Tensor, ranks: Sequence[int], backend: str) -> Tensor:
    outer, length, inner = x.shape
    if length > _LONGEST_COLUMN:
        x = x.transpose(1, 2).reshape(outer * inner, length, 1)
    out = dispatch.implementation("select", backend, x).select(x.contiguous(), ranks, _MARGIN)
    return out.resize_(len(ranks), outer, inner)  # not a view, which autograd would forbid changing


def _fake(x: Tensor, ranks: Sequence[int], backend: str) -> Tensor:
    return x.new_empty(len(ranks), x.shape[0], x.shape[2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    """Tied values share the gradient, as in `torch.amax`."""
    x, out = ctx.saved_tensors
    chosen = x == out[:, :, None]
    return (chosen * (grad / chosen.sum(2))[:, :, None]).sum(0), None, None


_SELECT = dispatch.define("select(Tensor x, SymInt[] ranks, str backend) -> Tensor", _select, _fake)
torch.library.register_autograd(_SELECT, _backward, setup_context=_save, lib=dispatch.LIBRARY)
