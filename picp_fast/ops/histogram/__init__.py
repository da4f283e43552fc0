"""One step of a radix selection over values that are never in memory together."""

import torch
from torch import Tensor

from picp_fast.ops import dispatch
from picp_fast.ops.histogram import reference
from picp_fast.ops.histogram.reference import keys_of, values_of

__all__ = ["add_histogram", "keys_of", "values_of"]


def add_histogram(counts: Tensor, x: Tensor, lows: Tensor, groups: Tensor, shift: int) -> None:
    """A value of row r of `x` adds 1 to `counts[groups[r], (key - lows[r]) >> shift]`, if there is that bin.

    The number of bins is a power of two, and the last holds keys that exist. `lows` are multiples of
    2^shift. All but `x` is int64.
    """
    backend = dispatch.choose(x, (torch.float32, torch.float64))
    if backend == "reference":
        reference.add_histogram(counts, x, lows, groups, shift)
    else:
        _ADD(counts, x, lows, groups, shift, backend)


def _add(counts: Tensor, x: Tensor, lows: Tensor, groups: Tensor, shift: int, backend: str) -> None:
    operands = x.contiguous(), lows.contiguous(), groups.contiguous()
    dispatch.implementation("histogram", backend, x).add_histogram(counts, *operands, shift)


_ADD = dispatch.define(
    "add_histogram(Tensor(a!) counts, Tensor x, Tensor lows, Tensor groups, int shift, str backend) -> ()",
    _add,
    lambda *_: None,
)
