"""Fields that the quantile never sees, on which a method fits its scale."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from picp_fast._utils.group import Group
from picp_fast.conformal.arithmetic import field_sums, per_channel
from picp_fast.conformal.evidence import Evidence, Observed, Sources, centered
from picp_fast.conformal.fitting.search import Sample
from picp_fast.conformal.fitting.sketch import Sampling, Sketch
from picp_fast.conformal.guarantees import Guarantee
from picp_fast.conformal.masks import count_points
from picp_fast.conformal.ranks import Rational

_LEAST_EXPLAINED = 0.1  # of the squared error


@dataclass(frozen=True)
class Tuning:
    """Whatever a method fits, it fits on these fields, which are whole and in memory.

    The built-in methods read only `evidence`, `error_maps` and `samples`, which a `SketchedTuning` has too.
    """

    batches: Sequence[Observed]
    alpha: Rational
    guarantee: Guarantee
    prescribed: Tensor | None = None
    beta: tuple[float, ...] | None = None

    def gather(self, function: Callable[[Evidence], Tensor]) -> Tensor:
        """`function` of all the fields, as (fields, channels, *grid)."""
        return torch.cat([function(batch.evidence).expand_as(batch.truth) for batch in self.batches])

    @cached_property
    def mask(self) -> Tensor:
        masks = [torch.ones_like(truth, dtype=torch.bool) if m is None else m for _, truth, m in self.batches]
        return torch.cat(masks)

    @cached_property
    def error(self) -> Tensor:
        """truth - center, and zero outside the mask."""
        centers = self.gather(lambda evidence: centered(evidence.prediction, evidence, self.beta))
        error = torch.cat([batch.truth for batch in self.batches]) - centers
        return error.to(centers.dtype).masked_fill_(~self.mask, 0)

    def pick(self, values: Tensor) -> Tensor:
        """(fields or 1, channels, *grid) -> (fields, channels, points), at the sampled points."""
        points = self.sampled("points")
        return values.reshape(*values.shape[:2], -1).expand(len(points), -1, -1).gather(2, points)

    def sampled(self, name: str) -> Tensor:
        """That column of the fields' sketches. If all masks are small, each of their points is there once."""
        values, size = self._column(name), self._sampling.size
        return values[..., self._once] if size == self._sampling.available and self._most < size else values

    @cached_property
    def evidence(self) -> Evidence:
        """At the sampled points, as if they were the grid."""
        return _SampledEvidence(self)

    def fit_beta(self) -> tuple[float, ...] | None:
        """For each channel, the multiple of the error estimate that is nearest to the error.

        It is zero where the estimate explains little more than chance would, and None if that is everywhere.
        """
        product, estimate, error = self._column("moments").sum(0).unbind(1)
        beta = product / estimate
        explains = beta * product > _LEAST_EXPLAINED * error
        return tuple(beta.where(explains, 0).tolist()) if explains.any() else None

    def error_maps(self) -> tuple[Tensor, Tensor]:
        """The mean relative size of the error at each point; and at each field's sample, that of the others.

        A map flatters the fields that it was made from, so it is judged by the second. Sizes are added as
        integers, whose sum is the same in any order.
        """
        like, shape, group = self._sampled_errors, self._shape, self._group
        own = []
        for size, mask in self._sizes():
            sums = field_sums(size)
            counts = torch.full_like(sums, size[0, 0].numel()) if mask is None else count_points(mask)
            own += torch.stack([sums, counts], 2).tolist()
        by_channel = zip(*(field for fields in group.gather(own) for field in fields), strict=True)
        means = [math.fsum(s for s, _ in pairs) / sum(count for _, count in pairs) for pairs in by_channel]
        means = [max(mean, torch.finfo(like.dtype).tiny) for mean in means]

        one = 2.0 ** (62 - (len(like) * math.prod(shape[1:])).bit_length())
        total, hidden = like.new_zeros(shape, dtype=torch.int64), like.new_zeros((), dtype=torch.int32)
        for size, mask in self._sizes():
            for field_size in size.div_(per_channel(means, size)).mul_(one):
                total += field_size.long()
            hidden = hidden if mask is None else hidden + (~mask).sum(0, dtype=torch.int32)
        if self._has("whole mask"):
            hidden = group.sum(hidden.expand(shape).contiguous())
        # One more field, of ones, speaks for the points that masks hide.
        total = group.sum(total).to(like.dtype).div_(one).add_(1)
        count = (len(like) + 1 - hidden).expand(shape)
        others = (self.pick(total[None]) - like / per_channel(means, like)).clamp_min_(1)
        return total.div_(count), others / (self.pick(count[None]) - 1)

    def samples(self, terms: Sequence[Tensor]) -> Iterator[Sample]:
        """For each channel. The `terms` are at the sampled points."""
        errors, spread = self._sampled_errors, self._sampling.size
        for error, *parts in zip(*(t.expand_as(errors).unbind(1) for t in (errors, *terms)), strict=True):
            values = torch.stack(parts)
            sizes = values[..., :spread].mean((1, 2))
            sizes = sizes.where(sizes > torch.finfo(sizes.dtype).tiny ** 0.75, math.inf)
            values /= sizes[:, None, None]
            yield Sample(error.contiguous(), values, sizes, self.alpha, self.guarantee, spread)

    @cached_property
    def _sampled_errors(self) -> Tensor:
        center = centered(self.evidence.prediction, self.evidence, self.beta)
        return (self.sampled("truth") - center).to(center.dtype).abs_()

    @cached_property
    def _most(self) -> int:
        return int(self._column("counts").max())

    @property
    def _once(self) -> Tensor:
        return (2 * torch.arange(self._most) + 1) * self._sampling.size // (2 * self._most)

    # Where the fields are.

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(self.batches[0].truth.shape[1:])

    @property
    def _sources(self) -> Sources:
        return self.batches[0].evidence.sources

    @property
    def _group(self) -> Group:
        return Group()

    @cached_property
    def _sampling(self) -> Sampling:
        return Sampling(self.guarantee, self._shape[1:], self.prescribed, bounded=False)

    @cached_property
    def _sketches(self) -> list[Sketch]:
        return [Sketch(batch, self._sampling) for batch in self.batches]

    def _column(self, name: str) -> Tensor:
        return torch.cat([sketch.column(name) for sketch in self._sketches])

    def _has(self, name: str) -> bool:
        evidence = self.batches[0].evidence
        return {"sigma": evidence.has_sigma, "low": evidence.quantiles is not None, "whole mask": True}[name]

    def _sizes(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        """|error| in new memory, and the mask, for some of this process's fields at a time."""
        yield self.error.abs(), self.mask


class _SampledEvidence(Evidence):
    def __init__(self, tuning: Tuning) -> None:
        prediction, self._tuning = tuning.sampled("prediction"), tuning
        quantiles = (tuning.sampled("low"), tuning.sampled("high")) if tuning._has("low") else None
        super().__init__(prediction, prediction, range(len(prediction)), tuning._sources, None, quantiles)

    @property
    def has_sigma(self) -> bool:
        return self._tuning._has("sigma")

    @cached_property
    def residual(self) -> Tensor:
        return self._tuning.sampled("residual")

    @cached_property
    def estimate(self) -> Tensor:
        return self._tuning.sampled("estimate")

    @cached_property
    def mean_estimate(self) -> Tensor:
        return self._tuning._column("mean estimate")

    @cached_property
    def sigma(self) -> Tensor:
        return self._tuning.sampled("sigma")
