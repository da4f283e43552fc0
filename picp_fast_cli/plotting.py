"""`picp plot`."""

import re
from pathlib import Path
from types import SimpleNamespace

import typer

from picp_fast._utils.files import replacing, writing
from picp_fast.io.writers import read_band
from picp_fast.plots import plot_band

SUFFIXES = ".png", ".pdf", ".svg"


def plot(bands: Path, out: Path, sample: int | None, channels: list[int] | None, plane: str | None) -> None:
    """Draw one sample of a bands file."""
    if out.suffix.lower() not in SUFFIXES:
        raise ValueError(f"expected --out to end in {', '.join(SUFFIXES)}, got {out}")
    found = re.fullmatch(r"([xyz])\s*=\s*(-?\d+)", plane or "")
    if plane is not None and not found:
        raise ValueError(f"expected --slice to be an axis and an index, such as z=10, got {plane!r}")
    stored = read_band(bands, sample)
    if "upper" not in stored:
        raise ValueError(f"{bands} holds no bands: run picp predict with --calibration")
    # The points are the centres of cells, which reach half a spacing further at each end.
    extent = [
        abs(line[-1] - line[0]) * len(line) / max(len(line) - 1, 1) or 1.0 for line in stored["coordinates"]
    ]
    figure = plot_band(
        SimpleNamespace(**stored),
        channel=channels or None,
        slice=(found[1], int(found[2])) if found else None,
        points=stored.get("points"),
        extent=tuple(map(float, extent)) or 1.0,
        title=f"sample {stored['index']}",
    )
    with writing(out), replacing(out) as partial:
        figure.savefig(partial)
    typer.echo(f"Figure: {out}")
