"""Plots of the results."""

from collections.abc import Callable

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from bench.paper.results import Results
from bench.paper.tables import spelled

_MARKERS = "osD^vP"
_SWEEPS = "modes", "width", "layers", "training_fields"


def methods(results: Results) -> Figure:
    figure = Figure(figsize=(9.5, 4.4), layout="constrained")
    coverage, width = figure.subplots(1, 2, sharey=True)
    for index, scenario in enumerate(dict.fromkeys(row["scenario"] for row in results.rows("methods"))):
        rows = results.rows("methods", scenario=scenario)
        standard = results.row("methods", scenario=scenario, method="standard")
        names = [row["method"] for row in rows]
        style = {"marker": _MARKERS[index % len(_MARKERS)], "linestyle": "", "fillstyle": "none"}
        coverage.plot([100 * row["coverage"] for row in rows], names, **style)
        widths = [row["mean_width"] / standard["mean_width"] for row in rows]
        width.plot(widths, names, label=scenario, **style)
    for axes, reference in (coverage, 90), (width, 1):
        axes.axvline(reference, color="gray", linewidth=0.8, zorder=0)
        axes.grid(axis="y", alpha=0.3)
    coverage.invert_yaxis()
    coverage.set(xlabel="coverage, %")
    width.set(xlabel="mean width over the standard band's", xscale="log")
    _plain_ticks(width)
    width.legend(loc="lower right")
    return figure


def lambdas(results: Results) -> Figure:
    figure = Figure(figsize=(5.5, 3.4), layout="constrained")
    axes, plain = figure.subplots(), results.row("lambdas", lam=0)["mean_width"]
    rows = [row for row in results.rows("lambdas") if row["lam"]]
    lams = [row["lam"] for row in rows]
    axes.plot(lams, [row["mean_width"] / plain for row in rows], "o-", label="width over the standard band's")
    axes.plot(lams, [row["width_cv"] for row in rows], "s-", label="width CV")
    axes.plot([1, 5], [1.04, 1.31], "C0o", [1, 5], [0.221, 0.643], "C1s", fillstyle="none")
    axes.set(xlabel="λ", xscale="log", title="PI-CP on Darcy (hollow: the paper)")
    _plain_ticks(axes)
    axes.legend()
    return figure


def ablations(results: Results) -> Figure:
    figure = Figure(figsize=(9.5, 2.7), layout="constrained")
    base = results.row("ablations", change="none")
    settings = results.model(base) | results.model(base)["options"]
    panels = figure.subplots(1, len(_SWEEPS), sharey=True)
    for axes, name in zip(panels, _SWEEPS, strict=True):
        errors = {row["value"]: row["error"] for row in results.rows("ablations", change=name)}
        values = sorted(errors := errors | {settings[name]: base["error"]})
        axes.plot(values, [100 * errors[value] for value in values], "o-")
        axes.set(xlabel=spelled(name), xscale="log", xticks=values)
        axes.grid(alpha=0.3)
        _plain_ticks(axes)
    panels[0].set(ylabel="Darcy's test error, %", ylim=(0, 1.1 * panels[0].get_ylim()[1]))
    return figure


def _plain_ticks(axes: Axes) -> None:
    axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())


FIGURES: dict[str, Callable[[Results], Figure]] = {
    plot.__name__: plot for plot in (methods, lambdas, ablations)
}  # by experiment
