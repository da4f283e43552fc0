"""The width and the cost of bands on the scenarios: python -m bench.bands FOLDER [SCENARIO...]

Each scenario's `quick` surrogate is trained once and kept in the folder with its samples, so a run resumes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from safetensors.torch import load_file, save
from torch import Tensor

import picp_fast as pf
from bench.timing import race
from picp_fast._utils.files import write_atomically
from picp_fast.scenarios import SCENARIOS, experiment

SOLVER_CYCLES = 3
DARCY_FILES = "darcy-files"
BANDS = {
    "picp": {"method": "picp"},
    "multigrid": {"method": "multigrid"},
    "auto": {},
    "corrected": {"correct": True},
}
QUANTITIES = {"peak": lambda x, u: u.abs().flatten(2).amax(2), "mean": lambda x, u: u.flatten(2).mean(2)}


def rewritten(old: str, new: str) -> Callable[[Any], Any]:
    return lambda physics: replace(
        physics, formulas={n: f.replace(old, new) for n, f in physics.formulas.items()}
    )


def scaled(name: str, factor: float) -> Callable[[Any], Any]:
    return lambda physics: replace(
        physics, parameters=physics.parameters | {name: factor * physics.parameters[name]}
    )


MISTAKES: dict[str, dict[str, Callable[[Any], Any]]] = {
    "reaction-diffusion": {
        "Dv times 10": scaled("Dv", 10),
        "Dv negative": scaled("Dv", -10),
        "+ u**3, which blows up": rewritten("- u**3", "+ 5 * u**3"),
        "periodic": partial(replace, boundary=pf.Periodic()),
    },
    "shallow-water": {
        "g times 9.81": scaled("g", 9.81),
        "g negative": scaled("g", -1),
        "x and y swapped": lambda p: rewritten("d_dz", "d_dy")(
            rewritten("d_dy", "d_dx")(rewritten("d_dx", "d_dz")(p))
        ),
    },
    "kuramoto-sivashinsky": {
        "twice the length": partial(replace, extent=64.0),
        "Burgers' formula": partial(replace, formulas="0.1 * laplace(u) - u * d_dx(u)"),
    },
    "radiation": {"source negative": rewritten("+ source", "- source"), "u for u**4": rewritten("u**4", "u")},
    "burgers-smooth": {"time step times 10": partial(replace, time_step=1.0)},
    "vorticity": {"no forcing": partial(replace, forcing=0.0)},
}


@dataclass(frozen=True)
class CoarseSolver:
    """The equation's own solution on the stored grid, as the estimate of a model that predicts zero."""

    physics: Any

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        return u

    def estimate_error(self, x: Tensor, u: Tensor) -> Tensor:
        if isinstance(self.physics, pf.Burgers | pf.Vorticity):
            return self.physics.further_estimates(x, u)[0]
        return self.physics.estimate_error(x, u, 1 if getattr(self, "variables", None) else SOLVER_CYCLES)

    def __getattr__(self, name: str) -> Any:
        if name not in ("variables", "periodic", "prescribed"):
            raise AttributeError(name)
        return getattr(self.physics, name)


def prepared(name: str, folder: Path, files: Path | None) -> tuple[Any, pf.Surrogate, dict[str, Tensor]]:
    """The equation, the surrogate, and 200 calibration samples ("x_old", "y_old") beside the test samples."""
    model, samples = (folder / name / f"{part}.safetensors" for part in ("model", "samples"))
    if not samples.exists():
        model.parent.mkdir(parents=True, exist_ok=True)
        if name == DARCY_FILES:  # as in examples/darcy_files.py
            data = torch.load(files / "darcy_train_16.pt", weights_only=True)
            torch.manual_seed(0)
            parts = torch.randperm(1000).tensor_split([600, 800])
            training, old, new = ((data["x"][part, None], data["y"][part, None]) for part in parts)
            surrogate = pf.train(pf.FNO(1, 1, modes=(6, 6)), *training, epochs=40, learning_rate=5e-3)
        else:
            scenario, checkpoint = SCENARIOS[name], model.with_stem("checkpoint")
            settings = experiment.preset("quick", scenario)
            training, old, new = experiment.generate_splits(scenario, settings, None)
            surrogate = experiment.train_surrogate(
                scenario, settings, training, checkpoint, torch.device("cpu")
            )
        surrogate.save(model)
        kept = zip(("x_old", "y_old", "x", "y"), (*old, *new), strict=True)
        write_atomically(samples, save({key: values.contiguous().clone() for key, values in kept}))
    on_files = pf.Diffusion(pf.Channel(0, scale=17, offset=1), 50.0, layout="node-open")
    return (
        on_files if name == DARCY_FILES else SCENARIOS[name].physics,
        pf.Surrogate.load(model),
        load_file(samples),
    )


