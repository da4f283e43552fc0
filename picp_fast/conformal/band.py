"""Bands, and how good they are."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class Metrics:
    """Means over a test set, in which each channel of each field weighs the same."""

    coverage: float
    coverage_error: float  # its standard error, over fields, with the noise of the calibration set
    interior_coverage: float  # without the points that a boundary condition prescribes
    simultaneous_coverage: float  # the share of the fields that are covered entirely
    mean_width: float
    width_cv: float  # the widths' standard deviation over their mean
    interval_score: float  # width, plus 2/α times the distance by which the truth was missed
    field_coverage: Tensor = field(repr=False, compare=False)  # (fields, channels)
    field_width: Tensor = field(repr=False, compare=False)


def measure(
    bands: Iterable[tuple[Band, Tensor, Tensor | None]],
    alpha: float,
    calibration_fields: float = math.inf,
    prescribed: Tensor | None = None,
) -> Metrics:
    """The metrics of bands, each with its truth and its mask."""
    statistics = torch.cat([_field_statistics(*item, prescribed) for item in bands], 1).cpu()
    coverage, interior, width, variance, miss = statistics
    spread = coverage.mean(1).std().item() if len(coverage) > 1 else math.nan
    return Metrics(
        coverage=coverage.mean().item(),
        coverage_error=spread * math.sqrt(1 / len(coverage) + 1 / calibration_fields),
        interior_coverage=interior.nanmean().item(),
        simultaneous_coverage=(coverage == 1).all(1).double().mean().item(),
        mean_width=width.mean().item(),
        width_cv=((variance.mean() + width.var(correction=0)).sqrt() / width.mean()).item(),
        interval_score=(width + 2 / alpha * miss).mean().item(),
        field_coverage=coverage,
        field_width=width,
    )


def field_means(values: Tensor, mask: Tensor | None) -> Tensor:
    """(fields, channels), in float64, over the points in `mask`."""
    shape = *values.shape[:2], -1
    if mask is None:
        return values.reshape(shape).double().mean(2)
    return values.double().masked_fill(~mask, 0).reshape(shape).sum(2) / mask.reshape(shape).sum(2)


def within(mask: Tensor | None, region: Tensor | None, like: Tensor) -> Tensor | None:
    """The points in both, where None is all points. `region` is the same for all fields."""
    if region is None:
        return mask
    region = region.to(like.device).expand_as(like)
    return region if mask is None else mask & region


def _field_statistics(band: Band, y: Tensor, mask: Tensor | None, prescribed: Tensor | None) -> Tensor:
    covered, width = band.covers(y), band.width
    miss = torch.maximum(band.lower - y, y - band.upper).clamp_min_(0)
    interior = within(mask, None if prescribed is None else ~prescribed, y)
    mean_width = field_means(width, mask)
    deviation = width - mean_width.view(*mean_width.shape, *[1] * (y.ndim - 2))
    coverages = field_means(covered, mask), field_means(covered, interior)
    return torch.stack([*coverages, mean_width, field_means(deviation**2, mask), field_means(miss, mask)])
