"""Weighted conformal prediction (Tibshirani et al., 2019), for a known shift in the inputs' distribution."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from picp_fast._utils.checks import refuse_samples
from picp_fast._utils.group import Group
from picp_fast.conformal.calibration import Scores, parts_of, widest
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.guarantees import BUILT_IN, Pointwise, Simultaneous
from picp_fast.conformal.predictor import ConformalPredictor, Model
from picp_fast.conformal.ranks import Rational
from picp_fast.conformal.streaming.counting import Target
from picp_fast.conformal.streaming.ledger import Ledger
from picp_fast.conformal.streaming.table import Columns, Space, Table
from picp_fast.conformal.streaming.tally import Part, Tally, kept_of
from picp_fast.ops.histogram import keys_of

# A sum of weights that should equal its goal may fall short of it by rounding.
_ROUNDING = 1 - 1e-12


class _Tail(NamedTuple):
    """The highest weighted scores, with one row for each q. No new field gets a q below them."""

    values: Tensor  # (*rows, scores + 1), ascending, and the last is infinite
    cumulative: Tensor  # (*rows, scores), with the weight of all lower scores

    def quantile(self, alpha: float, ratios: Tensor) -> Tensor:
        """(fields, *rows). Each new field puts its own weight on infinity."""
        goals = (1 - alpha) * _ROUNDING * (self.cumulative[..., -1:] + ratios.to(self.cumulative))
        places = torch.searchsorted(self.cumulative, goals.clamp_min_(math.ulp(0.0)))
        return self.values.gather(-1, places).movedim(-1, 0)


class WeightedPredictor(ConformalPredictor):
    """Bands for inputs from another distribution than the calibration's, with a q for each new field.

    `ratio(x)` gives, for each field, the new density of inputs over the old, up to a constant factor. The
    other arguments are those of `ConformalPredictor`. The highest scores, about α of all, are kept.
    """

    _kind = "WeightedPredictor"
    _tails: Sequence[_Tail]
    _places: Sequence[Tensor | None]  # the points of each
    _total: float  # of the calibration fields' ratios

    def __init__(
        self, model: Model | None, *arguments: Any, ratio: Callable[[Tensor], Tensor], **options: Any
    ) -> None:
        super().__init__(model, *arguments, **options)
        if not callable(ratio):
            raise TypeError(f"ratio must be a callable x -> (fields,), got {type(ratio).__name__}")
        if type(self.guarantee) not in BUILT_IN:
            raise ValueError(f"weights need a built-in guarantee, got {type(self.guarantee).__name__}")
        self.ratio = ratio

    def _kept(self, scores: Scores, evidence: Evidence, prescribed: Tensor | None) -> Columns:
        return super()._kept(scores, evidence, prescribed) | {"weights": self._ratios(evidence)}

    def _find_q(self, tally: Tally, tuning: Tensor | None) -> Tensor:
        """The calibration's own q is that of a field with the mean ratio."""
        ratios = tally.ledger.gather("weights")
        if not ratios.any():
            raise ValueError("ratio is zero for every calibration field, so none is like the new inputs")
        lowest = Target([1 - (1 - max(self._alphas)) * Rational(_ROUNDING) ** 2], new_weight=0)
        if isinstance(self.guarantee, Pointwise):
            self._tails, self._places = [_pointwise_tail(tally.scores(), ratios, lowest)], [None]
        else:
            parts = tally.parts(lowest)
            self._tails, self._places = [*map(_pooled_tail, parts)], [part.points for part in parts]
        self._total = math.fsum(ratios.tolist())
        mean = ratios.new_tensor([self._total / len(ratios)])
        return torch.cat([self._quantile(float(alpha), mean) for alpha in self._alphas])

    def _threshold(self, evidence: Evidence, level: int) -> Tensor:
        return self._quantile(float(self._alphas[level]), self._ratios(evidence))

    def _state(self) -> dict[str, Any]:
        return {"tails": self._tails, "total": self._total}

    def _restore(self, state: dict[str, Any]) -> None:
        prescribed = self.calibration.prescribed
        if "scores" in state:  # version 1 held them all
            table, scores = Table(Space(math.inf)), Scores(state["scores"], state.get("mask"))
            table.append(kept_of(scores, self.guarantee, prescribed) | {"weights": state["ratios"]})
            self._find_q(
                Tally(Ledger(table, Group(), scores.values.device), self.guarantee, prescribed), None
            )
            return
        self._tails, self._total = [_Tail(*tail) for tail in state["tails"]], state["total"]
        self._places = parts_of(self.guarantee, prescribed if len(self._tails) > 1 else None)

    def _quantile(self, alpha: float, ratios: Tensor) -> Tensor:
        if isinstance(self.guarantee, Simultaneous):
            alpha /= len(self._tails[0].values)
        if (ratios * (1 - alpha) * _ROUNDING > alpha * self._total).any():
            warnings.warn(
                "the quantile is infinite for a field whose ratio is too large beside those of the "
                "calibration fields: calibrate on more fields that are like it",
                stacklevel=2,
            )
        return widest([tail.quantile(alpha, ratios) for tail in self._tails], self._places)

    def _ratios(self, evidence: Evidence) -> Tensor:
        ratios, count = self.ratio(evidence.x), len(evidence.x)
        if not isinstance(ratios, Tensor) or ratios.shape != (count,):
            found = tuple(ratios.shape) if isinstance(ratios, Tensor) else type(ratios).__name__
            raise ValueError(
                f"ratio must return a tensor of shape ({count},), one number a field, got {found}"
            )
        problem = "has a ratio that is negative, infinite or NaN"
        refuse_samples(~(ratios.isfinite() & (ratios >= 0)), evidence.indices, problem)
        return ratios.to(evidence.prediction.device, torch.float64, copy=True)


