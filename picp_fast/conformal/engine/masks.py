"""Masks are true where a point counts, and None is all points."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils.checks import refuse_samples
from picp_fast._utils.masks import expanded
from picp_fast.conformal.engine.arithmetic import flat, output_like
from picp_fast.ops import memory

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def filled(values: Tensor, mask: Tensor | None, outside: Tensor | float) -> Tensor:
    """`values.where(mask, outside)` by arithmetic on bits: torch's CPU kernel branches at each point."""
    if mask is None:
        return values
    outside = outside.to(values) if isinstance(outside, Tensor) else values.new_full((), outside)
    if not values.is_cpu or values.requires_grad or values.is_neg():
        return values.where(mask, outside)
    other = outside.view(_BITS[values.itemsize])
    differences = torch.bitwise_xor(bits := values.view(other.dtype), other, out=output_like(bits))
    flags = memory.empty(mask.shape, bits).copy_(mask.view(torch.uint8))
    return differences.mul_(flags).bitwise_xor_(other).view(values.dtype)


def refuse_empty_masks(mask: Tensor, indices: Sequence[int] | np.ndarray) -> None:
    """`mask` is (samples, channels, *grid)."""
    has_points = flat(mask).view(torch.uint8).amax(2)  # `any` is not vectorised
    refuse_samples(has_points == 0, indices, "has a channel with no point in its mask")


def checked_weights(weights: object, shape: Sequence[int]) -> Tensor:
    """Shaped as a mask may be, or (samples, *grid). They come back with a sample axis and a channel axis."""
    if not isinstance(weights, Tensor) or weights.is_complex():
        raise TypeError(f"point_weights must be a tensor of real numbers, got {type(weights).__name__}")
    weights = weights[:, None] if weights.shape == (shape[0], *shape[2:]) else weights
    is_shared = weights.ndim < len(shape) - 1 or weights.shape[1 - len(shape)] == 1
    return expanded(weights, shape, "point_weights")[:, : 1 if is_shared else None]
