"""A band as coloured maps: a row of panels for a single view, and a column for each of several."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.figure import Figure

from picp_fast.plots.domains import Domain, Plane
from picp_fast.plots.sample import Array, Sample, finite
from picp_fast.plots.views import View


class Panel(NamedTuple):
    title: str
    values: Array
    colors: str
    norm: Normalize
    extend: str = "neither"  # the ends of the colour bar that values go beyond
    marked: Array | None = None


def draw_maps(figure: Figure, views: Sequence[View], columns: Sequence[Sequence[Panel]]) -> None:
    """Each view has a column of panels."""
    count, aspect = max(map(len, columns)), min(max(view.domain.aspect for view in views), 1)
    across = len(views) if len(views) > 1 else 2 if count == 4 else 3
    down = count if len(views) > 1 else math.ceil(count / across)
    figure.set_size_inches(4.3 * across, 0.8 + down * (0.7 + 2.9 * aspect**0.8))
    cells = figure.add_gridspec(down, across)
    for column, (view, panels) in enumerate(zip(views, columns, strict=True)):
        for row, panel in enumerate(panels):
            cell = cells[row, column] if len(views) > 1 else cells[row]
            _draw(figure.add_subplot(cell, projection=view.domain.projection), view.domain, panel)


def input_panel(name: str, values: Array, is_logarithmic: bool) -> Panel:
    return Panel(f"Input: {name}", values, "cividis", LogNorm() if is_logarithmic else Normalize())


def band_panels(view: View, band: Sample) -> list[Panel]:
    """What is worth seeing of this view's band. The error says more than the bounds, if there is a truth."""
    bounds = {"Lower bound": band.lower, "Upper bound": band.upper}
    bounds = {name: bound for name, bound in bounds.items() if np.isfinite(bound).any()}
    fields = {} if band.truth is None else {"Truth": band.truth}
    fields |= {"Prediction": band.prediction} | ({"Corrected": band.center} if band.is_corrected else {})
    fields |= bounds if band.truth is None or len(bounds) == 1 else {}
    values = finite(*fields.values())
    shared = Normalize(values.min(), values.max())
    panels = [Panel(f"{name}: {view.name}", field, "viridis", shared) for name, field in fields.items()]

    if band.truth is not None:
        error, title = band.prediction - band.truth, f"Error ({view.domain.marks}: outside the band)"
        norm = CenteredNorm(halfrange=np.abs(finite(error)).max() or 1)
        panels.append(Panel(title, error, "RdBu_r", norm, marked=band.missed))
    if band.residual is not None:
        norm = CenteredNorm(halfrange=_bulk(band.residual) or 1)
        panels.append(Panel("Residual of the prediction", band.residual, "PuOr_r", norm, "both"))
    if len(bounds) == 1:
        ((name, bound),) = bounds.items()
        title, width = f"Distance to the {name.lower()}", np.abs(bound - band.center)
    else:
        title, width = "Band width" if bounds else "Band width: infinite", (band.upper - band.lower).clip(0)
    least = finite(width).min()  # a width that is constant up to rounding must look constant
    return [*panels, Panel(title, width, "YlOrRd", Normalize(least, max(_bulk(width), 1.1 * least)), "max")]


def _draw(axes: Axes, domain: Domain, panel: Panel) -> None:
    axes.set_title(panel.title, pad=8, parse_math=False)
    if isinstance(domain, Plane) and panel.values.ndim == 1:  # the initial state of a rollout on a line
        axes.plot(panel.values)
        axes.set(xticks=[], xlabel=domain.labels[0], box_aspect=domain.aspect)
        return
    painted = domain.paint(axes, panel.values, panel.colors, panel.norm)
    if np.isfinite(panel.values).any():
        in_3d = {"pad": 0.15, "shrink": 0.8} if domain.projection else {}
        axes.figure.colorbar(painted, ax=axes, extend=panel.extend, aspect=12, **in_3d)  # type: ignore[arg-type]
    if isinstance(domain, Plane):
        axes.set_facecolor("0.8")  # shows through outside the mask
        if panel.colors == "viridis":
            domain.contour(axes, panel.values, panel.norm)
    if panel.marked is not None:
        domain.mark(axes, panel.marked)


def _bulk(values: Array) -> float:
    """A few points lie far above the rest, and would bleach a map that reached up to them."""
    return float(np.quantile(np.abs(finite(values)), 0.99))
