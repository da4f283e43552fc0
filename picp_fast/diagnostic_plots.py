"""The public home of the diagnostics' figure. Importing this module imports matplotlib."""

from picp_fast.plots.diagnostics import diagnostics_figure

__all__ = ["diagnostics_figure"]