def judged(band: pf.Band, y: Tensor, errors: Tensor, interior: Tensor) -> str:
    """The mean width over that of a constant band around the model that covers as much, and the coverage."""
    widths, covered, errors = (
        values[..., interior].transpose(0, 1).flatten(1)
        for values in (band.upper - band.lower, band.covers(y), errors)
    )
    constant = torch.stack(
        [e.kthvalue(max(int(c.sum()), 1)).values for e, c in zip(errors, covered, strict=True)]
    )
    return f"{(widths.mean(1) / (2 * constant)).mean():8.3f}{covered.float().mean():10.1%}"


def report(
    name: str, physics: Any, model: pf.Surrogate, data: dict[str, Tensor], batch_size: int, mistakes: bool
) -> None:
    x_old, y_old, x, y = (data[key] for key in ("x_old", "y_old", "x", "y"))
    with torch.no_grad():
        old, new = (torch.cat([*map(model, part.split(20))]) for part in (x_old, x))
    interior = (
        ~physics.prescribed(x, y) if hasattr(physics, "prescribed") else torch.ones_like(y[0, 0]).bool()
    )

    def zeros(x: Tensor) -> Tensor:
        return y.new_zeros(len(x), *y.shape[1:])

    predictors = {"no physics": pf.ConformalPredictor(model)}
    if mistakes:
        for mistake, change in MISTAKES.get(name, {}).items():
            predictors[mistake] = pf.ConformalPredictor(model, change(physics))
            predictors[f"{mistake}, corrected"] = pf.ConformalPredictor(model, change(physics), correct=True)
    else:
        predictors |= {
            band: pf.ConformalPredictor(model, physics, **options) for band, options in BANDS.items()
        }
        predictors["solver alone"] = pf.ConformalPredictor(zeros, CoarseSolver(physics), correct=True)
    rows = {}
    for band, predictor in predictors.items():
        given = (None, None) if band == "solver alone" else (old, new)
        predictor.calibrate(x_old, y_old, prediction=given[0])
        rows[band] = judged(predictor.predict(x, prediction=given[1]), y, (y - new).abs(), interior)

    runs = {band: lambda p=p: p.predict(x[:batch_size]).upper for band, p in predictors.items()}
    with torch.no_grad():
        times = race({"model": partial(model, x[:batch_size])} | runs, x.device) if batch_size else {}
    took = f", {times['model'] * 1e3:.2f} ms for {batch_size}" if times else ""
    print(f"\n{name} {tuple(y.shape[1:])}: the model's error is {(y - new).norm() / y.norm():.2%}{took}")
    print(f"  {'':<36}{'width':>8}{'coverage':>10}" + "  time over the model's" * bool(times))
    for band, row in rows.items():
        print(f"  {band:<36}{row}" + (f"{times[band] / times['model']:8.2f}x" if times else ""), flush=True)


def report_quantities(name: str, physics: Any, model: pf.Surrogate, data: dict[str, Tensor]) -> None:
    """Bands on one number of each channel. The widths are over that of the band without physics."""
    x_old, y_old, x, y = (data[key] for key in ("x_old", "y_old", "x", "y"))
    with torch.no_grad():
        old, new = (torch.cat([*map(model, part.split(20))]) for part in (x_old, x))
    print(f"\n{name}: width and coverage without physics, with it, and corrected")
    for label, quantity in QUANTITIES.items():
        bands = [
            pf.ConformalPredictor(model, equation, quantity=quantity, correct=correct)
            .calibrate(x_old, y_old, prediction=old)
            .predict(x, prediction=new)
            for equation, correct in [(None, False), (physics, False), (physics, True)]
        ]
        widths, truth = [(band.upper - band.lower).mean(0) for band in bands], quantity(x, y)
        cells = [
            f"{(width / widths[0]).mean():8.3f}{band.covers(truth).float().mean():7.1%}"
            for band, width in zip(bands, widths, strict=True)
        ]
        print(f"  {label:<8}{''.join(cells)}", flush=True)


def main(
    folder: Path,
    names: Annotated[list[str] | None, typer.Argument(help="Scenarios. By default all.")] = None,
    darcy_files: Annotated[Path | None, typer.Option(help="The folder of darcy_train_16.pt.")] = None,
    mistakes: Annotated[bool, typer.Option(help="Try wrong formulas and constants.")] = False,
    quantities: Annotated[bool, typer.Option(help="Bands on the peak and the mean.")] = False,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    batch_size: Annotated[int, typer.Option(help="Of the timed call. 0 times nothing.")] = 32,
) -> None:
    """Print each band's width over a constant band's at equal coverage, its coverage, and its time."""
    for name in [*(names or (MISTAKES if mistakes else SCENARIOS)), *[DARCY_FILES] * bool(darcy_files)]:
        physics, model, data = prepared(name, folder, darcy_files)
        model, data = model.to(device), {key: values.to(device) for key, values in data.items()}
        if quantities:
            report_quantities(name, physics, model, data)
        else:
            report(name, physics, model, data, batch_size, mistakes)


if __name__ == "__main__":
    typer.run(main)
