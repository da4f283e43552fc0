"""Smooth made-up inputs, with the shape and about the range of a user's, for a file to hold in its place."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_MOST_CHANNELS = 64  # beyond which an input's second axis may well be its points


def range_of(sample: Tensor) -> dict[str, Any]:
    """Shape, type, and each channel's middle and reach. They are rounded, so that they tell little of it."""
    has_channels = sample.ndim > 1 and len(sample) == 1 and sample.shape[1] <= _MOST_CHANNELS
    rows = sample.cpu().double().reshape(sample.shape[1] if has_channels else 1, -1)
    low, high = rows.nan_to_num(math.inf).amin(1), rows.nan_to_num(-math.inf).amax(1)
    middle = ((low + high) / 2).nan_to_num(0, 0, 0)
    reach = ((high - low) / 2).nan_to_num(0, 0, 0).clamp_min(0)
    step = torch.where(reach > 0, reach / 8, middle.abs()).clamp_min(1e-30).log2().floor().exp2()
    middle = (middle / step).round() * step
    reach = ((reach / step).floor() - 1).clamp_min(0) * step  # so that the waves stay inside the range
    dtype = str(sample.dtype).removeprefix("torch.")
    return {"waves": (sample.shape, dtype, middle.tolist(), reach.tolist())}


def waves_in(ranges: Any, phase: int = 0) -> Any:
    """An input with waves in the place of each `range_of`."""
    match ranges:
        case {"waves": arguments}:
            return _waves(phase, *arguments)
        case Mapping():
            return dict(zip(ranges, waves_in([*ranges.values()], phase), strict=True))
        case tuple() | list():
            return tuple(waves_in(part, phase + place) for place, part in enumerate(ranges))
    return ranges


def _waves(phase: int, shape: Sequence[int], dtype: str, middle: list[float], reach: list[float]) -> Tensor:
    """Two along each axis. Channels and axes all differ, so that mixing them up shows."""
    grid, kind = shape[2:], getattr(torch, dtype)
    by_channel = torch.tensor([middle, reach, [*range(len(middle))]], dtype=torch.float64)
    values, reaches, channels = by_channel.view(3, -1, *[1] * len(grid))
    for axis, size in enumerate(grid):
        angle = torch.arange(size, dtype=torch.float64) * (2 * math.pi / size)
        angle, offset = angle.view(-1, *[1] * (len(grid) - 1 - axis)), channels + 1.7 * axis + 2.3 * phase
        wave = 2 * (angle + offset).sin() + ((axis + 2) * angle - offset).cos()
        values = values + reaches * wave / (3 * len(grid))
    return (values if kind.is_floating_point else values.round()).to(kind).expand(shape).contiguous()
