"""Maps between physical values, `(samples, channels, *grid)`, and what a model works on."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from picp_fast._utils.checks import refuse_samples
from picp_fast._utils.hashes import fingerprint
from picp_fast.ops.dispatch import shape_of
from picp_fast.physics.grid import Layout, checked_layout


class Transform(nn.Module):
    """The base of a `Surrogate`'s transforms. For one of your own, write `encode` and `decode`.

    Both take and return (samples, channels, *grid), and neither is trained. An input needs only `encode`.
    A y is NaN outside its mask.

        class Sqrt(Transform):
            def encode(self, batch):
                return batch.sqrt()

            def decode(self, batch):
                return batch.square()
    """

    def encode(self, batch: Tensor) -> Tensor:
        """From physical units towards the model."""
        raise NotImplementedError

    def decode(self, batch: Tensor) -> Tensor:
        """From the model back towards physical units."""
        raise NotImplementedError(f"{type(self).__name__} has no decode, so it can transform only inputs")

    def fit(self, batch: Tensor) -> None:
        """Take any statistics that are still missing from these samples."""

    @property
    def config(self) -> dict[str, Any]:
        """The constructor's arguments, other than tensors."""
        return {}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.config.items())


class Moments(NamedTuple):
    values: Tensor  # how many went into each statistic
    std: Tensor
    mean: Tensor


