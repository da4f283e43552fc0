"""The figures of one row of a table. Each function takes the folder first, and names its models."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median_low, stdev
from typing import Any

import torch
from torch import Tensor

import picp_fast as pf
from bench.paper.folder import Folder
from bench.paper.jobs import Job
from bench.paper.methods import ALPHA, Method
from picp_fast.scenarios import SCENARIOS
from picp_fast.training import relative_l2

type Figures = dict[str, Any]

_METRICS = "coverage", "interior_coverage", "mean_width", "width_cv", "interval_score"
_TRIAL_SHARE = 10  # a learning rate is tried for a tenth of the epochs
_TIE = 1.01  # trials whose errors are within this factor say nothing about their rates


def error(folder: Folder, job: Job) -> Figures:
    errors = _errors(folder, job)[: job.test_fields]
    return {
        "models": [job.name],
        "error": errors.mean().item(),
        "error_se": errors.std().item() / math.sqrt(len(errors)),
        "parameters": sum(p.numel() for p in folder.model(job).parameters()),
    }


def searched_error(folder: Folder, job: Job, learning_rates: Sequence[float]) -> Figures:
    """The error with the learning rate whose short trial does best on the calibration samples."""
    trials, scores = [], []
    for rate in learning_rates:
        trial = replace(job, learning_rate=rate, epochs=math.ceil(job.epochs / _TRIAL_SHARE))
        try:
            scores.append(_errors(folder, trial)[job.test_fields :].mean().item())
        except FloatingPointError:  # it diverged, so this rate is too high
            continue
        trials.append(trial)
    if not trials:
        raise FloatingPointError(f"{job.name} diverged at each of the learning rates {learning_rates}")
    by_rate = {trial.learning_rate: score for trial, score in zip(trials, scores, strict=True)}
    figures = error(folder, replace(job, learning_rate=best_rate(by_rate)))
    return figures | {"models": figures["models"] + [t.name for t in trials], "trials": list(by_rate.items())}


def best_rate(errors: Mapping[float, float]) -> float:
    """The middle one of those that tie: trials that end on one plateau would choose an extreme by chance."""
    return median_low(rate for rate, error in errors.items() if error <= _TIE * min(errors.values()))


@torch.no_grad()
def seamless_error(folder: Folder, job: Job) -> Figures:
    """Darcy's error once a ramp has removed the jump of log k between the boundaries that an FFT joins."""
    logarithm = folder.held_out(job)[0][: job.test_fields].log()
    ramp = torch.linspace(-0.5, 0.5, job.resolution, device=folder.device)[:, None]
    x = (logarithm - ramp * (logarithm[:, :, -1:] - logarithm[:, :, :1])).exp()
    prediction = torch.cat([*map(folder.model(job), x.split(job.batch_size))])
    physics = SCENARIOS[job.scenario].physics
    assert isinstance(physics, pf.Diffusion)
    return {"models": [job.name], "error": relative_l2(prediction, physics.solve(x)).mean().item()}


def residual(folder: Folder, job: Job) -> Figures:
    """How large the residual is, and how well it and the error estimate follow the error."""
    physics, fields = SCENARIOS[job.scenario].physics, (*folder.held_out(job), folder.predictions(job))
    x, y, prediction = (values[job.test_fields :] for values in fields)
    predictor = pf.ConformalPredictor(None, physics, ALPHA, "standard").calibrate(x, y, prediction=prediction)
    x, y, prediction = (values[: job.test_fields] for values in fields)
    found = predictor.diagnose(x, y, prediction=prediction).residual
    assert found is not None
    sizes = torch.cat([physics(*pair).abs() for pair in zip(x.split(20), prediction.split(20), strict=True)])
    return {
        "models": [job.name],
        "rho": found.rho,
        "estimate_rho": found.estimate_rho,
        "mean_residual": sizes.mean().item(),
        "residual_sd": sizes.std().item(),
    }


def bands(folder: Folder, job: Job, method: Method, splits: int, passes: int) -> Figures:
    """Means over random splits into calibration and test samples. All methods get the same splits."""
    jobs, prediction, width = method.source(folder, job, passes)
    x, y = folder.held_out(job)
    if width is not None:
        x = torch.cat([x, width], 1)
    generator, results = torch.Generator().manual_seed(job.data_seed), []
    for _ in range(splits):
        new, old = torch.randperm(len(y), generator=generator).split(
            [job.test_fields, job.calibration_fields]
        )
        if method.calibrated:
            predictor = pf.ConformalPredictor(None, SCENARIOS[job.scenario].physics, ALPHA, **method.options)
            predictor.calibrate(x[old], y[old], prediction=prediction[old])
            metrics = predictor.evaluate(x[new], y[new], prediction=prediction[new])
            results.append({name: getattr(metrics, name) for name in _METRICS})
        elif width is not None:
            results.append(_uncalibrated(prediction[new], width[new], y[new]))
        else:
            raise ValueError(f"{method} has no σ, so it must be calibrated")
    center = prediction.chunk(3, 1)[1] if jobs[0].quantiles else prediction
    return {name: fmean(result[name] for result in results) for name in results[0]} | {
        "coverage_sd": stdev(result["coverage"] for result in results),
        "splits": splits,
        "calibrated": method.calibrated,
        "error": relative_l2(center, y)[: job.test_fields].mean().item(),
        "models": [job.name for job in jobs],
    }


def _uncalibrated(center: Tensor, width: Tensor, truth: Tensor) -> dict[str, float]:
    miss = ((truth - center).abs() - width / 2).clamp_min(0)
    return {
        "coverage": (miss == 0).float().mean().item(),
        "mean_width": width.mean().item(),
        "width_cv": (width.std() / width.mean()).item(),
        "interval_score": (width + 2 / ALPHA * miss).mean().item(),
    }


def _errors(folder: Folder, job: Job) -> Tensor:
    return relative_l2(folder.predictions(job), folder.held_out(job)[1])
