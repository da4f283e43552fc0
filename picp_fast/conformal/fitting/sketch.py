"""The little that tuning needs to know of a field: its evidence at some of its points."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool1d

from picp_fast.conformal.arithmetic import field_mean, field_sums
from picp_fast.conformal.evidence import Observed
from picp_fast.conformal.guarantees import Fraction, Guarantee, Marginal, Pointwise, Simultaneous
from picp_fast.conformal.masks import filled

_SAMPLED_POINTS = 1024  # Fields differ more than such samples do.
_MOST_POINTS = 4096  # for a promise that turns on a field's extremes
_SUSPECTS = 512  # for each factor: the points that may have the highest score
_FACTORS = "residual", "sigma", "estimate"


class Sampling:
    """Which points of a field are taken: evenly spread ones, and then perhaps those likely to be extreme.

    If it is not `bounded`, a promise about extremes takes all points.
    """

    def __init__(
        self, guarantee: Guarantee, grid: Sequence[int], prescribed: Tensor | None, bounded: bool
    ) -> None:
        self.interior, self.available = None, torch.Size(grid).numel()
        if prescribed is not None and isinstance(guarantee, Marginal | Fraction) and not prescribed.all():
            self.interior = ~prescribed.flatten()
            self.available = int(self.interior.count_nonzero())
        is_whole = isinstance(guarantee, Simultaneous)
        gamma = guarantee.gamma if isinstance(guarantee, Fraction) else float(is_whole)
        self.has_suspects = bounded and gamma > 1 - 4 / _MOST_POINTS and self.available > _MOST_POINTS
        size = _MOST_POINTS if bounded else self.available
        if isinstance(guarantee, Marginal | Pointwise) or 0 < gamma <= 0.99 or self.has_suspects:
            size = _SAMPLED_POINTS
        self.size = min(size, self.available)

    @cached_property
    def _ranks(self) -> Tensor:
        """Among the available points."""
        if self.size == self.available:
            return torch.arange(self.size)
        generator = torch.Generator().manual_seed(0)
        return torch.randperm(self.available, generator=generator, dtype=torch.int32)[: self.size].long()

    @cached_property
    def _unmasked(self) -> Tensor:
        return self._ranks if self.interior is None else self.interior.cpu().nonzero()[self._ranks, 0]

    def spread(self, batch: Observed) -> tuple[Tensor, Tensor]:
        """Equally many points from each mask, so that fields weigh the same; and how many each had."""
        shape, device = batch.truth.shape[:2], batch.truth.device
        if batch.mask is None:
            counts = torch.full(shape, self.available, device=device)
            return self._unmasked.to(device).expand(*shape, -1), counts
        mask = batch.mask.reshape(*shape, -1)
        if self.interior is not None:
            interior = mask & self.interior.to(device)
            mask = interior.where(interior.any(2, keepdim=True), mask)
        numbers = mask.cumsum(2, dtype=torch.int32)
        wanted = (2 * self._ranks.to(device) + 1) * numbers[..., -1:] // (2 * self.available)
        return torch.searchsorted(numbers, wanted.int(), right=True), numbers[..., -1].long()


class Sketch:
    """A batch's columns, each (fields, channels, ...) and computed when it is asked for.

    `names` are those that will be, which tells what the scores may come to depend on.
    """

    def __init__(self, batch: Observed, sampling: Sampling, names: Sequence[str] = ()) -> None:
        self.batch, self.sampling, self.names = batch, sampling, names

    def column(self, name: str) -> Tensor:
        evidence, truth, mask = self.batch
        match name:
            case "points":
                return self._points
            case "counts":
                return self._spread[1]
            case "moments":
                return self._moments
            case "mean estimate":
                return evidence.mean_estimate.view(len(truth), -1, 1)
            case "whole error":
                return self._error
            case "whole estimate":
                return evidence.estimate
            case "whole mask":
                assert mask is not None
                return mask
            case "truth":
                values = truth
            case "low" | "high":
                assert evidence.quantiles is not None
                values = evidence.quantiles[name == "high"]
            case _:
                values = getattr(evidence, name)
        return self._flat(values).gather(2, self._points)

    @cached_property
    def _spread(self) -> tuple[Tensor, Tensor]:
        return self.sampling.spread(self.batch)

    @cached_property
    def _error(self) -> Tensor:
        prediction = self.batch.evidence.prediction
        return (self.batch.truth - prediction).to(prediction.dtype)

    @cached_property
    def _moments(self) -> Tensor:
        """The sums of ê e, ê² and e², from which β follows."""
        estimate, error, mask = self.batch.evidence.estimate.double(), self._error.double(), self.batch.mask
        estimate = estimate.expand_as(error) if mask is None else estimate * mask
        return torch.stack(
            [field_sums(a * b) for a, b in ((estimate, error), (estimate,) * 2, (error,) * 2)], 2
        )

    @cached_property
    def _points(self) -> Tensor:
        """A sample would miss the highest scores, so the highest in each stretch of the field are added."""
        spread, (evidence, _, mask) = self._spread[0], self.batch
        if not self.sampling.has_suspects:
            return spread
        size = self._flat(self._error)
        if "moments" in self.names:  # this field's own β stands in for the one to come
            beta = (self._moments[..., :1] / self._moments[..., 1:2]).nan_to_num(0, 0, 0).to(size)
            size = size - beta * self._flat(evidence.estimate)
        size = size.abs()
        for counted in None if mask is None else self._flat(mask), self.sampling.interior:
            size = filled(size, counted if counted is None else counted.to(size.device), -1)
        points = [spread, _suspects(size, spread)]
        for name in filter(self.names.__contains__, _FACTORS):
            factor = self._flat(getattr(evidence, name)).abs()
            points.append(_suspects(size / factor.add_(field_mean(factor) / 8), spread))
        return torch.cat(points, 2)

    def _flat(self, values: Tensor) -> Tensor:
        return values.expand_as(self.batch.truth).reshape(*self.batch.truth.shape[:2], -1)


def _suspects(scores: Tensor, spread: Tensor) -> Tensor:
    """A stretch with no score that counts gives one of the `spread` points."""
    highest, points = adaptive_max_pool1d(scores, _SUSPECTS, return_indices=True)
    return points.where(highest >= 0, spread[..., :_SUSPECTS])
