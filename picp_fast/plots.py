"""Figures. They are drawn without pyplot, so they need no display and leave its state alone."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from numpy.typing import NDArray
from torch import Tensor

from picp_fast.conformal import Band

Image = NDArray[np.float32]


def band_figure(
    x: Tensor,
    y: Tensor,
    band: Band,
    residual: Tensor,
    *,
    title: str,
    input_name: str,
    output_name: str,
    log_input: bool,
) -> Figure:
    """Input, truth, prediction, error, residual and band width, for the first field of a 2D batch."""
    fields = (x, y, band.prediction, residual, band.width, band.covers(y).float())
    inputs, truth, prediction, defect, width, covered = (t[0, 0].cpu().numpy().T for t in fields)
    solution = Normalize(truth.min(), truth.max())
    # A few points have residuals far above the rest, and would bleach these two. A width that is constant
    # up to rounding must look constant.
    residuals = CenteredNorm(halfrange=_bulk(defect))
    widths = Normalize(width.min(), max(_bulk(width), 1.1 * width.min()))

    figure = Figure(figsize=(13, 7.6), layout=ConstrainedLayoutEngine(h_pad=0.1, compress=True))
    figure.suptitle(title, fontweight="bold", parse_math=False)
    top, bottom = figure.subplots(2, 3)
    _panel(top[0], f"Input: {input_name}", inputs, "cividis", LogNorm() if log_input else Normalize())
    for axes, name, values in (top[1], "Truth", truth), (top[2], "Prediction", prediction):
        _panel(axes, f"{name}: {output_name}", values, "viridis", solution)
        levels = np.unique(np.linspace(truth.min(), truth.max(), 11)[1:-1])
        axes.contour(values, levels, colors="white", linewidths=0.6)
    _panel(bottom[0], "Error (hatched: outside the band)", prediction - truth, "RdBu_r", CenteredNorm())
    bottom[0].contourf(covered, [-1, 0.5], colors="none", hatches=["////"])
    _panel(bottom[1], "Residual of the prediction", defect, "PuOr_r", residuals, extend="both")
    _panel(bottom[2], "Band width", width, "YlOrRd", widths, extend="max")
    return figure


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, bbox_inches="tight", pad_inches=0.2)
    return buffer.getvalue()


def _panel(
    axes: Axes, name: str, values: Image, colors: str, norm: Normalize, extend: str = "neither"
) -> None:
    axes.figure.colorbar(axes.imshow(values, cmap=colors, norm=norm, origin="lower"), extend=extend)
    axes.set_title(name, pad=8, parse_math=False)
    axes.set(xticks=[], yticks=[])


def _bulk(values: Image) -> float:
    return float(np.quantile(np.abs(values), 0.99))
