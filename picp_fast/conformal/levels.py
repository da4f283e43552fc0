"""q at any level and for each group, from the scores of one calibration."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.engine.scores import Scores
from picp_fast.conformal.guarantees import Pooling

_COMMON = [Rational(n, 1000) for n in (1, 5, 10, 20, 25, 50, 100, 200, 500)]
_FINE = sorted({*_COMMON, *(Rational(n, 100) for n in range(1, 51))})
_MOST_KEPT_BYTES = 1 << 26  # of scores, that stay in memory
_FEW_BYTES = 1 << 24  # of scores, that are soon counted for every hundredth
_MOST_VALUES = 1 << 20  # of q at the spare levels


class Levels:
    """q by α. Scores that are few and in memory are kept, and give any level.

    Otherwise, and in a file, q is known at spare levels: each hundredth up to a half, or if the scores are
    many, the common ones. A level has one tensor for each region: (1 or groups, channels, ...).
    """

    def __init__(self, pooling: Pooling, known: dict[Rational, Sequence[Tensor]]) -> None:
        self._pooling, self._known = pooling, known
        self._scores: Scores | None = None
        self._q: dict[tuple[int, int], Tensor] = {}

    @staticmethod
    def of(pooling: Pooling, scores: Scores, alphas: Sequence[Rational], tuning: Tensor | None) -> "Levels":
        levels, size = Levels(pooling, {}), sum(scores.group.gather(scores.store.end))
        is_at_hand = scores.group.size == 1 and scores.store.file is None and size <= _MOST_KEPT_BYTES
        if is_at_hand and not pooling.is_custom:
            levels._scores = scores.kept()
        spare = [] if levels._scores or pooling.is_custom else _FINE if size <= _FEW_BYTES else _COMMON
        levels._find(scores, alphas, spare, tuning)
        return levels

    def __getitem__(self, alpha: Rational) -> Tensor:
        """(1, channels, ...), or with groups (groups, channels, ...)."""
        if (key := alpha.as_integer_ratio()) not in self._q:  # a fraction's own hash is slow
            if alpha not in self._known and self._scores is not None:
                self._find(self._scores, [alpha], [])
            if alpha not in self._known:
                below = max((known for known in self._known if known < alpha), default=None)
                raise ValueError(
                    f"alpha={float(alpha):g} was not calibrated, and its scores are no longer at hand: "
                    + (f"use alpha={float(below):g}, which covers more, or " if below else "")
                    + "calibrate with it"
                )
            self._q[key] = self._pooling.widest(self._known[alpha])
        return self._q[key]

    def state(self) -> dict[str, Any]:
        if self._scores is not None:
            self._find(self._scores, [], _FINE)
        regions = zip(*self._known.values(), strict=True)
        return {"alphas": [*map(str, self._known)], "regions": [*map(torch.stack, regions)]}

    @staticmethod
    def restored(pooling: Pooling, alphas: Sequence[str], regions: Sequence[Tensor]) -> "Levels":
        return Levels(pooling, dict(zip(map(Rational, alphas), zip(*regions, strict=True), strict=True)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Levels.restored, (self._pooling, *self.state().values())

    def _find(
        self,
        scores: Scores,
        alphas: Sequence[Rational],
        spare: Sequence[Rational],
        tuning: Tensor | None = None,
    ) -> None:
        names = self._pooling.names
        by_group = [scores.pools(names, label) for label in scores.labels] or [scores.pools(names)]
        if len(spare) * len(by_group) * math.prod(by_group[0][0].shape) > _MOST_VALUES:
            spare = []
        wanted = [*alphas, *(alpha for alpha in spare if alpha not in (*alphas, *self._known))]
        if wanted:
            find = partial(self._pooling.quantiles, alphas=wanted, tuning=tuning, warned=len(alphas))
            regions = [torch.stack(groups, 1) for groups in zip(*map(find, by_group), strict=True)]
            self._known = self._known | dict(zip(wanted, zip(*regions, strict=True), strict=True))
