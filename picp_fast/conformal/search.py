"""Finds the weights of a blend that give the narrowest calibrated band. Least squares would not."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.guarantees import Guarantee, Pooling

RATIOS = (0.0, *(2.0**power for power in range(-6, 9)))  # of a term's mean to that of the term beside it
_LEAST_GAIN = 0.02  # what a richer scale must save, beyond doubt, to be preferred

_FLOOR = 2.0**-8  # the least weight of the first term, the constant
_STEPS = (0.03, 0.1, 0.25, 0.5, 1.0)
_ROUNDS, _FOLDS, _RESAMPLES = 6, 3, 12
_MOST_SCORES = 1 << 22  # held at once, while candidates are compared


class Trial(NamedTuple):
    """One channel of the tuning samples, at equally many points of each sample."""

    errors: Tensor  # (samples, points), absolute
    terms: Tensor  # (terms, samples, points), each with the mean 1, or zero everywhere
    sizes: Tensor  # (terms,), the means that they had
    alpha: Rational
    guarantee: Guarantee
    spread: int  # the leading points, which are spread evenly and so give the means

    def of_samples(self, samples: Tensor) -> "Trial":
        return self._replace(errors=self.errors[samples], terms=self.terms[:, samples])

    def widths(self, weights: Tensor) -> Tensor:
        """The mean width for each row of weights, if the band were calibrated on these very samples."""
        alpha = max(self.alpha, Rational(1, len(self.errors) + 1))  # an infinite q would rank nothing
        pooling, widths = Pooling(self.guarantee, joins=False), []  # candidates take the place of channels
        for part in weights.split(max(_MOST_SCORES // self.errors.numel(), 1)):
            scales = torch.tensordot(part, self.terms, 1)
            means = scales[..., : self.spread].mean(1)
            q = pooling.of_scores(torch.div(self.errors, scales, out=scales).transpose(0, 1), None, [alpha])
            widths.append(2 * (q.view(len(part), -1) * means).mean(1))
        return torch.cat(widths).nan_to_num_(math.inf, math.inf)


def widths_by_ratio(trial: Trial) -> Tensor:
    """For each of `RATIOS`, the width with the scale first term + ratio · second term."""
    return trial.widths(trial.terms.new_tensor([(1.0, ratio) for ratio in RATIOS]))


def narrowest_blend(trial: Trial, families: Sequence[Sequence[int]]) -> Tensor:
    """The weights of the terms, the first of which is constant.

    Each family of terms is richer than the one before. It replaces the best so far, at first the constant,
    only if it is clearly narrower on samples that its weights were not fitted to.
    """
    best: Sequence[int] = [0]
    best_scale = trial.terms[0]
    for family in families:
        scale = held_out_scale(trial, family)
        if _is_clearly_narrower(trial._replace(terms=torch.stack([scale, best_scale]))):
            best, best_scale = family, scale
    return _descend(trial, best)


def held_out_scale(trial: Trial, family: Sequence[int]) -> Tensor:
    """(samples, points): the narrowest blend of these terms, with weights fitted to the other folds."""
    samples, scale = torch.arange(len(trial.errors), device=trial.errors.device), trial.terms[0].clone()
    for fold in range(_FOLDS if len(samples) >= _FOLDS else 0):
        held_out = samples % _FOLDS == fold
        weights = _descend(trial.of_samples(~held_out), family)
        scale[held_out] = torch.tensordot(weights, trial.terms[:, held_out], 1)
    return scale


def _descend(trial: Trial, family: Sequence[int]) -> Tensor:
    """From the constant, repeatedly takes the best step towards one term, or away from one."""
    corners = torch.eye(len(trial.terms), dtype=trial.terms.dtype, device=trial.terms.device)[[*family]]
    weights = corners[0]
    width = trial.widths(corners[:1])[0]
    steps = corners.new_tensor(_STEPS).view(-1, 1, 1)
    for _ in range(_ROUNDS if len(family) > 1 else 0):
        used = corners[corners @ weights > _FLOOR]
        candidates = torch.cat(
            [weights.lerp(corners, steps).flatten(0, 1), weights * (1 - used), weights * (1 - used / 2)]
        )
        candidates[:, 0].clamp_min_(_FLOOR)
        candidates /= candidates.sum(1, keepdim=True)
        least, index = trial.widths(candidates).min(0)
        if not least < 0.997 * width:
            break
        weights, width = candidates[index], least
    return weights


def _is_clearly_narrower(pair: Trial) -> bool:
    """Whether the first of two scales is."""
    alone = torch.eye(2).to(pair.terms)
    return is_clear_gain(lambda draw: torch.div(*pair.of_samples(draw).widths(alone)), pair.errors)


def is_clear_gain(ratio: Callable[[Tensor], Tensor], like: Tensor) -> bool:
    """Of a ratio of widths on some rows of `like`. Resampling them shows how much of a gain is luck."""
    draws = torch.randint(len(like), (_RESAMPLES, len(like)), generator=torch.Generator().manual_seed(0))
    spread, mean = torch.std_mean(torch.stack([*map(ratio, draws.to(like.device))]))
    return bool(mean + spread < 1 - _LEAST_GAIN)
