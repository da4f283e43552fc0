"""Masks are true where a point counts, and None is all points."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils.checks import refuse_samples
from picp_fast.conformal.engine.arithmetic import flat

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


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


def refuse_empty_masks(mask: Tensor, indices: Sequence[int] | np.ndarray) -> None:
    """`mask` is (samples, channels, *grid)."""
    has_points = flat(mask).view(torch.uint8).amax(2)  # `any` is not vectorised
    refuse_samples(has_points == 0, indices, "has a channel with no point in its mask")


def checked_mask(mask: object, shape: Sequence[int]) -> Tensor:
    """`mask` expanded to `shape`, which is (samples, ...). It has all of those axes, or the last ones."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = getattr(mask, "dtype", type(mask).__name__)
        raise TypeError(f"mask must be a bool tensor, true where a point counts, got {found}")
    if mask.ndim == len(shape):
        fits = all(size in (1, full) for size, full in zip(mask.shape, shape, strict=True))
    else:
        fits = mask.shape in (tuple(shape)[1:], tuple(shape)[2:])
    if not fits:
        raise ValueError(
            f"mask must have the shape {tuple(shape)}, with 1 on any axis that shares it, or the shape of "
            f"the grid, got {tuple(mask.shape)}"
        )
    return mask.expand(*shape)
