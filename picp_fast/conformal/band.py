"""Bands, and their outline before q is known."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from picp_fast._utils.inputs import as_tensor
from picp_fast.conformal.engine.arithmetic import output_like
from picp_fast.ops.band import bounds

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Band:
    """A lower and an upper bound at each point of each prediction: what `predict` returns.

    All four tensors are (samples, channels, *grid), or (samples, k) for a predictor with a `quantity`.

    Attributes:
        prediction: the model's.
        center: the best guess, around which the band lies. It differs from `prediction` only with
            `correct=True`.
        lower: the lower bound. Where it exceeds `upper`, as CQR allows, the interval is empty.
        upper: the upper bound. Both are float32 or wider.
    """

    prediction: Tensor
    center: Tensor
    lower: Tensor
    upper: Tensor

    @property
    def width(self) -> Tensor:
        """upper - lower, and 0 where the interval is empty."""
        return (self.upper - self.lower).clamp_min_(0)

    def covers(self, y: Any) -> Tensor:
        """Whether each value of `y`, which has the band's shape, lies in its interval or on a bound."""
        y = as_tensor(y)
        shape, found = tuple(self.lower.shape), tuple(getattr(y, "shape", ()))
        if found and (1,) * (len(shape) - len(found)) + found != shape:
            raise ValueError(f"y must have the band's shape {shape}, got {found}")
        return (self.lower <= y) & (y <= self.upper)

    def may_exceed(self, limit: Tensor | float) -> Tensor:
        """The region where the true value may lie above `limit`: true where the upper bound does.

        With `guarantee="simultaneous"`, the region holds every point above the limit with probability
        1 - α. With the default guarantee, on average at most α of all points lie above it and outside the
        region, and those may be the very highest. `side="upper"` makes the region smaller.
        """
        return self.upper > as_tensor(limit)

    def plot(self, y: Any = None, **options: Any) -> "Figure":
        """A matplotlib figure of one sample's prediction and band, with the truth `y` if it is known.

        `sample`, `channel` and `slice` choose what is shown. `picp_fast.plots.plot_band` has all the options.
        """
        from picp_fast.plots import plot_band  # matplotlib takes long to import

        return plot_band(self, y, **options)


class Outline(NamedTuple):
    """The band [low - q · scale, high + q · scale], for any q. Only CQR has `low` and `high` apart."""

    prediction: Tensor
    center: Tensor
    low: Tensor
    high: Tensor
    scale: Tensor
    side: str  # "both", or the only finite bound

    def scores(self, truth: Tensor) -> Tensor:
        """The least q that covers each point."""
        pair = (self.low, truth) if self.side == "lower" else (truth, self.high)
        distance = torch.sub(*pair, out=output_like(truth))
        if self.side == "both" and self.low is self.high:
            distance.abs_()
        elif self.side == "both":
            torch.maximum(distance, torch.sub(self.low, truth, out=output_like(truth)), out=distance)
        return distance.div_(self.scale)

    def band(self, q: Tensor) -> Band:
        """Rounded outward, so that a point whose score equals q is covered. q leads with the sample axis."""
        q = q.to(self.center).view(q.shape + (1,) * (self.center.ndim - q.ndim))
        lower, upper = bounds(self.low, self.high, self.scale, q)
        lower = lower.fill_(-math.inf) if self.side == "upper" else lower
        return Band(
            self.prediction, self.center, lower, upper.fill_(math.inf) if self.side == "lower" else upper
        )
