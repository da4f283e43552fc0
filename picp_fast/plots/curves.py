"""A band along one axis: over the points of a line, or over the samples of a derived quantity."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from picp_fast.plots.sample import Array, Sample, finite

BLUE, RED = "#2a6fb0", "#c8501e"


def draw_curve(axes: Axes, positions: Array, band: Sample, *, is_relative: bool = False) -> None:
    """Of one channel. A good band is thinner than a line, so `is_relative` subtracts the prediction."""
    origin = band.prediction if is_relative else 0
    lower, upper = _visible_bounds(axes, band, origin)
    axes.fill_between(positions, lower, upper, lower <= upper, color=BLUE, alpha=0.3, lw=0, label="band")
    axes.plot(positions, band.prediction - origin, color=BLUE, linewidth=1.2, label="prediction")
    if band.is_corrected:
        axes.plot(positions, band.center - origin, "--", color=BLUE, linewidth=1.2, label="corrected")
    if band.truth is not None:
        axes.plot(positions, band.truth - origin, color="black", linewidth=1, label="truth")
        _mark_missed(axes, positions, band, origin)


def draw_intervals(axes: Axes, positions: Array, band: Sample, *, is_relative: bool = False) -> None:
    """As `draw_curve`, for values that have no neighbours."""
    origin = band.prediction if is_relative else 0
    lower, upper = _visible_bounds(axes, band, origin)
    width = float(np.clip(150 / len(positions), 0.5, 12))
    axes.vlines(positions, lower, np.maximum(lower, upper), color=BLUE, alpha=0.3, lw=width, label="band")
    axes.plot(positions, band.prediction - origin, "_", color=BLUE, markersize=width + 3, label="prediction")
    if band.is_corrected:
        axes.plot(positions, band.center - origin, "+", color=BLUE, label="corrected")
    if band.truth is not None:
        axes.plot(positions, band.truth - origin, ".", color="black", markersize=4, label="truth")
        _mark_missed(axes, positions, band, origin)
    axes.set_xlim(positions[0] - 1, positions[-1] + 1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _visible_bounds(axes: Axes, band: Sample, origin: Array | int) -> tuple[Array, Array]:
    """Sets the vertical range. An infinite bound runs to its edge."""
    parts = band.prediction, band.center, band.lower, band.upper, band.truth
    values = finite(*(part - origin for part in parts if part is not None))
    low, high = float(values.min()), float(values.max())
    margin = 0.1 * (high - low or abs(high) or 1)
    limits = axes.set_ylim(low - margin, high + margin)
    return np.clip(band.lower - origin, *limits), np.clip(band.upper - origin, *limits)


def _mark_missed(axes: Axes, positions: Array, band: Sample, origin: Array | int) -> None:
    assert band.truth is not None
    missed = band.missed
    axes.plot(positions[missed], (band.truth - origin)[missed], ".", color=RED, label="outside the band")
