"""Bands, and their outline before q is known."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Band:
    """Four tensors of shape (fields, channels, *grid). A value on a bound is covered.

    Where `lower` exceeds `upper`, as CQR allows, the interval is empty.
    """

    prediction: Tensor
    center: Tensor
    lower: Tensor
    upper: Tensor

    @property
    def width(self) -> Tensor:
        return (self.upper - self.lower).clamp_min_(0)

    def covers(self, y: Tensor) -> Tensor:
        return (self.lower <= y) & (y <= self.upper)


class Outline(NamedTuple):
    """A band before q is known: [low - q · scale, high + q · scale]. Only CQR has `low` and `high` apart."""

    prediction: Tensor
    center: Tensor
    low: Tensor
    high: Tensor
    scale: Tensor

    def scores(self, truth: Tensor) -> Tensor:
        """The least q that covers each point."""
        if self.low is self.high:
            return (truth - self.center).abs_().div_(self.scale)
        return torch.maximum(self.low - truth, truth - self.high).div_(self.scale)

    def band(self, q: Tensor) -> Band:
        """Rounded outward, so that a point whose score equals q is covered. q leads with the field axis."""
        infinity = self.center.new_full((), math.inf)
        q = q.to(self.center).nextafter(infinity).view(*q.shape, *[1] * (self.center.ndim - q.ndim))
        # Eight roundings lie between the score that was ranked and this product, a GPU's division among them.
        radius = q.add(q.abs(), alpha=8 * torch.finfo(q.dtype).eps) * self.scale
        lower, upper = (self.low - radius).nextafter_(-infinity), (self.high + radius).nextafter_(infinity)
        return Band(self.prediction, self.center, lower, upper)


def within(mask: Tensor | None, region: Tensor | None, like: Tensor) -> Tensor | None:
    """The points in both, where None is all points. `region` is the same for all fields."""
    if region is None:
        return mask
    region = region.to(like.device).expand_as(like)
    return region if mask is None else mask & region
