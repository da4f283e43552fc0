"""Whether physics helps a band, and where the band falls short."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from picp_fast.conformal.band import Band
from picp_fast.conformal.fitting.search import LEAST_GAIN, RATIOS, widths_by_ratio
from picp_fast.conformal.fitting.tuning import Tuning
from picp_fast.conformal.metrics import Metrics
from picp_fast.ops import kth_value

_BINS = 5


@dataclass(frozen=True)
class ResidualDiagnostics:
    """Each is the mean over channels."""

    rho: float  # the paper's: Pearson's correlation of |R| with |error|, over the points of all fields
    estimate_rho: float | None  # the same for |ê|
    bin_coverage: tuple[float, ...]  # in each fifth of the points, from the smallest |R| to the largest
    width_by_lam: Mapping[float, float]  # λ · mean |R| -> PI-CP's width over that for λ = 0


@dataclass(frozen=True)
class Diagnostics:
    """A calibration on test fields. All but `levels` is for the first α. `print` shows the summary."""

    levels: Mapping[float, Metrics]  # by α
    relative_width: float  # to a band of constant width that covers as much of these fields
    physics_helped: bool  # whether the band uses physics, and is clearly narrower than that
    residual: ResidualDiagnostics | None  # None without physics
    calibration: str = field(repr=False)  # in words
    coverage_map: Tensor = field(repr=False, compare=False)  # (channels, *grid)
    example: tuple[Band, Tensor] = field(repr=False, compare=False)  # the field of median coverage, its truth

    @property
    def metrics(self) -> Metrics:
        return next(iter(self.levels.values()))

    def summary(self) -> str:
        metrics, by_field = self.metrics, self.metrics.field_coverage.mean(1)
        lines = [self.calibration, "", f"On {len(by_field)} test fields:"]
        rows = {
            f"coverage at {1 - alpha:.1%}": f"{level.coverage:.1%} ± {level.coverage_error:.1%}, interior "
            f"{level.interior_coverage:.1%}, whole fields {level.simultaneous_coverage:.1%}"
            for alpha, level in self.levels.items()
        }
        rows |= {
            "coverage by field": f"worst {by_field.min():.1%}, median {by_field.median():.1%}",
            "mean width": f"{metrics.mean_width:.3g}, {self.relative_width:.2f} of a constant band's",
            "width CV": f"{metrics.width_cv:.2f}",
            "interval score": f"{metrics.interval_score:.3g}",
        }
        if self.residual is not None:
            rows["coverage by |R|"] = " ".join(f"{c:.1%}" for c in self.residual.bin_coverage) + " (rising)"
            rows["ρ(|R|, |error|)"] = f"{self.residual.rho:.2f}"
            if self.residual.estimate_rho is not None:
                rows["ρ(|ê|, |error|)"] = f"{self.residual.estimate_rho:.2f}"
        lines += [f"  {name:<20}{value}" for name, value in rows.items()]
        if self.residual is not None:
            lines.append(f"The physics {'helped' if self.physics_helped else 'did not help'} this band.")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.summary()


def diagnose(
    fields: Tuning,
    bands: Sequence[Band],
    levels: Mapping[float, Metrics],
    calibration: str,
    uses_physics: bool,
) -> Diagnostics:
    metrics, truth = next(iter(levels.values())), torch.cat([batch.truth for batch in fields.batches])
    band = Band(*(torch.cat([getattr(b, name) for b in bands]) for name in Band.__match_args__))
    covered = band.covers(truth) & fields.mask
    relative_width = _relative_width(fields, band, covered)
    index = int(metrics.field_coverage.mean(1).median(0).indices)
    example = Band(*(getattr(band, name)[index, None].cpu().clone() for name in Band.__match_args__))
    has_physics = fields.batches[0].evidence.sources.physics is not None
    return Diagnostics(
        levels=levels,
        relative_width=relative_width,
        physics_helped=uses_physics and relative_width < 1 - LEAST_GAIN,
        residual=_residual_diagnostics(fields, covered) if has_physics else None,
        calibration=calibration,
        coverage_map=(covered.sum(0) / fields.mask.sum(0)).cpu(),
        example=(example, truth.where(fields.mask, torch.nan)[index, None].cpu()),
    )


def _relative_width(fields: Tuning, band: Band, covered: Tensor) -> float:
    """Coverage is of what the guarantee counts: whole fields, enough of a field, or points."""
    errors, missed = fields.pick(fields.error).abs_(), fields.pick(~covered).float()
    if hasattr(fields.guarantee, "field_scores"):
        errors, missed = (fields.guarantee.field_scores(values, None).T for values in (errors, missed))
    constant = [
        2 * kth_value(error, max(int((miss == 0).sum()), 1))
        for error, miss in zip(errors.unbind(1), missed.unbind(1), strict=True)
    ]
    return (fields.pick(band.width).mean((0, 2)) / torch.stack(constant)).nanmean().item()


def _residual_diagnostics(fields: Tuning, covered: Tensor) -> ResidualDiagnostics:
    residual = fields.pick(fields.gather(lambda e: e.residual)).abs_()
    errors = fields.pick(fields.error).abs_()
    estimate_rho = None
    if fields.batches[0].evidence.sources.estimates_error:
        estimate_rho = _correlation(fields.pick(fields.gather(lambda e: e.estimate_size)), errors)
    by_residual = _rows(fields.pick(covered)).gather(1, _rows(residual).argsort(1))
    widths = torch.stack([*map(widths_by_ratio, fields.samples([torch.ones_like(residual), residual]))])
    return ResidualDiagnostics(
        rho=_correlation(residual, errors),
        estimate_rho=estimate_rho,
        bin_coverage=tuple(part.mean().item() for part in by_residual.tensor_split(_BINS, 1)),
        width_by_lam=dict(zip(RATIOS, (widths / widths[:, :1]).nanmean(0).tolist(), strict=True)),
    )


def _rows(values: Tensor) -> Tensor:
    return values.transpose(0, 1).flatten(1).double()


def _correlation(a: Tensor, b: Tensor) -> float:
    """NaN if either is constant."""
    a, b = (rows - rows.mean(1, keepdim=True) for rows in (_rows(a), _rows(b)))
    return ((a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1))).nanmean().item()
