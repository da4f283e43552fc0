"""Markdown tables of the results. A row that has not been measured is left out, or its cells are empty."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from bench.paper.experiments import HEADLINE_METHODS
from bench.paper.measurements import Figures
from bench.paper.results import Results

type Lines = Iterator[Sequence[Any]]  # the header, then the rows


def markdown(lines: Iterable[Sequence[Any]]) -> str:
    header, *rows = ([str(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *rows))


def figure(value: float | None) -> str:
    """Three digits, without an exponent where they are thousands."""
    return "" if value is None else f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:#.3g}".rstrip(".")


def percent(share: float | None) -> str:
    return "" if share is None else f"{figure(100 * share)}%"


def spelled(setting: str) -> str:
    return setting.replace("_fields", " samples").replace("_", " ")


def relative_width(row: Figures, standard: list[Figures]) -> str:
    return figure(row["mean_width"] / standard[0]["mean_width"]) if standard and row["mean_width"] else ""


def _minutes(results: Results, names: Iterable[str]) -> str:
    return f"{sum(results.models[name]['cpu_seconds'] for name in names) / 60:.1f}"


def _coverage(row: Figures) -> str:
    return f"{100 * row['coverage']:.1f}±{100 * row['coverage_sd'] / row['splits'] ** 0.5:.1f}"


def errors(results: Results) -> Lines:
    yield "scenario", "grid", "samples", "epochs", "training error", "test error", "CPU minutes"
    for row in results.rows("errors"):
        model = results.model(row)
        setting = model["resolution"], model["training_fields"], model["epochs"]
        test = f"**{percent(row['error'])}**±{100 * row['error_se']:.2g}"
        yield row["scenario"], *setting, percent(model["loss"]), test, _minutes(results, row["models"])


def variety(results: Results) -> Lines:
    yield "scenario", "random fields", "three numbers"
    for row in results.rows("variety", control=False):
        for control in results.rows("variety", scenario=row["scenario"], control=True):
            yield row["scenario"], percent(row["error"]), percent(control["error"])


def coverage(results: Results) -> Lines:
    """The first method's width in the scenario's units, and the others' over it."""
    yield "scenario", "splits", *HEADLINE_METHODS, "lowest interior coverage"
    for scenario in dict.fromkeys(row["scenario"] for row in results.rows("coverage")):
        rows = results.rows("coverage", scenario=scenario)
        standard, cells = results.rows("coverage", scenario=scenario, method="standard"), {}
        for row in rows:
            width = figure(row["mean_width"]) if row in standard else f"×{relative_width(row, standard)}"
            cells[row["method"]] = f"{width} ({_coverage(row)})"
        interior = f"{100 * min(row['interior_coverage'] for row in rows):.1f}"
        yield scenario, rows[0]["splits"], *(cells.get(name, "") for name in HEADLINE_METHODS), interior


def residuals(results: Results) -> Lines:
    yield "scenario", "mean |R|", "ρ(|R|, |error|)", "ρ(|ê|, |error|)"
    for row in results.rows("residuals"):
        rhos = ("" if row[name] is None else f"{row[name]:.2f}" for name in ("rho", "estimate_rho"))
        yield row["scenario"], figure(row["mean_residual"]), *rhos


def lambdas(results: Results) -> Lines:
    yield "λ", "λ · mean |R|", "coverage, %", "width over λ = 0", "width CV"
    sizes = results.rows("residuals", scenario="darcy")
    for row in results.rows("lambdas"):
        scaled = figure(row["lam"] * sizes[0]["mean_residual"]) if sizes else ""
        width = relative_width(row, results.rows("lambdas", lam=0))
        yield f"{row['lam']:g}", scaled, _coverage(row), width, f"{row['width_cv']:.3f}"


def _by_method(results: Results, cell: Callable[[Figures], str]) -> Lines:
    cells = {(row["method"], row["scenario"]): cell(row) for row in results.rows("methods")}
    scenarios = dict.fromkeys(scenario for _, scenario in cells)
    yield "method", *scenarios
    for method in dict.fromkeys(method for method, _ in cells):
        yield method, *(cells.get((method, scenario), "") for scenario in scenarios)


