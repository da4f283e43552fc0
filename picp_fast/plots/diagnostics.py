"""The figure of what `diagnose` found."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from picp_fast.plots.curves import BLUE, RED, draw_curve, draw_intervals
from picp_fast.plots.sample import Array, BandLike, as_array, checked_index, sample_of

_TARGET: dict[str, Any] = {"color": "0.35", "linestyle": "--", "linewidth": 1}


class DiagnosticsLike(Protocol):
    """What the figure reads of a `picp_fast.conformal.Diagnostics`."""

    @property
    def levels(self) -> Mapping[float, Any]: ...
    @property
    def relative_width(self) -> float: ...
    @property
    def residual(self) -> Any: ...
    @property
    def coverage_map(self) -> Tensor | None: ...
    @property
    def example(self) -> tuple[BandLike, Tensor]: ...


def diagnostics_figure(diagnostics: DiagnosticsLike, *, title: str = "", channel: int = 0) -> Figure:
    """A matplotlib figure of where a band holds and where it is weak.

    It shows a typical band, and the coverage at each point, at each level and of each sample. With physics
    it also shows the coverage by the size of the residual, and how the width depends on λ.

        diagnostics_figure(predictor.diagnose(x_test, y_test)).savefig("diagnostics.png")

    Args:
        diagnostics: what `ConformalPredictor.diagnose` returned.
        title: of the whole figure.
        channel: the one whose band and coverage the first two panels show, through the middle of the grid.
    """
    band, truth = diagnostics.example
    channel = checked_index("channel", channel, truth.shape[1])
    (alpha, metrics), *_ = diagnostics.levels.items()
    target, residual, by_sample = 1 - alpha, diagnostics.residual, as_array(metrics.field_coverage)
    columns = 2 if residual is None else 3
    figure = Figure(figsize=(4.4 * columns, 7.4), layout="constrained")
    figure.suptitle(title, fontweight="bold", parse_math=False)
    top, bottom = figure.subplots(2, columns)
    _typical_band(top[0], band, truth, channel)
    if diagnostics.coverage_map is None or truth.ndim == 2:  # no point is common to all samples
        _coverage_by_channel(top[1], by_sample.mean(0), target, "channel" if truth.ndim > 2 else "quantity")
    else:
        _coverage_map(top[1], as_array(diagnostics.coverage_map[channel]), target)
    _coverage_by_level(bottom[0], diagnostics.levels)
    _coverage_by_sample(bottom[1], by_sample.mean(1), target)
    if residual is not None:
        _coverage_by_residual(top[2], residual, target)
        _width_by_lam(bottom[2], residual.width_by_lam, diagnostics.relative_width)
    return figure


def _middle(shape: tuple[int, ...], axes: int) -> tuple[Any, ...]:
    """The index of the middle line or plane along the first `axes` axes."""
    return ..., *(size // 2 for size in shape[axes:])


def _typical_band(axes: Axes, band: BandLike, truth: Tensor, channel: int) -> None:
    shown = sample_of(band, 0, truth, None)
    if truth.ndim == 2:
        draw_intervals(axes, np.arange(truth.shape[1]), shown[:, 0], is_relative=True)
    else:
        line = shown[channel, *_middle(truth.shape[2:], 1)]
        draw_curve(axes, np.arange(truth.shape[2]), line, is_relative=True)
    label = {2: "quantity", 3: "point"}.get(truth.ndim, "point along x")
    axes.set(title="A typical band", xlabel=label, ylabel="difference from the prediction")
    axes.legend(fontsize="small")


def _coverage_map(axes: Axes, coverage: Array, target: float) -> None:
    coverage = coverage[_middle(coverage.shape, 2)]
    if coverage.ndim == 1:
        axes.plot(coverage, color=BLUE)
        axes.axhline(target, **_TARGET)
        axes.set(title="Coverage at each point", xlabel="point")
        return
    norm = TwoSlopeNorm(target, max(3 * target - 2, 0), 1)
    axes.figure.colorbar(axes.imshow(coverage.T, cmap="RdBu", norm=norm, origin="lower"), extend="min")
    axes.set(title="Coverage at each point", xticks=[], yticks=[], facecolor="0.8")


def _coverage_by_channel(axes: Axes, coverage: Array, target: float, word: str) -> None:
    axes.plot(coverage, "o", color=BLUE)
    axes.axhline(target, **_TARGET)
    axes.set(title=f"Coverage of each {word}", xlabel=word, xlim=(-1, len(coverage)))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _coverage_by_level(axes: Axes, levels: Mapping[float, Any]) -> None:
    nominal, metrics = [1 - alpha for alpha in levels], levels.values()
    errors = [2 * level.coverage_error for level in metrics]
    axes.errorbar(nominal, [level.coverage for level in metrics], errors, fmt="o", color=BLUE, label="points")
    whole = [level.simultaneous_coverage for level in metrics]
    axes.plot(nominal, whole, "s", color="0.6", label="whole samples")
    axes.axline((1, 1), slope=1, **_TARGET)
    axes.set(title="Coverage, ± 2 standard errors", xlabel="nominal level, 1 - α")
    axes.legend()


def _coverage_by_sample(axes: Axes, coverage: Array, target: float) -> None:
    axes.hist(coverage, bins=40, range=(0, 1), color=BLUE)
    axes.axvline(target, **_TARGET)
    axes.set(title="Coverage of each sample", xlabel="covered fraction", ylabel="samples")


def _coverage_by_residual(axes: Axes, residual: Any, target: float) -> None:
    bins = range(1, len(residual.bin_coverage) + 1)
    axes.plot(bins, residual.bin_coverage, "o-", color=BLUE)
    axes.axhline(target, **_TARGET)
    axes.set(
        title=f"Coverage by residual (ρ = {residual.rho:.2f})",
        xlabel="fifth of the points, by |R|",
        xticks=bins,
    )


def _width_by_lam(axes: Axes, widths: Mapping[float, float], relative_width: float) -> None:
    lams = [lam for lam in widths if lam]
    axes.semilogx(lams, [widths[lam] for lam in lams], "o-", color=BLUE, label="PI-CP")
    axes.axhline(1, label="constant", **_TARGET)
    axes.axhline(relative_width, color=RED, label="this band")
    axes.set(title="Width against λ", xlabel="λ · mean |R|", ylabel="relative mean width", ylim=(0, None))
    axes.legend()
