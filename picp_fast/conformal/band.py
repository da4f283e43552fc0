"""Bands, and their outline before q is known."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from picp_fast.conformal.engine.arithmetic import output_like
from picp_fast.ops.band import bounds


@dataclass(frozen=True)
class Band:
    """An interval at each point of each prediction: what `predict` returns.

    All four tensors are (samples, channels, *grid). `prediction` is the model's, and `center` differs from it
    only with `correct=True`. Where `lower` exceeds `upper`, as CQR allows, the interval is empty.
    """

    prediction: Tensor
    center: Tensor
    lower: Tensor
    upper: Tensor

    @property
    def width(self) -> Tensor:
        """upper - lower, and 0 where the interval is empty."""
        return (self.upper - self.lower).clamp_min_(0)

    def covers(self, y: Tensor | float) -> Tensor:
        """Whether each value of `y`, which has the band's shape, lies in its interval or on a bound."""
        shape, found = tuple(self.lower.shape), tuple(getattr(y, "shape", ()))
        if found and (1,) * (len(shape) - len(found)) + found != shape:
            raise ValueError(f"y must have the band's shape {shape}, got {found}")
        return (self.lower <= y) & (y <= self.upper)


class Outline(NamedTuple):
    """The band [low - q · scale, high + q · scale], for any q. Only CQR has `low` and `high` apart."""

    prediction: Tensor
    center: Tensor
    low: Tensor
    high: Tensor
    scale: Tensor

    def scores(self, truth: Tensor) -> Tensor:
        """The least q that covers each point."""
        distance = torch.sub(truth, self.high, out=output_like(truth))
        if self.low is self.high:
            distance.abs_()
        else:
            torch.maximum(distance, torch.sub(self.low, truth, out=output_like(truth)), out=distance)
        return distance.div_(self.scale)

    def band(self, q: Tensor) -> Band:
        """Rounded outward, so that a point whose score equals q is covered. q leads with the sample axis."""
        q = q.to(self.center).view(*q.shape, *[1] * (self.center.ndim - q.ndim))
        return Band(self.prediction, self.center, *bounds(self.low, self.high, self.scale, q))
