"""Turns whatever the user passes as data into fields."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from numbers import Integral
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from picp_fast._utils.checks import checked_count
from picp_fast._utils.group import Group
from picp_fast.conformal.reading.batch import Batch, Data, as_batch
from picp_fast.conformal.reading.fields import Fields, Indexed, Stream
from picp_fast.conformal.reading.readers import BatchReader, DatasetReader, LoaderReader, Reader
from picp_fast.conformal.reading.shards import has_index, shared, shared_stream


def fields_of(
    x: Data,
    y: Tensor | None,
    batch_size: int | None,
    mask: Tensor | None = None,
    prediction: Tensor | None = None,
    group: Group | None = None,
) -> Fields:
    """From tensors, a data set of fields, or an iterable of batches. `mask` serves those that have none."""
    if batch_size is not None:
        batch_size = checked_count("batch_size", batch_size)
    if y is None and (x is None or isinstance(x, Tensor)):
        raise TypeError("y is missing: pass the tensors x and y, or one iterable of (x, y) batches")
    if y is None and prediction is not None:
        raise TypeError('prediction= goes with the tensors x and y: a batch holds its own, as "prediction"')
    data: Any = x
    if y is not None:
        data = [{"x": x, "y": y, "prediction": prediction}]
    elif isinstance(x, Mapping) or (isinstance(x, tuple | list) and x and isinstance(x[0], Tensor)):
        data = [x]
    group = group or Group()
    if (indexed := _indexed(data, mask, group)) is None:
        if group.is_distributed:
            return shared_stream(data, mask, batch_size, group)
        return Stream(_numbered(data, mask), batch_size)
    reader, indices = indexed
    fields = Indexed(reader, indices, batch_size, indices)
    return shared(fields, data, group) if group.is_distributed else fields


def _indexed(data: Any, mask: Tensor | None, group: Group) -> tuple[Reader, Sequence[int]] | None:
    if isinstance(data, list | tuple):
        if group.is_distributed and any(map(has_index, data)):
            return None
        batches = [as_batch(item, mask) for item in data]
        sizes = [len(batch.y) for batch in batches]
        return BatchReader(batches.__getitem__, sizes), range(sum(sizes))
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not hasattr(data, "__iter__"):
        return DatasetReader(data, mask), range(len(data))
    is_plain = type(data) is DataLoader and data.collate_fn is default_collate
    if is_plain and not isinstance(data.dataset, IterableDataset):
        chunks = [*map(list, data.batch_sampler or ())]
        if all(isinstance(index, Integral) for index in chain(*chunks)):
            return LoaderReader(data, mask, max(map(len, chunks), default=1)), [*map(int, chain(*chunks))]
    return None


def _numbered(items: Iterable[Any], mask: Tensor | None) -> Iterator[Batch]:
    seen = 0
    for item in items:
        yield (batch := as_batch(item, mask, seen))
        seen += len(batch.y)
