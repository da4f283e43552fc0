"""What is known about a batch of predictions without their truth. Every scale is made from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from picp_fast._utils.checks import refuse_non_finite, refuse_samples
from picp_fast.conformal.arithmetic import absolute, field_mean, output_like, per_channel
from picp_fast.conformal.masks import checked_mask

Physics = Callable[[Tensor, Tensor], Tensor]
"""(x, u) -> residual. It may also have `estimate_error(x, u)`, `prescribed(x, u)` and `score(...)`."""

Sigma = Callable[[Tensor, Tensor], Tensor]
"""(x, prediction) -> the expected size of the error, up to a factor."""

Solve = Callable[[Tensor, Tensor], Tensor]
"""(x, residual) -> about A⁻¹ residual, which estimates truth - prediction."""

_SIGMA_FLOOR = 1e-3  # of its mean over the field


@dataclass(frozen=True)
class Sources:
    physics: Physics | None = None
    sigma: Sigma | None = None
    solve: Solve | None = None
    cycles: int | None = None

    @property
    def estimates_error(self) -> bool:
        return self.physics is not None and (
            self.solve is not None or hasattr(self.physics, "estimate_error")
        )


@dataclass
class Evidence:
    """Each part is computed when it is first read. All are (fields, channels or 1, *grid)."""

    x: Tensor
    prediction: Tensor
    indices: Sequence[int]  # the fields' places in the user's data, for error messages
    sources: Sources
    spread: Tensor | None = None  # a σ that came with the prediction
    quantiles: tuple[Tensor, Tensor] | None = None  # the lower and the upper one, from a quantile model

    @property
    def has_sigma(self) -> bool:
        return not (self.sources.sigma is None and self.spread is None and self.quantiles is None)

    @cached_property
    def residual(self) -> Tensor:
        if self.sources.physics is None:
            raise ValueError("a residual needs physics=, a callable (x, u) -> residual")
        return self._checked(self.sources.physics(self.x, self.prediction), "physics", "residual")

    @cached_property
    def estimate(self) -> Tensor:
        """ê, about truth - prediction."""
        physics, solve, cycles = self.sources.physics, self.sources.solve, self.sources.cycles
        if solve is not None:
            return self._checked(solve(self.x, self.residual), "solve", "error estimate")
        if physics is None or not hasattr(physics, "estimate_error"):
            raise ValueError("an error estimate needs a built-in equation as physics=, or a `solve`")
        estimate = physics.estimate_error(self.x, self.prediction, *([] if cycles is None else [cycles]))
        return self._checked(estimate, "estimate_error", "error estimate")

    @cached_property
    def estimate_size(self) -> Tensor:
        return absolute(self.estimate)

    @cached_property
    def mean_estimate(self) -> Tensor:
        return field_mean(self.estimate_size)

    @cached_property
    def sigma(self) -> Tensor:
        """σ, with a positive floor that depends on this field alone."""
        if self.sources.sigma is not None:
            sigma: object = self.sources.sigma(self.x, self.prediction)
        elif self.quantiles is not None:
            sigma = (self.quantiles[1] - self.quantiles[0]).abs_()
        elif (sigma := self.spread) is None:
            raise ValueError("σ needs a model that is a pf.Ensemble or a pf.MCDropout, or a `sigma`")
        sigma = self._shaped(sigma, "sigma")
        if not sigma.numel():
            return sigma
        least = torch.finfo(sigma.dtype).tiny ** 0.5  # so that scores stay finite where a whole σ is zero
        floors, lowest = (_SIGMA_FLOOR * field_mean(sigma)).clamp_min_(least), float(sigma.min())
        if float(floors.max()) <= lowest < math.inf:  # a NaN or an infinity fails it
            return sigma
        refuse_non_finite(sigma, self.indices, "σ")
        if lowest < 0:
            refuse_samples(sigma < 0, self.indices, "has a negative σ")
        return torch.maximum(sigma, floors, out=output_like(sigma))

    @property
    def prescribed(self) -> Tensor | None:
        """(*grid): the points whose value a boundary condition gives, if the physics names any."""
        physics = self.sources.physics
        if physics is None or not hasattr(physics, "prescribed"):
            return None
        points = checked_mask(physics.prescribed(self.x, self.prediction), (1, *self.prediction.shape[2:]))[0]
        return points if points.any() else None

    def _checked(self, values: object, source: str, name: str) -> Tensor:
        return refuse_non_finite(self._shaped(values, source), self.indices, name)

    def _shaped(self, values: object, source: str) -> Tensor:
        fields, _, *grid = shape = self.prediction.shape
        if not isinstance(values, Tensor) or values.shape not in (shape, (fields, 1, *grid)):
            found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(
                f"{source} must return a tensor of the prediction's shape {tuple(shape)}, "
                f"or that with one channel, got {found}"
            )
        return values.to(self.prediction)


class Observed(NamedTuple):
    evidence: Evidence
    truth: Tensor  # equal to the prediction outside the mask
    mask: Tensor | None


def centered(values: Tensor, evidence: Evidence, beta: Sequence[float] | None) -> Tensor:
    """values + β ê."""
    if beta is None:
        return values
    return torch.addcmul(values, evidence.estimate, per_channel(beta, values), out=output_like(values))
