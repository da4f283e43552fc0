"""The specification of selection."""

from collections.abc import Sequence

import torch
from torch import Tensor


def select(x: Tensor, ranks: Sequence[int]) -> Tensor:
    """(outer, length, inner) -> (ranks, outer, inner). It sorts, since `torch.kthvalue` can be quadratic."""
    ordered = x.sort(dim=1).values
    largest = ordered[:, -1]  # NaN sorts last
    return torch.stack([torch.where(largest.isnan(), largest, ordered[:, rank - 1]) for rank in ranks])
