"""What a band promises. Ranks count fields, since the points of one field are not exchangeable."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from picp_fast._utils.checks import refuse_samples
from picp_fast._utils.group import Group
from picp_fast.conformal.masks import checked_mask, count_points, filled, refuse_empty_masks
from picp_fast.conformal.ranks import (
    Rational,
    exact,
    exact_alphas,
    has_levels,
    select_among_present,
    select_quantile,
)
from picp_fast.conformal.streaming.counting import Census, Pool, Target, pooled_quantile, refuse_weightless
from picp_fast.ops import kth_value
from picp_fast.ops.dispatch import capturing

Join = Callable[[Tensor], Tensor]  # (channels, fields) -> (1, fields)


@runtime_checkable
class Guarantee(Protocol):
    def quantile(
        self, scores: Tensor, alphas: Sequence[Rational], tuning: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        """Scores (fields, channels, *grid) -> q (levels, channels), or (levels, channels, *grid).

        Only the scores in `mask` count. It has their shape, and some point of each channel of each field.
        Anything fitted may depend only on `tuning`, the scores of other fields. A NaN score must give a NaN.
        """


@dataclass(frozen=True)
class Marginal:
    """The expected covered fraction of a new field is at least 1 - α, in each channel."""

    def quantile(
        self, scores: Tensor, alphas: Sequence[Rational], tuning: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        if mask is None:
            pooled = scores.transpose(0, 1).flatten(1)
            return select_quantile(pooled, alphas, dim=1, points=math.prod(scores.shape[2:]))
        block = filled(scores.detach(), mask, math.inf).reshape(*scores.shape[:2], -1)
        largest = block.amax((0, 2))
        like = largest.to(torch.promote_types(scores.dtype, torch.float32))
        pool = Pool(lambda: [block], [Census(len(scores), count_points(mask).cpu(), None)], like, Group())
        q = refuse_weightless(pooled_quantile(pool, Target(alphas))).to(scores.dtype)
        if scores.requires_grad:  # the same values, taken from the scores
            rows = _by_channel(scores.where(mask, -math.inf)).flatten(1)
            q = rows.where(rows <= q[..., None], -math.inf).amax(2).where(q.isfinite(), q)
        return q.masked_fill(largest.isnan(), math.nan)


@dataclass(frozen=True)
class Pointwise:
    """Each fixed point of each channel is covered with probability at least 1 - α."""

    def quantile(
        self, scores: Tensor, alphas: Sequence[Rational], tuning: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        if mask is not None:
            return select_among_present(scores, mask, alphas)
        return select_quantile(scores.transpose(0, 1), alphas, dim=1)


@dataclass(frozen=True)
class Simultaneous:
    """The whole field, all channels together, is covered with probability at least 1 - α."""

    def field_scores(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        """(channels, fields): the least q that would cover each."""
        return _by_channel(filled(scores, mask, -math.inf)).amax(2)

    def quantile(
        self, scores: Tensor, alphas: Sequence[Rational], tuning: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        maxima = self.field_scores(scores, mask)

        def select(join: Join | None, alphas: Sequence[Rational]) -> Tensor:
            return select_quantile(maxima if join is None else join(maxima), alphas, dim=1)

        return self.joined(select, len(maxima), alphas, tuning).to(scores.dtype)

    def joined(
        self,
        select: Callable[[Join | None, Sequence[Rational]], Tensor],
        channels: int,
        alphas: Sequence[Rational],
        tuning: Tensor | None,
    ) -> Tensor:
        """(levels, channels), where `select` gives the quantiles of the fields' maxima, or of their join."""
        if tuning is None or channels == 1:
            return select(None, [alpha / channels for alpha in alphas])
        sizes = _by_channel(tuning).amax(2).double().mean(1)
        sizes = torch.where((sizes > 0) & sizes.isfinite(), sizes, 1.0)
        q = select(lambda maxima: (maxima / sizes[:, None]).amax(0, keepdim=True), alphas) * sizes
        return q + q.abs() * 2 * math.ulp(1.0)  # (s / size) * size can round below s


