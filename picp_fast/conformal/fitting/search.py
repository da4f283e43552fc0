"""Finds the weights of a blend that give the narrowest calibrated band. Least squares would not."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from picp_fast.conformal.guarantees import Fraction, Guarantee, Simultaneous
from picp_fast.conformal.ranks import Rational

RATIOS = (0.0, *(2.0**power for power in range(-6, 9)))  # of a term's mean to that of the term beside it
LEAST_GAIN = 0.02  # what a richer scale must save, beyond doubt, to be preferred

_FLOOR = 2.0**-8  # the least weight of the first term, the constant
_STEPS = (0.03, 0.1, 0.25, 0.5, 1.0)
_ROUNDS, _FOLDS, _RESAMPLES = 6, 3, 12
_MOST_SCORES = 1 << 22  # held at once, while candidates are compared


class Sample(NamedTuple):
    """One channel of the tuning fields, at equally many points of each field."""

    errors: Tensor  # (fields, points), absolute
    terms: Tensor  # (terms, fields, points), each with the mean 1, or zero everywhere
    sizes: Tensor  # (terms,), the means that they had
    alpha: Rational
    guarantee: Guarantee
    spread: int  # the leading points, which are spread evenly and so give the means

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
            means = scales[..., : self.spread].mean(1)
            q = guarantee.quantile(
                torch.div(self.errors, scales, out=scales).transpose(0, 1), [alpha], None, None
            )
            widths.append(2 * (q.view(len(part), -1) * means).mean(1))
        return torch.cat(widths).nan_to_num_(math.inf, math.inf)


def widths_by_ratio(sample: Sample) -> Tensor:
    """For each of `RATIOS`, the width with the scale first term + ratio · second term."""
    return sample.widths(sample.terms.new_tensor([(1.0, ratio) for ratio in RATIOS]))


def narrowest_blend(sample: Sample, families: Sequence[Sequence[int]]) -> Tensor:
    """The weights of the terms, the first of which is constant.

    Each family of terms is richer than the one before. It replaces the best so far, at first the constant,
    only if it is clearly narrower on fields that its weights were not fitted to.
    """
    fields = torch.arange(len(sample.errors), device=sample.errors.device)
    best: Sequence[int] = [0]
    best_scale = sample.terms[0]
    for family in families if len(fields) >= _FOLDS else ():
        scale = torch.empty_like(best_scale)
        for fold in range(_FOLDS):
            held_out = fields % _FOLDS == fold
            weights = _descend(sample.of_fields(~held_out), family)
            scale[held_out] = torch.tensordot(weights, sample.terms[:, held_out], 1)
        if _is_clearly_narrower(sample._replace(terms=torch.stack([scale, best_scale]))):
            best, best_scale = family, scale
    return _descend(sample, best)


def _descend(sample: Sample, family: Sequence[int]) -> Tensor:
    """From the constant, repeatedly takes the best step towards one term, or away from one."""
    corners = torch.eye(len(sample.terms), dtype=sample.terms.dtype, device=sample.terms.device)[[*family]]
    weights = corners[0]
    width = sample.widths(corners[:1])[0]
    steps = corners.new_tensor(_STEPS).view(-1, 1, 1)
    for _ in range(_ROUNDS if len(family) > 1 else 0):
        used = corners[corners @ weights > _FLOOR]
        candidates = torch.cat(
            [weights.lerp(corners, steps).flatten(0, 1), weights * (1 - used), weights * (1 - used / 2)]
        )
        candidates[:, 0].clamp_min_(_FLOOR)
        candidates /= candidates.sum(1, keepdim=True)
        least, index = sample.widths(candidates).min(0)
        if not least < 0.997 * width:
            break
        weights, width = candidates[index], least
    return weights


def _is_clearly_narrower(pair: Sample) -> bool:
    """Whether the first of two scales is. Resampling the fields shows how much of its lead is luck."""
    count, alone = len(pair.errors), torch.eye(2).to(pair.terms)
    draws = torch.randint(count, (_RESAMPLES, count), generator=torch.Generator().manual_seed(0))
    widths = torch.stack([pair.of_fields(draw).widths(alone) for draw in draws.to(alone.device)])
    spread, ratio = torch.std_mean(widths[:, 0] / widths[:, 1])
    return bool(ratio + spread < 1 - LEAST_GAIN)
