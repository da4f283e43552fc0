"""The figure of one sample and its band."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from numpy.typing import NDArray
from torch import Tensor

from picp_fast.conformal import Band

Image = NDArray[np.float32]


class _View(NamedTuple):
    """A plane of one channel, or on a 1D grid all channels, which are snapshots."""

    name: str
    channel: int | slice
    normal: int | None = None  # in 3D, the axis that is cut in the middle

    def cut(self, fields: Tensor, channel: int | slice) -> Image:
        """The first field, with the first axis across."""
        values = fields[0, channel].cpu().numpy()
        if self.normal is not None:
            values = values.take(values.shape[self.normal] // 2, self.normal)
        return values if isinstance(channel, slice) else values.T


def band_figure(
    x: Tensor,
    y: Tensor,
    band: Band,
    residual: Tensor,
    *,
    title: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    log_inputs: Sequence[int] = (),
    extent: float | Sequence[float] = 1.0,
) -> Figure:
    """Input, truth, prediction, error, residual and band width, for the first field of a batch.

    A vector, a rollout or a 3D field gets up to three views, each in a column.
    """
    views = _views(y.ndim - 2, output_names)
    lengths = np.broadcast_to(extent, y.ndim - 2)
    shapes = [np.delete(lengths, [] if view.normal is None else view.normal) for view in views]
    aspects = [shape[-1] / shape[0] for shape in shapes]
    rows, columns = (2, 3) if len(views) == 1 else (6, len(views))
    size = 4.3 * columns, 0.8 + rows * (0.5 + 2.9 * min(max(aspects), 1) ** 0.8)
    figure = Figure(figsize=size, layout=ConstrainedLayoutEngine(h_pad=0.1, compress=True))
    figure.suptitle(title, fontweight="bold", parse_math=False)
    panels = figure.subplots(rows, columns).reshape(6, -1).T

    varying = [channel for channel, values in enumerate(x[0]) if values.min() < values.max()] or [0]
    outputs = y, band.prediction, residual.expand_as(y), band.width, band.covers(y).float()
    for index, (view, axes, aspect) in enumerate(zip(views, panels, aspects, strict=True)):
        channel = varying[-1 - index % len(varying)]
        name, values = f"Input: {input_names[channel]}", view.cut(x, channel)
        if values.ndim == 1:
            axes[0].plot(values)
            _label(axes[0], name)
        else:
            _panel(axes[0], name, values, "cividis", LogNorm() if channel in log_inputs else Normalize())
        _draw_outputs(axes[1:], view.name, *(view.cut(fields, view.channel) for fields in outputs))
        for panel in axes:
            panel.set_box_aspect(aspect)
    return figure


def _views(dimensions: int, names: Sequence[str]) -> list[_View]:
    if dimensions == 1:
        return [_View(f"{names[0].partition(',')[0]}, time upward", slice(None))]
    channels = sorted({0, len(names) // 2, len(names) - 1})
    if dimensions == 2:
        return [_View(names[channel], channel) for channel in channels]
    # A scalar is cut three ways. A vector's component is cut along the first axis and its own.
    cuts = [(0, 2), (0, 1), (0, 0)] if len(names) == 1 else zip(channels, (2, 2, 1), strict=False)
    return [_View(f"{names[channel]}, mid-{'xyz'[normal]}", channel, normal) for channel, normal in cuts]


def _draw_outputs(
    axes: Sequence[Axes],
    name: str,
    truth: Image,
    prediction: Image,
    defect: Image,
    width: Image,
    covered: Image,
) -> None:
    solution = Normalize(truth.min(), truth.max())
    # A few points have residuals far above the rest, and would bleach these two. A width that is constant
    # up to rounding must look constant.
    residuals = CenteredNorm(halfrange=_bulk(defect))
    widths = Normalize(width.min(), max(_bulk(width), 1.1 * width.min()))

    for panel, kind, values in (axes[0], "Truth", truth), (axes[1], "Prediction", prediction):
        _panel(panel, f"{kind}: {name}", values, "viridis", solution)
        levels = np.unique(np.linspace(truth.min(), truth.max(), 11)[1:-1])
        panel.contour(values, levels, colors="white", linewidths=0.6)
    _panel(axes[2], "Error (hatched: outside the band)", prediction - truth, "RdBu_r", CenteredNorm())
    axes[2].contourf(covered, [-1, 0.5], colors="none", hatches=["////"])
    _panel(axes[3], "Residual of the prediction", defect, "PuOr_r", residuals, extend="both")
    _panel(axes[4], "Band width", width, "YlOrRd", widths, extend="max")


def _panel(
    axes: Axes, name: str, values: Image, colors: str, norm: Normalize, extend: str = "neither"
) -> None:
    image = axes.imshow(values, cmap=colors, norm=norm, origin="lower", aspect="auto")
    axes.figure.colorbar(image, extend=extend, aspect=12)
    axes.set_yticks([])
    _label(axes, name)


def _label(axes: Axes, name: str) -> None:
    axes.set_title(name, pad=8, parse_math=False)
    axes.set_xticks([])


def _bulk(values: Image) -> float:
    return float(np.quantile(np.abs(values), 0.99))
