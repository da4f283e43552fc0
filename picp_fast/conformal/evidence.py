"""What is known about a batch of predictions. Every scale is made from it."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils.checks import is_recorded, refuse_non_finite, refuse_samples
from picp_fast._utils.inputs import as_tensor
from picp_fast._utils.masks import checked_mask
from picp_fast.conformal.engine.arithmetic import absolute, grid_mean, output_like, per_channel
from picp_fast.conformal.engine.batch import Batch, Inputs
from picp_fast.conformal.engine.masks import filled, refuse_empty_masks
from picp_fast.ops import deferred
from picp_fast.ops.dispatch import shape_of
from picp_fast.physics import Physics

Sigma = Callable[[Tensor, Tensor], Tensor]
"""(x, prediction) -> the expected size of the error, up to a factor."""

Solve = Callable[..., Tensor]
"""(x, residual) -> about truth - prediction. If it has a parameter `prediction`, it gets that too."""

_SIGMA_FLOOR = 1e-3  # of its mean over the sample


@dataclass(frozen=True)
class Sources:
    """What evidence is computed with."""

    physics: Physics | None = None
    sigma: Sigma | None = None
    solve: Solve | None = None
    cycles: int | None = None
    quantity: Callable[[Inputs, Tensor], Tensor] | None = None
    side: str = "both"
    filter: Callable[["Evidence"], Tensor] | None = None  # which makes ê of the raw estimate and the rest
    beta: tuple[float, ...] | None = None  # the centre is prediction + β ê

    @property
    def estimates_error(self) -> bool:
        return self.physics is not None and (
            self.solve is not None or hasattr(self.physics, "estimate_error")
        )

    @cached_property
    def solve_sees_prediction(self) -> bool:
        with suppress(TypeError, ValueError):  # a function written in C has no signature
            return "prediction" in inspect.signature(getattr(self.solve, "forward", self.solve)).parameters  # type: ignore[arg-type]
        return False


@dataclass
class Evidence:
    """A batch of predictions, and what follows from them: what a method's scale is a function of.

    `residual`, `estimate`, `sigma` and `center` are computed when they are first read, and are
    (samples, channels or 1, *grid). `truth`, `mask` and `error` are there only for samples whose y is known,
    so a scale cannot use them.
    """

    x: Inputs
    indices: Sequence[int]  # the samples' places in the user's data
    sources: Sources
    prediction: Tensor
    spread: Tensor | None = None  # a σ that came with the prediction
    low: Tensor | None = None  # the lower and the upper quantile, from a model that predicts them
    high: Tensor | None = None
    truth: Tensor | None = None  # equal to the prediction outside the mask
    mask: Tensor | None = None
    weights: Tensor | None = None  # of the points, such as their areas
    ids: np.ndarray | None = None  # of samples with a truth, among those of all processes

    @property
    def field(self) -> "Evidence":
        """The evidence of the whole solution, even if this is about quantities derived from it."""
        return self

    @property
    def has_sigma(self) -> bool:
        return not (self.sources.sigma is None and self.spread is None and self.low is None)

    @property
    def has_estimate(self) -> bool:
        return self.sources.estimates_error or self.sources.filter is not None

    @cached_property
    @deferred.at_once()
    def residual(self) -> Tensor:
        """R: by how much the prediction violates the equation."""
        if self.sources.physics is None:
            raise ValueError("a residual needs physics=, a callable (x, u) -> residual")
        return self._checked(self.sources.physics(self.x, self.prediction), "physics", "residual")

    @cached_property
    def estimate(self) -> Tensor:
        """The error estimate ê: about truth - prediction."""
        return self.raw_estimate if self.sources.filter is None else self.sources.filter(self)

    @cached_property
    @deferred.at_once()
    def raw_estimate(self) -> Tensor:
        """The equation's own error estimate, or that of `solve`, before any fitted filter."""
        physics, solve, cycles = self.sources.physics, self.sources.solve, self.sources.cycles
        if solve is not None:
            more = {"prediction": self.prediction} if self.sources.solve_sees_prediction else {}
            return self._checked(solve(self.x, self.residual, **more), "solve", "error estimate")
        if physics is None or not hasattr(physics, "estimate_error"):
            raise ValueError("an error estimate needs a built-in equation as physics=, or a `solve`")
        estimate = physics.estimate_error(self.x, self.prediction, *([] if cycles is None else [cycles]))
        return self._checked(estimate, "estimate_error", "error estimate")

    @cached_property
    def estimate_size(self) -> Tensor:
        return absolute(self.estimate)

    @cached_property
    def mean_estimate(self) -> Tensor:
        return grid_mean(self.estimate_size)

    @cached_property
    def sigma(self) -> Tensor:
        """σ, with a positive floor that depends on this sample alone."""
        if self.sources.sigma is not None:
            sigma: object = self.sources.sigma(self.x, self.prediction)
        elif self.low is not None and self.high is not None:
            sigma = (self.high - self.low).abs_()
        elif (sigma := self.spread) is None:
            raise ValueError("σ needs a model that is a pf.Ensemble or a pf.MCDropout, or a `sigma`")
        sigma = self._shaped(sigma, "sigma")
        least = torch.finfo(sigma.dtype).tiny ** 0.5  # so that scores stay finite where a whole σ is zero
        floors = (_SIGMA_FLOOR * grid_mean(sigma)).clamp_min_(least)
        if is_recorded(sigma) or not sigma.numel():
            return torch.maximum(sigma, floors)
        lowest = float(sigma.min())
        if float(floors.max()) <= lowest < math.inf:  # a NaN or an infinity fails it
            return sigma
        refuse_non_finite(sigma, self.indices, "σ")
        if lowest < 0:
            refuse_samples(sigma < 0, self.indices, "has a negative σ")
        return torch.maximum(sigma, floors, out=output_like(sigma))

    @cached_property
    def center(self) -> Tensor:
        """The middle of the band: the prediction, moved by the estimate if `correct=True`."""
        return self.corrected(self.prediction)

    @cached_property
    def error(self) -> Tensor:
        """truth - center, and zero outside the mask."""
        assert self.truth is not None, "the error of a new sample is not known"
        return filled((self.truth - self.center).to(self.center.dtype), self.mask, 0)

    @property
    def prescribed(self) -> Tensor | None:
        """(*grid): the points whose value a boundary condition gives, if the physics names any."""
        physics = self.sources.physics
        if physics is None or not hasattr(physics, "prescribed"):
            return None
        points = checked_mask(physics.prescribed(self.x, self.prediction), (1, *self.prediction.shape[2:]))[0]
        return points if points.any() else None

    def corrected(self, values: Tensor) -> Tensor:
        if (beta := self.sources.beta) is None:
            return values
        return torch.addcmul(values, self.estimate, per_channel(beta, values), out=output_like(values))

    def _checked(self, values: object, source: str, name: str) -> Tensor:
        return refuse_non_finite(self._shaped(values, source), self.indices, name)

    def _shaped(self, values: object, source: str) -> Tensor:
        values = as_tensor(values)
        samples, _, *grid = shape = shape_of(self.prediction)
        if not isinstance(values, Tensor) or shape_of(values) not in (shape, (samples, 1, *grid)):
            found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(
                f"{source} must return a tensor of the prediction's shape {tuple(shape)}, "
                f"or that with one channel, got {found}"
            )
        return values.to(self.prediction)


