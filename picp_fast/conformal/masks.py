"""Masks are true where a point counts, and None is all points."""

import torch
from torch import Tensor

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def within(mask: Tensor | None, region: Tensor | None, like: Tensor) -> Tensor | None:
    """The points in both. `region` is the same for all fields."""
    if region is None:
        return mask
    region = region.to(like.device).expand_as(like)
    return region if mask is None else mask & region


def filled(values: Tensor, mask: Tensor | None, outside: Tensor | float) -> Tensor:
    """`values.where(mask, outside)` by arithmetic on bits: torch's CPU kernel branches at each point."""
    if mask is None:
        return values
    outside = outside.to(values) if isinstance(outside, Tensor) else values.new_full((), outside)
    if not values.is_cpu or values.requires_grad or values.is_neg():
        return values.where(mask, outside)
    other = outside.view(_BITS[values.itemsize])
    differences = values.view(other.dtype).bitwise_xor(other)
    return differences.mul_(mask.view(torch.uint8).to(other.dtype)).bitwise_xor_(other).view(values.dtype)


def count_points(mask: Tensor) -> Tensor:
    """(fields, channels) from (fields, channels, *grid)."""
    return mask.reshape(*mask.shape[:2], mask.shape[2:].numel()).count_nonzero(2)