@dataclass(frozen=True)
class Fraction:
    """In each channel, at least `gamma` of the field is covered with probability at least 1 - α."""

    gamma: float

    def __post_init__(self) -> None:
        if not 0 < exact(self.gamma, "gamma") <= 1:
            raise ValueError(f"gamma must be above 0 and at most 1, got {self.gamma!r}")
        object.__setattr__(self, "gamma", float(exact(self.gamma, "gamma")))

    def field_scores(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        """(channels, fields): the least q that would cover enough of each, or NaN if its mask is empty."""
        gamma, rows = exact(self.gamma, "gamma"), _by_channel(scores)
        if mask is None:
            return kth_value(rows, math.ceil(gamma * rows.shape[2]), dim=2)
        rows, sizes = _by_channel(filled(scores, mask, math.inf)), count_points(mask).T
        result = rows.new_full(sizes.shape, math.nan)
        for size in filter(None, sizes.unique().tolist()):
            alike = sizes == size
            chosen = rows.flatten(0, 1) if alike.all() else rows[alike]
            result[alike] = kth_value(chosen, math.ceil(gamma * size), dim=1)
        return result

    def quantile(
        self, scores: Tensor, alphas: Sequence[Rational], tuning: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        return select_quantile(self.field_scores(scores, mask), alphas, dim=1)


def _by_channel(scores: Tensor) -> Tensor:
    """(channels, fields, points), which is how the predictor lays scores out in memory."""
    return scores.transpose(0, 1).reshape(scores.shape[1], len(scores), -1)


BUILT_IN = Marginal, Pointwise, Simultaneous, Fraction  # a subclass may do anything, and is not one of them

_NAMED: dict[str, Guarantee] = {
    "marginal": Marginal(),
    "pointwise": Pointwise(),
    "simultaneous": Simultaneous(),
}


def as_guarantee(guarantee: str | Guarantee) -> Guarantee:
    if isinstance(guarantee, str) and guarantee in _NAMED:
        return _NAMED[guarantee]
    # A check against the protocol takes longer than a small quantile.
    if isinstance(guarantee, type) or not hasattr(guarantee, "quantile"):
        raise ValueError(
            f"unknown guarantee {guarantee!r}: expected {', '.join(map(repr, _NAMED))}, "
            "pf.Fraction(gamma), or an object with a `quantile` method"
        )
    return guarantee


def conformal_quantile(
    scores: Tensor | Sequence[Tensor],
    alpha: float | Sequence[float],
    guarantee: str | Guarantee = "marginal",
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """The threshold q that a new field's scores stay at or under, in the sense of `guarantee`.

    `scores` is (fields, *points), or a list of fields, whose grids may differ. Only the points in `mask`
    count, and each field weighs the same. The result is a scalar, or has the shape of one field for
    "pointwise"; a sequence of `alpha` adds a leading axis. Too few fields give infinity and a warning.
    """
    alphas, guarantee = exact_alphas(alpha), as_guarantee(guarantee)
    scores, mask = checked_scores(scores, guarantee, mask)
    if mask is not None:
        refuse_empty_masks(mask, range(len(scores)))
    q = guarantee.quantile(scores, alphas, None, mask)[:, 0]
    # Selection passes a NaN on, so clean scores are read only once. A CUDA graph gets the NaN.
    if not capturing(q) and math.isnan(q.detach() if q.numel() == 1 else q.detach().max()):
        refuse_samples(scores.isnan(), range(len(scores)), "has a NaN score")
    return q if has_levels(alpha) else q[0]


def checked_scores(
    scores: Tensor | Sequence[Tensor], guarantee: Guarantee, mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """A user's scores and mask as (fields, 1, *points), with zeros outside the mask."""
    if isinstance(scores, list | tuple) and len({np.shape(field) for field in scores}) > 1:
        if mask is not None or isinstance(guarantee, Pointwise):
            raise ValueError("a mask and the pointwise guarantee need all fields on one grid")
        fields = [_as_tensor(field).flatten() for field in scores]
        scores = pad_sequence(fields, batch_first=True)
        mask = pad_sequence([torch.ones_like(field, dtype=torch.bool) for field in fields], batch_first=True)
    scores = _as_tensor(scores)
    if scores.ndim == 0 or scores.numel() == 0:
        raise ValueError(f"scores must be (fields, *points) and not empty, got shape {tuple(scores.shape)}")
    if mask is None:
        return scores[:, None], None
    mask = checked_mask(mask, scores.shape).to(scores.device)
    return filled(scores, mask, 0)[:, None], mask[:, None]


def _as_tensor(scores: object) -> Tensor:
    if isinstance(scores, list | tuple) and scores and isinstance(scores[0], Tensor):
        scores = torch.stack(scores)
    if not isinstance(scores, Tensor):
        scores = torch.from_numpy(np.array(scores))
    if scores.is_complex():
        raise TypeError(f"scores must be real numbers, got {scores.dtype}")
    return scores if scores.is_floating_point() else scores.double()  # q may be ∞
