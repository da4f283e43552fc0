"""A batch of fields, from whatever the user passes as one."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from picp_fast._utils.checks import refuse_non_finite
from picp_fast.conformal.masks import checked_mask, filled, refuse_empty_masks

Item = Sequence[Tensor] | Mapping[str, Any]
Data = Tensor | Item | Iterable[Item] | Dataset[Any] | None

_MOST_FIELDS, _MOST_VALUES = 32, 1 << 21


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    mask: Tensor | None  # of the shape of y
    prediction: Tensor | None  # if the user has computed it
    indices: Sequence[int] = ()  # of its fields, in the user's data
    origin: int = 0  # what turns them into ids, which number the fields of all processes

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self._asdict().items() if isinstance(value, Tensor)}

    @property
    def ids(self) -> Tensor:
        return torch.from_numpy(np.array(self.indices, np.int64) + self.origin)

    @property
    def default_size(self) -> int:
        """Of batches of such fields. Where no model runs, their values alone limit them."""
        values = max(self.x.shape[1:].numel(), self.y.shape[1:].numel(), 1)
        return max(fields_at_once(values), 0 if self.prediction is None else _MOST_VALUES // 2 // values)

    def map(self, function: Callable[[Tensor], Tensor], indices: Sequence[int]) -> "Batch":
        mask, prediction = (None if t is None else function(t) for t in (self.mask, self.prediction))
        return Batch(function(self.x), function(self.y), mask, prediction, indices, self.origin)

    def rows(self, start: int, stop: int | None) -> "Batch":
        return self.map(itemgetter(slice(start, stop)), self.indices[start:stop])

    def cut(self, batch_size: int | None) -> Iterator["Batch"]:
        size, count = batch_size or self.default_size, len(self.y)
        return (self if size >= count else self.rows(start, start + size) for start in range(0, count, size))

    def truth_for(self, prediction: Tensor) -> tuple[Tensor, Tensor | None]:
        """y and the mask, checked and on the prediction's device. Outside the mask, y may hold anything."""
        if prediction.shape != self.y.shape:
            raise ValueError(
                f"y must have the prediction's shape {tuple(prediction.shape)}, got {tuple(self.y.shape)}"
            )
        truth = self.y.detach().to(prediction.device, torch.promote_types(self.y.dtype, prediction.dtype))
        mask = None
        refuse_non_finite(prediction, self.indices, "prediction")
        if self.mask is not None:
            mask = self.mask.to(prediction.device, copy=True)  # it is kept, and a loader may refill it
            refuse_empty_masks(mask, self.indices)
            truth = filled(truth, mask, prediction)
        return refuse_non_finite(truth, self.indices, "y"), mask


def fields_at_once(field_values: int) -> int:
    """The default batch size. A model needs many times the memory of its input."""
    return min(max(_MOST_VALUES // max(field_values, 1), 1), _MOST_FIELDS)


def as_batch(item: object, mask: Tensor | None = None, start: int = 0) -> Batch:
    """`(x, y)` or `{"x": x, "y": y}`, whose fields are numbered from `start`.

    A mapping may also hold "mask" and "prediction". `mask` serves one that has none.
    """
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
            mask = None if mask is None else checked_mask(mask, y.shape)
            return Batch(x, y, mask, prediction, range(start, start + len(y)))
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


def checksums(batch: Batch, before: Mapping[str, int]) -> dict[str, int]:
    """Of each part of the fields so far, however they were batched."""
    sums = dict(before)
    for name, values in (batch.tensors | {"ids": batch.ids}).items():
        raw = values.detach().cpu().reshape(-1).contiguous().view(torch.uint8)
        sums[name] = zlib.crc32(raw.numpy().data, sums.get(name, 0))
    return sums