def beyond(error: Tensor, side: str) -> Tensor:
    """How far the truth lies towards a bound of the band."""
    return error.abs() if side == "both" else (error if side == "upper" else -error).clamp_min(0)


def checked_truth(batch: Batch, prediction: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """y, the mask and the point weights, on the prediction's device. Outside the mask, y may be NaN."""
    if prediction.shape != batch.y.shape:
        raise ValueError(
            f"y must have the prediction's shape {tuple(prediction.shape)}, got {tuple(batch.y.shape)}"
        )
    truth = batch.y.detach().to(prediction.device, torch.promote_types(batch.y.dtype, prediction.dtype))
    mask, weights = None if batch.mask is None else batch.mask.to(prediction.device), None
    if batch.point_weights is not None:
        weights = batch.point_weights.detach().to(prediction)
        if not (weights.min() > 0 and weights.max() < math.inf):
            problem = "has a point weight that is negative, infinite or NaN"
            refuse_samples(~(weights.isfinite() & (weights >= 0)), batch.indices, problem)
            mask = (weights > 0).expand_as(truth) if mask is None else mask & (weights > 0)
    if mask is not None:
        refuse_empty_masks(mask := mask.contiguous(), batch.indices)
        truth = filled(truth, mask, prediction)
    return refuse_non_finite(truth, batch.indices, "y"), mask, weights