def method_coverage(results: Results) -> Lines:
    return _by_method(results, _coverage)


def method_widths(results: Results) -> Lines:
    def cell(row: Figures) -> str:
        standard = results.rows("methods", scenario=row["scenario"], method="standard")
        return f"{relative_width(row, standard)} ({row['width_cv']:.2f})"

    return _by_method(results, cell)


def method_models(results: Results) -> Lines:
    yield "scenario", "error", "of the dropout mean", "of the ensemble", "of the CQR median"
    for row in results.rows("methods", method="standard"):
        others = [
            "".join(
                percent(r["error"]) for r in results.rows("methods", scenario=row["scenario"], method=name)
            )
            for name in ("normalized, dropout", "normalized, ensemble", "cqr")
        ]
        yield row["scenario"], percent(row["error"]), *others


def coordinates(results: Results) -> Lines:
    yield "scenario", "with", "without", "ratio"
    for row in results.rows("coordinates", coordinates=True):
        for blind in results.rows("coordinates", scenario=row["scenario"], coordinates=False):
            both = percent(row["error"]), percent(blind["error"])
            yield row["scenario"], *both, figure(blind["error"] / row["error"])


def ablations(results: Results) -> Lines:
    yield "change", "parameters", "training error", "test error"
    for row in results.rows("ablations"):
        model = results.model(row)
        change = "none" if row["change"] == "none" else f"{spelled(row['change'])} {row['value']}"
        both = percent(model["loss"]), percent(row["error"])
        yield change, f"{row['parameters']:,}", *both


def baselines(results: Results) -> Lines:
    yield "model", "parameters", "epochs", "training error", "test error", "over FNO", "CPU minutes + search"
    fno = results.rows("baselines", architecture="FNO")
    for row in results.rows("baselines"):
        model, ratio = results.model(row), figure(row["error"] / fno[0]["error"]) if fno else ""
        minutes = f"{_minutes(results, row['models'][:1])} + {_minutes(results, row['models'][1:])}"
        measured = percent(model["loss"]), percent(row["error"]), ratio, minutes
        yield row["architecture"], f"{row['parameters']:,}", model["epochs"], *measured


def burgers(results: Results) -> Lines:
    yield "scenario", "median error by FFT", "samples wrong by over 100%"
    for row in results.rows("burgers"):
        yield row["scenario"], figure(row["median_error"]), f"{row['share_wrong']:.0%}"


def timings(results: Results) -> Lines:
    yield "scenario", "surrogate", "solver", "solver's error", "generator", "samples to break even"
    for row in results.rows("timings"):
        ours, generator, solver = (
            row["surrogate_seconds"],
            row["generator_seconds"],
            row.get("solver_seconds"),
        )
        rival = min(solver, generator) if solver and row["solver_error"] <= row["error"] else generator
        model = results.model(row)
        cost = model["cpu_seconds"] / model["hardware"]["threads"] + model["training_fields"] * generator
        even = figure(float(f"{cost / (rival - ours):.2g}")) if rival > ours else "never"
        times = [figure(seconds and 1e3 * seconds) for seconds in (ours, solver, generator)]
        yield row["scenario"], *times[:2], percent(row.get("solver_error")), times[2], even


def hardware(results: Results) -> Lines:
    """A line for each version of this package that trained some of the models."""
    keys = "processor", "device", "threads", "torch"
    yield "preset", "version", *keys, "models", "CPU minutes of training"
    by_version: dict[str, list[str]] = {}
    for name, model in results.models.items():
        by_version.setdefault(model["hardware"].get("picp_fast", "before 0.3"), []).append(name)
    for version, names in sorted(by_version.items()):
        used = [results.models[name]["hardware"] for name in names]
        cells = ["; ".join(sorted({str(each[key]) for each in used})) for key in keys]
        yield results.preset, version, *cells, len(names), _minutes(results, names)


TABLES: dict[str, Callable[[Results], Lines]] = {
    table.__name__.replace("_", " "): table
    for table in (
        hardware,
        errors,
        variety,
        coverage,
        method_models,
        method_coverage,
        method_widths,
        residuals,
        lambdas,
        coordinates,
        ablations,
        baselines,
        burgers,
        timings,
    )
}
