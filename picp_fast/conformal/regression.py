"""Sparse least squares, for the filter. Its long sums are exact, so no thread count changes their bits."""

from typing import NamedTuple

import torch
from torch import Tensor

MOST_ROWS = 1 << 14
_LEVELS = 2.0**19  # whose squares, over so many rows, add up exactly in float64
_FOLDS = 3
_RIDGE = 1e-7  # of each feature's sum of squares
_LEAST_GAIN = 0.015  # of the squared error that is left, for one more group


class Fit(NamedTuple):
    """Each leads with (options, targets)."""

    groups: Tensor  # (..., slots): those that were chosen, in order. A slot without one has weights of zero.
    weights: Tensor  # (..., slots, features in a group)
    bias: Tensor
    misses: Tensor  # (..., rows): each row's error, under a fit that has not seen its sample


def fit(
    features: Tensor, targets: Tensor, counted: Tensor, samples: Tensor, allowed: Tensor, slots: int
) -> Fit:
    """Regresses each target on the few groups of features that explain most of it, chosen one by one.

    `features` is (groups, size, rows) and `targets` (targets, rows). `counted` marks the rows to use, and
    `samples` numbers the sample of each. Each option, a row of `allowed`, says which groups it may choose.
    """
    count, size, _ = features.shape
    columns, centres, units = _whole_numbers(torch.cat([features.flatten(0, 1), targets]), counted)
    columns = torch.cat([columns, counted[None].double()])  # the constant comes last
    folds = [samples % _FOLDS == fold for fold in range(_FOLDS)]
    grams = torch.stack([(part := columns[:, fold]) @ part.T for fold in folds])
    grams = torch.cat([grams.sum(0) - grams, grams.sum(0, keepdim=True)])  # without each fold, and with all
    means = grams[:, -1] / grams[:, -1, -1:].clamp_min(1)
    grams = grams - grams[:, -1, :, None] * means[:, None]
    ridge = _RIDGE * grams[-1].diagonal() + counted.sum() / 4 + 1  # at least what the rounding has added
    wanted = count * size + torch.arange(len(targets))
    grams.diagonal(0, 1, 2)[:, : count * size] += ridge[: count * size]

    groups, used = _choose(grams[-1], wanted, allowed, size, min(slots, count))
    places = (groups[..., None] * size + torch.arange(size)).flatten(-2)
    live = used.repeat_interleave(size, -1)
    matrices = grams[:, places[..., None], places[..., None, :]] * (live[..., None] & live[..., None, :])
    right = grams[:, places, wanted[:, None]] * live
    weights = torch.linalg.solve_ex(matrices + torch.diag_embed(~live), right[..., None]).result[..., 0]
    bias = means[:, None, wanted] - (weights * means[:, places]).sum(-1)

    dense = weights.new_zeros(*weights.shape[:-1], len(columns)).scatter_add_(
        -1, places.expand_as(weights), weights
    )
    dense[..., -1] = bias
    guesses = sum((dense[fold] @ columns) * rows for fold, rows in enumerate(folds))
    misses = (columns[wanted] - guesses) * units[wanted, None]
    weights = weights[-1] * units[wanted, None] / units[places]
    bias = bias[-1] * units[wanted] + centres[wanted] - (weights * centres[places]).sum(-1)
    return Fit(groups, weights.unflatten(-1, (-1, size)), bias, misses)


def _whole_numbers(columns: Tensor, counted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each column as centre + unit · a whole number. Unused rows, and a column with a NaN, are zero."""
    lowest, highest = columns[:, counted].aminmax(dim=1) if counted.any() else (columns[:, 0],) * 2
    centres, units = (lowest + highest) / 2, (highest - lowest) / 2 / _LEVELS
    varies = (units > 0) & units.isfinite()
    centres, units = centres.where(varies, 0.0), units.where(varies, 1.0)
    whole = ((columns - centres[:, None]) / units[:, None]).round_()
    return whole.where(varies[:, None] & counted, 0.0), centres, units


def _choose(gram: Tensor, wanted: Tensor, allowed: Tensor, size: int, slots: int) -> tuple[Tensor, Tensor]:
    """For each option and target: the groups, and whether each was worth taking.

    This is a Cholesky factorisation by blocks, whose pivot is the group that explains most of what is left.
    """
    options, count = allowed.shape
    length, problems = count * size, torch.arange(options * len(wanted))
    inner, free = (
        gram[:length, :length].reshape(count, size, length),
        allowed.repeat_interleave(len(wanted), 0),
    )
    blocks = (
        inner.view(count, size, count, size).diagonal(0, 0, 2).permute(2, 0, 1).repeat(len(problems), 1, 1, 1)
    )
    overlaps, left = gram[wanted, :length].repeat(options, 1), gram[wanted, wanted].repeat(options)
    factors, groups, used = gram.new_zeros(len(problems), 0, length), [], []
    for _ in range(slots):
        roots = torch.linalg.cholesky_ex(blocks).L
        parts = torch.linalg.solve_triangular(roots, overlaps.view(-1, count, size, 1), upper=False)
        gain, best = parts.square().sum((2, 3)).nan_to_num(0, 0).where(free, 0.0).max(1)
        groups.append(best)
        used.append(gain > _LEAST_GAIN * left)
        if not used[-1].any():
            break
        own = factors.unflatten(2, (count, size))[problems, :, best]
        new = torch.linalg.solve_triangular(
            roots[problems, best], inner[best] - own.mT @ factors, upper=False
        )
        factors, by_group = torch.cat([factors, new], 1), new.unflatten(2, (count, size)).transpose(1, 2)
        blocks, overlaps = blocks - by_group.mT @ by_group, overlaps - (parts[problems, best].mT @ new)[:, 0]
        free[problems, best] = False
        left, free = left - gain, free & used[-1][:, None]
    return torch.stack(groups, 1).view(options, len(wanted), -1), torch.stack(used, 1).view(
        options, len(wanted), -1
    )
