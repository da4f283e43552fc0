"""Fits transforms to samples that come in parts, on one process or many."""

from functools import reduce
from typing import NamedTuple

from torch import Tensor

from picp_fast._utils.group import Group
from picp_fast.training.transforms import Chain, Normalize, Transform, checked_encode


class Moments(NamedTuple):
    samples: int
    variance: Tensor
    mean: Tensor


def _merged(one: Moments, other: Moments) -> Moments:
    """By Chan's formula, which subtracts no large sums."""
    samples = one.samples + other.samples
    share, shift = other.samples / samples, other.mean - one.mean
    variance = one.variance.lerp(other.variance, share) + share * (1 - share) * shift**2
    return Moments(samples, variance, one.mean + share * shift)


class Fitting:
    """One pass of a chain, as far as its first Normalize without statistics. True if there is one.

    Other transforms cannot add up parts, so they are fitted to `sample`.
    """

    def __init__(self, chain: Chain, sample: Tensor, name: str) -> None:
        self.name, self.dtype = name, sample.dtype
        self.before: list[Transform] = []
        self.target: Normalize | None = None
        self.moments: list[Moments] = []
        for step in chain:
            if isinstance(step, Normalize) and not step.is_fitted:
                self.target = step
                break
            step.fit(sample)
            sample = checked_encode(step, sample, name)
            self.before.append(step)

    def __bool__(self) -> bool:
        return self.target is not None

    def add(self, samples: Tensor, first: int) -> None:
        for step in self.before:
            samples = checked_encode(step, samples, self.name, first)
        if self.target is not None:
            measured = self.target.measure(samples)
            new = [
                Moments(len(samples), std.cpu().double() ** 2, mean.cpu().double()) for std, mean in measured
            ]
            self.moments = list(map(_merged, self.moments, new)) if self.moments else new

    def finish(self, group: Group) -> None:
        if self.target is not None:
            totals = (
                reduce(_merged, parts)
                for parts in zip(*filter(None, group.gather(self.moments)), strict=True)
            )
            self.target.adopt([(m.variance.sqrt().to(self.dtype), m.mean.to(self.dtype)) for m in totals])
