"""A run's report: its results, with all their tables and figures."""

import io
from pathlib import Path

from matplotlib import rc_context

from bench.paper.claims import claims
from bench.paper.figures import FIGURES
from bench.paper.results import Results
from bench.paper.tables import TABLES, markdown
from picp_fast._utils.files import write_atomically

ALL_TABLES = {"claims": claims} | TABLES


def write_report(results: Results, folder: Path | str) -> Path:
    """Fill the folder with results.json, the figures and report.md, whose path is returned."""
    folder = Path(folder)
    results.save(folder / "results.json")
    parts = [f"## {name.capitalize()}\n\n{markdown(table(results))}" for name, table in ALL_TABLES.items()]
    parts += [f"![{path.stem}]({path.name})\n" for path in draw(results, folder)]
    write_atomically(folder / "report.md", "\n".join([f"# Preset {results.preset}\n", *parts]).encode())
    return folder / "report.md"


@rc_context({"text.parse_math": False})
def draw(results: Results, folder: Path) -> list[Path]:
    """Each figure names the results that it shows, since its pixels change with matplotlib's version."""
    paths = []
    for name in filter(results.rows, FIGURES):
        try:
            figure = FIGURES[name](results)
        except IndexError:  # the row that the others are compared with has not been measured
            continue
        figure.savefig(image := io.BytesIO(), format="png", dpi=90, metadata={"Source": results.digest})
        paths.append(folder / f"paper-{name}.png")
        write_atomically(paths[-1], image.getvalue())
    return paths
