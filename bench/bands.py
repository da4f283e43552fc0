"""The width and the cost of bands, for models that `picp run` trained: python -m bench.bands RUN_FOLDER..."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor

import picp_fast as pf
from bench.timing import race
from picp_fast.physics.steady import Steady
from picp_fast.scenarios import SCENARIOS

SOLVER_CYCLES = 3
BANDS = {
    "standard": {"method": "standard"},
    "picp": {"method": "picp"},
    "multigrid": {"method": "multigrid"},
    "auto": {},
    "corrected": {"correct": True},
}


def solver_alone(physics: Steady, channels: int, x: Tensor) -> Tensor:
    """No model: multigrid cycles from zero."""
    return physics.estimate_error(x, x.new_zeros(len(x), channels, *x.shape[2:]), SOLVER_CYCLES)


@torch.no_grad()
def report(folder: Path, device: torch.device, resolution: int | None, batch_size: int, times: bool) -> None:
    run = json.loads((folder / "metrics.json").read_text())
    scenario, settings = SCENARIOS[run["scenario"]], run["settings"]
    model = pf.Surrogate.load(folder / "model.safetensors").to(device)
    # The run's own test and calibration fields, which come before those that it trained on.
    counts = [settings["test_fields"], settings["calibration_fields"]]
    x, y = scenario.generate(
        sum(counts), resolution=resolution or settings["resolution"], seed=settings["seed"]
    )
    test, calibration = zip(x.to(device).split(counts), y.to(device).split(counts), strict=True)

    predictors = {name: pf.ConformalPredictor(model, scenario.physics, **o) for name, o in BANDS.items()}
    if isinstance(scenario.physics, Steady):
        solver = partial(solver_alone, scenario.physics, y.shape[1])
        predictors["solver alone"] = pf.ConformalPredictor(solver, scenario.physics, method="standard")
    results = {name: p.calibrate(*calibration).diagnose(*test) for name, p in predictors.items()}

    batch, costs = test[0][:batch_size], {}
    if times:
        runs = {name: lambda p=p: p.predict(batch).upper for name, p in predictors.items()}
        costs = race({"model": partial(model, batch)} | runs, device)
    print(f"\n{scenario.name} {tuple(y.shape[1:])}, relative L2 error {run['relative_l2']:.2%}")
    print(
        f"  {'':<14}{'coverage':>9}{'width':>8}{'at equal coverage':>19}"
        + "  ms, and over the model's" * times
    )
    for name, result in results.items():
        width = result.metrics.mean_width / results["standard"].metrics.mean_width
        equal = "" if name == "solver alone" else f"{result.relative_width:.3f}"
        cost = f"{costs[name] * 1e3:10.2f}{costs[name] / costs['model']:8.2f}x" if times else ""
        print(f"  {name:<14}{result.metrics.coverage:9.1%}{width:8.3f}{equal:>19}{cost}", flush=True)


def main(
    folders: list[Path],
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    resolution: Annotated[
        int | None, typer.Option(help="Another grid than the model was trained on.")
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Of the timed call.")] = 32,
    times: Annotated[bool, typer.Option(help="Time `predict` beside the model.")] = True,
) -> None:
    """Print each band's coverage, its mean width over the standard band's, and its time."""
    for folder in folders:
        report(folder, torch.device(device), resolution, batch_size, times)


if __name__ == "__main__":
    typer.run(main)
