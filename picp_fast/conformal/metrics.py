"""How good bands are."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from picp_fast.conformal.band import Band
from picp_fast.conformal.engine.arithmetic import grid_sum
from picp_fast.conformal.engine.masks import filled
from picp_fast.ops.band import band_sums
from picp_fast.ops.dispatch import widened


@dataclass(frozen=True)
class Metrics:
    """How a band did on test samples: what `evaluate` returns.

    Each figure is a mean in which every channel of every sample weighs the same. Shares are from 0 to 1.

    Attributes:
        coverage: the share of the points whose true value lies in the band.
        coverage_error: its standard error: the spread over samples, times
            √(1 / test samples + 1 / calibration samples).
        interior_coverage: the coverage without the points that a boundary condition fixes.
        simultaneous_coverage: the share of the samples that are covered entirely.
        mean_width: upper - lower, or from the centre to a one-sided band's bound.
        width_cv: the widths' standard deviation over their mean.
        interval_score: the width, plus 2/α times the distance by which the truth was missed, or 1/α for a
            one-sided band. Lower is better.
        relative_l2: the model's error, ‖prediction - y‖ / ‖y‖ of each sample with all its channels.
        field_coverage: the coverage of each sample, as (samples, channels).
        field_width: likewise the mean width.
        group_coverage: the coverage within each group, if the predictor has groups.
    """

    coverage: float
    coverage_error: float
    interior_coverage: float
    simultaneous_coverage: float
    mean_width: float
    width_cv: float
    interval_score: float
    relative_l2: float
    field_coverage: Tensor = field(repr=False, compare=False)
    field_width: Tensor = field(repr=False, compare=False)
    group_coverage: Mapping[int, float] = field(default_factory=dict)


def sample_statistics(
    band: Band,
    y: Tensor,
    mask: Tensor | None,
    weights: Tensor | None,
    prescribed: Tensor | None = None,
    side: str = "both",
) -> Tensor:
    """(samples, channels, sums): all that the metrics need of a batch, in the order of `band_sums`."""
    interior = None if prescribed is None else ~prescribed.to(y.device)
    if weights is None and side == "both":
        return band_sums(band.lower, band.upper, band.prediction, y, mask, interior)
    counted, covered, width = torch.ones_like(y), band.covers(y), reach(band, side)
    inside = counted if interior is None else counted * interior
    miss = torch.maximum(band.lower - y, y - band.upper).clamp_min_(0)
    counts = counted, covered, inside, inside * covered
    terms = *counts, width, width**2, miss, (band.prediction - y) ** 2, y**2
    weights = counted if weights is None else weights
    return torch.cat([grid_sum(widened(filled(term * weights, mask, 0))) for term in terms], 2)


def reach(band: Band, side: str) -> Tensor:
    """Its width, or if it is one-sided, how far its bound lies beyond the centre."""
    lower = band.center if side == "upper" else band.lower
    upper = band.center if side == "lower" else band.upper
    return (upper - lower).clamp_min_(0)


def metrics_of(
    statistics: Tensor,
    alpha: float,
    calibration_samples: float = math.inf,
    side: str = "both",
    labels: Tensor | None = None,
) -> Metrics:
    """From the `sample_statistics` of some samples."""
    by_sum = statistics.cpu().permute(2, 0, 1).contiguous()
    points, covered, inner, inner_covered, *sums = by_sum
    coverage, width, square, miss, error, size = (total / points for total in (covered, *sums))
    spread = coverage.mean(1).std().item() if len(coverage) > 1 else math.nan
    groups = [] if labels is None else labels.unique().tolist()
    return Metrics(
        coverage=coverage.mean().item(),
        coverage_error=spread * math.sqrt(1 / len(coverage) + 1 / calibration_samples),
        interior_coverage=(inner_covered / inner).nanmean().item(),
        simultaneous_coverage=(coverage == 1).all(1).double().mean().item(),
        mean_width=width.mean().item(),
        width_cv=(square.mean() / width.mean() ** 2 - 1).clamp_min(0).sqrt().item(),
        interval_score=(width + (2 if side == "both" else 1) / alpha * miss).mean().item(),
        relative_l2=(error.sum(1) / size.sum(1)).sqrt().mean().item(),
        field_coverage=coverage,
        field_width=width,
        group_coverage={label: coverage[labels == label].mean().item() for label in groups},
    )
