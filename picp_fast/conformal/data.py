"""Turns what the user passes into batches, and sets tuning fields apart."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from picp_fast.conformal.checks import checked_mask, refuse_fields, refuse_non_finite
from picp_fast.conformal.ranks import Rational

Item = Sequence[Tensor] | Mapping[str, Any]
Data = Tensor | Item | Iterable[Item] | None


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    mask: Tensor | None  # of the shape of y
    prediction: Tensor | None  # if the user has computed it
    indices: Sequence[int]  # of its fields, in the user's data

    def map(self, function: Callable[[Tensor], Tensor], indices: Sequence[int]) -> "Batch":
        mask, prediction = (None if t is None else function(t) for t in (self.mask, self.prediction))
        return Batch(function(self.x), function(self.y), mask, prediction, indices)

    def truth_for(self, prediction: Tensor) -> tuple[Tensor, Tensor | None]:
        """y and the mask, checked and on the prediction's device. Outside the mask, y may hold anything."""
        if prediction.shape != self.y.shape:
            raise ValueError(
                f"y must have the prediction's shape {tuple(prediction.shape)}, got {tuple(self.y.shape)}"
            )
        truth, mask = self.y.to(prediction.device, torch.promote_types(self.y.dtype, prediction.dtype)), None
        refuse_non_finite(prediction, self.indices, "prediction")
        if self.mask is not None:
            mask = self.mask.to(prediction.device, copy=True)  # it is kept, and a loader may refill it
            empty = ~mask.reshape(*mask.shape[:2], -1).any(2)
            refuse_fields(empty, self.indices, "has a channel with no point in its mask")
            truth = truth.where(mask, prediction)
        return refuse_non_finite(truth, self.indices, "y"), mask


def batches(
    x: Data,
    y: Tensor | None,
    batch_size: int,
    mask: Tensor | None = None,
    prediction: Tensor | None = None,
) -> Iterator[Batch]:
    """Tensors, or an iterable of `(x, y)` or `{"x": x, "y": y}`, cut to `batch_size`.

    A mapping may also hold "mask" and "prediction". `mask` serves the batches that have none.
    """
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    if y is None and (x is None or isinstance(x, Tensor)):
        raise TypeError("y is missing: pass the tensors x and y, or one iterable of (x, y) batches")
    if y is None and prediction is not None:
        raise TypeError('prediction= goes with the tensors x and y: a batch holds its own, as "prediction"')
    items: Any = x
    if y is not None:
        items = [{"x": x, "y": y, "prediction": prediction}]
    elif isinstance(x, Mapping) or (isinstance(x, tuple | list) and x and isinstance(x[0], Tensor)):
        items = [x]
    seen = 0
    for item in items:
        whole = _batch(item, mask)
        for start in range(0, len(whole.y), batch_size):
            stop = min(start + batch_size, len(whole.y))
            yield whole.map(itemgetter(slice(start, stop)), range(seen + start, seen + stop))
        seen += len(whole.y)
    if not seen:
        raise ValueError("the data hold no fields: expected at least one (an iterator can be read only once)")


def _batch(item: object, mask: Tensor | None) -> Batch:
    prediction = None
    if isinstance(item, Mapping):
        prediction, mask = item.get("prediction"), item.get("mask", mask)
        if item.get("x") is None and prediction is not None:
            item = {**item, "x": prediction}  # nothing but physics would read it
    match item:
        case {"x": Tensor() as x, "y": Tensor() as y} | [Tensor() as x, Tensor() as y]:
            if x.ndim == 0 or y.ndim < 2 or len(x) != len(y):
                raise ValueError(
                    "expected x of shape (fields, ...) and y of shape (fields, channels, *grid), "
                    f"got {tuple(x.shape)} and {tuple(y.shape)}"
                )
            check_prediction(prediction, x)
            return Batch(x, y, None if mask is None else checked_mask(mask, y.shape), prediction, ())
        case Mapping():
            found: object = {key: type(value).__name__ for key, value in item.items()}
        case [*values]:
            found = [type(value).__name__ for value in values[:5]]
        case _:
            found = type(item).__name__
    raise TypeError(f'expected tensors as (x, y) or {{"x": x, "y": y}}, got {found}')


def check_prediction(prediction: object, x: Tensor) -> None:
    if prediction is not None and (not isinstance(prediction, Tensor) or prediction.shape[:1] != x.shape[:1]):
        found = tuple(prediction.shape) if isinstance(prediction, Tensor) else type(prediction).__name__
        raise ValueError(f"prediction must be a tensor of {len(x)} fields, as x is, got {found}")


def is_tuning_field(index: int) -> bool:
    """True for a quarter of all indices. Files are often sorted, so the first quarter would not do."""
    return hashlib.blake2b(index.to_bytes(8, "little"), key=b"picp_fast tuning").digest()[0] < 64


def split(data: Sequence[Batch], alpha: Rational) -> tuple[Iterable[Batch] | None, Iterable[Batch]]:
    """Tuning fields and calibration fields. The rank's margin grows as 1/n, so a small set stays whole."""
    indices = [index for batch in data for index in batch.indices]
    tuning = set(filter(is_tuning_field, indices))
    if len(indices) - len(tuning) < max(50, math.ceil(5 / alpha)):
        return None, data
    return _only(data, tuning), _only(data, set(indices) - tuning)


def _only(data: Iterable[Batch], wanted: set[int]) -> Iterator[Batch]:
    for batch in data:
        if rows := [row for row, index in enumerate(batch.indices) if index in wanted]:
            yield batch.map(itemgetter(rows), [batch.indices[row] for row in rows])
