"""Figures. They are drawn without pyplot, so they need no display and leave its state alone."""

import io

from matplotlib.figure import Figure

from picp_fast.plots.bands import plot_band
from picp_fast.plots.diagnostics import diagnostics_figure

__all__ = ["diagnostics_figure", "plot_band", "png"]


def png(figure: Figure) -> bytes:
    """The content of a PNG file that shows the figure."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, bbox_inches="tight", pad_inches=0.2)
    return buffer.getvalue()
