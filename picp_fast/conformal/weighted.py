"""Weighted conformal prediction (Tibshirani et al., 2019), for a known shift in the inputs' distribution."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from picp_fast.conformal.calibration import Region, Scores, regions, widest
from picp_fast.conformal.checks import refuse_fields
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.guarantees import Fraction, Guarantee, Marginal, Pointwise, Simultaneous
from picp_fast.conformal.predictor import ConformalPredictor, Model
from picp_fast.conformal.streaming.table import Columns
from picp_fast.conformal.streaming.tally import Tally, kept_of

# A sum of weights that should equal its goal may fall short of it by rounding.
_ROUNDING = 1 - 1e-12


class _Distribution(NamedTuple):
    """A region's weighted scores, with one row for each q."""

    values: Tensor  # (*rows, scores + 1), ascending, and the last is infinite
    cumulative: Tensor  # (*rows, scores)

    def quantile(self, alpha: float, ratios: Tensor) -> Tensor:
        """(fields, *rows). Each new field puts its own weight on infinity."""
        goals = (1 - alpha) * _ROUNDING * (self.cumulative[..., -1:] + ratios.to(self.cumulative))
        places = torch.searchsorted(self.cumulative, goals.clamp_min_(math.ulp(0.0)))
        return self.values.gather(-1, places).movedim(-1, 0)


class WeightedPredictor(ConformalPredictor):
    """Bands for inputs from another distribution than the calibration's, with a q for each new field.

    `ratio(x)` gives, for each field, the new density of inputs over the old, up to a constant factor. The
    other arguments are those of `ConformalPredictor`. All scores are kept, sorted.
    """

    _kind = "WeightedPredictor"

    def __init__(
        self, model: Model | None, *arguments: Any, ratio: Callable[[Tensor], Tensor], **options: Any
    ) -> None:
        super().__init__(model, *arguments, **options)
        if not callable(ratio):
            raise TypeError(f"ratio must be a callable x -> (fields,), got {type(ratio).__name__}")
        if not isinstance(self.guarantee, Marginal | Pointwise | Simultaneous | Fraction):
            raise ValueError(f"weights need a built-in guarantee, got {type(self.guarantee).__name__}")
        self.ratio = ratio

    def _kept(self, scores: Scores, evidence: Evidence, prescribed: Tensor | None) -> Columns:
        kept = kept_of(scores.condensed(self.guarantee, prescribed), None, None)
        return kept | {"weights": self._ratios(evidence)}

    def _find_q(self, tally: Tally, tuning: Tensor | None) -> Tensor:
        """The calibration's own q is that of a field with the mean ratio."""
        ratios = tally.ledger.gather("weights")
        if not ratios.any():
            raise ValueError("ratio is zero for every calibration field, so none is like the new inputs")
        self._sort(tally.scores(), ratios, tally.prescribed)
        return torch.cat([self._quantile(float(alpha), ratios.mean()[None]) for alpha in self._alphas])

    def _threshold(self, evidence: Evidence, level: int) -> Tensor:
        return self._quantile(float(self._alphas[level]), self._ratios(evidence))

    def _state(self) -> dict[str, Tensor]:
        return self._held

    def _restore(self, state: dict[str, Tensor]) -> None:
        self._sort(Scores(state["scores"], state.get("mask")), state["ratios"], self.calibration.prescribed)

    def _sort(self, scores: Scores, ratios: Tensor, prescribed: Tensor | None) -> None:
        parts = regions(scores, self.guarantee, prescribed)
        self._distributions = [_distribution(part, self.guarantee, ratios) for part in parts]
        self._places: Sequence[Tensor | None] = [part.points for part in parts]
        self._held = scores.state() | {"ratios": ratios}

    def _quantile(self, alpha: float, ratios: Tensor) -> Tensor:
        shares = self._held["scores"].shape[1] if isinstance(self.guarantee, Simultaneous) else 1
        if (
            ratios * (1 - alpha / shares) * _ROUNDING > alpha / shares * self._held["ratios"].sum().item()
        ).any():
            warnings.warn(
                "the quantile is infinite for a field whose ratio is too large beside those of the "
                "calibration fields: calibrate on more fields that are like it",
                stacklevel=2,
            )
        return widest([part.quantile(alpha / shares, ratios) for part in self._distributions], self._places)

    def _ratios(self, evidence: Evidence) -> Tensor:
        ratios, count = self.ratio(evidence.x), len(evidence.x)
        if not isinstance(ratios, Tensor) or ratios.shape != (count,):
            found = tuple(ratios.shape) if isinstance(ratios, Tensor) else type(ratios).__name__
            raise ValueError(
                f"ratio must return a tensor of shape ({count},), one number a field, got {found}"
            )
        problem = "has a ratio that is negative, infinite or NaN"
        refuse_fields(~(ratios.isfinite() & (ratios >= 0)), evidence.indices, problem)
        return ratios.to(evidence.prediction.device, torch.float64, copy=True)


def _distribution(region: Region, guarantee: Guarantee, ratios: Tensor) -> _Distribution:
    (values, mask), ratios = region.scores, ratios[region.fields]
    if isinstance(guarantee, Simultaneous | Fraction):
        values = guarantee.field_scores(values, mask)
        weights = ratios.expand_as(values)
    else:
        mask = torch.ones_like(values, dtype=torch.bool) if mask is None else mask
        if isinstance(guarantee, Pointwise):
            values, weights = values.movedim(0, -1), mask.movedim(0, -1) * ratios
        else:
            values, mask = (t.reshape(*t.shape[:2], -1).transpose(0, 1) for t in (values, mask))
            values, weights = values.flatten(1), (mask * (ratios / mask.sum(2))[..., None]).flatten(1)
    values, order = values.sort(-1)
    cumulative = weights.gather(-1, order).cumsum(-1).contiguous()
    return _Distribution(torch.nn.functional.pad(values, (0, 1), value=math.inf), cumulative)
