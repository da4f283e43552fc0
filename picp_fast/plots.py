"""Figures. They are drawn without pyplot, so they need no display and leave its state alone."""

import io

import numpy as np
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.figure import Figure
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
    error = prediction - truth
    solution = Normalize(truth.min(), truth.max())
    panels = [
        (f"Input: {input_name}", inputs, "cividis", LogNorm() if log_input else Normalize()),
        (f"Truth: {output_name}", truth, "viridis", solution),
        (f"Prediction: {output_name}", prediction, "viridis", solution),
        ("Error (hatched: outside the band)", error, "RdBu_r", CenteredNorm()),
        # A few points have residuals far above the rest, and would bleach the picture.
        ("Residual of the prediction", defect, "PuOr_r", CenteredNorm(halfrange=_bulk(defect))),
        ("Band width", width, "magma", Normalize(0, 1.1 * _bulk(width))),
    ]
    figure = Figure(figsize=(12.6, 7.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (name, values, colors, norm) in zip(figure.subplots(2, 3).flat, panels, strict=True):
        image = axes.imshow(values, cmap=colors, norm=norm, origin="lower")
        clipped = values is defect or values is width
        extend = ("both" if values is defect else "max") if clipped else "neither"
        figure.colorbar(image, shrink=0.9, extend=extend)
        axes.set_title(name, fontsize=11, parse_math=False)
        axes.set(xticks=[], yticks=[])
        if values is truth or values is prediction:
            levels = np.linspace(truth.min(), truth.max(), 11)[1:-1]
            axes.contour(values, np.unique(levels), colors="white", linewidths=0.6)
        if values is error:
            axes.contourf(covered, [-1, 0.5], colors="none", hatches=["////"])
    return figure


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def _bulk(values: Image) -> float:
    return float(np.quantile(np.abs(values), 0.99))
