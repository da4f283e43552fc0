"""The little that the built-in methods need to know of the tuning samples: some of their points."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce

import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool1d

from picp_fast.conformal.engine.arithmetic import flat, grid_mean, grid_sum
from picp_fast.conformal.engine.masks import filled
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.evidence import Evidence, beyond
from picp_fast.conformal.guarantees import Pooling
from picp_fast.conformal.search import Trial
from picp_fast.conformal.tuning import Tuning
from picp_fast.ops.dispatch import widened

_POINTS = 1024  # Samples differ more than such choices of their points do.
_MOST_POINTS = 4096  # for a promise that turns on a sample's extremes
_SUSPECTS = 512  # for each factor: the points that may have the highest score
_ANY_SIZE = 1 << 16  # the places that points are chosen from, if samples differ in size
_MOST_SAMPLES = 1 << 22  # whose relative errors add up in 64 bits


class Points:
    """Chooses `size` points of each sample, spread by weight over its mask, but no prescribed ones."""

    def __init__(self, tuning: Tuning) -> None:
        region = Pooling(tuning.guarantee, tuning.prescribed).regions[0]
        gamma = getattr(tuning.guarantee, "gamma", 0)
        self.interior, self._varies = None if region is None else region.flatten(), None in tuning.shape
        self.available = _ANY_SIZE if self._varies else math.prod(tuning.shape[1:])
        self.available = self.available if region is None else int(region.count_nonzero())
        self.has_suspects = gamma > 1 - 4 / _MOST_POINTS and self.available > _MOST_POINTS
        self.size = min(_POINTS if gamma <= 0.99 or self.has_suspects else _MOST_POINTS, self.available)
        self._ranks = torch.arange(self.size)
        if self.size < self.available:
            generator = torch.Generator().manual_seed(0)
            self._ranks = torch.randperm(self.available, generator=generator, dtype=torch.int32)[
                : self.size
            ].long()
        self._unmasked = (
            self._ranks if self.interior is None else self.interior.cpu().nonzero()[self._ranks, 0]
        )

    def counted(self, mask: Tensor | None) -> Tensor | None:
        if mask is None or self.interior is None:
            return self.interior if mask is None else flat(mask)
        inside = flat(mask) & self.interior
        return inside.where(inside.any(2, keepdim=True), flat(mask))

    def of(self, evidence: Evidence) -> tuple[Tensor, Tensor]:
        """(samples, channels, size), and (samples, channels, 1): how many there were to choose from."""
        like, counted = flat(evidence.prediction), self.counted(evidence.mask)
        counts = torch.full((*like.shape[:2], 1), self.available, device=like.device)
        if evidence.mask is None and evidence.weights is None and not self._varies:
            return self._unmasked.to(like.device).expand(*like.shape[:2], -1), counts
        weights = (
            torch.ones_like(like) if evidence.weights is None else flat(evidence.weights).expand_as(like)
        )
        cumulative = widened(filled(weights, counted, 0)).cumsum(2)
        wanted = (self._ranks.to(cumulative) + 0.5) * cumulative[..., -1:] / self.available
        points = torch.searchsorted(cumulative, wanted, right=True).to(like.device)
        return points, counts if evidence.weights is not None else cumulative[..., -1:].long().to(like.device)


class Sketch:
    """One pass over the samples, which keeps |error| and some `factors` at equally many points of each.

    The first `size` are spread evenly. For a promise about extremes, those that may have the highest score
    follow. With `maps`, the factor "map" is added: the mean relative error at each point of a fixed grid.
    """

    def __init__(self, tuning: Tuning, factors: Callable[[Evidence], Columns], maps: bool = False) -> None:
        self._tuning = tuning
        self._maps = maps and len(tuning.shape) > 1 and None not in tuning.shape
        self._sums = torch.zeros((), dtype=torch.int64)
        self.columns = tuning.gather(lambda evidence: self._columns(evidence, factors(evidence)))
        self.error_map, self.size = self._finish_map() if self._maps else None, self._points.size
        if (most := int(self.columns["counts"].max())) < self.size == self._points.available:
            once = (2 * torch.arange(most) + 1) * self.size // (2 * most)  # each point of a small mask
            self.columns = {name: t[..., once] if t.shape[2] > 1 else t for name, t in self.columns.items()}

    def trials(self, terms: Sequence[str], samples: Tensor | slice = slice(None)) -> Iterator[Trial]:
        """For each channel. A term is a product of factors, such as "residual * sigma"."""
        errors = self.columns["error"]
        factors = self.columns | {"constant": self.columns["error"].new_ones(())}
        products = [reduce(torch.mul, map(factors.__getitem__, term.split(" * "))) for term in terms]
        for error, *parts in zip(
            *(t.expand_as(errors)[samples].unbind(1) for t in (errors, *products)), strict=True
        ):
            values = torch.stack(parts)
            sizes = values[..., : self.size].mean((1, 2))
            sizes = sizes.where(sizes > torch.finfo(sizes.dtype).tiny ** 0.75, math.inf)
            values /= sizes[:, None, None]
            yield Trial(
                error.contiguous(), values, sizes, self._tuning.alpha, self._tuning.guarantee, self.size
            )

    @cached_property
    def _points(self) -> Points:
        return Points(self._tuning)

    def _columns(self, evidence: Evidence, factors: Columns) -> Columns:
        error = factors.pop("error") if "error" in factors else beyond(evidence.error, evidence.sources.side)
        points, counts = self._points.of(evidence)
        if self._points.has_suspects:
            sizes = filled(flat(error), self._points.counted(evidence.mask), -1)
            varying = [flat(factor) for factor in factors.values() if factor.shape[2:] == error.shape[2:]]
            scores = [sizes, *(sizes / (factor + grid_mean(factor) / 8) for factor in varying)]
            points = torch.cat([points, *(_suspects(score, points) for score in scores)], 2)
        columns = {"points": points, "counts": counts}
        for name, values in (factors | {"error": error}).items():
            is_uniform = values.shape[2:] != error.shape[2:]
            columns[name] = flat(values) if is_uniform else flat(values.expand_as(error)).gather(2, points)
        return columns | ({"mean error": self._add_to_map(flat(error), evidence.mask)} if self._maps else {})

    def _add_to_map(self, error: Tensor, mask: Tensor | None) -> Tensor:
        """Sizes are added as integers, whose sum is the same in any order. Gives each sample's mean."""
        counts = error.shape[2] if mask is None else flat(mask).count_nonzero(2)[..., None]
        means = (grid_sum(error) / counts).clamp_min_(torch.finfo(error.dtype).tiny ** 0.5)
        if not self._sums.ndim:
            self._sums = error.new_zeros(2, *error.shape[1:], dtype=torch.int64)
        for sizes in (error / means).mul_(self._unit):
            self._sums[0] += sizes.long()
        if mask is not None:
            self._sums[1] += flat(~mask).sum(0)
        return means

    def _finish_map(self) -> Tensor:
        """A map flatters the samples that it was made from, so each gets the map of the others."""
        columns, error, shape = self.columns, self.columns["error"], self._tuning.shape
        sums = self._sums.to(error.device).expand(2, shape[0], math.prod(shape[1:]))
        sizes, hidden = self._tuning.group.sum(sums.contiguous())
        # One more sample, of ones, speaks for the points that masks hide.
        total, count = sizes.to(error.dtype).div_(self._unit).add_(1), hidden.neg_().add_(len(error) + 1)
        own_total, own_count = (
            t.expand(len(error), -1, -1).gather(2, columns["points"]) for t in (total, count)
        )
        columns["map"] = (own_total - error / columns["mean error"]).clamp_min_(1) / (own_count - 1)
        return total.div_(count).view(shape)

    @property
    def _unit(self) -> float:
        return 2.0 ** (63 - (_MOST_SAMPLES * math.prod(self._tuning.shape[1:])).bit_length())


def _suspects(scores: Tensor, spread: Tensor) -> Tensor:
    """The highest score in each stretch of the sample. One with none that counts gives a `spread` point."""
    highest, points = adaptive_max_pool1d(scores, _SUSPECTS, return_indices=True)
    return points.where(highest >= 0, spread[..., :_SUSPECTS])