class Normalize(Transform):
    """(value - mean) / std, with statistics per channel, or per channel and grid point.

    They are fitted once, so further training keeps them, and are part of `state_dict()`. A constant point
    takes its channel's std, and a constant channel its own magnitude, or 1 if it is zero.

    Args:
        mean: a number, or shaped (channels,) or (channels, *grid). Leave it and `std` out, and training fits
            both to the values inside the mask.
        std: likewise.
        per_point: whether to fit them for each grid point. That ties the surrogate to one grid.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        mean: Tensor | Sequence[float] | float | None = None,
        std: Tensor | Sequence[float] | float | None = None,
        *,
        per_point: bool = False,
    ) -> None:
        super().__init__()
        if (mean is None) != (std is None):
            raise ValueError("give both mean and std, or neither to have them fitted")
        given = [torch.as_tensor(() if value is None else value).detach() * 1.0 for value in (mean, std)]
        for name, value in zip(("mean", "std"), torch.broadcast_tensors(*given), strict=True):
            self.register_buffer(name, value.contiguous())
        if not (self.mean.isfinite() & self.std.isfinite() & (self.std > 0)).all():
            raise ValueError("expected a finite mean and a finite, positive std")
        self.per_point = per_point or self.mean.ndim > 1
        self._given = "" if mean is None else f", given={fingerprint(torch.stack([self.mean, self.std]))}"

    def extra_repr(self) -> str:
        return super().extra_repr() + self._given

    @property
    def config(self) -> dict[str, Any]:
        return {"per_point": self.per_point}

    @property
    def is_fitted(self) -> bool:
        return 0 not in shape_of(self.mean)

    def fit(self, batch: Tensor) -> None:
        if not self.is_fitted:
            self.adopt(self.measure(batch))

    def measure(self, batch: Tensor) -> list[Moments]:
        """The moments of each channel, and then of each point if those count. A NaN is a missing value."""
        axes = [(0, *range(2, batch.ndim)), *[(0,)] * self.per_point]
        return [_moments(batch, over) for over in axes]

    def adopt(self, measured: Sequence[Moments]) -> None:
        """Take the statistics from what `measure` gave."""
        _, std, mean = measured[0]
        # What varies by no more than rounding is constant. It borrows a scale that has the channel's units.
        size = torch.hypot(mean, std)
        rounding = torch.finfo(mean.dtype).eps * size
        std = torch.where(std > rounding, std, torch.where(size > 0, size, 1.0))
        if self.per_point:
            values, point_std, point_mean = measured[1]
            mean = point_mean.where(values > 0, _spread(mean, point_mean[None]))
            std = torch.where(point_std > _spread(rounding, mean[None]), point_std, _spread(std, mean[None]))
        self.mean, self.std = mean, std

    def encode(self, batch: Tensor) -> Tensor:
        mean, std = self._statistics(batch)
        return (batch - mean) / std

    def decode(self, batch: Tensor) -> Tensor:
        mean, std = self._statistics(batch)
        return torch.addcmul(mean, batch, std)

    def _statistics(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        shape = tuple(shape_of(self.mean))
        if not self.is_fitted:
            raise RuntimeError("Normalize has no statistics yet: give them, train, or call fit_transforms")
        if shape_of(batch)[1 : len(shape) + 1] != shape or (len(shape) > 1 and batch.ndim != len(shape) + 1):
            expected = ", ".join(map(str, shape if len(shape) > 1 else (*shape, "*grid")))
            raise ValueError(
                f"Normalize has statistics for samples shaped (batch, {expected}), got {tuple(batch.shape)}"
            )
        return _spread(self.mean, batch), _spread(self.std, batch)

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        # The data decide the statistics' shape, so a fresh transform cannot know it.
        for name, current in list(self.named_buffers()):
            if prefix + name in state:
                setattr(self, name, torch.empty_like(state[prefix + name], device=current.device))
        super()._load_from_state_dict(state, prefix, *rest)


class Log(Transform):
    """The natural logarithm of the listed `channels`, or of all: for values that span many magnitudes.

    A value that is not positive gives NaN, which training and `predict` refuse.
    """

    def __init__(self, channels: Sequence[int] | None = None) -> None:
        super().__init__()
        self.channels = None if channels is None else [int(channel) for channel in channels]

    @property
    def config(self) -> dict[str, Any]:
        return {"channels": self.channels}

    def encode(self, batch: Tensor) -> Tensor:
        # Not -inf at zero, which a model's tanh or ReLU could turn into a plausible number.
        return self._on_channels(lambda values: values.log().where(values > 0, math.nan), batch)

    def decode(self, batch: Tensor) -> Tensor:
        return self._on_channels(torch.exp, batch)

    def _on_channels(self, function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        if self.channels is None:
            return function(batch)
        planes = list(batch.unbind(1))
        for channel in self.channels:
            if not -len(planes) <= channel < len(planes):
                raise ValueError(f"Log was given channel {channel}, but the samples have {len(planes)}")
            planes[channel] = function(batch[:, channel])
        return torch.stack(planes, 1)


class FillMissing(Transform):
    """Replaces each NaN by the mean of its sample's channel, so that inputs may have missing values.

    It comes first among the inputs' transforms. `pf.train` puts it there if x is NaN outside the mask.
    """

    def encode(self, batch: Tensor) -> Tensor:
        return batch.where(~batch.isnan(), batch.nanmean(tuple(range(2, batch.ndim)), keepdim=True))


class Resample(Transform):
    """Interpolates inputs linearly to a grid that is `factor` times as fine, whatever their size.

    `pf.train` adds it if x has a coarser grid than y.

    Args:
        factor: one for all axes, or one for each.
        layout: where the points lie. With "node-open" the coarse points are every `factor`-th fine one, as in
            `x[..., ::4]`. With "node" both grids also share their last point, so 17 points become 65. With
            "cell" they are the centres of cells, as after averaging.
    """

    def __init__(self, factor: float | Sequence[float], layout: Layout = "node-open") -> None:
        super().__init__()
        self.factor = [*map(float, factor)] if isinstance(factor, Sequence) else float(factor)
        self.layout = checked_layout(layout)
        if not all(0 < value < math.inf for value in self._factors(1)):
            raise ValueError(f"expected a finite, positive factor, got {factor}")

    @classmethod
    def between(cls, coarse: Sequence[int], fine: Sequence[int]) -> Self:
        """The one that turns the first grid into the second. Their sizes tell whether both end on a node."""
        sizes = list(zip(coarse, fine, strict=True))
        if any(b % a for a, b in sizes) and all(
            a == b or (a > 1 and (b - 1) % (a - 1) == 0) for a, b in sizes
        ):
            return cls([1 if a == b else (b - 1) / (a - 1) for a, b in sizes], "node")
        return cls([b / a for a, b in sizes])

    @property
    def config(self) -> dict[str, Any]:
        return {"factor": self.factor, "layout": self.layout}

    def encode(self, batch: Tensor) -> Tensor:
        grid = shape_of(batch)[2:]
        if len(factors := self._factors(len(grid))) != len(grid):
            raise ValueError(f"Resample has factors for {len(factors)} axes, got {tuple(batch.shape)}")
        shared_end, offset = self.layout == "node", 0.5 * (self.layout == "cell")
        for axis, (size, factor) in enumerate(zip(grid, factors, strict=True), 2):
            points = torch.arange(round((size - shared_end) * factor) + shared_end, device=batch.device)
            positions = ((points + offset) / factor - offset).clamp(0, size - 1)
            below = positions.long()
            share = (positions - below).to(batch.dtype).view(-1, *[1] * (batch.ndim - 1 - axis))
            above = (below + 1).clamp_max(size - 1)
            batch = batch.index_select(axis, below).lerp(batch.index_select(axis, above), share)
        return batch

    def _factors(self, axes: int) -> list[float]:
        return self.factor if isinstance(self.factor, list) else [self.factor] * axes


class ChannelsLast(Transform):
    """For a model that works on `(batch, *grid, channels)`. It comes last in a list of transforms."""

    def encode(self, batch: Tensor) -> Tensor:
        return batch.movedim(1, -1).contiguous()

    def decode(self, batch: Tensor) -> Tensor:
        return batch.movedim(-1, 1).contiguous()


class Chain(nn.ModuleList):
    """Transforms in the order in which they encode."""

    def __init__(self, transforms: Transform | Sequence[Transform] | None) -> None:
        steps = list(transforms) if isinstance(transforms, list | tuple | Chain) else [transforms]
        steps = [] if transforms is None else steps
        for step in steps:
            if not isinstance(step, Transform):
                raise TypeError(f"expected a transform such as pf.Normalize() or pf.Log(), got {step!r}")
        if any(isinstance(step, ChannelsLast) for step in steps[:-1]):
            raise ValueError("ChannelsLast must come last: the other transforms expect channels first")
        if any(isinstance(step, FillMissing) for step in steps[1:]):
            raise ValueError("FillMissing must come first: a later NaN is a fault, and not a missing value")
        super().__init__(cast(list[Transform], steps))

    def add(self, step: Transform) -> None:
        """As near to the model as it may be."""
        self.insert(len(self) - any(isinstance(other, ChannelsLast) for other in self), step)

    def __iter__(self) -> Iterator[Transform]:
        return cast(Iterator[Transform], super().__iter__())

    def encode(self, batch: Tensor) -> Tensor:
        for step in self:
            batch = step.encode(batch).to(batch.dtype)  # given statistics may be wider than the model
        return batch

    def decode(self, batch: Tensor) -> Tensor:
        for step in reversed(list(self)):
            batch = step.decode(batch)
        return batch


def checked_encode(step: Transform, batch: Tensor, name: str, indices: Sequence[int]) -> Tensor:
    """Refuses a sample to which the step adds values that are not finite. Missing ones stay NaN."""
    encoded = step.encode(batch)
    if not math.isfinite(encoded.sum()):
        before, after = ((~values.isfinite()).flatten(1).sum(1) for values in (batch, encoded))
        advice = ": a logarithm needs positive values" if isinstance(step, Log) else ""
        problem = f"has a NaN or an infinity in its {name} after {type(step).__name__}{advice}"
        refuse_samples(after > before, indices, problem)
    return encoded


def _moments(batch: Tensor, axes: tuple[int, ...]) -> Moments:
    if not math.isnan(batch.sum()):
        std, mean = torch.std_mean(batch, axes, correction=0)
        return Moments(torch.full_like(mean, batch.numel() // mean.numel(), dtype=torch.int64), std, mean)
    values = (~batch.isnan()).sum(axes)
    mean = batch.nanmean(axes, keepdim=True).nan_to_num()
    mean += (batch - mean).nanmean(axes, keepdim=True).nan_to_num()  # so that a constant has no deviation
    deviations = (batch - mean).nan_to_num_()
    largest = deviations.abs().amax(axes, keepdim=True)  # squares would overflow in some units
    shares = (deviations / largest).square_().nansum(axes) / values.clamp_min(1)
    return Moments(values, largest.view_as(values) * shares.sqrt(), mean.view_as(values))


def _spread(statistic: Tensor, batch: Tensor) -> Tensor:
    """A statistic that leads with the channel axis, shaped to broadcast against the batch."""
    return statistic.to(batch.device).reshape(*statistic.shape, *[1] * (batch.ndim - 1 - statistic.ndim))
