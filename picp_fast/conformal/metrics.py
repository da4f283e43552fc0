"""How good bands are."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from picp_fast.conformal.band import Band
from picp_fast.ops.band import band_sums


@dataclass(frozen=True)
class Metrics:
    """How a band did on test samples: what `evaluate` returns.

    Each figure is a mean in which every channel of every sample weighs the same. Shares are from 0 to 1.
    """

    coverage: float  # the share of the points whose true value lies in the band
    coverage_error: float  # its standard error, over samples, with the noise of the calibration set
    interior_coverage: float  # without the points that a boundary condition prescribes
    simultaneous_coverage: float  # the share of the samples that are covered entirely
    mean_width: float  # upper - lower, in the units of y
    width_cv: float  # the widths' standard deviation over their mean
    interval_score: float  # width, plus 2/α times the distance by which the truth was missed
    relative_l2: float  # of the prediction: ‖prediction - y‖ / ‖y‖ of each sample, with all its channels
    field_coverage: Tensor = field(repr=False, compare=False)  # (samples, channels)
    field_width: Tensor = field(repr=False, compare=False)


def sample_statistics(band: Band, y: Tensor, mask: Tensor | None, prescribed: Tensor | None = None) -> Tensor:
    """(samples, channels, sums): all that the metrics need of a batch."""
    interior = None if prescribed is None else ~prescribed
    return band_sums(band.lower, band.upper, band.prediction, y, mask, interior)


def metrics_of(statistics: Tensor, alpha: float, calibration_samples: float = math.inf) -> Metrics:
    """From the `sample_statistics` of some samples."""
    by_sum = statistics.cpu().permute(2, 0, 1).contiguous()
    points, covered, inner, inner_covered, *sums = by_sum
    coverage, width, square, miss, error, size = (total / points for total in (covered, *sums))
    spread = coverage.mean(1).std().item() if len(coverage) > 1 else math.nan
    return Metrics(
        coverage=coverage.mean().item(),
        coverage_error=spread * math.sqrt(1 / len(coverage) + 1 / calibration_samples),
        interior_coverage=(inner_covered / inner).nanmean().item(),
        simultaneous_coverage=(coverage == 1).all(1).double().mean().item(),
        mean_width=width.mean().item(),
        width_cv=(square.mean() / width.mean() ** 2 - 1).clamp_min(0).sqrt().item(),
        interval_score=(width + 2 / alpha * miss).mean().item(),
        relative_l2=(error.sum(1) / size.sum(1)).sqrt().mean().item(),
        field_coverage=coverage,
        field_width=width,
    )
