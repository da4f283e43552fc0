"""The figure of a `Diagnostics`."""

from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from torch import Tensor

from picp_fast.conformal import Diagnostics
from picp_fast.conformal.diagnostics import ResidualDiagnostics

_BLUE = "#2a6fb0"
_TARGET: dict[str, Any] = {"color": "0.35", "linestyle": "--", "linewidth": 1}


def diagnostics_figure(diagnostics: Diagnostics, *, title: str = "", channel: int = 0) -> Figure:
    """A band slice, the coverage map, and coverage by level and by field. With physics, also coverage by
    residual and width against λ. The first two show one `channel`, through the middle of the grid.
    """
    channels = len(diagnostics.coverage_map)
    if not 0 <= channel < channels:
        raise ValueError(f"channel must lie between 0 and {channels - 1}, got {channel}")
    target, residual = 1 - next(iter(diagnostics.levels)), diagnostics.residual
    columns = 2 if residual is None else 3
    figure = Figure(figsize=(4.4 * columns, 7.4), layout="constrained")
    figure.suptitle(title, fontweight="bold", parse_math=False)
    top, bottom = figure.subplots(2, columns)
    _band_slice(top[0], diagnostics, channel)
    _coverage_map(top[1], diagnostics.coverage_map[channel], target)
    _coverage_by_level(bottom[0], diagnostics)
    _coverage_by_field(bottom[1], diagnostics.metrics.field_coverage.mean(1), target)
    if residual is not None:
        _coverage_by_residual(top[2], residual, target)
        _width_by_lam(bottom[2], residual, diagnostics.relative_width)
    return figure


def _middle(field: Tensor, axes: int) -> Tensor:
    """The line or plane along the first `axes` axes."""
    while field.ndim > axes:
        field = field[..., field.shape[-1] // 2]
    return torch.atleast_1d(field)


def _band_slice(axes: Axes, diagnostics: Diagnostics, channel: int) -> None:
    """Relative to the prediction, beside which a good band is thinner than a line."""
    band, truth = diagnostics.example
    lower, upper, error = (
        _middle((t - band.prediction)[0, channel], 1) for t in (band.lower, band.upper, truth)
    )
    axes.fill_between(range(len(error)), lower, upper, color=_BLUE, alpha=0.3, linewidth=0, label="band")
    axes.plot(error, color="black", linewidth=1.2, label="truth")
    axes.set(title="A typical band", xlabel="point along x", ylabel="difference from the prediction")
    axes.legend()


def _coverage_map(axes: Axes, coverage: Tensor, target: float) -> None:
    coverage = _middle(coverage, 2)
    if coverage.ndim == 1:
        axes.plot(coverage, color=_BLUE)
        axes.axhline(target, **_TARGET)
        axes.set(title="Coverage at each point", xlabel="point along x")
        return
    norm = TwoSlopeNorm(target, max(3 * target - 2, 0), 1)
    axes.figure.colorbar(
        axes.imshow(coverage.numpy().T, cmap="RdBu", norm=norm, origin="lower"), extend="min"
    )
    axes.set(title="Coverage at each point", xticks=[], yticks=[])


def _coverage_by_level(axes: Axes, diagnostics: Diagnostics) -> None:
    nominal, metrics = [1 - alpha for alpha in diagnostics.levels], diagnostics.levels.values()
    errors = [2 * level.coverage_error for level in metrics]
    axes.errorbar(
        nominal, [level.coverage for level in metrics], errors, fmt="o", color=_BLUE, label="points"
    )
    axes.plot(
        nominal, [level.simultaneous_coverage for level in metrics], "s", color="0.6", label="whole fields"
    )
    axes.axline((1, 1), slope=1, **_TARGET)
    axes.set(title="Coverage, ± 2 standard errors", xlabel="nominal level, 1 - α")
    axes.legend()


def _coverage_by_field(axes: Axes, coverage: Tensor, target: float) -> None:
    axes.hist(coverage.numpy(), bins=40, range=(0, 1), color=_BLUE)
    axes.axvline(target, **_TARGET)
    axes.set(title="Coverage of each field", xlabel="covered fraction", ylabel="fields")


def _coverage_by_residual(axes: Axes, residual: ResidualDiagnostics, target: float) -> None:
    bins = range(1, len(residual.bin_coverage) + 1)
    axes.plot(bins, residual.bin_coverage, "o-", color=_BLUE)
    axes.axhline(target, **_TARGET)
    axes.set(
        title=f"Coverage by residual (ρ = {residual.rho:.2f})",
        xlabel="fifth of the points, by |R|",
        xticks=bins,
    )


def _width_by_lam(axes: Axes, residual: ResidualDiagnostics, relative_width: float) -> None:
    lams = [lam for lam in residual.width_by_lam if lam]
    axes.semilogx(lams, [residual.width_by_lam[lam] for lam in lams], "o-", color=_BLUE, label="PI-CP")
    axes.axhline(1, label="constant", **_TARGET)
    axes.axhline(relative_width, color="#c8501e", label="this band")
    axes.set(title="Width against λ", xlabel="λ · mean |R|", ylabel="relative mean width", ylim=(0, None))
    axes.legend()
