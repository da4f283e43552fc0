"""A band's bounds, and the sums from which its metrics follow, each in one pass. Neither has a gradient."""

from typing import Any

import torch
from torch import Tensor

from picp_fast.ops import dispatch, memory
from picp_fast.ops.band import reference

_SUMS = 9


def bounds(low: Tensor, high: Tensor, scale: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """low - q · scale and high + q · scale, rounded outward.

    `low` and `high` are (samples, channels, *grid), and the others broadcast to that. q has their type.
    """
    backend = _backend(low, high, scale)
    if backend == "reference":
        return reference.bounds(low, high, scale, q)
    return (_bounds if dispatch.direct(low, high, scale, q) else _BOUNDS)(low, high, scale, q, backend)


def band_sums(
    lower: Tensor, upper: Tensor, prediction: Tensor, y: Tensor, mask: Tensor | None, interior: Tensor | None
) -> Tensor:
    """(samples, channels, 9) in float64, over the points in `mask`. `interior` has the shape of the grid.

    They are the numbers of points and of covered ones; the same in the interior; and the sums of the width,
    its square, the distance by which y is missed, the squared error and the squared y.

    The sums of a device that has no float64 are taken, and stay, on the CPU.
    """
    device = dispatch.float64_device(y.device)
    if device != y.device:
        lower, upper, prediction, y = (tensor.to(device) for tensor in (lower, upper, prediction, y))
    backend = _backend(lower, prediction, y)
    lower, upper, prediction, y = (_rows(tensor, y) for tensor in (lower, upper, prediction, y))
    mask = None if mask is None else mask.to(device).reshape(y.shape)
    interior = None if interior is None else interior.to(device).flatten()
    operands = lower, upper, prediction, y, mask, interior
    return reference.band_sums(*operands) if backend == "reference" else _BAND_SUMS(*operands, backend)


def _backend(*tensors: Tensor) -> str:
    """A user's scale or truth may differ from the prediction in type or device."""
    if any(tensor.dtype != torch.float32 or tensor.device != tensors[0].device for tensor in tensors):
        return "reference"
    return dispatch.choose(tensors[0])


def _rows(values: Tensor, like: Tensor) -> Tensor:
    """(samples or 1, channels or 1, points or 1), of what broadcasts to `like`."""
    if values.shape == like.shape and like.ndim > 2:
        return values.flatten(2).contiguous()
    shape = (1,) * (like.ndim - values.ndim) + values.shape
    if (points := torch.Size(shape[2:]).numel()) not in (1, like.shape[2:].numel()):
        values, points = values.expand(*shape[:2], *like.shape[2:]), like.shape[2:].numel()
    return values.reshape(*shape[:2], points).contiguous()


def _bounds(low: Tensor, high: Tensor, scale: Tensor, q: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    lower, upper = memory.empty(low.shape, low), memory.empty(low.shape, low)
    lows, others = _rows(low, low), [_rows(tensor, low) for tensor in (scale, q, lower, upper)]
    dispatch.implementation("band", backend, low).bounds(
        lows, lows if high is low else _rows(high, low), *others
    )
    return lower, upper


def _band_sums(lower: Tensor, *others: Any) -> Tensor:
    sums = memory.empty((*lower.shape[:2], _SUMS), lower, torch.float64)
    dispatch.implementation("band", others[-1], lower).band_sums(lower, *others[:-1], sums)
    return sums


_BOUNDS = dispatch.define(
    "bounds(Tensor low, Tensor high, Tensor scale, Tensor q, str backend) -> (Tensor, Tensor)",
    _bounds,
    lambda low, *_: (low.new_empty(low.shape), low.new_empty(low.shape)),
)
_BAND_SUMS = dispatch.define_layer(
    "band_sums",
    ["Tensor lower", "Tensor upper", "Tensor prediction", "Tensor y", "Tensor? mask", "Tensor? interior"],
    "Tensor",
    _band_sums,
    lambda lower, *_: lower.new_empty(*lower.shape[:2], _SUMS, dtype=torch.float64),
)
