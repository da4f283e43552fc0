"""Draws the speed page's figure from saved results: `python -m bench.figure RESULTS.json FIGURE.png`."""

import json
import statistics
from pathlib import Path

import typer
from matplotlib.figure import Figure

from picp_fast._utils.files import replacing

WORKS = {
    "matrix peer, layer forward": "over the matrix peer: layer, forward",
    "matrix peer, model inference": "FNO, inference",
    "matrix peer, model training step": "FNO, training step",
    "layer forward": "over the libraries: layer, forward",
    "layer forward and backward": "layer, forward and backward",
    "model inference": "FNO, inference",
    "model training step": "FNO, training step",
    "accelerate neuraloperator, inference": "accelerated neuraloperator, inference",
    "accelerate neuraloperator, training step": "accelerated neuraloperator, training step",
}


def main(results: Path, out: Path) -> None:
    """A bar for each work's geometric mean, and a dot for each of its shapes."""
    saved = json.loads(results.read_bytes())
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for row, work in enumerate(WORKS):
        ratios = [case["peer_seconds"] / case["seconds"] for case in saved["cases"] if case["work"] == work]
        mean = statistics.geometric_mean(ratios)
        axes.barh(row, mean - 1, left=1, height=0.7, color="#9ecae1")
        axes.scatter(ratios, [row] * len(ratios), s=12, color="#08519c", zorder=2)
        axes.text(1.04, row, f"{mean:.1f}x", va="center", fontweight="bold")
    ticks = [1, 2, 5, 10, 20, 50]
    axes.set(xscale="log", xlim=(1, None), xlabel="speed-up over the fastest peer; a dot for each shape")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(WORKS)), list(WORKS.values()))
    axes.set_title(saved["hardware"], fontsize="medium", parse_math=False)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with replacing(out) as temporary:
        figure.savefig(temporary, dpi=110, format=out.suffix[1:])


if __name__ == "__main__":
    typer.run(main)
