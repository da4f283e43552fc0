"""The uncertainty methods that are compared, and the cached outputs that each one starts from."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import picp_fast as pf
from bench.paper.folder import Folder
from bench.paper.jobs import Job

ALPHA = 0.1


class Outputs(NamedTuple):
    """Of the held-out samples."""

    jobs: list[Job]
    prediction: Tensor
    width: Tensor | None = None  # of the band prediction ± z σ


def single(folder: Folder, job: Job, passes: int) -> Outputs:
    return Outputs([job], folder.predictions(job))


def quantiles(folder: Folder, job: Job, passes: int) -> Outputs:
    return single(folder, replace(job, quantiles=(0.05, 0.5, 0.95)), passes)


def dropout(folder: Folder, job: Job, passes: int) -> Outputs:
    """Centred on the mean of the passes: with its dropout off, the model's error is well above theirs."""
    job = job.changed(dropout=0.1)
    sampled = folder.outputs(job, f"dropout-{passes}", lambda model: _gaussian(pf.MCDropout(model, passes)))
    return Outputs([job], *sampled.unbind(1))


def ensemble(folder: Folder, job: Job, passes: int) -> Outputs:
    jobs = [replace(job, seed=job.seed + member) for member in range(3)]
    others = [folder.model(other) for other in jobs[1:]]
    sampled = folder.outputs(job, "ensemble", lambda model: _gaussian(pf.Ensemble([model, *others])))
    return Outputs(jobs, *sampled.unbind(1))


def _gaussian(sampler: pf.Ensemble | pf.MCDropout) -> Callable[[Tensor], Tensor]:
    def center_and_width(x: Tensor) -> Tensor:
        band = sampler.predict(x, ALPHA)
        return torch.stack([band.center, band.width], 1)

    return center_and_width


def sigma(x: Tensor, prediction: Tensor) -> Tensor:
    """The σ of `dropout` or `ensemble`, up to a factor. The last channels of x carry it."""
    return x[:, -prediction.shape[1] :]


class Method:
    """`options` go to `pf.ConformalPredictor`. Without `calibrated`, the band is the source's mean ± z σ."""

    def __init__(
        self, source: Callable[[Folder, Job, int], Outputs] = single, calibrated: bool = True, **options: Any
    ) -> None:
        self.source, self.calibrated, self.options = source, calibrated, options

    def __repr__(self) -> str:
        return f"Method({self.source.__name__}, {self.calibrated}, {self.options})"


METHODS = {
    "standard": Method(method="standard"),
    "normalized, dropout": Method(dropout, method=pf.Normalized(sigma)),
    "normalized, ensemble": Method(ensemble, method=pf.Normalized(sigma)),
    "picp, λ = 1": Method(method="picp", lam=1.0),
    "picp-normalized, λ = 1": Method(dropout, method=pf.PICPNormalized(1.0, sigma)),
    "cqr": Method(quantiles, method="cqr"),
    "MC dropout, uncalibrated": Method(dropout, calibrated=False),
    "ensemble, uncalibrated": Method(ensemble, calibrated=False),
    "picp, λ tuned": Method(method="picp"),
    "multigrid": Method(method="multigrid"),
    "auto": Method(method="auto"),
    "auto, corrected": Method(method="auto", correct=True),
}
