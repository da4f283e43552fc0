"""The paper's experiments. Each lists the rows of its table, and computes nothing."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from bench.paper import measurements, solvers
from bench.paper.jobs import Job
from bench.paper.measurements import Figures
from bench.paper.methods import METHODS, Method
from bench.paper.presets import Preset
from bench.paper.scenarios import CONTROLS
from picp_fast._utils.hashes import without_addresses

HEADLINE_METHODS = "standard", "auto", "auto, corrected"
LAMBDAS = 0.0, 0.001, 0.01, 0.1, 0.5, 1.0, 2.0, 5.0


class Row:
    """`measure(folder, *arguments)` gives its figures, and `labels` place them in the table."""

    def __init__(self, labels: dict[str, Any], measure: Callable[..., Figures], *arguments: Any) -> None:
        self.labels, self.measure, self.arguments = labels, measure, arguments

    @property
    def key(self) -> str:
        """Rows that measure the same share a key, and so a result."""
        described = repr([a.name if isinstance(a, Job) else a for a in self.arguments])
        digest = hashlib.sha256(without_addresses(described).encode()).hexdigest()
        return f"{self.measure.__name__}-{digest[:12]}"


def errors(preset: Preset) -> Iterator[Row]:
    for scenario in preset.scenarios:
        job = preset.main_job(scenario)
        yield Row({"scenario": scenario}, measurements.error, job)
        for name, changes in preset.variants.items() if scenario == "darcy" else ():
            yield Row({"scenario": f"darcy, {name}"}, measurements.error, job.changed(**changes))


def variety(preset: Preset) -> Iterator[Row]:
    for scenario, control in CONTROLS.items():
        job = preset.short_job(scenario)
        for is_control, variant in (False, job), (True, replace(job, scenario=control.name)):
            yield Row({"scenario": scenario, "control": is_control}, measurements.error, variant)


def coverage(preset: Preset) -> Iterator[Row]:
    for scenario in preset.scenarios:
        for name in HEADLINE_METHODS:
            yield _bands(
                {"scenario": scenario, "method": name}, preset, preset.main_job(scenario), METHODS[name]
            )


def residuals(preset: Preset) -> Iterator[Row]:
    for scenario in preset.scenarios:
        yield Row({"scenario": scenario}, measurements.residual, preset.main_job(scenario))


def lambdas(preset: Preset) -> Iterator[Row]:
    for lam in LAMBDAS:
        yield _bands({"lam": lam}, preset, preset.main_job("darcy"), Method(method="picp", lam=lam))


def methods(preset: Preset) -> Iterator[Row]:
    for scenario in preset.compared:
        for name, method in METHODS.items():
            yield _bands({"scenario": scenario, "method": name}, preset, preset.short_job(scenario), method)


def coordinates(preset: Preset) -> Iterator[Row]:
    cases = [(scenario, scenario, measurements.error) for scenario in preset.without_coordinates]
    for label, scenario, measure in *cases, ("darcy, seam removed", "darcy", measurements.seamless_error):
        job = preset.short_job(scenario)
        for given, variant in (True, job), (False, job.changed(coordinates=False)):
            yield Row({"scenario": label, "coordinates": given}, measure, variant)


def ablations(preset: Preset) -> Iterator[Row]:
    job = preset.study_job()
    yield Row({"change": "none", "value": None}, measurements.error, job)
    for name, values in preset.ablations.items():
        for value in values:
            yield Row({"change": name, "value": value}, measurements.error, job.changed(**{name: value}))


def baselines(preset: Preset) -> Iterator[Row]:
    job, rates = preset.study_job(), tuple(preset.learning_rates)
    for name, changes in {"FNO": {}, **preset.baselines}.items():
        yield Row({"architecture": name}, measurements.searched_error, replace(job, **changes), rates)


def burgers(preset: Preset) -> Iterator[Row]:
    for scenario in "burgers-smooth", "burgers-shock":
        yield Row({"scenario": scenario}, solvers.cole_hopf_by_fft, preset.main_job(scenario))


def timings(preset: Preset) -> Iterator[Row]:
    for scenario in preset.scenarios:
        yield Row({"scenario": scenario}, solvers.beside_solver, preset.main_job(scenario))


def _bands(labels: dict[str, Any], preset: Preset, job: Job, method: Method) -> Row:
    return Row(labels, measurements.bands, job, method, preset.splits_of(job.scenario), preset.dropout_passes)


EXPERIMENTS: dict[str, Callable[[Preset], Iterator[Row]]] = {
    experiment.__name__: experiment
    for experiment in (
        errors,
        variety,
        coverage,
        residuals,
        lambdas,
        methods,
        coordinates,
        ablations,
        baselines,
        burgers,
        timings,
    )
}
