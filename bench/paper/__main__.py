"""python -m bench.paper PRESET"""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from bench.paper import PRESETS, run, write_report
from bench.paper.runner import result_path, titled_rows

app = typer.Typer(add_completion=False)


@app.command()
def main(
    preset: Annotated[
        Literal["smoke", "two-cores", "full"], typer.Argument(help="How much to compute.")
    ] = "two-cores",
    out: Annotated[Path, typer.Option(help="The run's folder. Presets and workers may share one.")] = Path(
        "runs/paper"
    ),
    only: Annotated[str, typer.Option("-k", help="Measure only the rows whose title this regex finds.")] = "",
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    again: Annotated[
        bool, typer.Option("--again", help="Measure finished rows anew. Models are kept.")
    ] = False,
    listing: Annotated[
        bool, typer.Option("--list", help="Only list the rows, and which are finished.")
    ] = False,
) -> None:
    """Run the paper's experiments, and write results.json and report.md. The same command resumes."""
    try:
        if listing:
            for title, row in titled_rows(PRESETS[preset], only).items():
                print("done" if result_path(out, row).exists() else "todo", title)
            return
        results = run(PRESETS[preset], out, only, device=device, again=again, log=typer.echo)
        print(write_report(results, out / preset))
    except (ValueError, OSError, FloatingPointError, re.error) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error


if __name__ == "__main__":
    app()
