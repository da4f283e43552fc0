"""Errors that name the field at fault."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class FieldError(ValueError):
    """Something is wrong with the field of that `index` in the user's data."""

    def __init__(self, index: int, problem: str, where: str = "") -> None:
        super().__init__(index, problem, where)
        self.index, self.problem = index, problem

    def __str__(self) -> str:
        return f"{self.args[2]}field {self.index} {self.problem}"


def refuse_fields(faulty: Tensor, indices: Sequence[int], problem: str) -> None:
    """Raise if any of `faulty`, which is (fields, ...), is true. `indices` number the fields."""
    rows = faulty.reshape(len(faulty), -1).any(1).nonzero()
    if len(rows):
        raise FieldError(indices[int(rows[0])], problem)


def refuse_non_finite(values: Tensor, indices: Sequence[int], name: str) -> Tensor:
    if not math.isfinite(values.sum()):  # a quick look first
        refuse_fields(~values.isfinite(), indices, f"has a NaN or an infinity in its {name}")
    return values


def refuse_no_fields(count: int) -> None:
    if not count:
        raise ValueError("the data hold no fields: expected at least one (an iterator can be read only once)")


def refuse_empty_masks(mask: Tensor, indices: Sequence[int]) -> None:
    """`mask` is (fields, channels, *grid)."""
    has_points = mask.reshape(*mask.shape[:2], -1).view(torch.uint8).amax(2)  # `any` is not vectorised
    refuse_fields(has_points == 0, indices, "has a channel with no point in its mask")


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
