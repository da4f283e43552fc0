"""`picp run`: the whole job on a built-in scenario."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from picp_fast.scenarios import SCENARIOS, experiment
from picp_fast_cli.machine import choose_device


def run(name: str, out: Path, preset: str, device: str, cache: Path | None, **changes: Any) -> None:
    """Run a scenario, with `changes` to its preset, and print the results."""
    if name not in SCENARIOS:
        raise ValueError(f"unknown scenario {name!r}: expected one of {', '.join(SCENARIOS)}")
    changes = {key: value for key, value in changes.items() if value is not None}
    settings = replace(experiment.preset(preset, SCENARIOS[name]), **changes)
    _print_metrics(experiment.run(SCENARIOS[name], settings, out, choose_device(device), cache))
    typer.echo(f"Figures: {out / 'bands.png'}, {out / 'diagnostics.png'}")
    typer.echo(f"Summary: {out / 'summary.txt'}\nMetrics: {out / 'metrics.json'}")


def _print_metrics(metrics: dict[str, Any]) -> None:
    settings = metrics["settings"]
    table = Table("method", "coverage", "mean width", "width CV", "interval score", box=box.SIMPLE_HEAD)
    for name, values in metrics["methods"].items():
        table.add_row(
            name,
            f"{values['coverage']:.1%} ± {values['coverage_error']:.1%}",
            f"{values['mean_width']:#.3g}",
            f"{values['width_cv']:.2f}",
            f"{values['interval_score']:#.3g}",
        )
    typer.echo(
        f"\n{metrics['scenario']}: relative L2 error {metrics['relative_l2']:.2%} on "
        f"{settings['test_fields']} test samples. Target coverage: {100 * (1 - settings['alpha']):g}%."
    )
    Console(markup=False).print(table)
