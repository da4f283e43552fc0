"""Fields that the quantile never sees, and the width that a scale would give on them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from picp_fast.conformal.band import within
from picp_fast.conformal.evidence import Evidence, Observed, centered
from picp_fast.conformal.guarantees import Fraction, Guarantee, Marginal, Pointwise, Simultaneous
from picp_fast.conformal.ranks import Rational

_SAMPLED_POINTS = 1024  # of each field. Fields differ more than such samples do.
_LEAST_EXPLAINED = 0.1  # of the squared error
_MOST_SCORES = 1 << 22  # held at once, while candidates are compared


class Sample(NamedTuple):
    """One channel of the tuning fields, at equally many points of each field."""

    errors: Tensor  # (fields, points), absolute
    terms: Tensor  # (terms, fields, points), each with the mean 1, or zero everywhere
    sizes: Tensor  # (terms,), the means that they had
    alpha: Rational
    guarantee: Guarantee

    def of_fields(self, fields: Tensor) -> "Sample":
        return self._replace(errors=self.errors[fields], terms=self.terms[:, fields])

    def widths(self, weights: Tensor) -> Tensor:
        """The mean width for each row of weights, if the band were calibrated on these very fields."""
        alpha = max(self.alpha, Rational(1, len(self.errors) + 1))  # an infinite q would rank nothing
        # Candidates take the place of channels, which a simultaneous band must not join.
        guarantee = Fraction(1.0) if isinstance(self.guarantee, Simultaneous) else self.guarantee
        widths = []
        for part in weights.split(max(_MOST_SCORES // self.errors.numel(), 1)):
            scales = torch.tensordot(part, self.terms, 1)
            means = scales.mean(1)
            q = guarantee.quantile(
                torch.div(self.errors, scales, out=scales).transpose(0, 1), [alpha], None, None
            )
            widths.append(2 * (q.view(len(part), -1) * means).mean(1))
        return torch.cat(widths).nan_to_num_(math.inf, math.inf)


@dataclass(frozen=True)
class Tuning:
    """Whatever a method fits, it fits on these fields."""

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

    def fit_beta(self) -> tuple[float, ...] | None:
        """For each channel, the multiple of the error estimate that is nearest to the error.

        It is zero where the estimate explains little more than chance would, and None if that is everywhere.
        """
        estimate = self.gather(lambda evidence: evidence.estimate).double() * self.mask
        error, axes = self.error.double(), [0, *range(2, estimate.ndim)]
        product = (estimate * error).sum(axes)
        beta = product / (estimate**2).sum(axes)
        explains = beta * product > _LEAST_EXPLAINED * (error**2).sum(axes)
        return tuple(beta.where(explains, 0).tolist()) if explains.any() else None

    def error_maps(self) -> tuple[Tensor, Tensor]:
        """The mean relative size of the error at each point; and for each field, that of all the others.

        A map flatters the fields that it was made from, so it is judged by the second.
        """
        size = self.error.abs()
        mean = size.transpose(0, 1).flatten(1).sum(1) / self.mask.transpose(0, 1).flatten(1).sum(1)
        size /= mean.view(-1, *[1] * (size.ndim - 2)).clamp_min_(torch.finfo(size.dtype).tiny)
        # One more field, of ones, speaks for the points that masks hide.
        total, count = size.sum(0) + 1, self.mask.sum(0) + 1
        return total / count, (total - size).clamp_min_(1) / (count - self.mask.int())

    def pick(self, values: Tensor) -> Tensor:
        """(fields, channels, *grid) -> (fields, channels, points), at the sampled points."""
        return values.reshape(*values.shape[:2], -1).gather(2, self._points)

    def samples(self, terms: Sequence[Tensor]) -> Iterator[Sample]:
        """For each channel. The `terms` have been picked."""
        for errors, values in zip(
            self.pick(self.error).abs_().unbind(1), torch.stack([*terms]).unbind(2), strict=True
        ):
            sizes = values.mean((1, 2))
            sizes = sizes.where(sizes > torch.finfo(sizes.dtype).tiny ** 0.75, math.inf)
            yield Sample(
                errors.contiguous(), values / sizes[:, None, None], sizes, self.alpha, self.guarantee
            )

    @cached_property
    def _points(self) -> Tensor:
        """Equally many from each field's mask, so that fields weigh the same and no mask is needed again."""
        shape, guarantee = (*self.mask.shape[:2], -1), self.guarantee
        mask = self.mask.reshape(shape)
        if self.prescribed is not None and isinstance(guarantee, Marginal | Fraction):
            interior = within(self.mask, ~self.prescribed, self.mask)
            assert interior is not None
            interior = interior.reshape(shape)
            mask = interior.where(interior.any(2, keepdim=True), mask)
        ranks = mask.cumsum(2)
        most = int(ranks.max())
        places = (torch.arange(most, dtype=torch.float64) + 0.5) / most
        # A sample would miss the extremes that the other guarantees turn on.
        if isinstance(guarantee, Marginal | Pointwise) or (
            isinstance(guarantee, Fraction) and guarantee.gamma <= 0.99
        ):
            places = places[
                torch.randperm(most, generator=torch.Generator().manual_seed(0))[:_SAMPLED_POINTS]
            ]
        return torch.searchsorted(ranks, (places.to(mask.device) * ranks[..., -1:]).long(), right=True)
