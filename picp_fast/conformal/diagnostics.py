"""Whether physics helps a band, and where the band falls short."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from picp_fast.conformal.band import Band
from picp_fast.conformal.engine.arithmetic import flat
from picp_fast.conformal.engine.batch import Batch
from picp_fast.conformal.engine.masks import filled
from picp_fast.conformal.engine.run import Run
from picp_fast.conformal.engine.samples import Indexed
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.engine.table import Table
from picp_fast.conformal.evaluation import Test
from picp_fast.conformal.evidence import Evidence, beyond
from picp_fast.conformal.guarantees import Fraction, Guarantee, Pooling
from picp_fast.conformal.leakage import Leakage
from picp_fast.conformal.methods import available_factors
from picp_fast.conformal.metrics import Metrics, reach
from picp_fast.conformal.search import RATIOS, held_out_scale, is_clear_gain, widths_by_ratio
from picp_fast.conformal.sketch import Sketch
from picp_fast.conformal.tuning import Tuning
from picp_fast.ops import kth_value

_BINS = 5
_MOST_SHOWN = 4  # of the levels, and of the groups
_WEAK = 0.1  # a coverage so far below the target


@dataclass(frozen=True)
class ResidualDiagnostics:
    """How well the residual R and the error estimate ê follow the error. Each is the mean over channels.

    Attributes:
        relative_width: the band's mean width over that of the narrowest band without physics that covers
            as much.
        rho: Pearson's correlation of |R| with the size of the error, over the points of all samples.
        estimate_rho: the same for |ê|, if the equation gives one.
        bin_coverage: the coverage in each fifth of the points, from the smallest |R| to the largest.
        width_by_lam: for each λ · mean |R|, the width that PI-CP would have, over that for λ = 0.
    """

    relative_width: float
    rho: float
    estimate_rho: float | None
    bin_coverage: tuple[float, ...]
    width_by_lam: Mapping[float, float]


@dataclass(frozen=True)
class Diagnostics:
    """How a band did on test samples, and why: what `diagnose` returns. `print` shows the summary.

    All but `levels` is for the first α. Widths and correlations come from about 1024 points of each sample,
    and widths leave out samples that were tuned or trained on.

    Attributes:
        levels: the `Metrics` for each calibrated α.
        relative_width: the mean width over that of a constant band that covers as much of these samples.
        physics_helped: whether the band uses the equation, and is narrower than any without it, by 2% and a
            standard error.
        residual: how well the equation follows the error, or None without physics.
        calibration: the predictor's `summary()`.
        peak_coverage: the coverage at each sample's highest 1% of true values, or the lowest for
            `side="lower"`. None for quantities.
        worst_coverage: the coverage in the tenth of the samples that are covered least.
        advice: for peaks, samples or groups that fall 10 points short, the option that would mend it.
        coverage_map: the coverage at each point, (channels, *grid), or None if the samples differ in size.
        example: the band of the sample with the median coverage, and its truth.
    """

    levels: Mapping[float, Metrics]
    relative_width: float
    physics_helped: bool
    residual: ResidualDiagnostics | None
    calibration: str = field(repr=False)
    peak_coverage: float | None
    worst_coverage: float
    advice: tuple[str, ...]
    coverage_map: Tensor | None = field(repr=False, compare=False)
    example: tuple[Band, Tensor] = field(repr=False, compare=False)

    @property
    def metrics(self) -> Metrics:
        """The `Metrics` of the first α."""
        return next(iter(self.levels.values()))

    def summary(self) -> str:
        """All of it in words, on one screen."""
        metrics, by_sample = self.metrics, self.metrics.field_coverage.mean(1)
        lines = [self.calibration, "", f"On {len(by_sample)} test samples:"]
        rows = {
            f"coverage at {1 - alpha:.1%}": f"{level.coverage:.1%} ± {level.coverage_error:.1%}, interior "
            f"{level.interior_coverage:.1%}, whole samples {level.simultaneous_coverage:.1%}"
            for alpha, level in islice(self.levels.items(), _MOST_SHOWN)
        }
        rows["by sample"] = (
            f"worst {by_sample.min():.1%}, worst tenth {self.worst_coverage:.1%}, "
            f"median {by_sample.median():.1%}"
        )
        if self.peak_coverage is not None:
            rows["at the peaks"] = f"{self.peak_coverage:.1%} of each sample's most extreme 1%"
        if groups := sorted(metrics.group_coverage.items(), key=lambda item: item[1]):
            shown = [f"{label}: {coverage:.1%}" for label, coverage in groups[:_MOST_SHOWN]]
            others = [f"and {len(groups) - len(shown)} higher"] if len(groups) > len(shown) else []
            rows["by group"] = ", ".join(shown + others)
        rows["mean width"] = f"{metrics.mean_width:.3g}, {self.relative_width:.2f} of a constant band's"
        rows["interval score"] = f"{metrics.interval_score:.3g}, width CV {metrics.width_cv:.2f}"
        if (residual := self.residual) is not None:
            rows["mean width"] += f", {residual.relative_width:.2f} of one without physics"
            rows["coverage by |R|"] = " ".join(f"{c:.1%}" for c in residual.bin_coverage) + " (rising)"
            rows["ρ with |error|"] = f"|R| {residual.rho:.2f}"
            if residual.estimate_rho is not None:
                rows["ρ with |error|"] += f", |ê| {residual.estimate_rho:.2f}"
        lines += [*(f"  {name:<20}{value}" for name, value in rows.items()), *self.advice]
        if residual is not None:
            lines.append(f"The physics {'helped' if self.physics_helped else 'did not help'} this band.")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.summary()


def diagnose(test: Test, run: Run, samples: Indexed, guarantee: Guarantee, summary: str) -> Diagnostics:
    """It reads the test samples as a method reads the tuning samples."""
    calibration, survey = test.calibration, _Survey(test)
    tuning = Tuning(run, test.observer, samples, test.alphas[0], guarantee, survey.note)
    sketch = Sketch(tuning, survey.factors, maps=True)
    columns = survey.figures.joined()
    levels = test.metrics(columns)
    metrics = next(iter(levels.values()))

    tuned = np.isin(tuning.hashes, [] if calibration.tuning_hashes is None else calibration.tuning_hashes)
    held_out = ~(survey.trained.joined()["is"] | torch.from_numpy(tuned))
    relative_width, without_physics, is_clear = _widths(sketch, held_out, guarantee)

    by_sample = metrics.field_coverage.mean(1)
    worst = by_sample.sort().values[: math.ceil(len(by_sample) / 10)].mean().item()
    peaks = columns["peaks"].mean().item() if len(tuning.shape) > 1 else None
    target, advice = 1 - float(test.alphas[0]), []
    if peaks is not None and peaks < target - _WEAK:
        advice.append(
            'Peaks are covered less: quantity= bounds one, and guarantee="simultaneous" all points.'
        )
    if peaks is not None and worst < target - _WEAK and not hasattr(guarantee, "gamma"):
        advice.append(
            f"Some samples are covered far less: guarantee=pf.Fraction({target:.2g}) makes that rare."
        )
    if not calibration.groups and min(metrics.group_coverage.values(), default=1) < target - _WEAK:
        advice.append("A group is covered less: groups= keeps the promise within each.")
    return Diagnostics(
        levels=levels,
        relative_width=relative_width,
        physics_helped=calibration.uses_physics and is_clear,
        residual=_residual_diagnostics(sketch, without_physics) if "residual" in sketch.columns else None,
        calibration=summary,
        peak_coverage=peaks,
        worst_coverage=worst,
        advice=tuple(advice),
        coverage_map=None if survey.counts is None else torch.div(*survey.counts.cpu()),
        example=_example(tuning, samples.indices[int(by_sample.median(0).indices)], test),
    )


class _Survey:
    """What `diagnose` keeps of each batch, beside its sketch."""

    def __init__(self, test: Test) -> None:
        self._test, self._leakage = test, Leakage(test.observer.model)
        self.trained, self.figures = Table(), Table()
        self.counts: Tensor | None = None  # of the covered and of the counted samples at each point

    def note(self, batch: Batch) -> None:
        self.trained.append(batch.ids, {"is": self._leakage.trained_on(batch)})

    def factors(self, evidence: Evidence) -> Columns:
        test, truth, mask, side = self._test, evidence.truth, evidence.mask, evidence.sources.side
        assert truth is not None
        assert evidence.ids is not None
        bands = test.bands(evidence)
        counted = torch.ones_like(truth, dtype=torch.bool) if mask is None else mask
        covered = bands[0].covers(truth) & counted
        peaks = _at_peaks(covered, -truth if side == "lower" else truth, mask)
        self.figures.append(evidence.ids, test.statistics(evidence, bands) | {"peaks": peaks})
        if None not in test.observer.band_shape:
            counts = torch.stack([covered.sum(0), counted.sum(0)])
            self.counts = counts if self.counts is None else self.counts + counts

        error = filled(beyond((truth - evidence.prediction).to(evidence.prediction), side), mask, 0)
        width = reach(bands[0], side) * (1 if side == "both" else 2)
        factors = available_factors(evidence) | {"error": error, "width": width, "covered": covered.to(error)}
        own_map = getattr(test.calibration.scale, "error_map", None)
        if own_map is not None and own_map.shape == test.observer.band_shape:
            factors["own map"] = own_map.to(error)[None]
        return factors


def _at_peaks(covered: Tensor, truth: Tensor, mask: Tensor | None) -> Tensor:
    """(samples, channels): the coverage at the highest hundredth of the values."""
    highest = flat(filled(truth, mask, -math.inf)) >= Fraction(0.99).pool(truth, mask)
    return (flat(covered) & highest).sum(2) / highest.sum(2)


def _widths(sketch: Sketch, held_out: Tensor, guarantee: Guarantee) -> tuple[float, float, bool]:
    """Over a constant band's, over the best without physics, and whether the second is clearly a gain.

    Each band covers as much of what the guarantee counts: whole samples, enough of a sample, or points.
    """
    if not held_out.any():
        return math.nan, math.nan, False
    pooling, held_out = Pooling(guarantee), held_out.to(sketch.columns["error"].device)
    error, width, covered = (sketch.columns[name][held_out] for name in ("error", "width", "covered"))

    def ratio(scale: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        scores, missed = (pooling.pool(t[rows], None)["scores"] for t in (error / scale, 1 - covered))
        ranks = (missed == 0).transpose(0, 1).flatten(1).sum(1).clamp_min(1).tolist()
        q = torch.stack([*map(kth_value, scores.unbind(1), ranks)])
        ours, theirs = (t[rows, :, : sketch.size].mean((0, 2)) for t in (width, scale))
        return (ours / (2 * q * theirs)).nanmean()

    constant = torch.ones_like(error)
    if "residual" not in sketch.columns:
        return ratio(constant).item(), math.nan, False
    terms = ["constant", *(name for name in ("map", "own map", "sigma") if name in sketch.columns)]
    blends = [held_out_scale(trial, range(len(terms))) for trial in sketch.trials(terms, held_out)]
    best = max(torch.stack(blends, 1), constant, key=lambda scale: ratio(scale).item())
    return ratio(constant).item(), ratio(best).item(), is_clear_gain(partial(ratio, best), error)


def _example(tuning: Tuning, index: int, test: Test) -> tuple[Band, Tensor]:
    found: list[Tensor] = []

    def look(evidence: Evidence) -> Columns:
        if index in evidence.indices and evidence.truth is not None:
            band, truth = test.bands(evidence)[0], filled(evidence.truth, evidence.mask, math.nan)
            parts = *(getattr(band, name) for name in Band.__match_args__), truth
            found[:] = (part[evidence.indices.index(index), None].to("cpu", copy=True) for part in parts)
        return {}

    tuning.gather(look)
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
