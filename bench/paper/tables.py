"""Markdown tables of the results. A row that has not been measured is left out, or its cells are empty."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from bench.paper.jobs import Job
from bench.paper.measurements import Figures
from bench.paper.results import Results

Lines: TypeAlias = Iterator[Sequence[Any]]  # the header, then the rows


def markdown(lines: Iterable[Sequence[Any]]) -> str:
    header, *rows = ([str(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *rows))


def figure(value: float | None) -> str:
    """Three digits, without an exponent where they are thousands."""
    return "" if value is None else f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:#.3g}".rstrip(".")


def percent(share: float | None) -> str:
    return "" if share is None else f"{figure(100 * share)}%"


def setting(model: Figures) -> str:
    options = ", ".join(f"{name} {_brief(value)}" for name, value in model["options"].items())
    schedule = "{training_fields} fields, {epochs} epochs, batch {batch_size}, rate {learning_rate:g}"
    decay = "" if model["weight_decay"] == Job.weight_decay else f", weight decay {model['weight_decay']:g}"
    return f"grid {model['resolution']}; {options}; {schedule.format(**model)}{decay}"


def _brief(value: Any) -> Any:
    return f"[{value[0]}] × {len(value)}" if isinstance(value, list) and len(set(value)) == 1 else value


def relative_width(row: Figures, standard: list[Figures]) -> str:
    return figure(row["mean_width"] / standard[0]["mean_width"]) if standard and row["mean_width"] else ""


def _minutes(results: Results, names: Iterable[str]) -> str:
    return f"{sum(results.models[name]['cpu_seconds'] for name in names) / 60:.1f}"


def _machine(measured: Figures) -> tuple[Any, ...]:
    return tuple(measured["hardware"][key] for key in ("processor", "device", "threads", "torch"))


def _machines(results: Results) -> dict[tuple[Any, ...], str]:
    """A letter for each that trained a model or timed a row."""
    machines = dict.fromkeys(map(_machine, [*results.models.values(), *results.rows("timings")]))
    return {machine: chr(ord("A") + index) for index, machine in enumerate(machines)}


def _where(results: Results, measured: Figures) -> str:
    """Follows a time, which compares only with others of the same machine."""
    letters = _machines(results)
    return f" on {letters[_machine(measured)]}" if len(letters) > 1 else ""


def _cost(results: Results, row: Figures) -> str:
    return _minutes(results, row["models"]) + _where(results, results.model(row))


def _coverage(row: Figures) -> str:
    return f"{100 * row['coverage']:.1f} ± {100 * row['coverage_sd'] / row['splits'] ** 0.5:.1f}"


def errors(results: Results) -> Lines:
    yield "scenario", "setting", "training error", "test error", "CPU minutes"
    for row in results.rows("errors"):
        model = results.model(row)
        test = f"**{percent(row['error'])}** ± {100 * row['error_se']:.2g}"
        yield row["scenario"], setting(model), percent(model["loss"]), test, _cost(results, row)


def variety(results: Results) -> Lines:
    yield "scenario", "setting", "random fields", "three numbers"
    for row in results.rows("variety", control=False):
        for control in results.rows("variety", scenario=row["scenario"], control=True):
            both = percent(row["error"]), percent(control["error"])
            yield row["scenario"], setting(results.model(row)), *both


def coverage(results: Results) -> Lines:
    yield (
        "scenario",
        "method",
        "splits",
        "coverage, %",
        "one split's sd",
        "interior, %",
        "width",
        "over `standard`",
    )
    for row in results.rows("coverage"):
        standard = results.rows("coverage", scenario=row["scenario"], method="standard")
        shares = (f"{100 * row[name]:.1f}" for name in ("coverage_sd", "interior_coverage"))
        widths = figure(row["mean_width"]), relative_width(row, standard)
        yield row["scenario"], row["method"], row["splits"], _coverage(row), *shares, *widths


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
        return f"{relative_width(row, standard)} (CV {row['width_cv']:.2f})"

    return _by_method(results, cell)


def method_models(results: Results) -> Lines:
    yield "scenario", "setting", "error", "of the dropout mean", "of the ensemble", "of the CQR median"
    for row in results.rows("methods", method="standard"):
        others = [
            "".join(
                percent(r["error"]) for r in results.rows("methods", scenario=row["scenario"], method=name)
            )
            for name in ("normalized, dropout", "normalized, ensemble", "cqr")
        ]
        yield row["scenario"], setting(results.model(row)), percent(row["error"]), *others


def coordinates(results: Results) -> Lines:
    yield "scenario", "setting", "with", "without", "ratio"
    for row in results.rows("coordinates", coordinates=True):
        for blind in results.rows("coordinates", scenario=row["scenario"], coordinates=False):
            both = percent(row["error"]), percent(blind["error"])
            yield row["scenario"], setting(results.model(row)), *both, figure(blind["error"] / row["error"])


def ablations(results: Results) -> Lines:
    yield "change", "parameters", "training error", "test error", "CPU minutes"
    for row in results.rows("ablations"):
        model = results.model(row)
        change = f"none: {setting(model)}" if row["change"] == "none" else f"{row['change']} {row['value']}"
        both = percent(model["loss"]), percent(row["error"])
        yield change, f"{row['parameters']:,}", *both, _cost(results, row)


def baselines(results: Results) -> Lines:
    yield "model", "setting", "parameters", "training error", "test error", "over FNO", "CPU minutes + search"
    fno = results.rows("baselines", architecture="FNO")
    for row in results.rows("baselines"):
        model, ratio = results.model(row), figure(row["error"] / fno[0]["error"]) if fno else ""
        minutes = f"{_minutes(results, row['models'][:1])} + {_minutes(results, row['models'][1:])}"
        measured = percent(model["loss"]), percent(row["error"]), ratio, minutes + _where(results, model)
        yield row["architecture"], setting(model), f"{row['parameters']:,}", *measured


def burgers(results: Results) -> Lines:
    yield "scenario", "median error of fields made by FFT", "share of them wrong by over 100%"
    for row in results.rows("burgers"):
        yield row["scenario"], figure(row["median_error"]), f"{row['share_wrong']:.0%}"


def timings(results: Results) -> Lines:
    yield (
        "scenario",
        "surrogate: error",
        "ms",
        "multigrid: cycles",
        "error",
        "ms",
        "generator: ms",
        "fields to break even",
    )
    for row in results.rows("timings"):
        seconds = [row.get(f"{name}_seconds") for name in ("surrogate", "multigrid", "generator")]
        ours, multigrid, generator = (figure(value and 1e3 * value) for value in seconds)
        model, saved = results.model(row), min(filter(None, seconds[1:])) - row["surrogate_seconds"]
        cost = (
            model["cpu_seconds"] / model["hardware"]["threads"]
            + model["training_fields"] * row["generator_seconds"]
        )
        even = figure(float(f"{cost / saved:.2g}")) if saved > 0 else "never"
        solver = row.get("cycles", ""), percent(row.get("multigrid_error")), multigrid
        yield row["scenario"], percent(row["error"]), ours + _where(results, row), *solver, generator, even


def hardware(results: Results) -> Lines:
    yield "preset", "machine", "processor", "device", "threads", "torch", "models", "CPU minutes of training"
    for machine, letter in _machines(results).items():
        names = [name for name, model in results.models.items() if _machine(model) == machine]
        yield results.preset, letter, *machine, len(names), _minutes(results, names)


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
