"""Fits transforms to samples that come in parts, on one process or many."""

from collections.abc import Sequence
from functools import reduce

from torch import Tensor

from picp_fast._utils.group import Group
from picp_fast.training.transforms import Chain, Moments, Normalize, Transform, checked_encode


class Fitting:
    """One pass of a chain, as far as its first Normalize without statistics. True if there is one.

    Other transforms cannot add up parts, so they are fitted to `sample`. Without `fits`, it only checks.
    """

    def __init__(self, chain: Chain, sample: Tensor, name: str, *, fits: bool = True) -> None:
        self.name = name
        self.before: list[Transform] = []
        self.target: Normalize | None = None
        self.moments: list[Moments] = []
        for step in chain:
            if isinstance(step, Normalize) and not step.is_fitted:
                self.target, self.like = step, sample.new_empty(0)
                break
            if fits:
                step.fit(sample)
            sample = checked_encode(step, sample, name, range(len(sample)))
            self.before.append(step)

    def __bool__(self) -> bool:
        return self.target is not None

    def add(self, samples: Tensor, indices: Sequence[int]) -> None:
        for step in self.before:
            samples = checked_encode(step, samples, self.name, indices)
        if self.target is not None:
            new = [Moments(*(part.cpu().double() for part in m)) for m in self.target.measure(samples)]
            self.moments = list(map(_merged, self.moments, new)) if self.moments else new

    def finish(self, group: Group) -> None:
        if self.target is not None:
            by_kind = zip(*filter(None, group.gather(self.moments)), strict=True)
            totals = (reduce(_merged, parts) for parts in by_kind)
            self.target.adopt([Moments(*(part.to(self.like) for part in total)) for total in totals])


def _merged(one: Moments, other: Moments) -> Moments:
    """By Chan's formula, which subtracts no large sums."""
    if one.mean.shape != other.mean.shape:
        raise ValueError(
            f"Normalize needs statistics of one shape, but the samples give {tuple(one.mean.shape)} and "
            f"{tuple(other.mean.shape)}: all need the same channels, and with per_point=True the same grid"
        )
    values = one.values + other.values
    share, shift = other.values / values.clamp_min(1), other.mean - one.mean
    variance = one.std.square().lerp(other.std.square(), share) + share * (1 - share) * shift**2
    return Moments(values, variance.sqrt(), one.mean + share * shift)
