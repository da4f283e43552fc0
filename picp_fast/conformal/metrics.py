"""How good bands are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from picp_fast.conformal.band import Band, within
from picp_fast.conformal.checks import refuse_no_fields
from picp_fast.conformal.evidence import field_sums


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
    relative_l2: float  # of the prediction: ‖prediction - y‖ / ‖y‖ of each field, with all its channels
    field_coverage: Tensor = field(repr=False, compare=False)  # (fields, channels)
    field_width: Tensor = field(repr=False, compare=False)


def metrics_of(statistics: Sequence[Tensor], alpha: float, calibration_fields: float = math.inf) -> Metrics:
    """From the `field_statistics` of some batches."""
    refuse_no_fields(len(statistics))
    coverage, interior, width, variance, miss, error, size = (
        torch.cat([*statistics]).cpu().permute(2, 0, 1).contiguous()
    )
    spread = coverage.mean(1).std().item() if len(coverage) > 1 else math.nan
    return Metrics(
        coverage=coverage.mean().item(),
        coverage_error=spread * math.sqrt(1 / len(coverage) + 1 / calibration_fields),
        interior_coverage=interior.nanmean().item(),
        simultaneous_coverage=(coverage == 1).all(1).double().mean().item(),
        mean_width=width.mean().item(),
        width_cv=((variance.mean() + width.var(correction=0)).sqrt() / width.mean()).item(),
        interval_score=(width + 2 / alpha * miss).mean().item(),
        relative_l2=(error.sum(1) / size.sum(1)).sqrt().mean().item(),
        field_coverage=coverage,
        field_width=width,
    )


def field_statistics(band: Band, y: Tensor, mask: Tensor | None, prescribed: Tensor | None = None) -> Tensor:
    """(fields, channels, 7): the means of coverage, of that in the interior, of the width, of its squared
    deviation, of the distance by which the truth was missed, of the squared error and of the squared truth.
    """
    miss = band.lower - y
    miss = torch.maximum(miss, y - band.upper, out=miss)
    covered = torch.le(miss, 0, out=torch.empty_like(miss))  # a comparison into floats is vectorised
    interior = coverage = field_means(covered, mask)
    if prescribed is not None:
        interior = field_means(covered, within(mask, ~prescribed, y))
    missed_by = field_means(miss.clamp_min_(0), mask)
    del miss, covered
    width = band.width
    mean_width = field_means(width, mask)
    unit = mean_width.to(width).view(*mean_width.shape, *[1] * (y.ndim - 2))  # so that no square underflows
    variance = field_means(width.sub_(unit).div_(unit).square_(), mask) * mean_width**2
    squares = [field_means(values.double().square(), mask) for values in (band.prediction - y, y)]
    return torch.stack(
        [coverage, interior, mean_width, variance.where(mean_width != 0, 0), missed_by, *squares], 2
    )


def field_means(values: Tensor, mask: Tensor | None) -> Tensor:
    """(fields, channels), in float64, over the points in `mask`."""
    if mask is None:
        return field_sums(values) / values.shape[2:].numel()
    return field_sums(values.where(mask, 0)) / field_sums(mask.to(values.dtype))
