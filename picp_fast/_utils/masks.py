"""The shapes that users may give a mask or point weights, in training and in calibration alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

from picp_fast._utils.inputs import as_tensor


def checked_mask(mask: object, shape: Sequence[int]) -> Tensor:
    """`mask`, which is true where a point counts, expanded to `shape`."""
    mask = as_tensor(mask)
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = getattr(mask, "dtype", type(mask).__name__)
        raise TypeError(f"mask must be a bool tensor, true where a point counts, got {found}")
    return expanded(mask, shape, "mask")


def expanded(values: Tensor, shape: Sequence[int], name: str) -> Tensor:
    """`values` expanded to `shape`, which is (samples, ...). They have all those axes, or the last ones."""
    if values.ndim == len(shape):
        fits = all(size in (1, full) for size, full in zip(values.shape, shape, strict=True))
    else:
        fits = values.shape in (tuple(shape)[1:], tuple(shape)[2:])
    if not fits:
        raise ValueError(
            f"{name} must have the shape {tuple(shape)}, with 1 on any axis that shares it, or the shape of "
            f"the grid, got {tuple(values.shape)}"
        )
    return values.expand(*shape)
