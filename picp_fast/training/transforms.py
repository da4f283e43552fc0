"""Invertible maps between physical values, `(batch, channels, *grid)`, and what a model works on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from picp_fast._utils.checks import refuse_non_finite
from picp_fast._utils.hashes import fingerprint
from picp_fast.ops.dispatch import shape_of


class Transform(nn.Module):
    """`encode` leads from physical units towards the model, and `decode` leads back. Neither is trained."""

    def encode(self, batch: Tensor) -> Tensor:
        raise NotImplementedError

    def decode(self, batch: Tensor) -> Tensor:
        raise NotImplementedError

    def fit(self, batch: Tensor) -> None:
        """Take any statistics that are still missing from these samples."""

    @property
    def config(self) -> dict[str, Any]:
        """The constructor's arguments, other than tensors."""
        return {}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.config.items())


class Normalize(Transform):
    """(value - mean) / std, with statistics per channel, or per channel and grid point.

    Give `mean` and `std` as numbers, or shaped `(channels,)` or `(channels, *grid)`, or leave both for
    training to fit. Statistics per point tie the surrogate to one grid.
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

    def measure(self, batch: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The standard deviation and the mean of each channel, and then of each point if those count."""
        axes = [(0, *range(2, batch.ndim)), *[(0,)] * self.per_point]
        return [torch.std_mean(batch, dim=over, correction=0) for over in axes]

    def adopt(self, measured: Sequence[tuple[Tensor, Tensor]]) -> None:
        std, mean = measured[0]
        # What varies by no more than rounding is constant. It borrows a scale that has the channel's units.
        size = torch.hypot(mean, std)
        rounding = torch.finfo(mean.dtype).eps * size
        std = torch.where(std > rounding, std, torch.where(size > 0, size, 1.0))
        if self.per_point:
            point_std, mean = measured[1]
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
    """The natural logarithm of the listed channels, or of all. Their values must be positive."""

    def __init__(self, channels: Sequence[int] | None = None) -> None:
        super().__init__()
        self.channels = None if channels is None else [int(channel) for channel in channels]

    @property
    def config(self) -> dict[str, Any]:
        return {"channels": self.channels}

    def encode(self, batch: Tensor) -> Tensor:
        return self._on_channels(torch.log, batch)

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
        super().__init__(cast(list[Transform], steps))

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

    def fit(self, batch: Tensor, name: str) -> None:
        refuse_non_finite(batch, range(len(batch)), name)
        for step in self:
            step.fit(batch)
            batch = checked_encode(step, batch, name)


def checked_encode(step: Transform, batch: Tensor, name: str, first: int = 0) -> Tensor:
    batch = step.encode(batch)
    advice = ": a logarithm needs positive values" if isinstance(step, Log) else ""
    indices = range(first, first + len(batch))
    return refuse_non_finite(batch, indices, f"{name} after {type(step).__name__}{advice}")


def _spread(statistic: Tensor, batch: Tensor) -> Tensor:
    """A statistic that leads with the channel axis, shaped to broadcast against the batch."""
    return statistic.to(batch.device).reshape(*statistic.shape, *[1] * (batch.ndim - 1 - statistic.ndim))
