"""Weighted conformal prediction (Tibshirani et al., 2019), for a known shift in the inputs' distribution."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from picp_fast.conformal.engine.quantile import Pool, quantile
from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.engine.scores import Scores
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.guarantees import Pooling
from picp_fast.conformal.labels import ratios_of, warn_of_infinity
from picp_fast.conformal.models import Model
from picp_fast.conformal.options import Options
from picp_fast.conformal.predictor import ConformalPredictor
from picp_fast.ops.histogram import keys_of

# A sum of weights that should equal its goal may fall short of it by rounding.
_ROUNDING = 1 - 1e-12


class _Tail(NamedTuple):
    """A table of `quantile` for any weight of the new sample: the scores from that for the weight 0 on."""

    values: Tensor  # (*rows, scores + 1), ascending, and the last is infinite
    cumulative: Tensor  # (*rows, scores), with the weight of all lower scores

    @staticmethod
    def of(pool: Pool, alpha: Rational) -> "_Tail":
        assert pool.weights is not None
        floors = quantile(pool, [1 - (1 - alpha) * Rational(_ROUNDING) ** 2], new_weight=0).flatten()
        found = [(torch.empty(0, dtype=torch.int64), floors[:0].cpu(), pool.weights[:0])]
        total, first = pool.weights.new_zeros(len(floors)), 0
        for block in pool.read(slice(0, len(floors))):
            weights = pool.weights[first : (first := first + len(block))]
            sizes = (block == block).sum(2).cpu()
            samples, rows, points = (block > floors[:, None]).nonzero(as_tuple=True)
            shares = (weights[:, None] / sizes)[samples.cpu(), rows.cpu()]
            found.append((rows.cpu(), block[samples, rows, points].cpu(), shares))
            total += weights @ (sizes > 0).double()
        rows, scores, shares = map(torch.cat, zip(*chain(*pool.group.gather(found)), strict=True))
        order = keys_of(scores).argsort()  # torch sorts integers by radix, several times faster than floats
        order = order[rows[order].argsort(stable=True)]
        rows, counts = rows[order], rows.bincount(minlength=len(floors))
        places = torch.arange(len(rows)) - (counts.cumsum(0) - counts)[rows]
        values = scores.new_full((len(floors), int(counts.max()) + 2), math.inf)
        values[:, 0], values[rows, places + 1] = floors.cpu(), scores[order]
        above = shares.new_zeros(len(floors), values.shape[1] - 1).index_put_((rows, places), shares[order])
        cumulative = pool.group.sum(total)[:, None] - above.flip(1).cumsum_(1).flip(1)
        values[floors.isnan().cpu()] = math.nan  # no sample speaks for these rows
        return _Tail(values.view(*pool.shape, -1), cumulative.view(*pool.shape, -1))

    def quantile(self, alpha: float, ratios: Tensor) -> Tensor:
        """(samples, *rows). Each new sample puts its own weight on infinity."""
        goals = (1 - alpha) * _ROUNDING * (self.cumulative[..., -1:] + ratios)
        places = torch.searchsorted(self.cumulative, goals.clamp_min_(math.ulp(0.0)))
        return self.values.gather(-1, places).movedim(-1, 0)


class WeightedPredictor(ConformalPredictor):
    """Bands for inputs from another distribution than the calibration's, if you know how the two differ.

        predictor = pf.WeightedPredictor(model, ratio=lambda x: x.flatten(1).std(1) ** 2).calibrate(x, y)

    Each calibration sample counts by its ratio, and so does the new one, which gets its own q. The highest
    scores, about α of all, are therefore kept, at 12 bytes each. `predict` takes any α up to the largest that
    was calibrated. The band's shape is tuned without the ratios, which can cost width but no coverage.

    Args:
        ratio: `ratio(x)` gives one number for each sample: the new density of inputs over the old, up to a
            constant factor.
        **options: those of `ConformalPredictor`, except `groups`.
    """

    _kind, _has_one_q = "WeightedPredictor", False
    _tails: Sequence[_Tail]  # for each region
    _total: float  # of the calibration samples' ratios

    def __init__(
        self, model: Model | None, *arguments: Any, ratio: Callable[[Tensor], Tensor], **options: Any
    ) -> None:
        self.ratio = ratio
        super().__init__(model, *arguments, **options)
        if not callable(ratio):
            raise TypeError(f"ratio must be a callable x -> (samples,), got {type(ratio).__name__}")
        Pooling(self.guarantee).refuse_custom("weights")

    @property
    def _options(self) -> Options:
        return super()._options._replace(ratio=self.ratio)

    def _find_q(
        self, pooling: Pooling, scores: Scores, tuning: Tensor | None, state: dict[str, Any]
    ) -> Tensor:
        """The calibration's own q is that of a sample with the mean ratio."""
        pools = scores.pools(pooling.names)
        state |= self._tabulated(pooling, pools)
        return pooling.quantile(pools, self._alphas, state["total"] / scores.count)

    def _tabulated(self, pooling: Pooling, pools: Sequence[Pool]) -> dict[str, Any]:
        assert pools[0].weights is not None
        if not (total := math.fsum(chain(*pools[0].group.gather(pools[0].weights.tolist())))):
            raise ValueError("ratio is zero for every calibration sample, so none is like the new inputs")
        lowest = max(pooling.levels(self._alphas, pools[0].shape[0]))
        return {"tails": [_Tail.of(pool, lowest) for pool in pools], "total": total}

    def _threshold(self, evidence: Evidence, alpha: Rational) -> Tensor:
        if alpha > max(self._alphas):
            raise ValueError(
                f"alpha={float(alpha):g} was not calibrated: expected at most {max(self.alphas):g}"
            )
        ratios, channels = ratios_of(self.ratio, evidence.x, evidence.indices), evidence.prediction.shape[1]
        level = float(self._pooling.levels([alpha], channels)[0])
        if (ratios * (1 - level) * _ROUNDING > level * self._total).any():
            warn_of_infinity(
                "a sample's ratio is too large beside those of the calibration samples. Calibrate on more "
                "samples that are like it"
            )
        return self._pooling.widest([tail.quantile(level, ratios) for tail in self._tails])

    def _state(self) -> dict[str, Any]:
        return {"tails": self._tails, "total": self._total}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore({})
        if "scores" in state:  # version 1 held them all
            columns = self._pooling.pool(state["scores"], state.get("mask"))
            pools = [
                Pool.of(scores, "mask" in state, state["ratios"].double()) for scores in columns.values()
            ]
            state = self._tabulated(self._pooling, pools)
        self._tails, self._total = [_Tail(*tail) for tail in state["tails"]], state["total"]
