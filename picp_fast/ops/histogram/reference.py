"""The specification of the histogram, and its keys: integers that order as floats do."""

import torch
from torch import Tensor


def keys_of(values: Tensor) -> Tensor:
    """A NaN without a sign lies above infinity."""
    return _reorder(values.view(torch.int32 if values.dtype == torch.float32 else torch.int64))


def values_of(keys: Tensor) -> Tensor:
    return _reorder(keys).view(torch.float32 if keys.dtype == torch.int32 else torch.float64)


def _reorder(bits: Tensor) -> Tensor:
    """Negative floats count the other way."""
    return (bits >> (8 * bits.itemsize - 1)).bitwise_and_(torch.iinfo(bits.dtype).max).bitwise_xor_(bits)


def add_histogram(counts: Tensor, x: Tensor, lows: Tensor, groups: Tensor, shift: int) -> None:
    digits, first, bins = keys_of(x).long() >> shift, lows[:, None] >> shift, counts.shape[1]
    inside = (first <= digits) & (digits <= first + (bins - 1))
    places = (digits - first + groups[:, None] * bins)[inside]
    counts.view(-1).index_add_(0, places, torch.ones_like(places))
