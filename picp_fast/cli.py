"""The `picp` command."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from picp_fast import experiment, ops
from picp_fast.scenarios import SCENARIOS

app = typer.Typer(
    help="Train Fourier Neural Operators, and calibrate error bands for them.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.command()
def run(
    scenario: Annotated[str, typer.Argument(help=f"The problem: {', '.join(SCENARIOS)}.")],
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for the results.")],
    preset: Annotated[
        Literal["quick", "paper"],
        typer.Option(help="quick takes about a minute on two cores; paper trains for 200 epochs."),
    ] = "quick",
    seed: Annotated[int, typer.Option(min=0, help="Decides the data, the weights and the shuffling.")] = 0,
    device: Annotated[
        str, typer.Option(help="cpu, cuda or cuda:N; auto takes a GPU if there is one.")
    ] = "auto",
    alpha: Annotated[float, typer.Option(help="The share of points that a band may miss.")] = 0.1,
    epochs: Annotated[int | None, typer.Option(min=1, help="Replaces the preset's.")] = None,
    training_fields: Annotated[int | None, typer.Option(min=1, help="Replaces the preset's.")] = None,
    resolution: Annotated[
        int | None, typer.Option(min=4, help="Points per axis; replaces the preset's.")
    ] = None,
    cache: Annotated[
        Path,
        typer.Option(envvar="PICP_CACHE", file_okay=False, help="The folder that keeps generated fields."),
    ] = Path("~/.cache/picp_fast"),
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Neither read nor write that folder.")] = False,
) -> None:
    """Generate data, train an FNO and calibrate its error bands.

    Prints error, coverage and width on test fields, and writes metrics.json, a summary, two figures, the
    model, its calibration and a checkpoint. The same command resumes a run that was stopped.

    Example: picp run darcy --out runs/darcy
    """
    with _one_line_errors():
        if scenario not in SCENARIOS:
            raise ValueError(f"unknown scenario {scenario!r}: expected one of {', '.join(SCENARIOS)}")
        given: dict[str, Any] = {
            "epochs": epochs,
            "training_fields": training_fields,
            "resolution": resolution,
        }
        given = {name: value for name, value in given.items() if value is not None}
        problem = SCENARIOS[scenario]
        settings = replace(experiment.preset(preset, problem), seed=seed, alpha=alpha, **given)
        _print_metrics(experiment.run(problem, settings, out, _device(device), None if no_cache else cache))
        typer.echo(f"Figures: {out / 'bands.png'}, {out / 'diagnostics.png'}")
        typer.echo(f"Summary: {out / 'summary.txt'}\nMetrics: {out / 'metrics.json'}")


@app.command()
def info() -> None:
    """Print versions, backends, instruction set, threads and GPUs."""

    def show(name: str, value: object) -> None:
        typer.echo(f"{name:<17}{value}")

    with _one_line_errors():
        show("picp_fast", _version("picp_fast"))
        show("python", platform.python_version())
        show("torch", torch.__version__)
        show("triton", _version("triton"))
        for index, name in enumerate(_gpus()):
            show("gpu", f"{name} ({torch.cuda.get_device_name(index)})")
        if not _gpus():
            show("gpu", "none")
        show("threads", torch.get_num_threads())
        backends = [ops.dispatch.choose(torch.empty(0, device=name)) for name in ["cpu", *_gpus()[:1]]]
        show("backend", ", ".join(map("{} for {} tensors".format, backends, ["CPU", "CUDA"])))
        available = ", ".join(ops.instruction_sets())
        show("instruction set", f"{ops.native.current_instruction_set()} (available: {available})")


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, RuntimeError, ImportError, FloatingPointError, MemoryError) as error:
        typer.echo(f"Error: {' '.join(str(error).splitlines()) or type(error).__name__}", err=True)
        raise typer.Exit(1) from error


def _gpus() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def _device(name: str) -> torch.device:
    available = ["cpu", *(["cuda", *_gpus()] if _gpus() else [])]
    if name != "auto" and name not in available:
        raise ValueError(f"device {name!r} is not available: this machine has {', '.join(available)}")
    return torch.device(name if name != "auto" else "cuda" if _gpus() else "cpu")


def _version(package: str) -> str:
    return next((found.version for found in metadata.distributions(name=package)), "not installed")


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
        f"{settings['test_fields']} test fields. Target coverage: {100 * (1 - settings['alpha']):g}%."
    )
    Console(markup=False).print(table)


if __name__ == "__main__":
    app()
