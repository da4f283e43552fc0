"""What each guarantee keeps of a stream of scores, and how q follows from it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from picp_fast.conformal.calibration import Scores, parts_of, quantile, widest
from picp_fast.conformal.guarantees import (
    BUILT_IN,
    Fraction,
    Guarantee,
    Join,
    Pointwise,
    Simultaneous,
)
from picp_fast.conformal.masks import count_points, filled, within
from picp_fast.conformal.ranks import Rational
from picp_fast.conformal.streaming.counting import Census, Pool, Target, pooled_quantile, refuse_weightless
from picp_fast.conformal.streaming.ledger import Ledger
from picp_fast.conformal.streaming.pointwise import pointwise_quantile
from picp_fast.conformal.streaming.table import Columns, Segment


class Part(NamedTuple):
    """Points that share a q."""

    points: Tensor | None  # (*grid), or None for all
    pool: Pool
    q: Tensor  # (levels, channels)


def kept_of(scores: Scores, guarantee: Guarantee | None, prescribed: Tensor | None) -> Columns:
    """A batch's "scores" for the table, with NaN for those that do not count, and then their "sizes".

    A promise about whole fields needs one score for each region of each. Without a guarantee, all are kept.
    """
    values, mask = scores
    if type(guarantee) in (Simultaneous, Fraction):
        assert isinstance(guarantee, Simultaneous | Fraction)
        masks = (within(mask, points, values) for points in parts_of(guarantee, prescribed))
        return {"scores": torch.stack([guarantee.field_scores(values, mask).T for mask in masks], 2)}
    if mask is None:
        return {"scores": values}
    return {"scores": filled(values, mask, math.nan), "sizes": count_points(mask)}


def require_one_grid(shapes: set[tuple[int, ...]]) -> tuple[int, ...]:
    if len(shapes) > 1:
        grids = " and ".join(str(shape[1:]) for shape in sorted(shapes)[:2])
        raise ValueError(f"this guarantee needs all fields on one grid, got {grids}")
    return next(iter(shapes))


class Tally:
    """All processes' tables of `kept_of`, which may have "weights" too."""

    def __init__(self, ledger: Ledger, guarantee: Guarantee, prescribed: Tensor | None) -> None:
        self.ledger, self.guarantee, self.prescribed = ledger, guarantee, prescribed
        self._shapes = ledger.shapes("scores")
        self.channels = next(iter(self._shapes))[0]
        self._like = torch.empty(self.channels, dtype=ledger.dtype("scores"), device=ledger.device)

    def quantile(self, target: Target, tuning: Tensor | None = None) -> Tensor:
        """As `Guarantee.quantile` gives it from all the scores. Zero has no sign."""
        guarantee = self.guarantee
        if type(guarantee) not in BUILT_IN:
            return quantile(self.scores(), guarantee, target.alphas, self.prescribed, tuning)
        if isinstance(guarantee, Pointwise):
            shape = require_one_grid(self._shapes)
            q = pointwise_quantile(self.ledger, math.prod(shape), self._like, target).view(-1, *shape)
        elif isinstance(guarantee, Simultaneous):
            q = guarantee.joined(partial(self._of_maxima, target), self.channels, target.alphas, tuning)
        else:
            parts = self.parts(target)
            q = widest([part.q for part in parts], [part.points for part in parts])
        return q.masked_fill_(q == 0, 0).to(self._like.dtype)

    def parts(self, target: Target) -> list[Part]:
        """Each with its pooled quantile. Only the whole field, if the masks hide a part."""
        parts = []
        for number, points in enumerate(parts_of(self.guarantee, self.prescribed)):
            pool = self._pool_of(number, points)
            if (q := pooled_quantile(pool, target)) is None:
                pool = self._pool_of(-1, None)
                return [Part(None, pool, refuse_weightless(pooled_quantile(pool, target)))]
            parts.append(Part(points, pool, q))
        return parts

    def scores(self) -> Scores:
        """All of them, in memory, for code that needs them so."""
        require_one_grid(self._shapes)
        values = self.ledger.gather("scores").to(self._like.dtype)
        mask = ~values.isnan() if self.ledger.has("sizes") else None
        return Scores.join([Scores(filled(values, mask, 0), mask)])

    def _of_maxima(self, target: Target, join: Join | None, alphas: Sequence[Rational]) -> Tensor:
        if join is None:
            pool = self._pool(self._like)
        else:
            like = self._like.new_empty(1, dtype=torch.float64)
            pool = self._pool(like, lambda maxima: join(maxima[..., 0].T).view(-1, 1, 1))
        return refuse_weightless(pooled_quantile(pool, target._replace(alphas=alphas)))

    def _pool_of(self, number: int, points: Tensor | None) -> Pool:
        if isinstance(self.guarantee, Fraction):
            return self._pool(self._like, lambda scores: scores[:, :, number, None], points is not None)
        if points is None:
            return self._pool(self._like)
        places = points.flatten().to(self._like.device)
        if 2 * places.count_nonzero() > len(places):
            return self._pool(self._like, lambda scores: filled(scores, places, math.nan), recount=True)
        places = places.nonzero()[:, 0]
        return self._pool(self._like, lambda scores: scores.index_select(2, places), recount=True)

    def _pool(
        self, like: Tensor, view: Callable[[Tensor], Tensor] | None = None, recount: bool = False
    ) -> Pool:
        """A `view` of each block, (fields, channels, points). Unless it is recounted, it has one point."""
        ledger = self.ledger
        blocks = ledger.blocks(
            whole=view is None and len(like) == 1 and ledger.is_plain("scores", like.dtype)
        )

        def read(block: Segment) -> Tensor:
            ledger.group.poll()
            scores = ledger.read(block, "scores")
            scores = scores.reshape(*scores.shape[:2], scores.shape[2:].numel())
            return scores if view is None else view(scores)

        def census(block: Segment) -> Census:
            if recount:
                sizes = count_points(~read(block).isnan())
            elif "sizes" in block.layout:
                sizes = ledger.read(block, "sizes")
            else:
                sizes = torch.full((1, len(like)), 1 if view else math.prod(block.layout["scores"][1][1:]))
            return Census(
                ledger.count(block), sizes.cpu(), ledger.weights(block) if ledger.has("weights") else None
            )

        return Pool(lambda: map(read, blocks), [*map(census, blocks)], like, ledger.group)
