"""Turns what the user passes into batches, and sets tuning fields apart."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from picp_fast.conformal.ranks import Rational

Batches = Iterable[Sequence[Tensor] | Mapping[str, Any]]


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    indices: Sequence[int]  # of its fields, in the user's data


def batches(x: Tensor | Batches, y: Tensor | None, batch_size: int) -> Iterator[Batch]:
    """Two tensors, or an iterable of `(x, y)` or `{"x": x, "y": y}`, cut to `batch_size`."""
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    if y is None and isinstance(x, Tensor):
        raise TypeError("y is missing: pass the tensors x and y, or one iterable of (x, y) batches")
    is_one_batch = isinstance(x, Mapping) or (isinstance(x, tuple | list) and x and isinstance(x[0], Tensor))
    seen = 0
    for item in [(x, y)] if y is not None else [x] if is_one_batch else x:
        inputs, truth = _pair(item)
        for start in range(0, len(inputs), batch_size):
            stop = min(start + batch_size, len(inputs))
            yield Batch(inputs[start:stop], truth[start:stop], range(seen + start, seen + stop))
        seen += len(inputs)
    if not seen:
        raise ValueError("the data hold no fields: expected at least one (an iterator can be read only once)")


def _pair(item: object) -> tuple[Tensor, Tensor]:
    match item:
        case {"x": Tensor() as x, "y": Tensor() as y} | [Tensor() as x, Tensor() as y]:
            if x.ndim == 0 or y.ndim < 2 or len(x) != len(y):
                raise ValueError(
                    "expected x of shape (fields, ...) and y of shape (fields, channels, *grid), "
                    f"got {tuple(x.shape)} and {tuple(y.shape)}"
                )
            return x, y
        case Mapping():
            found: object = {key: type(value).__name__ for key, value in item.items()}
        case [*values]:
            found = [type(value).__name__ for value in values[:5]]
        case _:
            found = type(item).__name__
    raise TypeError(f'expected tensors as (x, y) or {{"x": x, "y": y}}, got {found}')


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
    for x, y, indices in data:
        if rows := [row for row, index in enumerate(indices) if index in wanted]:
            yield Batch(x[rows], y[rows], [indices[row] for row in rows])
