"""Errors that name the field at fault."""

from collections.abc import Sequence

import torch
from torch import Tensor


def refuse_fields(faulty: Tensor, indices: Sequence[int], problem: str) -> None:
    """Raise if any of `faulty`, which is (fields, ...), is true. `indices` number the fields."""
    rows = faulty.reshape(len(faulty), -1).any(1).nonzero()
    if len(rows):
        raise ValueError(f"field {indices[int(rows[0])]} {problem}")


def refuse_non_finite(values: Tensor, indices: Sequence[int], name: str) -> Tensor:
    if not values.sum().isfinite():  # a quick look first
        refuse_fields(~values.isfinite(), indices, f"has a NaN or an infinity in its {name}")
    return values


def checked_mask(mask: object, shape: Sequence[int]) -> Tensor:
    """`mask` expanded to `shape`, which is (fields, ...). It has all of those axes, or only the last ones."""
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
