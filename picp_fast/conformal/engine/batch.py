"""A batch of samples, from whatever the user passes as one."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from picp_fast._utils.hashes import bytes_of
from picp_fast.conformal.engine.masks import checked_mask

Item = Sequence[Tensor] | Mapping[str, Any]
Data = Tensor | Item | Iterable[Item] | Dataset[Any] | None

_MOST_SAMPLES, _MOST_VALUES = 32, 1 << 21


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    mask: Tensor | None  # of the shape of y
    prediction: Tensor | None  # if the user has computed it
    indices: Sequence[int] = ()  # of its samples, in the user's data
    offset: int = 0  # what turns them into ids, which number the samples of all processes

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self._asdict().items() if isinstance(value, Tensor)}

    @property
    def ids(self) -> np.ndarray:
        indices = self.indices
        if isinstance(indices, range):
            return np.arange(indices.start, indices.stop, indices.step) + self.offset
        return np.array(indices, np.int64) + self.offset

    @property
    def default_size(self) -> int:
        """Of batches of such samples. Where no model runs, their values alone limit them."""
        values = max(self.x.shape[1:].numel(), self.y.shape[1:].numel(), 1)
        return max(samples_at_once(values), 0 if self.prediction is None else _MOST_VALUES // 2 // values)

    def map(self, function: Callable[[Tensor], Tensor], indices: Sequence[int]) -> "Batch":
        changes: dict[str, Any] = {name: function(values) for name, values in self.tensors.items()}
        return self._replace(indices=indices, **changes)

    def rows(self, start: int, stop: int | None) -> "Batch":
        return self.map(itemgetter(slice(start, stop)), self.indices[start:stop])

    def cut(self, batch_size: int | None) -> Iterator["Batch"]:
        size, count = batch_size or self.default_size, len(self.y)
        return (self if size >= count else self.rows(start, start + size) for start in range(0, count, size))

    def checksums(self, before: Mapping[str, int]) -> dict[str, int]:
        """Of each part of the samples so far, however they were batched."""
        parts = self.tensors | {"ids": torch.from_numpy(self.ids)}
        return {**before} | {
            name: zlib.crc32(bytes_of(t).data, before.get(name, 0)) for name, t in parts.items()
        }


def samples_at_once(values: int) -> int:
    """The default batch size for samples of so many values. A model needs many times their memory."""
    return min(max(_MOST_VALUES // max(values, 1), 1), _MOST_SAMPLES)


def as_batch(item: object, mask: Tensor | None = None, start: int = 0) -> Batch:
    """`(x, y)` or `{"x": x, "y": y}`, whose samples are numbered from `start`.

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
                    "expected x of shape (samples, ...) and y of shape (samples, channels, *grid), "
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
        raise ValueError(f"prediction must be a tensor of {len(x)} samples, as x is, got {found}")
