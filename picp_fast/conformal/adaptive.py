"""Adaptive conformal inference (Gibbs and Candès, 2021), for streams that drift in unknown ways."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from picp_fast.conformal.band import Band, Outline
from picp_fast.conformal.calibration import Scores, quantile
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.guarantees import Fraction, Marginal, Simultaneous
from picp_fast.conformal.masks import filled
from picp_fast.conformal.metrics import field_statistics
from picp_fast.conformal.predictor import ConformalPredictor, Model
from picp_fast.conformal.ranks import Rational
from picp_fast.conformal.reading.batch import as_batch
from picp_fast.conformal.streaming.table import Columns
from picp_fast.conformal.streaming.tally import Tally, kept_of


@dataclass(frozen=True)
class _Issued(Band):
    """A band that can still score its truth, whenever that arrives."""

    outline: Outline = field(repr=False)


class AdaptivePredictor(ConformalPredictor):
    """Bands whose long-run miss rate is α on any stream, if each band's truth goes to `update` later.

    Each truth moves the working level by `rate` · (α - miss), and its scores replace the oldest that q is
    taken from. The other arguments are those of `ConformalPredictor`, with a single α.
    """

    _kind = "AdaptivePredictor"
    _window: Scores  # of the latest fields, in a ring
    _oldest: int
    _levels: Tensor  # for each channel, or one for all
    _q: Tensor | None  # at those levels, once it has been needed

    def __init__(self, model: Model | None, *arguments: Any, rate: float = 0.02, **options: Any) -> None:
        super().__init__(model, *arguments, **options)
        if not 0 < rate <= 1:
            raise ValueError(f"rate must be above 0 and at most 1, got {rate!r}")
        if len(self._alphas) > 1:
            raise ValueError(f"an adaptive predictor follows one alpha, got {len(self._alphas)}")
        if not isinstance(self.guarantee, Marginal | Simultaneous | Fraction):
            raise ValueError("an adaptive predictor needs the marginal, simultaneous or fraction guarantee")
        self.rate = float(rate)

    @property
    def working_alpha(self) -> Tensor:
        """For each channel, the level at which the next q is taken."""
        return self._levels.expand(self.calibration.shape[0]).clone()

    def update(self, band: Band, y: Tensor, *, mask: Tensor | None = None) -> None:
        """Learn from the truth of a `band` that `predict` gave. Others may have been given since."""
        if not isinstance(band, _Issued):
            raise TypeError(
                "update needs a band as this predictor's `predict` returned it, and then its truth"
            )
        truth, mask = as_batch((band.prediction, y), mask).truth_for(band.prediction)
        values = band.outline.scores(truth)
        if isinstance(self.guarantee, Simultaneous | Fraction):
            misses = self.guarantee.field_scores((~band.covers(truth)).float(), mask).T.double()
            misses = misses.amax(1, keepdim=True) if isinstance(self.guarantee, Simultaneous) else misses
        else:
            points, covered, *_ = field_statistics(band, truth, mask).unbind(2)
            misses = 1 - covered / points

        self._replace_oldest(Scores(filled(values, mask, 0), mask))
        self._levels = self._levels + self.rate * (float(self._alphas[0]) - misses.cpu()).sum(0)
        self._q = None

    @torch.inference_mode()  # the window may have been made in that mode
    def _replace_oldest(self, new: Scores) -> None:
        (values, mask), window = new.condensed(self.guarantee, self.calibration.prescribed), self._window
        window, size = window.to(values.device), len(window.values)
        if window.mask is None and mask is not None:
            window = window._replace(mask=torch.ones_like(window.values, dtype=torch.bool))
        dtype = torch.promote_types(window.values.dtype, values.dtype)
        window = window._replace(values=window.values.to(dtype))
        places = (self._oldest + torch.arange(len(values), device=values.device)[-size:]) % size
        window.values[places] = values[-size:].to(window.values)
        if window.mask is not None:
            window.mask[places] = True if mask is None else mask[-size:]
        self._window, self._oldest = window, (self._oldest + len(values)) % size

    def _kept(self, scores: Scores, evidence: Evidence, prescribed: Tensor | None) -> Columns:
        return kept_of(scores.condensed(self.guarantee, prescribed), None, None)

    def _find_q(self, tally: Tally, tuning: Tensor | None) -> Tensor:
        scores = tally.scores()
        q = quantile(scores, self.guarantee, self._alphas, tally.prescribed)
        count = 1 if isinstance(self.guarantee, Simultaneous) else q.shape[1]
        self._window, self._oldest, self._q = scores, 0, q
        self._levels = torch.full((count,), float(self._alphas[0]), dtype=torch.float64)
        return q

    def _band(self, evidence: Evidence, level: int) -> Band:
        outline = self.calibration.outline(evidence)
        outline = outline._replace(scale=outline.scale.clone())  # it may be the user's own σ
        return _Issued(**vars(outline.band(self._threshold(evidence, level))), outline=outline)

    def _threshold(self, evidence: Evidence, level: int) -> Tensor:
        if self._q is None:
            count = len(self._levels)
            groups = [slice(None)] if count == 1 else [slice(c, c + 1) for c in range(count)]
            self._q = torch.cat([*map(self._quantile, groups, self._levels.tolist())], 1)
        return self._q

    def _quantile(self, channels: slice, level: float) -> Tensor:
        """Infinite at a level of 0 or less, and empty from 1: the long-run promise rests on both."""
        alpha = Rational(min(max(round(level * 10**12), 1), 10**12 - 1), 10**12)
        scores = self._window.select(slice(None), channels)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the quantile is infinite")
            q = quantile(scores, self.guarantee, [alpha], self.calibration.prescribed)
        return q.fill_(-math.inf) if level >= 1 else q

    def _state(self) -> dict[str, Any]:
        by_age = torch.arange(len(self._window.values)).roll(-self._oldest)
        return self._window.select(by_age).state() | {
            "levels": self._levels,
            "rate": self._levels.new_tensor(self.rate),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        scores, self._levels = Scores(state["scores"], state.get("mask")), state["levels"]
        self._window, self._oldest = scores.condensed(self.guarantee, self.calibration.prescribed), 0
        self.rate, self._q = state["rate"].item(), None
