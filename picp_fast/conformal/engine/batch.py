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
from picp_fast._utils.inputs import as_tensor, as_tensors, mapped, tensors_in
from picp_fast._utils.masks import checked_mask
from picp_fast.conformal.engine.masks import checked_weights

Inputs = Any  # a tensor, or a dict or tuple of them. One whose first axis is not the samples' is shared.
Item = Sequence[Any] | Mapping[str, Any]
Data = Tensor | np.ndarray | Item | Iterable[Item] | Dataset[Any] | None

_MOST_SAMPLES, _MOST_VALUES = 32, 1 << 21


class Batch(NamedTuple):
    x: Inputs
    y: Tensor
    mask: Tensor | None  # of the shape of y
    prediction: Tensor | None  # if the user has computed it
    point_weights: Tensor | None  # (samples, channels or 1, *grid)
    indices: Sequence[int] = ()  # of its samples, in the user's data
    offset: int = 0  # what turns them into ids, which number the samples of all processes

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors of x that have a row for each sample."""
        return [values for values in tensors_in(self.x) if values.shape[:1] == self.y.shape[:1]]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All that have a row for each sample, in the order in which `map` takes them."""
        inputs = {f"x {number}" if number else "x": values for number, values in enumerate(self.inputs)}
        return inputs | {
            name: t for name, t in zip(self._fields[1:5], self[1:5], strict=True) if isinstance(t, Tensor)
        }

    @property
    def ids(self) -> np.ndarray:
        indices = self.indices
        if isinstance(indices, range):
            return np.arange(indices.start + self.offset, indices.stop + self.offset, indices.step)
        return np.array(indices, np.int64) + self.offset

    @property
    def has_gaps(self) -> bool:
        """Whether some points may not count."""
        return self.mask is not None or (self.point_weights is not None and not self.point_weights.all())

    @property
    def sample_size(self) -> int:
        return max(1, *(values.shape[1:].numel() for values in (self.y, *self.inputs)))

    @property
    def default_size(self) -> int:
        """Of batches of such samples. Where no model runs, their values alone limit them."""
        values = self.sample_size
        return max(samples_at_once(values), 0 if self.prediction is None else _MOST_VALUES // 2 // values)

    def map(self, function: Callable[[Tensor], Tensor], indices: Sequence[int]) -> "Batch":
        count = self.y.shape[:1]
        parts = mapped(self[:5], lambda values: function(values) if values.shape[:1] == count else values)
        return Batch._make((*parts, indices, self.offset))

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

    A mapping may also hold "mask", "prediction" and "point_weights". `mask` serves one that has none.
    """
    parts = dict(zip("xy", item, strict=True)) if isinstance(item, tuple | list) and len(item) == 2 else item
    if not isinstance(parts, Mapping):
        raise _unexpected(item)
    y, prediction, weights = (as_tensor(parts.get(name)) for name in ("y", "prediction", "point_weights"))
    x = prediction if parts.get("x") is None else parts["x"]  # then nothing but physics would read it
    x = as_tensors(x)
    if not isinstance(y, Tensor) or not (inputs := tensors_in(x)):
        raise _unexpected(item)
    if y.ndim < 2 or (isinstance(x, Tensor) and x.shape[:1] != y.shape[:1]):
        raise ValueError(
            "expected x of shape (samples, ...) and y of shape (samples, channels, *grid), "
            f"got {tuple(inputs[0].shape)} and {tuple(y.shape)}"
        )
    check_prediction(prediction, len(y))
    if (mask := parts.get("mask", mask)) is not None:
        mask = checked_mask(mask, y.shape)
    if np.ma.is_masked(parts["y"]):
        mask = ~y.isnan() if mask is None else mask & ~y.isnan()
    weights = None if weights is None else checked_weights(weights, y.shape)
    return Batch(x, y, mask, prediction, weights, range(start, start + len(y)))


def check_prediction(prediction: object, count: int) -> None:
    if prediction is not None and (not isinstance(prediction, Tensor) or prediction.shape[:1] != (count,)):
        found = tuple(prediction.shape) if isinstance(prediction, Tensor) else type(prediction).__name__
        raise ValueError(f"prediction must be a tensor of {count} samples, as x is, got {found}")


def _unexpected(item: object) -> TypeError:
    found: object = type(item).__name__
    if isinstance(item, Mapping):
        found = {key: type(value).__name__ for key, value in item.items()}
    elif isinstance(item, tuple | list):
        found = [type(value).__name__ for value in item[:5]]
    return TypeError(f'expected tensors as (x, y) or {{"x": x, "y": y}}, got {found}')
