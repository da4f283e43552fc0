"""What each guarantee keeps of a stream of scores, and how q follows from it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from picp_fast.conformal.band import within
from picp_fast.conformal.calibration import Scores, parts_of, quantile, widest
from picp_fast.conformal.guarantees import (
    BUILT_IN,
    Fraction,
    Guarantee,
    Pointwise,
    Simultaneous,
    count_points,
)
from picp_fast.conformal.ranks import Rational
from picp_fast.conformal.streaming.counting import Census, Target, column_quantile, pooled_quantile
from picp_fast.conformal.streaming.ledger import Ledger
from picp_fast.conformal.streaming.table import Columns, Segment

_NUMBERS_PER_POINT = 16  # that a search keeps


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
    return {"scores": values.masked_fill(~mask, math.nan), "sizes": count_points(mask)}


def require_one_grid(shapes: set[tuple[int, ...]]) -> None:
    if len(shapes) > 1:
        grids = " and ".join(str(shape[1:]) for shape in sorted(shapes)[:2])
        raise ValueError(f"this guarantee needs all fields on one grid, got {grids}")


class Tally:
    """All processes' tables of `kept_of`, which may have "weights" too."""

    def __init__(self, ledger: Ledger, guarantee: Guarantee, prescribed: Tensor | None) -> None:
        self.ledger, self.group = ledger, ledger.group
        self.guarantee, self.prescribed = guarantee, prescribed
        self.shapes = self.ledger.shapes("scores")
        self.like = torch.empty(
            next(iter(self.shapes))[0], dtype=self.ledger.dtype("scores"), device=ledger.device
        )
        self.is_weighted = self.ledger.has("weights")

    def quantile(self, target: Target, tuning: Tensor | None = None) -> Tensor:
        """As `Guarantee.quantile` gives it from all the scores. Zero has no sign."""
        guarantee = self.guarantee
        if type(guarantee) not in BUILT_IN:
            return quantile(self.scores(), guarantee, target.alphas, self.prescribed, tuning)
        if isinstance(guarantee, Pointwise):
            q = self._pointwise(target)
        elif isinstance(guarantee, Simultaneous):
            q = guarantee.joined(partial(self._of_maxima, target), len(self.like), target.alphas, tuning)
        else:
            q = self._by_region(target)
        return q.masked_fill_(q == 0, 0).to(self.like.dtype)

    def scores(self) -> Scores:
        """All of them, in memory, for code that needs them so."""
        require_one_grid(self.shapes)
        values = self.ledger.gather("scores").to(self.like.dtype)
        mask = ~values.isnan() if self.ledger.has("sizes") else None
        return Scores.join([Scores(values if mask is None else values.masked_fill_(~mask, 0), mask)])

    def _by_region(self, target: Target) -> Tensor:
        places = parts_of(self.guarantee, self.prescribed)
        quantiles = [self._in_region(target, *region) for region in enumerate(places)]
        if any(q is None for q in quantiles):  # the masks hide a region
            quantiles, places = [self._in_region(target, -1, None)], [None]
        return widest([self._found(q) for q in quantiles], places)

    def _in_region(self, target: Target, number: int, points: Tensor | None) -> Tensor | None:
        if isinstance(self.guarantee, Fraction):
            return self._pooled(target, lambda scores: scores[:, :, number, None], points is not None)
        if points is None:
            return self._pooled(target)
        outside = ~points.flatten().to(self.like.device)
        return self._pooled(target, lambda scores: scores.masked_fill(outside, math.nan), recount=True)

    def _of_maxima(
        self, target: Target, join: Callable[[Tensor], Tensor] | None, alphas: Sequence[Rational]
    ) -> Tensor:
        target = target._replace(alphas=alphas)
        if join is None:
            return self._found(self._pooled(target))
        like = self.like.new_empty(1, dtype=torch.float64)
        return self._found(
            self._pooled(target, lambda scores: join(scores[..., 0].T).view(-1, 1, 1), like=like)
        )

    def _found(self, q: Tensor | None) -> Tensor:
        if q is None:
            raise ValueError("every calibration field has the weight zero: expected some that count")
        return q

    def _pooled(
        self,
        target: Target,
        view: Callable[[Tensor], Tensor] | None = None,
        recount: bool = False,
        like: Tensor | None = None,
    ) -> Tensor | None:
        """Over a `view` of each block, (fields, channels, points). If it hides points, they are recounted."""
        like, ledger = self.like if like is None else like, self.ledger
        blocks = ledger.blocks(
            whole=view is None and len(like) == 1 and ledger.is_plain("scores", like.dtype)
        )

        def read(block: Segment) -> Tensor:
            scores = ledger.read(block, "scores")
            scores = scores.reshape(*scores.shape[:2], math.prod(scores.shape[2:]))
            return scores if view is None else view(scores)

        def census(block: Segment) -> Census:
            if recount:
                sizes = count_points(~read(block).isnan())
            elif "sizes" in block.layout:
                sizes = ledger.read(block, "sizes")
            else:
                points = math.prod(block.layout["scores"][1][1:]) if view is None else 1
                sizes = torch.full((1, len(like)), points)
            self.group.poll()
            return Census(
                ledger.count(block), sizes.cpu(), self._weights(block).cpu() if self.is_weighted else None
            )

        return pooled_quantile(lambda: map(read, blocks), [*map(census, blocks)], like, target, self.group)

    def _weights(self, block: Segment) -> Tensor:
        if "weights" in block.layout:
            return self.ledger.read(block, "weights")
        return self.like.new_ones(self.ledger.count(block), dtype=torch.float64)

    def _pointwise(self, target: Target) -> Tensor:
        require_one_grid(self.shapes)
        (shape,), weights = self.shapes, None
        if self.is_weighted:
            weights, target = self._whole_weights(target)
        has_gaps, alone = self.ledger.has("sizes"), self.group.size == 1 and weights is None
        q = self.like.new_empty(len(target.alphas), math.prod(shape))
        for part, tile in self._tiles(q.shape[1], alone and self.ledger.is_plain("scores", q.dtype)):
            if not alone:
                q[:, part] = column_quantile(tile, weights, target, self.group)
                continue
            mask = ~tile[:, None].isnan() if has_gaps else None
            q[:, part] = self.guarantee.quantile(tile[:, None], target.alphas, None, mask)[:, 0]
        return q.view(-1, *shape)

    def _whole_weights(self, target: Target) -> tuple[Tensor, Target]:
        """Integers add up alike in any order. Each keeps 62 - log2(fields) bits of the largest weight."""
        parts = [self._weights(block) for block in self.ledger.blocks()]
        weights = torch.cat([self.like.new_zeros(1, dtype=torch.float64), *parts])
        largest = max(self.group.gather(weights.max().item()))
        self._found(weights if largest else None)
        shift = 62 - self.ledger.fields.bit_length() - math.frexp(max(largest, target.new_weight))[1]
        whole = [round(math.ldexp(weight, shift)) for weight in (target.new_weight, *weights[1:].tolist())]
        return weights.new_tensor(whole[1:], dtype=torch.int64), target._replace(new_weight=whole[0])

    def _tiles(self, columns: int, at_once: bool) -> Iterator[tuple[slice, Tensor]]:
        """A few points of all of this process's fields at a time. All processes take the same points."""
        ledger, size = self.ledger, self.like.itemsize
        fields, room = zip(
            *self.group.gather((len(ledger.table), ledger.table.space.block_bytes)), strict=True
        )
        width = columns if at_once else max(min(room) // (size * (max(fields) + _NUMBERS_PER_POINT)), 1)
        for first in range(0, columns, width):
            part = slice(first, min(first + width, columns))
            pieces = [ledger.read(block, "scores", part) for block in ledger.blocks(at_once, width * size)]
            empty = self.like.new_empty(0, part.stop - first)
            yield part, pieces[0].to(empty) if len(pieces) == 1 else torch.cat([empty, *pieces])
