"""Adaptive conformal inference (Gibbs and Candès, 2021), for streams that drift in unknown ways."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from picp_fast.conformal.band import Band, Outline
from picp_fast.conformal.calibration import outline_of
from picp_fast.conformal.engine.batch import as_batch
from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.engine.scores import Scores
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.evidence import Evidence, checked_truth
from picp_fast.conformal.guarantees import Pooling
from picp_fast.conformal.models import Model
from picp_fast.conformal.predictor import ConformalPredictor


@dataclass(frozen=True)
class _Issued(Band):
    """A band that can still score its truth, whenever that arrives."""

    outline: Outline = field(repr=False)


class AdaptivePredictor(ConformalPredictor):
    """Bands for a stream of inputs that drifts, if you learn each truth later. In the long run they miss α.

        predictor = pf.AdaptivePredictor(model, rate=0.02).calibrate(x, y)
        band = predictor.predict(x_now)
        predictor.update(band, y_now)

    Each truth moves the level at which the band is sized by `rate` · (α - miss), and its scores replace the
    oldest sample's. The miss is the share of points outside the band or, for a fraction or simultaneous
    guarantee, 1 if the sample broke the promise. The band's shape stays as it was tuned.

    Args:
        rate: how fast the band reacts, above 0 and at most 1.
        **options: those of `ConformalPredictor`, with a single `alpha` and no `groups`.
    """

    _kind, _has_one_q = "AdaptivePredictor", False
    _window: Columns  # the pooled scores of the latest samples, in a ring
    _oldest: int
    _has_gaps: bool
    _working: Tensor  # for each channel, or one for all
    _q: Tensor | None  # at those levels, once it has been needed

    def __init__(self, model: Model | None, *arguments: Any, rate: float = 0.02, **options: Any) -> None:
        super().__init__(model, *arguments, **options)
        if not 0 < rate <= 1:
            raise ValueError(f"rate must be above 0 and at most 1, got {rate!r}")
        if len(self._alphas) > 1:
            raise ValueError(f"an adaptive predictor follows one alpha, got {len(self._alphas)}")
        if (pooling := Pooling(self.guarantee)).is_custom or pooling.is_pointwise:
            raise ValueError(
                "an adaptive predictor needs the marginal, simultaneous or fraction guarantee, or one that "
                "pools scores for one q in each channel"
            )
        self.rate = float(rate)

    @property
    def working_alpha(self) -> Tensor:
        """For each channel, the level at which the next q is taken."""
        return self._working.expand(self.calibration.q.shape[1]).clone()

    def update(self, band: Band, y: Tensor, *, mask: Tensor | None = None) -> None:
        """Learn from the truth of a `band` that `predict` gave. Others may have been given since."""
        if not isinstance(band, _Issued):
            raise TypeError(
                "update needs a band as this predictor's `predict` returned it, and then its truth"
            )
        truth, mask, _ = checked_truth(as_batch((band.prediction, y), mask), band.prediction)
        missed = Pooling(self.guarantee).pool((~band.covers(truth)).float(), mask)["scores"].cpu()
        misses = missed.nansum(2, dtype=torch.float64) / (missed == missed).sum(2)
        misses = misses.amax(1, keepdim=True) if len(self._working) == 1 else misses
        size = len(self._window["scores"])
        places = (self._oldest + torch.arange(len(truth), device=truth.device)[-size:]) % size
        for name, new in self._pooling.pool(band.outline.scores(truth), mask).items():
            window = self._window[name].to(
                truth.device, torch.promote_types(self._window[name].dtype, new.dtype)
            )
            window = window.clone() if window.is_inference() else window  # which could not be changed
            self._window[name] = window.index_copy_(0, places, new[-size:].to(window))
        self._oldest, self._has_gaps = (self._oldest + len(truth)) % size, self._has_gaps or mask is not None
        self._working, self._q = self._working + self.rate * (float(self._alphas[0]) - misses).sum(0), None

    def _find_q(
        self, pooling: Pooling, scores: Scores, tuning: Tensor | None, state: dict[str, Any]
    ) -> Tensor:
        pools = scores.pools(pooling.names)
        levels = torch.full(
            (1 if pooling.is_joint else pools[0].shape[0],), float(self._alphas[0]), dtype=torch.float64
        )
        window = {name: pool.whole() for name, pool in zip(pooling.names, pools, strict=True)}
        state |= {"window": window, "levels": levels, "rate": levels.new_tensor(self.rate)}
        return pooling.quantile(pools, self._alphas)

    def _band(self, evidence: Evidence, alpha: Rational) -> Band:
        if alpha != self._alphas[0]:
            raise ValueError(f"an adaptive predictor follows alpha={self.alphas[0]:g}, and no other")
        outline = outline_of(evidence, self.calibration.scale, self.calibration.between_quantiles)
        outline = outline._replace(scale=outline.scale.clone())  # it may be the user's own σ
        if self._q is None:
            count = len(self._working)
            channels = [slice(None)] if count == 1 else [slice(c, c + 1) for c in range(count)]
            self._q = torch.cat([*map(self._quantile, channels, self._working.tolist())], 1)
        return _Issued(**vars(outline.band(self._q)), outline=outline)

    def _quantile(self, channels: slice, level: float) -> Tensor:
        """Infinite at a level of 0 or less, and empty from 1: the long-run promise rests on both."""
        alpha = Rational(min(max(round(level * 10**12), 1), 10**12 - 1), 10**12)
        columns = {name: values[:, channels] for name, values in self._window.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the quantile is infinite")
            q = self._pooling.of_columns(columns, self._has_gaps, [alpha])
        return q.fill_(-math.inf) if level >= 1 else q

    def _state(self) -> dict[str, Any]:
        window = {name: values.roll(-self._oldest, 0) for name, values in self._window.items()}
        return {"window": window, "levels": self._working, "rate": self._working.new_tensor(self.rate)}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore({})
        # Before version 3, files held the scores as they were before pooling.
        self._window = state.get("window") or self._pooling.pool(state["scores"], state.get("mask"))
        self._oldest, self._has_gaps = 0, any(values.isnan().any() for values in self._window.values())
        self._working, self.rate, self._q = state["levels"], state["rate"].item(), None
