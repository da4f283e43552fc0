"""The specification of a band's bounds, and of the sums from which its metrics follow."""

import math

import torch
from torch import Tensor


def bounds(low: Tensor, high: Tensor, scale: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Rounded outward, so that a point whose score equals q is covered."""
    infinity = low.new_full((), math.inf)
    q = q.nextafter(infinity)
    # Eight roundings lie between the score that was ranked and this product, a GPU's division among them.
    radius = q.add(q.abs(), alpha=8 * torch.finfo(q.dtype).eps) * scale
    return (low - radius).nextafter_(-infinity), (high + radius).nextafter_(infinity)


def band_sums(
    lower: Tensor, upper: Tensor, prediction: Tensor, y: Tensor, mask: Tensor | None, interior: Tensor | None
) -> Tensor:
    counted = torch.ones_like(y, dtype=torch.bool) if mask is None else mask
    inside, covered = counted if interior is None else counted & interior, (lower <= y) & (y <= upper)

    def total(values: Tensor, power: int = 1) -> Tensor:
        return values.double().where(counted, 0).pow_(power).sum(2)

    counts = [total(flags) for flags in (counted, covered, inside, inside & covered)]
    miss = total(torch.maximum(lower - y, y - upper).clamp_min_(0))
    width = (upper - lower).clamp_min_(0)
    return torch.stack(
        [*counts, total(width), total(width, 2), miss, total(prediction - y, 2), total(y, 2)], 2
    )