def _pooled_tail(part: Part) -> _Tail:
    """The part's q is the lowest that is needed, so only the scores above it are collected."""
    (blocks, censuses, like, group), floors = part.pool, part.q[0]
    found: list[list[tuple[Tensor, Tensor]]] = [[] for _ in floors]
    counted: list[float] = []
    for block, (_, sizes, weights) in zip(blocks(), censuses, strict=True):
        assert weights is not None
        weights = weights * (sizes > 0).all(1)
        counted += weights.tolist()
        for scores, floor, size, pieces in zip(block.unbind(1), floors, sizes.unbind(1), found, strict=True):
            fields, points = (scores > floor).nonzero(as_tuple=True)
            pieces.append(
                (scores[fields, points].to("cpu", like.dtype), (weights / size.clamp_min(1))[fields.cpu()])
            )
    everyone = group.gather((found, counted))
    total = math.fsum(weight for _, counted in everyone for weight in counted)

    values, above = [], []
    for channel, floor in enumerate(floors.cpu()):
        pieces = [piece for found, _ in everyone for piece in found[channel]]
        scores, shares = (torch.cat(column) for column in zip(*pieces, strict=True))
        order = _ascending(scores)
        values.append(torch.cat([floor[None], scores[order], floor.new_full((1,), math.inf)]))
        above.append(pad(shares[order.flip(0)].cumsum_(0).flip(0), (0, 1)))
    cumulative = pad_sequence(above, batch_first=True).neg_().add_(total)
    return _Tail(pad_sequence(values, True, math.inf).to(like.device), cumulative.to(like.device))


def _ascending(scores: Tensor) -> Tensor:
    """Torch sorts integers by radix, several times faster than floats."""
    return keys_of(scores).argsort()


def _pointwise_tail(scores: Scores, ratios: Tensor, lowest: Target) -> _Tail:
    values, order = scores.values.movedim(0, -1).contiguous().sort(-1)
    weights = ratios[order]
    if scores.mask is not None:
        weights *= scores.mask.movedim(0, -1).gather(-1, order)
    cumulative = weights.cumsum_(-1)
    first = int(torch.searchsorted(cumulative, float(1 - lowest.alphas[0]) * cumulative[..., -1:]).min())
    return _Tail(pad(values[..., first:], (0, 1), value=math.inf), cumulative[..., first:].contiguous())
