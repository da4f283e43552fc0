"""Bands, and how good they are."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Band:
    """Four tensors of shape (fields, channels, *grid). A value on a bound is covered."""

    prediction: Tensor
    center: Tensor
    lower: Tensor
    upper: Tensor

    @property
    def width(self) -> Tensor:
        return self.upper - self.lower

    def covers(self, y: Tensor) -> Tensor:
        return (self.lower <= y) & (y <= self.upper)


def band_around(prediction: Tensor, q: Tensor, scale: Tensor) -> Band:
    """prediction ± q · scale, rounded outward so that a point whose score equals q is covered."""
    infinity = prediction.new_full((), math.inf)
    # Eight roundings lie between the score that was ranked and this product, a GPU's division among them.
    slack = 1 + 8 * torch.finfo(prediction.dtype).eps
    radius = q.to(prediction).nextafter(infinity) * slack * scale
    lower, upper = (prediction - radius).nextafter_(-infinity), (prediction + radius).nextafter_(infinity)
    return Band(prediction, prediction, lower, upper)


@dataclass(frozen=True)
class Metrics:
    """Means over the fields, channels and points of a test set."""

    coverage: float
    coverage_error: float  # its standard error, over fields, with the noise of the calibration set
    mean_width: float
    width_cv: float  # the widths' standard deviation over their mean
    interval_score: float  # width, plus 2/α times the distance by which the truth was missed
    field_coverage: Tensor = field(repr=False, compare=False)  # (fields, channels)
    field_width: Tensor = field(repr=False, compare=False)


def measure(bands: Iterable[tuple[Band, Tensor]], alpha: float, calibration_fields: int) -> Metrics:
    """The metrics of bands, each paired with its truth."""
    coverage, width, variance, miss = torch.cat([_field_statistics(*pair) for pair in bands], 1).cpu()
    spread = coverage.mean(1).std().item() if len(coverage) > 1 else math.nan
    return Metrics(
        coverage=coverage.mean().item(),
        coverage_error=spread * math.sqrt(1 / len(coverage) + 1 / calibration_fields),
        mean_width=width.mean().item(),
        width_cv=((variance.mean() + width.var(correction=0)).sqrt() / width.mean()).item(),
        interval_score=(width + 2 / alpha * miss).mean().item(),
        field_coverage=coverage,
        field_width=width,
    )


def _field_statistics(band: Band, y: Tensor) -> Tensor:
    miss = torch.maximum(band.lower - y, y - band.upper).clamp_min_(0)
    covered, width, miss = (t.reshape(*y.shape[:2], -1).double() for t in (band.covers(y), band.width, miss))
    return torch.stack([covered.mean(2), width.mean(2), width.var(2, correction=0), miss.mean(2)])
