"""A batch of training samples, from whatever the user passes, and the checks that it must pass."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from picp_fast._utils.checks import refuse_non_finite, refuse_samples
from picp_fast._utils.inputs import as_tensor, mapped, tensors_in
from picp_fast._utils.masks import checked_mask, expanded
from picp_fast.training.transforms import FillMissing


class Batch(NamedTuple):
    """Samples of one size. A tensor of x that does not lead with the sample axis is shared by them all."""

    x: Any  # a tensor, or a dict or tuple of them
    y: Tensor  # once the surrogate has converted it, NaN outside the mask
    mask: Tensor | None  # shaped like y
    point_weights: Tensor | None  # shaped like y
    indices: Sequence[int] = ()  # of the samples in the user's data, for error messages
    x_may_be_missing: bool = False  # anywhere: it came as a masked array, or the surrogate fills it

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_in(self[:4]))

    @property
    def has_missing_inputs(self) -> bool:
        return isinstance(self.x, Tensor) and math.isnan(self.x.sum())

    @property
    def is_complete(self) -> bool:
        """Whether no point is masked and no input may be missing. It reads no values."""
        return self.mask is None and not self.x_may_be_missing

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        x, y, mask, point_weights = mapped(self[:4], function)
        return self._replace(x=x, y=y, mask=mask, point_weights=point_weights)


def as_batch(given: Mapping[str, Any], mask: object = None, indices: Sequence[int] | None = None) -> Batch:
    """From "x", "y", and perhaps "mask" and "point_weights". A point counts if none leaves it out."""
    x, y, weights = mapped((given["x"], given["y"], given.get("point_weights")), Tensor.detach)
    if not isinstance(y, Tensor) or not tensors_in(x):
        found = " and ".join(type(given[name]).__name__ for name in "xy")
        raise TypeError(f"expected x and y to be tensors or NumPy arrays, got {found}")
    if not (
        y.ndim and y.numel() and any(part.shape[:1] == y.shape[:1] and part.numel() for part in tensors_in(x))
    ):
        shapes = " and ".join(str(tuple(part.shape)) for part in tensors_in([x, y]))
        raise ValueError(f"expected x and y to hold the same, nonzero number of samples, got {shapes}")
    if weights is not None:
        weights = expanded(torch.as_tensor(weights, device=y.device), y.shape, "point_weights")
    present = ~np.ma.getmaskarray(given["y"]) if np.ma.is_masked(given["y"]) else None
    counts = None
    for one in mask, given.get("mask"), present, None if weights is None or weights.all() else weights != 0:
        if one is not None:
            one = checked_mask(one, y.shape).to(y.device)
            counts = one if counts is None else counts & one
    return Batch(x, y, counts, weights, indices or range(len(y)), np.ma.is_masked(given["x"]))


def read_batches(data: Any, indices: Sequence[int], mask: Tensor | None) -> list[Batch]:
    """Those items of a data set, in one batch for each size. `mask` may lead with all of its samples."""
    items = data.__getitems__(list(indices)) if hasattr(data, "__getitems__") else [data[i] for i in indices]
    by_size: dict[str, list[Batch]] = {}
    for index, item in zip(indices, items, strict=True):
        sample = _sample(item, index, mask, len(data))
        by_size.setdefault(str(mapped(sample[:4], lambda part: part.shape)), []).append(sample)
    return [_joined(samples) for samples in by_size.values()]


def refuse_bad_values(batch: Batch) -> None:
    """All values that count must be finite."""
    x, y, mask, weights, indices, _ = batch
    if batch.has_missing_inputs:
        _refuse_unexpected_nan(batch)
        x = FillMissing().encode(x)
    for part in tensors_in(x):
        refuse_non_finite(part if part.shape[:1] == y.shape[:1] else part[None], indices, "x")
    refuse_non_finite(y if mask is None else y.where(mask, 0), indices, "y")
    if weights is not None:
        is_valid = weights.isfinite() & (weights >= 0)
        refuse_samples(~is_valid, indices, "needs finite point_weights of at least 0")
    if mask is not None:
        refuse_samples(~mask.flatten(1).any(1), indices, "has no point in its mask")


def _refuse_unexpected_nan(batch: Batch) -> None:
    """A NaN that nothing declares as missing is more likely a fault in the data."""
    if batch.x_may_be_missing:
        return
    if batch.mask is None:
        refuse_non_finite(batch.x, batch.indices, "x")
    elif batch.x.shape[2:] == batch.y.shape[2:]:
        refuse_samples(
            batch.x.isnan().any(1) & batch.mask.all(1).to(batch.x.device),
            batch.indices,
            "has a NaN in its x inside the mask. If it is a missing value, leave that point out of the mask, "
            "or begin the surrogate's inputs with pf.FillMissing()",
        )


def _sample(item: object, index: int, mask: Tensor | None, samples: int) -> Batch:
    match item:
        case [x, Tensor() | np.ndarray() as y] | {"x": x, "y": Tensor() | np.ndarray() as y}:
            given = {
                "x": x[None] if isinstance(x, np.ndarray) else mapped(x, lambda t: t[None]),
                "y": y[None],
            }
        case _:
            raise TypeError(f"expected item {index} of the data set to be the tensors (x, y)")
    extras = item if isinstance(item, Mapping) else {}
    for name in "mask", "point_weights":
        values = as_tensor(extras.get(name))
        given[name] = values[None] if getattr(values, "ndim", None) == y.ndim else values
    if mask is not None and mask.ndim > y.ndim:
        mask = checked_mask(mask, (samples, *y.shape))[index, None]
    return as_batch(given, mask, [index])


def _joined(samples: Sequence[Batch]) -> Batch:
    def join(parts: Sequence[Any]) -> Any:
        return None if parts[0] is None else default_collate([mapped(part, lambda t: t[0]) for part in parts])

    x, y, mask, point_weights = map(join, zip(*(sample[:4] for sample in samples), strict=True))
    indices = [sample.indices[0] for sample in samples]
    return Batch(x, y, mask, point_weights, indices, any(sample.x_may_be_missing for sample in samples))
