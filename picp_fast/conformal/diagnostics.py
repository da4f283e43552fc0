"""Whether physics helps a band, and where the band falls short."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from picp_fast.conformal.band import Band
from picp_fast.conformal.engine.arithmetic import flat
from picp_fast.conformal.engine.masks import filled
from picp_fast.conformal.engine.run import Run
from picp_fast.conformal.engine.samples import Indexed
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.evaluation import Test
from picp_fast.conformal.evidence import Evidence, beyond
from picp_fast.conformal.guarantees import Fraction, Guarantee, Pooling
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
    peak_coverage: float | None  # at each sample's highest hundredth of true values; None without a grid
    worst_coverage: float  # in the tenth of the samples that are covered least
    advice: tuple[str, ...]  # for each weakness, the option that would mend it
    coverage_map: Tensor | None = field(repr=False, compare=False)  # (channels, *grid), if there is one grid
    example: tuple[Band, Tensor] = field(repr=False, compare=False)  # of median coverage, with its truth

    @property
    def metrics(self) -> Metrics:
        """Those of the first α."""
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
            rows["by group"] = ", ".join(shown) + f", and {len(groups) - len(shown)} higher" * (
                len(groups) > len(shown)
            )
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
    calibration, side, trained = test.calibration, test.observer.sources.side, list[Tensor]()
    tuning = Tuning(
        run, test.observer, samples, test.alphas[0], guarantee, lambda b: trained.append(test.trained_on(b))
    )
    own_map, parts, counts = getattr(calibration.scale, "error_map", None), list[Columns](), list[Tensor]()

    def factors(evidence: Evidence) -> Columns:
        truth, mask, bands = evidence.truth, evidence.mask, test.bands(evidence)
        assert truth is not None
        counted = torch.ones_like(truth, dtype=torch.bool) if mask is None else mask
        covered = bands[0].covers(truth) & counted
        parts.append(
            test.statistics(evidence, bands)
            | {"peaks": _at_peaks(covered, -truth if side == "lower" else truth, mask)}
        )
        if None not in tuning.shape:
            counts[:] = [sum(counts) + torch.stack([covered.sum(0), counted.sum(0)])]
        error = filled(beyond((truth - evidence.prediction).to(evidence.prediction), side), mask, 0)
        columns = {
            "error": error,
            "width": reach(bands[0], side) * (1 if side == "both" else 2),
            "covered": covered.to(error),
        }
        if own_map is not None and own_map.shape == tuning.shape:
            columns["own map"] = own_map.to(error)[None]
        return available_factors(evidence) | columns

    sketch = Sketch(tuning, factors, maps=True)
    columns = {name: torch.cat([part[name].cpu() for part in parts]) for name in parts[0]}
    levels = test.metrics(columns)
    tuned = np.isin(tuning.hashes, [] if calibration.tuning_hashes is None else calibration.tuning_hashes)
    held_out = ~(torch.cat(trained) | torch.from_numpy(tuned)).to(sketch.columns["error"].device)
    relative_width, without_physics, is_clear = _widths(sketch, held_out, guarantee)
    metrics = next(iter(levels.values()))
    by_sample = metrics.field_coverage.mean(1)
    peaks = columns["peaks"].mean().item() if len(tuning.shape) > 1 else None
    worst = by_sample.sort().values[: -(-len(by_sample) // 10)].mean().item()
    target, has_groups = 1 - float(test.alphas[0]), bool(calibration.groups)
    weaknesses = {
        'Peaks are covered less: quantity= bounds one, and guarantee="simultaneous" every point.': peaks,
        f"Some samples are covered far less: guarantee=pf.Fraction({target:.2g}) makes those rare.": (
            None if peaks is None or hasattr(guarantee, "gamma") else worst
        ),
        "A group is covered less: groups= keeps the promise within each.": (
            None if has_groups else min(metrics.group_coverage.values(), default=None)
        ),
    }
    return Diagnostics(
        levels=levels,
        relative_width=relative_width,
        physics_helped=calibration.uses_physics and is_clear,
        residual=_residual_diagnostics(sketch, without_physics) if "residual" in sketch.columns else None,
        calibration=summary,
        peak_coverage=peaks,
        worst_coverage=worst,
        advice=tuple(
            text for text, found in weaknesses.items() if found is not None and found < target - _WEAK
        ),
        coverage_map=torch.div(*counts[0].cpu()) if counts else None,
        example=_example(tuning, samples.indices[int(by_sample.median(0).indices)], test),
    )


def _at_peaks(covered: Tensor, truth: Tensor, mask: Tensor | None) -> Tensor:
    """(samples, channels): the coverage at the highest hundredth of the values."""
    limit = Fraction(0.99).pool(truth, mask)
    highest = flat(filled(truth, mask, -math.inf)) >= limit
    return (flat(covered) & highest).sum(2) / highest.sum(2)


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
