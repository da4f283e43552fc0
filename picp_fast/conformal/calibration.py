"""The result of a calibration, and the steps from evidence to scores and from scores to q."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from picp_fast._utils.checks import refuse_samples
from picp_fast.conformal.band import Outline
from picp_fast.conformal.evidence import Evidence, Observed, centered
from picp_fast.conformal.guarantees import Fraction, Guarantee, Marginal, Simultaneous
from picp_fast.conformal.masks import filled, within
from picp_fast.conformal.ranks import Rational
from picp_fast.conformal.scales import Blend, Scale


class Scores(NamedTuple):
    values: Tensor  # (fields, channels, *grid), and zero outside the mask
    mask: Tensor | None

    @staticmethod
    def join(parts: Sequence["Scores"]) -> "Scores":
        """With each channel contiguous, which is how guarantees read them."""
        values = torch.cat([part.values.transpose(0, 1) for part in parts], 1).transpose(0, 1)
        if all(part.mask is None for part in parts):
            return Scores(values, None)
        masks = [torch.ones_like(v, dtype=torch.bool) if mask is None else mask for v, mask in parts]
        return Scores(values, torch.cat(masks))

    def to(self, device: torch.device) -> "Scores":
        return Scores(self.values.to(device), None if self.mask is None else self.mask.to(device))

    def state(self) -> dict[str, Tensor]:
        return {"scores": self.values} | ({} if self.mask is None else {"mask": self.mask})

    def condensed(self, guarantee: Guarantee, prescribed: Tensor | None) -> "Scores":
        """As fields of one point, if that is all that the guarantee reads of them."""
        if type(guarantee) not in (Simultaneous, Fraction) or len(parts_of(guarantee, prescribed)) > 1:
            return self
        assert isinstance(guarantee, Simultaneous | Fraction)
        return Scores(guarantee.field_scores(*self).T[..., None], None)

    def select(self, *index: Tensor | slice) -> "Scores":
        return Scores(self.values[index], None if self.mask is None else self.mask[index])


@dataclass(frozen=True)
class Form:
    """All of a band but q."""

    scale: Scale
    beta: tuple[float, ...] | None  # the centre is prediction + β ê
    between_quantiles: bool  # as in CQR

    def outline(self, evidence: Evidence) -> Outline:
        prediction, scale = evidence.prediction, self.scale(evidence)
        if not isinstance(self.scale, Blend) and scale.numel() and not scale.min() > 0:  # ours have a floor
            problem = "has a scale that is NaN or not positive"
            refuse_samples(~(scale > 0).expand_as(prediction), evidence.indices, problem)
        low = high = center = centered(prediction, evidence, self.beta)
        if self.between_quantiles:
            assert evidence.quantiles is not None
            low, high = (centered(bound, evidence, self.beta) for bound in evidence.quantiles)
        return Outline(prediction, center, low, high, scale)

    def scores(self, batch: Observed) -> Scores:
        (evidence, truth, mask), values = batch, None
        if self.beta is None and not self.between_quantiles and isinstance(self.scale, Blend):
            values = self.scale.fused_scores(evidence, truth)
        if values is None:
            values = self.outline(evidence).scores(truth)
        if math.isnan(values.sum()):
            refuse_samples(values.isnan(), evidence.indices, "has a NaN score: check its residual")
        return Scores(filled(values, mask, 0), mask)


@dataclass(frozen=True)
class Calibration(Form):
    """What `calibrate` found."""

    q: Tensor  # (levels, channels), or (levels, channels, *grid)
    shape: tuple[int, ...]  # of one field: (channels, *grid)
    prescribed: Tensor | None  # (*grid), where a boundary condition gives the value
    fields: int  # that the quantile saw
    tuning_fields: int
    weights: str | None  # a hash of the model's

    @property
    def uses_physics(self) -> bool:
        """A user's own scale is taken to."""
        return self.beta is not None or not isinstance(self.scale, Blend) or self.scale.uses_physics


class Region(NamedTuple):
    """Points that share a q."""

    points: Tensor | None  # (*grid), or None for all
    fields: Tensor | slice  # those that have such points in their mask
    scores: Scores


def parts_of(guarantee: Guarantee | None, prescribed: Tensor | None) -> list[Tensor | None]:
    """Prescribed points are easy, and would hide a shortfall in the interior, so they are calibrated apart.

    Pointwise and simultaneous promises hold for the interior anyway. None is the whole field.
    """
    if prescribed is None or not isinstance(guarantee, Marginal | Fraction):
        return [None]
    # Two parts that each fail with probability α may fail on different fields.
    return [~prescribed, prescribed, None] if isinstance(guarantee, Fraction) else [~prescribed, prescribed]


def regions(scores: Scores, guarantee: Guarantee, prescribed: Tensor | None) -> list[Region]:
    """Only the whole field, if the masks hide a part."""
    whole, parts = Region(None, slice(None), scores), []
    for points in parts_of(guarantee, prescribed):
        if points is None:
            parts.append(whole)
            continue
        mask = within(scores.mask, points, scores.values)
        assert mask is not None
        present = mask.flatten(2).any(2).all(1)
        if not present.any():
            return [whole]
        fields = slice(None) if present.all() else present
        parts.append(Region(points, fields, Scores(scores.values, mask).select(fields)))
    return parts


def widest(quantiles: Sequence[Tensor], places: Sequence[Tensor | None]) -> Tensor:
    """At each point, the largest q among the regions that hold it."""
    if len(quantiles) == 1:
        return quantiles[0]
    grid = next(points.shape for points in places if points is not None)
    spread = [q.view(*q.shape, *[1] * len(grid)).expand(*q.shape, *grid) for q in quantiles]
    spread = [
        q if p is None else q.where(p.to(q.device), -math.inf) for q, p in zip(spread, places, strict=True)
    ]
    return torch.stack(spread).amax(0)


def quantile(
    scores: Scores,
    guarantee: Guarantee,
    alphas: Sequence[Rational],
    prescribed: Tensor | None,
    tuning: Tensor | None = None,
) -> Tensor:
    parts = regions(scores, guarantee, prescribed)
    quantiles = [guarantee.quantile(part.scores.values, alphas, tuning, part.scores.mask) for part in parts]
    return widest(quantiles, [part.points for part in parts])
