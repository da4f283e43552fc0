"""The specification of a band's bounds, and of the sums from which its metrics follow."""

import math

import torch
from torch import Tensor

from picp_fast.ops import dispatch


def bounds(low: Tensor, high: Tensor, scale: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Rounded outward, so that a point whose score equals q is covered."""
    q = _stepped(q, 1)
    # Eight roundings lie between the score that was ranked and this product, a GPU's division among them.
    radius = q.add(q.abs(), alpha=8 * torch.finfo(q.dtype).eps) * scale
    return _stepped(low - radius, -1), _stepped(high + radius, 1)


def _stepped(x: Tensor, sign: int) -> Tensor:
    """The next number above or below x. ONNX has no such op, so an export may step a little further."""
    if not dispatch.exporting():
        return x.nextafter(x.new_full((), sign * math.inf))
    limits = torch.finfo(x.dtype)
    step = (x.abs() * limits.eps).clamp(limits.tiny, limits.max * limits.eps)
    return x.clamp(min=limits.min) + step if sign > 0 else x.clamp(max=limits.max) - step


def band_sums(
    lower: Tensor, upper: Tensor, prediction: Tensor, y: Tensor, mask: Tensor | None, interior: Tensor | None
) -> Tensor:
    counted = torch.ones_like(y, dtype=torch.bool) if mask is None else mask
    inside, covered = counted if interior is None else counted & interior, (lower <= y) & (y <= upper)

    def total(values: Tensor, power: int = 1) -> Tensor:
        return values.double().where(counted, 0).pow_(power).sum(2)

    counts = [total(flags) for flags in (counted, covered, inside, inside & covered)]
    miss = total(torch.maximum(lower - y, y - upper).clamp_min_(0))
    width = (upper - lower).clamp_min_(0)
    return torch.stack(
        [*counts, total(width), total(width, 2), miss, total(prediction - y, 2), total(y, 2)], 2
    )
