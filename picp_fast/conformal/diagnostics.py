"""Whether physics helps a band, and where the band falls short."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils import provenance
from picp_fast._utils.watch import reachable
from picp_fast.conformal import leakage
from picp_fast.conformal.band import Band
from picp_fast.conformal.calibration import Calibration
from picp_fast.conformal.engine.masks import filled
from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.engine.run import Run
from picp_fast.conformal.engine.samples import Indexed
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.guarantees import Guarantee, Pooling
from picp_fast.conformal.methods import available_factors
from picp_fast.conformal.metrics import Metrics, metrics_of, sample_statistics
from picp_fast.conformal.observer import Observer
from picp_fast.conformal.search import RATIOS, held_out_scale, is_clear_gain, widths_by_ratio
from picp_fast.conformal.sketch import Sketch
from picp_fast.conformal.tuning import Tuning
from picp_fast.ops import kth_value

_BINS = 5


@dataclass(frozen=True)
class ResidualDiagnostics:
    """How well the residual R and the error estimate ê follow the error. Each is the mean over channels."""

    relative_width: float  # to the narrowest band without physics that covers as much
    rho: float  # the paper's: Pearson's correlation of |R| with |error|, over the points of all fields
    estimate_rho: float | None  # the same for |ê|
    bin_coverage: tuple[float, ...]  # in each fifth of the points, from the smallest |R| to the largest
    width_by_lam: Mapping[float, float]  # λ · mean |R| -> PI-CP's width over that for λ = 0


@dataclass(frozen=True)
class Diagnostics:
    """How a band did on test samples, and why: what `diagnose` returns. `print` shows the summary.

    All but `levels` is for the first α. Widths are compared without samples that were tuned or trained on.
    """

    levels: Mapping[float, Metrics]  # by α
    relative_width: float  # to a band of constant width that covers as much of these fields
    physics_helped: bool  # whether the band uses physics, and is clearly narrower than any without
    residual: ResidualDiagnostics | None  # None without physics
    calibration: str = field(repr=False)  # in words
    coverage_map: Tensor = field(repr=False, compare=False)  # (channels, *grid)
    example: tuple[Band, Tensor] = field(
        repr=False, compare=False
    )  # the sample of median coverage, its truth

    @property
    def metrics(self) -> Metrics:
        return next(iter(self.levels.values()))

    def summary(self) -> str:
        metrics, by_sample = self.metrics, self.metrics.field_coverage.mean(1)
        lines = [self.calibration, "", f"On {len(by_sample)} test samples:"]
        rows = {
            f"coverage at {1 - alpha:.1%}": f"{level.coverage:.1%} ± {level.coverage_error:.1%}, interior "
            f"{level.interior_coverage:.1%}, whole samples {level.simultaneous_coverage:.1%}"
            for alpha, level in self.levels.items()
        }
        rows |= {
            "coverage by sample": f"worst {by_sample.min():.1%}, median {by_sample.median():.1%}",
            "mean width": f"{metrics.mean_width:.3g}, {self.relative_width:.2f} of a constant band's",
            "width CV": f"{metrics.width_cv:.2f}",
            "interval score": f"{metrics.interval_score:.3g}",
        }
        if self.residual is not None:
            rows["mean width"] += f", {self.residual.relative_width:.2f} of one without physics"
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
    run: Run,
    observer: Observer,
    samples: Indexed,
    guarantee: Guarantee,
    calibration: Calibration,
    summary: str,
    bands: Mapping[Rational, Callable[[Evidence], Band]],
) -> Diagnostics:
    """It reads the test samples as a method reads the tuning samples."""
    alpha, records = next(iter(bands)), provenance.records(reachable(observer.model))
    tests, own_map = (
        Tuning(run, observer, samples, alpha, guarantee),
        getattr(calibration.scale, "error_map", None),
    )
    statistics, trained, counts = list[Tensor](), list[Tensor](), list[Tensor]()

    def factors(evidence: Evidence) -> Columns:
        truth, mask, issued = evidence.truth, evidence.mask, [band_of(evidence) for band_of in bands.values()]
        assert truth is not None
        statistics.append(
            torch.stack([sample_statistics(b, truth, mask, calibration.prescribed) for b in issued], 1)
        )
        trained.append(leakage.trained_on(truth, records))
        counted = torch.ones_like(truth, dtype=torch.bool) if mask is None else mask
        covered = issued[0].covers(truth) & counted
        counts[:] = [sum(counts) + torch.stack([covered.sum(0), counted.sum(0)])]
        error = filled((truth - evidence.prediction).to(evidence.prediction).abs_(), mask, 0)
        columns = {"error": error, "width": issued[0].width, "covered": covered.to(error)}
        return (
            available_factors(evidence)
            | columns
            | ({} if own_map is None else {"own map": own_map.to(error)[None]})
        )

    sketch = Sketch(tests, factors, maps=True)
    by_level = zip(map(float, bands), torch.cat(statistics).unbind(1), strict=True)
    levels = {level: metrics_of(sums, level, calibration.fields) for level, sums in by_level}
    tuned = np.isin(tests.hashes, [] if calibration.tuning_hashes is None else calibration.tuning_hashes)
    held_out = ~(torch.cat(trained) | torch.from_numpy(tuned))
    relative_width, without_physics, is_clear = _widths(
        sketch, held_out.to(sketch.columns["error"].device), guarantee
    )
    median = samples.indices[int(levels[float(alpha)].field_coverage.mean(1).median(0).indices)]
    return Diagnostics(
        levels=levels,
        relative_width=relative_width,
        physics_helped=calibration.uses_physics and observer.sources.physics is not None and is_clear,
        residual=_residual_diagnostics(sketch, without_physics) if "residual" in sketch.columns else None,
        calibration=summary,
        coverage_map=torch.div(*counts[0].cpu()),
        example=_example(tests, median, bands[alpha]),
    )


def _widths(sketch: Sketch, held_out: Tensor, guarantee: Guarantee) -> tuple[float, float, bool]:
    """Over a constant band's, over the best without physics, and whether the second is clearly a gain.

    Each band covers as much of what the guarantee counts: whole samples, enough of a sample, or points.
    """
    if not held_out.any():
        return math.nan, math.nan, False
    error, width, covered = (sketch.columns[name][held_out] for name in ("error", "width", "covered"))
    pooling, terms = (
        Pooling(guarantee),
        ["constant", *sorted({"map", "own map", "sigma"} & {*sketch.columns})],
    )

    def ratio(scale: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        scores, missed = (
            pooling.pool(t[rows], None)["scores"].unbind(1) for t in (error / scale, 1 - covered)
        )
        q = torch.stack(
            [kth_value(s, max(int((m == 0).sum()), 1)) for s, m in zip(scores, missed, strict=True)]
        )
        ours, theirs = (t[rows, :, : sketch.size].mean((0, 2)) for t in (width, scale))
        return (ours / (2 * q * theirs)).nanmean()

    constant = ratio(torch.ones_like(error)).item()
    if "residual" not in sketch.columns:
        return constant, math.nan, False
    plain = torch.stack(
        [held_out_scale(trial, range(len(terms))) for trial in sketch.trials(terms, held_out)], 1
    )
    best = max(plain, torch.ones_like(error), key=lambda scale: ratio(scale).item())
    return constant, ratio(best).item(), is_clear_gain(lambda rows: ratio(best, rows), error)


def _example(tests: Tuning, index: int, band_of: Callable[[Evidence], Band]) -> tuple[Band, Tensor]:
    found: list[Tensor] = []

    def look(evidence: Evidence) -> Columns:
        if index in evidence.indices and evidence.truth is not None:
            band, truth = band_of(evidence), filled(evidence.truth, evidence.mask, math.nan)
            parts = *(getattr(band, name) for name in Band.__match_args__), truth
            found[:] = (part[evidence.indices.index(index), None].to("cpu", copy=True) for part in parts)
        return {}

    tests.gather(look)
    return Band(*found[:-1]), found[-1]


def _residual_diagnostics(sketch: Sketch, relative_width: float) -> ResidualDiagnostics:
    rows = {name: _rows(values[..., : sketch.size]) for name, values in sketch.columns.items()}
    by_residual = rows["covered"].gather(1, rows["residual"].argsort(1))
    widths = torch.stack([*map(widths_by_ratio, sketch.trials(["constant", "residual"]))])
    return ResidualDiagnostics(
        relative_width=relative_width,
        rho=_correlation(rows["residual"], rows["error"]),
        estimate_rho=_correlation(rows["estimate"], rows["error"]) if "estimate" in rows else None,
        bin_coverage=tuple(part.mean().item() for part in by_residual.tensor_split(_BINS, 1)),
        width_by_lam=dict(zip(RATIOS, (widths / widths[:, :1]).nanmean(0).tolist(), strict=True)),
    )


def _rows(values: Tensor) -> Tensor:
    return values.transpose(0, 1).flatten(1).cpu().double()


def _correlation(a: Tensor, b: Tensor) -> float:
    """NaN if either is constant."""
    a, b = (rows - rows.mean(1, keepdim=True) for rows in (a, b))
    return ((a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1))).nanmean().item()
