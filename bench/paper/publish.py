"""Makes a run's results the project's own: python -m bench.paper.publish RESULTS_JSON"""

import re
from pathlib import Path

import typer

from bench.paper.experiments import EXPERIMENTS
from bench.paper.measurements import Figures
from bench.paper.presets import PRESETS
from bench.paper.report import ALL_TABLES, draw
from bench.paper.results import Results, model_names
from bench.paper.tables import markdown
from picp_fast._utils.files import write_atomically

PAGE = Path(__file__).parents[2] / "docs" / "explanation" / "paper.md"
PUBLISHED = Path(__file__).with_name("results.json")
_BLOCK = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str, results: Results) -> str:
    """The page, with each table between `<!-- table: NAME -->` and `<!-- end -->` made anew."""
    return _BLOCK.sub(
        lambda block: f"{block[1]}\n{markdown(ALL_TABLES[block[2]](results))}\n{block[3]}", page
    )


def completed(run: Results, earlier: Results) -> Results:
    """A run's rows, and the earlier rows of the same preset whose models it has not trained anew."""
    if run.preset != earlier.preset:
        return run

    def latest(name: str, labels: Figures) -> list[Figures]:
        kept = [row for row in earlier.rows(name, **labels) if run.models.keys().isdisjoint(row["models"])]
        return run.rows(name, **labels) or kept

    experiments = {
        name: [found for row in experiment(PRESETS[run.preset]) for found in latest(name, row.labels)]
        for name, experiment in EXPERIMENTS.items()
    }
    models = earlier.models | run.models
    return Results(run.preset, experiments, {name: models[name] for name in model_names(experiments)})


def publish(source: Path) -> None:
    """Copy the results into the project, and renew the tables and figures of docs/explanation/paper.md."""
    results = completed(Results.load(source), Results.load(PUBLISHED))
    write_atomically(PAGE, filled(PAGE.read_text(encoding="utf-8"), results).encode())
    draw(results, PAGE.parents[1] / "figures")
    results.save(PUBLISHED)


if __name__ == "__main__":
    typer.run(publish)
