"""The shape of a band. A band is centre ± q · scale, and a method chooses the scale."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from picp_fast.conformal.checks import refuse_fields
from picp_fast.conformal.guarantees import Guarantee
from picp_fast.conformal.ranks import Rational

Physics = Callable[[Tensor, Tensor], Tensor]
"""(x, u) -> residual. It may have `score(x, prediction, truth, weight)`, the PI-CP score in one pass."""

Scale = Callable[[Tensor, Tensor], Tensor]
"""(x, prediction) -> a positive tensor that broadcasts to the prediction, each field's on its own."""


@dataclass(frozen=True)
class Tuning:
    """Fields that the quantile never sees. Whatever a method fits, it fits on these."""

    x: Tensor
    prediction: Tensor
    truth: Tensor
    indices: Sequence[int]  # the fields' places in the user's data, for error messages
    alpha: Rational
    guarantee: Guarantee

    def widths(self, scale: Tensor) -> Tensor:
        """Each channel's mean width, if the band had this scale and were calibrated on these fields."""
        scores = (self.truth - self.prediction).abs_() / scale
        alpha = max(self.alpha, Rational(1, len(scores) + 1))  # an infinite q would rank nothing
        quantiles = [self.guarantee.quantile(channel, [alpha], None)[0, 0] for channel in scores.split(1, 1)]
        means = scale.expand_as(scores).mean(0)
        return torch.stack([2 * (q * mean).mean() for q, mean in zip(quantiles, means, strict=True)])


@runtime_checkable
class Method(Protocol):
    @property
    def tunes(self) -> bool:
        """Whether fields should be set apart for `fit`."""

    def fit(self, physics: Physics | None, tuning: Tuning | None) -> Scale:
        """The scale. `tuning` is None if no fields were given or could be spared."""


@dataclass(frozen=True)
class UnitScale:
    def __call__(self, x: Tensor, prediction: Tensor) -> Tensor:
        return prediction.new_ones(())


@dataclass(frozen=True)
class ResidualScale:
    """1 + λ |R|, on the raw residual, with one λ for all channels or one for each."""

    physics: Physics
    lam: tuple[float, ...]

    def __call__(self, x: Tensor, prediction: Tensor) -> Tensor:
        lam = prediction.new_tensor(self.lam).view(-1, *[1] * (prediction.ndim - 2))
        return (_residual_size(self.physics, x, prediction) * lam).add_(1)

    def fused_score(self, x: Tensor, prediction: Tensor, truth: Tensor) -> Tensor | None:
        """The score, if the physics can give it without storing the residual."""
        score = getattr(self.physics, "score", None)
        if score is None or len(self.lam) > 1 or truth.dtype != prediction.dtype:
            return None
        return score(x, prediction, truth, self.lam[0])


@dataclass(frozen=True)
class Standard:
    """The same width everywhere."""

    tunes = False

    def fit(self, physics: Physics | None, tuning: Tuning | None) -> Scale:
        return UnitScale()


@dataclass(frozen=True)
class PICP:
    """Wider where the prediction violates the equation: the scale is 1 + λ |R|.

    A given `lam` multiplies the raw residual, as in the paper. Otherwise each channel gets the λ that
    makes its band narrowest on the tuning fields, which may be 0.
    """

    lam: float | None = None

    def __post_init__(self) -> None:
        if self.lam is not None and not 0 <= self.lam < math.inf:
            raise ValueError(f"lam must be finite and not negative, or None to tune it, got {self.lam!r}")

    @property
    def tunes(self) -> bool:
        return self.lam is None

    def fit(self, physics: Physics | None, tuning: Tuning | None) -> Scale:
        assert physics is not None, "checked by as_method"
        if self.lam is not None:
            lam: tuple[float, ...] = (float(self.lam),)
        elif tuning is not None:
            lam = _narrowest_lam(_residual_size(physics, tuning.x, tuning.prediction), tuning)
        else:
            lam = (0.0,)
            warnings.warn(
                "too few fields to tune lam, so the band is the standard one: at least max(50, 5 / alpha) "
                "must remain after a quarter is set apart. Pass more fields, `tuning=` or `lam=`.",
                stacklevel=3,
            )
        return ResidualScale(physics, lam) if any(lam) else UnitScale()


def _narrowest_lam(residual: Tensor, tuning: Tuning) -> tuple[float, ...]:
    refuse_fields(~residual.isfinite(), tuning.indices, "has a NaN or an infinity in its residual")
    residual = residual.expand_as(tuning.prediction)
    # λ has the units of 1/R, so the candidates are multiples of 1 / mean |R|.
    size = residual.mean([0, *range(2, residual.ndim)], keepdim=True)
    factors = [0.0, *(2.0**power for power in range(-6, 9))]
    candidates = torch.stack([(factor / size).nan_to_num(0.0, posinf=0.0) for factor in factors])
    widths = torch.stack([tuning.widths((residual * lam).add_(1)) for lam in candidates])
    return tuple(candidates.flatten(1).gather(0, widths.argmin(0, keepdim=True))[0].tolist())


def _residual_size(physics: Physics, x: Tensor, prediction: Tensor) -> Tensor:
    residual = physics(x, prediction)
    fields, _, *grid = prediction.shape
    if not isinstance(residual, Tensor) or residual.shape not in (prediction.shape, (fields, 1, *grid)):
        found = tuple(residual.shape) if isinstance(residual, Tensor) else type(residual).__name__
        raise ValueError(
            f"physics must return a tensor of the prediction's shape {tuple(prediction.shape)}, "
            f"or that with one channel, got {found}"
        )
    return residual.abs().to(prediction.dtype)


def as_method(method: str | Method, physics: Physics | None, lam: float | None) -> Method:
    if method == "standard" or (method == "auto" and physics is None and lam is None):
        return Standard()
    if method in ("picp", "auto"):
        method = PICP(lam)  # tuning tries λ = 0, the standard band, so it finds the narrower of the two
    elif isinstance(method, type) or not isinstance(method, Method):
        raise ValueError(
            f"unknown method {method!r}: expected 'auto', 'standard', 'picp', "
            "or an object with `tunes` and `fit`"
        )
    elif lam is not None:
        raise ValueError("lam goes with method='picp': a method object carries its own options")
    if isinstance(method, PICP) and physics is None:
        raise ValueError("the 'picp' method and lam need physics=, a callable (x, u) -> residual")
    return method
