"""The whole job on a built-in scenario: generate, train, calibrate, evaluate and draw."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from picp_fast._utils.files import for_json, write_atomically
from picp_fast._utils.progress import progress_bar
from picp_fast._utils.seeding import seeded
from picp_fast.conformal import ConformalPredictor, Diagnostics
from picp_fast.conformal.engine.ranks import exact_alphas
from picp_fast.nn import FNO
from picp_fast.scenarios import Scenario
from picp_fast.scenarios.scenario import Samples
from picp_fast.training import Surrogate, relative_l2, train
from picp_fast.training.surrogate import normalized

METRICS_VERSION = 1
METHODS: dict[str, dict[str, Any]] = {
    **{name: {"method": name} for name in ("standard", "picp", "multigrid", "auto")},
    "auto-corrected": {"correct": True},
}
REPORTED = ("coverage", "coverage_error", "interior_coverage", "mean_width", "width_cv", "interval_score")
PLOTTED_ALPHAS = (0.2, 0.3, 0.5)  # beside the run's own


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's."""

    modes: int = 12
    width: int = 32
    epochs: int = 200
    batch_size: int = 20
    learning_rate: float = 1e-3
    training_fields: int = 1000
    calibration_fields: int = 200
    test_fields: int = 300
    resolution: int | None = None
    alpha: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        # Now, and not after the training.
        if exact_alphas(self.alpha)[0] * (self.calibration_fields + 1) < 1:
            raise ValueError(
                f"alpha={self.alpha} gives infinite bands with {self.calibration_fields} calibration "
                f"samples: expected at least 1/{self.calibration_fields + 1}"
            )


PRESETS = {
    "quick": Settings(epochs=15, learning_rate=5e-3),
    "paper": Settings(),
}
# By the grid's dimensions. A line is cheap, and the paper's model has 28 million parameters in 3D.
_QUICK_CHANGES: dict[int, dict[str, Any]] = {
    1: {"epochs": 100},
    3: {"resolution": 16, "modes": 5, "width": 20},
}


def preset(name: str, scenario: Scenario) -> Settings:
    changes = _QUICK_CHANGES.get(scenario.dimensions, {}) if name == "quick" else {}
    return replace(PRESETS[name], **changes)


def run(
    scenario: Scenario, settings: Settings, out: Path, device: torch.device, cache: Path | None = None
) -> dict[str, Any]:
    """Fill the folder `out`, resuming from the checkpoint there, and give the content of metrics.json."""
    out.mkdir(parents=True, exist_ok=True)
    training, calibration, test = generate_splits(scenario, settings, cache)
    surrogate = train_surrogate(scenario, settings, training, out / "checkpoint.safetensors", device)
    surrogate.save(out / "model.safetensors")

    # The model runs once, for all the methods.
    (x_old, y_old), (x, y) = ((samples.to(device) for samples in part) for part in (calibration, test))
    with torch.no_grad():
        old, new = (torch.cat([*map(surrogate, part.split(settings.batch_size))]) for part in (x_old, x))
    errors = relative_l2(new, y)
    alphas = [settings.alpha, *(alpha for alpha in PLOTTED_ALPHAS if alpha > settings.alpha)]
    predictors, results = {}, {}
    for name, options in METHODS.items():
        alpha = alphas if name == "auto" else settings.alpha
        predictors[name] = ConformalPredictor(surrogate, scenario.physics, alpha, **options)
        predictors[name].calibrate(x_old, y_old, prediction=old)
        results[name] = predictors[name].diagnose(x, y, prediction=new)
    metrics = {
        "version": METRICS_VERSION,
        "scenario": scenario.name,
        "settings": asdict(settings) | {"resolution": y.shape[-1]},
        "relative_l2": errors.mean().item(),
        "methods": {name: _reported(result) for name, result in results.items()},
    }
    write_atomically(out / "metrics.json", json.dumps(metrics, indent=2, allow_nan=False).encode() + b"\n")
    predictors["auto"].save(out / "calibration.safetensors")
    write_atomically(out / "summary.txt", f"{results['auto']}\n".encode())
    write_atomically(out / "bands.png", _draw(scenario, settings, predictors["auto"], x, y, errors))
    write_atomically(out / "diagnostics.png", _draw_diagnostics(scenario, results["auto"]))
    return metrics


def generate_splits(scenario: Scenario, settings: Settings, cache: Path | None) -> list[Samples]:
    """Training, calibration and test samples. The last two do not depend on the size of the first."""
    counts = [settings.test_fields, settings.calibration_fields, settings.training_fields]
    with progress_bar("generating", sum(counts)) as update:
        x, y = scenario.generate(
            sum(counts),
            resolution=settings.resolution,
            seed=settings.seed,
            cache=cache,
            on_field=lambda: update(advance=1),
        )
    return list(zip(x.split(counts), y.split(counts), strict=True))[::-1]


def train_surrogate(
    scenario: Scenario, settings: Settings, data: Samples, checkpoint: Path, device: torch.device
) -> Surrogate:
    x, y = data
    with seeded(settings.seed):
        model = FNO(x.shape[1], y.shape[1], modes=(settings.modes,) * (x.ndim - 2), width=settings.width)
    return train(
        normalized(model, scenario.log_inputs),
        x,
        y,
        epochs=settings.epochs,
        batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        seed=settings.seed,
        device=device,
        checkpoint=checkpoint,
    )


def _reported(result: Diagnostics) -> dict[str, float | None]:
    values = {name: getattr(result.metrics, name) for name in REPORTED}
    values["relative_width"] = result.relative_width
    return for_json(values)


def _draw(
    scenario: Scenario,
    settings: Settings,
    predictor: ConformalPredictor,
    x: Tensor,
    y: Tensor,
    errors: Tensor,
) -> bytes:
    from picp_fast import plots

    error, index = errors.median(0)
    x, y = x[index, None], y[index, None]
    band = predictor.predict(x)
    figure = plots.plot_band(
        band,
        y,
        x=x,
        residual=scenario.physics(x, band.prediction),
        title=f"{scenario.name}: the test sample with the median error, {error:.2%}.\n"
        f"The auto band (α = {settings.alpha:g}) covers {band.covers(y).float().mean():.1%} of it.",
        input_names=scenario.input_names,
        output_names=scenario.output_names,
        log_inputs=scenario.log_inputs,
        extent=scenario.physics.extent,
    )
    return plots.png(figure)


def _draw_diagnostics(scenario: Scenario, diagnostics: Diagnostics) -> bytes:
    from picp_fast import plots

    return plots.png(plots.diagnostics_figure(diagnostics, title=f"{scenario.name}: the auto band"))
