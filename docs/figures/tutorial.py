"""Runs the tutorial, and renews its pictures, its printed lines and the README's picture.

python docs/figures/tutorial.py
"""

import io
import re
import shutil
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from PIL import Image

from picp_fast.plots.curves import BLUE, RED

PAGE = Path(__file__).parents[1] / "tutorial.md"
_EXAMPLE = re.compile(r"(```python\n(.*?)```\n)(\n```text\n.*?```\n)?", re.DOTALL)


def errors_figure(names):
    errors = (names["model"](names["x_cal"]) - names["y_cal"]).detach().abs().flatten().numpy()
    q = names["plain"].calibration.q.item()
    figure = Figure(figsize=(7, 2.4), layout="constrained")
    axes, edges = figure.subplots(), np.linspace(0, 2.5 * q, 51)
    axes.hist([errors[errors <= q]], edges, color=BLUE, alpha=0.5, label="90% of the errors")
    axes.hist([errors[errors > q]], edges, color=RED, label="10%")
    axes.axvline(q, color="black", label=f"q = {q:.3f}")
    axes.set(xlabel="|truth - prediction| at each point of each calibration sample", yticks=[])
    axes.legend(frameon=False)
    return figure


def band_figure(names):
    band, truth = names["predictor"].predict(names["x_test"][:1]), names["y_test"][0, 0]
    prediction, lower, upper = (part[0, 0] for part in (band.prediction, band.lower, band.upper))
    figure, positions = Figure(figsize=(10, 2.4), layout="constrained"), np.linspace(0, 1, 64)
    origins = {"A prediction and its band": 0, "Less the prediction: the band follows the error": prediction}
    for axes, (title, origin) in zip(figure.subplots(1, 2), origins.items(), strict=True):
        axes.fill_between(positions, lower - origin, upper - origin, color=BLUE, alpha=0.3, label="90% band")
        axes.plot(positions, prediction - origin, color=BLUE, linewidth=1, label="prediction")
        axes.plot(positions, truth - origin, color="black", linewidth=1, label="truth")
        axes.set(title=title, xlim=(0, 1), xticks=[])
    figure.axes[0].legend(frameon=False)
    return figure


@rc_context({"savefig.dpi": 80})
def run():
    """Writes the pictures to the current folder, and gives the page with what its examples print now."""
    names = {}

    def with_output(example):
        with redirect_stdout(io.StringIO()) as printed:
            exec(example[2], names)
        return example[1] + (f"\n```text\n{printed.getvalue()}```\n" if printed.getvalue() else "")

    page = _EXAMPLE.sub(with_output, PAGE.read_text("utf-8"))
    errors_figure(names).savefig("tutorial-errors.png")
    band_figure(names).savefig("band.png")
    return page


if __name__ == "__main__":
    with TemporaryDirectory() as folder, chdir(folder):
        PAGE.write_text(run(), "utf-8")
        for picture in Path().glob("*.png"):
            Image.open(picture).convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE).save(picture)
            shutil.copy(picture, PAGE.parent / "figures")
