"""Bands for rollouts that are not like the calibration's: python examples/vorticity_shift.py RUN_FOLDER"""

import json
import sys
from collections import deque
from pathlib import Path

import torch

import picp_fast as pf
from picp_fast.scenarios import SCENARIOS

folder = Path(sys.argv[1])  # from `picp run vorticity --out RUN_FOLDER`
settings = json.loads((folder / "metrics.json").read_text())["settings"]
model = pf.Surrogate.load(folder / "model.safetensors")
x, y = SCENARIOS["vorticity"].generate(700, resolution=settings["resolution"], seed=settings["seed"] + 1)
(x_old, x), (y_old, y) = x.split([300, 400]), y.split([300, 400])

# The eight snapshots are channels, so each step has its own q.
plain = pf.ConformalPredictor(model, method="standard").calibrate(x_old, y_old)
metrics = plain.evaluate(x, y)
print(f"no shift: coverage {metrics.coverage:.1%}")
print("  by step:", *(f"{value:.1%}" for value in metrics.field_coverage.mean(0)))
print("  width by step:", *(f"{value:.4f}" for value in metrics.field_width.mean(0)))


def strength(x):
    return x.flatten(1).std(1)


def ratio(x):
    """Stronger flows have become more likely, by this known factor."""
    return strength(x) ** 4


torch.manual_seed(0)
shifted = torch.multinomial(ratio(x), len(x), replacement=True)
weighted = pf.WeightedPredictor(model, method="standard", ratio=ratio).calibrate(x_old, y_old)
known = {
    "plain": plain.evaluate(x[shifted], y[shifted]),
    "weighted": weighted.evaluate(x[shifted], y[shifted]),
}
for name, metrics in known.items():
    print(f"known shift, {name}: coverage {metrics.coverage:.1%}, mean width {metrics.mean_width:.4f}")

# An unknown drift: the stronger half of the flows, in rising order. Each truth comes five forecasts late.
stream = strength(x).argsort()[len(x) // 2 :]
adaptive = pf.AdaptivePredictor(model, method="standard", rate=0.05).calibrate(x_old, y_old)
waiting, coverages, widths = deque(), [], []
for index in stream.split(1):
    band = adaptive.predict(x[index])
    coverages.append(band.covers(y[index]).float().mean())
    widths.append(band.width.mean())
    waiting.append((band, y[index]))
    if len(waiting) > 5:
        adaptive.update(*waiting.popleft())
metrics = plain.evaluate(x[stream], y[stream])
coverage = sum(coverages) / len(stream)
widths = torch.stack(widths)
print(f"drift, plain: coverage {metrics.coverage:.1%}, mean width {metrics.mean_width:.4f}")
print(f"drift, adaptive: coverage {coverage:.1%}, median width {widths.median():.4f}")
print(f"  {widths.isinf().sum()} of its {len(stream)} bands were infinite")
