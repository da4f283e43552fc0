"""What a band promises. Ranks count samples, since the points of one sample are not exchangeable."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from picp_fast.conformal.engine.arithmetic import flat
from picp_fast.conformal.engine.masks import filled
from picp_fast.conformal.engine.quantile import Pool, quantile
from picp_fast.conformal.engine.ranks import Rational, exact
from picp_fast.conformal.engine.store import Columns
from picp_fast.ops import kth_value
from picp_fast.ops.dispatch import widened
from picp_fast.ops.histogram import keys_of
from picp_fast.physics import storable

_FEWEST_SHARES = 1 << 13  # into which a sample's point weights are divided


class Guarantee(Protocol):
    """What a band promises, told by which of a sample's scores must stay under q.

    A score is the least q at which the band would cover a point. The library finds the q that a new sample's
    pooled scores stay under, on average, with probability 1 - α. This one covers the mean score:

        class MeanScore:
            def pool(self, scores, mask):
                return scores.flatten(2).nanmean(2, keepdim=True)

    It may also have:

    - `is_joint = True`: the promise is for all channels together. `pool` then gives one score for each.
    - `regions(prescribed)`: bool tensors of the grid's shape, or None for all of it, that are each pooled
      alone. A point gets the largest q among its regions.
    - `gamma`: the share of a sample that must be covered. Near 1, tuning looks for the extreme points.
    - `quantile(scores, alphas, tuning, mask)`, in place of `pool`, for a q that is no quantile. It gets all
      calibration and tuning scores in memory, zero outside the mask, and returns (levels, channels, ...).
    """

    def pool(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        """(samples, channels, *grid) -> (samples, channels, pooled scores), for one q in each channel, or
        (samples, channels, *grid, pooled scores), for one at each point.

        Outside the `mask`, if there is one, scores are NaN, and a NaN in the result does not count. Tuning
        passes some of the points, as a grid of one axis. So do point weights, under which each score
        comes in proportion to its weight. No sample's result may depend on another sample.
        """


@storable
@dataclass(frozen=True)
class Marginal:
    """The default guarantee: in each channel, the band covers 1 - α of a new sample's points, on average."""

    def pool(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        return flat(scores)

    def regions(self, prescribed: Tensor) -> Sequence[Tensor | None]:
        """Prescribed points on a boundary are easy, and would hide a shortfall in the interior."""
        return ~prescribed, prescribed


@storable
@dataclass(frozen=True)
class Pointwise:
    """Each fixed point of each channel is covered with probability 1 - α. Each has its own q."""

    def pool(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        return scores[..., None]


@storable
@dataclass(frozen=True)
class Simultaneous:
    """All of a new sample, in all its channels, is covered with probability 1 - α."""

    is_joint = True
    gamma = 1

    def pool(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        return flat(filled(scores, mask, -math.inf)).amax(2, keepdim=True)


@storable
@dataclass(frozen=True)
class Fraction:
    """A guarantee: with probability 1 - α, the band covers at least `gamma` of a new sample's points.

    It holds for each channel on its own. Pass it as `guarantee=pf.Fraction(0.95)`.
    """

    gamma: float

    def __post_init__(self) -> None:
        if not 0 < exact(self.gamma, "gamma") <= 1:
            raise ValueError(f"gamma must be above 0 and at most 1, got {self.gamma!r}")
        object.__setattr__(self, "gamma", float(exact(self.gamma, "gamma")))

    @property
    def name(self) -> str:
        return f"fraction of {self.gamma:g}"

    def pool(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        gamma, rows = exact(self.gamma, "gamma"), flat(filled(scores, mask, math.inf))
        if mask is None:
            return kth_value(rows, math.ceil(gamma * rows.shape[2]), dim=2)[..., None]
        sizes = flat(mask).count_nonzero(2)
        result = rows.new_full(sizes.shape, math.nan)
        for size in filter(None, sizes.unique().tolist()):
            alike = sizes == size
            chosen = rows.flatten(0, 1) if alike.all() else rows[alike]
            result[alike] = kth_value(chosen, math.ceil(gamma * size), dim=1)
        return result[..., None]

    def regions(self, prescribed: Tensor) -> Sequence[Tensor | None]:
        """As for `Marginal`, and the whole too: two parts may fall short on different samples."""
        return ~prescribed, prescribed, None


_NAMED: dict[str, Guarantee] = {
    "marginal": Marginal(),
    "pointwise": Pointwise(),
    "simultaneous": Simultaneous(),
}


def as_guarantee(guarantee: str | Guarantee) -> Guarantee:
    if isinstance(guarantee, str) and guarantee in _NAMED:
        return _NAMED[guarantee]
    if isinstance(guarantee, type | str) or not (
        hasattr(guarantee, "pool") or hasattr(guarantee, "quantile")
    ):
        raise ValueError(
            f"unknown guarantee {guarantee!r}: expected {', '.join(map(repr, _NAMED))}, "
            "pf.Fraction(gamma), or an object with a `pool` method"
        )
    return guarantee


class Pooling:
    """A guarantee at work: from scores to a column for each of its regions, and from those to q.

    A joint promise takes the highest of the channels' scores, each over its typical `size`. Without sizes,
    each of C channels gets α/C.
    """

    def __init__(
        self,
        guarantee: Any,
        prescribed: Tensor | None = None,
        sizes: tuple[float, ...] | None = None,
        joins: bool = True,
    ) -> None:
        self.guarantee, self._prescribed, self.sizes = guarantee, prescribed, sizes
        self.is_custom = hasattr(guarantee, "quantile")
        self.is_joint = joins and not self.is_custom and getattr(guarantee, "is_joint", False)
        has_regions = prescribed is not None and hasattr(guarantee, "regions") and not prescribed.all()
        self.regions: Sequence[Tensor | None] = guarantee.regions(prescribed) if has_regions else [None]
        self.names = ["scores", *(f"scores {number}" for number in range(1, len(self.regions)))]
        self._points = [
            None if region is None else region.flatten().nonzero()[:, 0] for region in self.regions
        ]

    @cached_property
    def is_pointwise(self) -> bool:
        """Whether q differs from point to point, which ties it to one grid."""
        return not self.is_custom and self.guarantee.pool(torch.ones(1, 1, 2), None).ndim > 3

    def around(self, prescribed: Tensor | None) -> "Pooling":
        """For samples with those prescribed points."""
        return self if prescribed is self._prescribed else Pooling(self.guarantee, prescribed, self.sizes)

    def on_any_grid(self) -> "Pooling":
        """The same columns, for samples that differ in size. All points get the largest q of any region."""
        pooling = copy(self)
        pooling.regions = [None] * len(self.regions)
        return pooling

    def refuse_custom(self, what: str) -> None:
        if self.is_custom:
            raise ValueError(f"{what} need a guarantee with `pool`, and no `quantile` of its own")

    def pool(self, scores: Tensor, mask: Tensor | None, weights: Tensor | None = None) -> Columns:
        scores, columns = filled(scores, mask, math.nan), {}
        for name, points in zip(self.names, self._points, strict=True):
            own, own_mask = _at(scores, points), None if mask is None else _at(mask, points)
            if weights is not None and not self.is_pointwise:
                own, own_mask = _equally_weighted(own, own_mask, _at(weights, points))
            columns[name] = own if self.is_custom else self._joined(self.guarantee.pool(own, own_mask))
        return columns

    def levels(self, alphas: Sequence[Rational], channels: int) -> Sequence[Rational]:
        return [alpha / channels for alpha in alphas] if self.is_joint and self.sizes is None else alphas

    def quantiles(
        self,
        pools: Sequence[Pool],
        alphas: Sequence[Rational],
        new_weight: float = 1.0,
        tuning: Tensor | None = None,
        warned: int | None = None,
    ) -> list[Tensor]:
        """For each region: (levels, channels), or (levels, channels, *grid)."""
        if not self.is_custom:
            return [quantile(pool, self.levels(alphas, pool.shape[0]), new_weight, warned) for pool in pools]
        wholes = [(scores := pool.whole(), ~scores.isnan() if pool.has_gaps else None) for pool in pools]
        return [self.guarantee.quantile(filled(s, mask, 0), alphas, tuning, mask) for s, mask in wholes]

    def quantile(self, pools: Sequence[Pool], alphas: Sequence[Rational], new_weight: float = 1.0) -> Tensor:
        found = self.quantiles(pools, alphas, new_weight)
        return self.widest(found) if pools[0].has_gaps or len(found) > 1 else found[0]

    def of_columns(self, columns: Columns, has_gaps: bool, alphas: Sequence[Rational]) -> Tensor:
        return self.quantile([Pool.of(columns[name], has_gaps) for name in self.names], alphas)

    def of_scores(self, scores: Tensor, mask: Tensor | None, alphas: Sequence[Rational]) -> Tensor:
        return self.of_columns(self.pool(scores, mask), mask is not None, alphas)

    def widest(self, quantiles: Sequence[Tensor]) -> Tensor:
        """At each point, the largest q among its regions. A NaN is a q that no sample speaks for."""
        if len(quantiles) == 1:
            return quantiles[0].nan_to_num(math.inf, math.inf, -math.inf)
        seen = [q.nan_to_num(math.inf, math.inf, -math.inf) for q in quantiles if not q.isnan().all()]
        grid = next((region.shape for region in self.regions if region is not None), None)
        if grid is None or len(seen) < len(quantiles):  # grids differ, or masks hide a region
            return torch.stack(seen).amax(0)
        spread = [q.view(*q.shape, *[1] * len(grid)).expand(*q.shape, *grid) for q in seen]
        pairs = zip(spread, self.regions, strict=True)
        return torch.stack([q if r is None else q.where(r.to(q.device), -math.inf) for q, r in pairs]).amax(0)

    def _joined(self, pooled: Tensor) -> Tensor:
        if not self.is_joint or self.sizes is None:
            return pooled
        sizes = torch.tensor(self.sizes, dtype=torch.float64)[:, None]
        joint = (pooled.cpu() / sizes).amax(1, keepdim=True) * sizes
        return (joint + joint.abs() * 2 * math.ulp(1.0)).to(
            pooled.dtype
        )  # (s / size) · size can round below s


def _equally_weighted(scores: Tensor, mask: Tensor | None, weights: Tensor) -> tuple[Tensor, Tensor | None]:
    """Each sample's weighted quantiles at 1/m, 2/m, ..., 1, which stand for its scores and weigh the same.

    Each is the highest in its share of the weight, so no less is covered, and at most 1/m more.
    """
    scores, weights = (
        flat(scores),
        filled(flat(weights.expand_as(scores)), None if mask is None else flat(mask), 0),
    )
    order, points = keys_of(scores.contiguous()).argsort(2), scores.shape[2]
    cumulative, count = widened(weights.gather(2, order)).cumsum_(2), points * -(-_FEWEST_SHARES // points)
    shares = torch.arange(1, count + 1).to(cumulative) * (cumulative[..., -1:] * ((1 - 1e-12) / count))
    shares[..., -1] = cumulative[..., -1]
    scores = scores.gather(2, order.gather(2, torch.searchsorted(cumulative, shares).to(order.device)))
    return scores, None if mask is None else ~scores.isnan()


def _at(values: Tensor, points: Tensor | None) -> Tensor:
    if points is None:
        return values
    return flat(values).gather(2, points.to(values.device).expand(*values.shape[:2], -1))
