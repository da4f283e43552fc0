"""The fields that this process works on, and which of them are set apart for tuning."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, default_collate

from picp_fast.conformal.data import Batch, Data, as_batch, checksums, fields_at_once
from picp_fast.conformal.ranks import Rational
from picp_fast.conformal.readers import BatchReader, DatasetReader, LoaderReader, Reader
from picp_fast.conformal.streaming.group import Group
from picp_fast.conformal.streaming.table import Table

_MOST_TUNING_FIELDS = 1024  # more would cost time and memory, and change no choice
_STREAM_IDS = 1 << 40  # that each process has for a stream of unknown length


@dataclass(frozen=True)
class Indexed:
    """Fields that can be read in any order."""

    read: Reader
    indices: Sequence[int]  # of the fields that this process shares with the others in its team
    batch_size: int | None
    ids: Sequence[int]  # of the fields of all processes
    origin: int = 0
    seat: int = 0
    team: int = 1
    hand: int = 1  # how many fields are dealt at a time: whole batches, so that any team makes the same ones

    def __len__(self) -> int:
        return len(self._dealt())

    def __iter__(self) -> Iterator[Batch]:
        return (batch._replace(origin=self.origin) for batch in self.read(self._dealt(), self.batch_size))

    def in_order(self) -> "Indexed":
        return self if isinstance(self.indices, range) else replace(self, indices=sorted(self.indices))

    def split(self, alpha: Rational) -> tuple["Indexed | None", "Indexed"]:
        """Tuning and calibration fields. The rank's margin grows as 1/n, so a small set stays whole.

        Files are often sorted, so the first quarter would not do.
        """
        lots = {id_: _lot(id_) for id_ in self.ids}
        tuning = sorted((id_ for id_, lot in lots.items() if lot[0] < 64), key=lots.__getitem__)
        del tuning[_MOST_TUNING_FIELDS:]
        if len(lots) - len(tuning) < max(50, math.ceil(5 / alpha)) or not tuning:
            return None, self
        return self._only(tuning), self._only(lots.keys() - tuning)

    def _only(self, ids: Iterable[int]) -> "Indexed":
        ids = set(ids)
        return replace(self, indices=[i for i in self.indices if i + self.origin in ids], ids=sorted(ids))

    def _dealt(self) -> Sequence[int]:
        if self.team == 1:
            return self.indices
        return [
            index for place, index in enumerate(self.indices) if place // self.hand % self.team == self.seat
        ]


@dataclass(frozen=True)
class Stream:
    """Fields that can be read once."""

    batches: Iterator[Batch]
    batch_size: int | None
    is_named: bool = False  # whether the indices are the same on all processes, and may repeat

    def __iter__(self) -> Iterator[Batch]:
        return (part for batch in self.batches for part in batch.cut(self.batch_size))

    def in_order(self) -> "Stream":
        return self

    def stored(self, table: Table, group: Group) -> Indexed:
        """Reads it to its end, into the table."""
        places, indices = [], list[int]()
        for batch in self:
            places.append(table.append(batch.tensors))
            indices += batch.indices
            device = batch.x.device
            group.poll()

        def load(number: int) -> Batch:
            tensors = {name: table.read(places[number], name).to(device) for name in places[number].layout}
            return as_batch({name: values.contiguous() for name, values in tensors.items()})

        reader, everyone = BatchReader(load, [p.rows for p in places], indices), group.gather(indices)
        if self.is_named:
            own = set(indices).difference(*everyone[: group.rank])
            return Indexed(reader, sorted(own), self.batch_size, sorted(set().union(*everyone)))
        counts = [*map(len, everyone)]
        return Indexed(reader, indices, self.batch_size, range(sum(counts)), sum(counts[: group.rank]))


Fields = Indexed | Stream


def fields_of(
    x: Data,
    y: Tensor | None,
    batch_size: int | None,
    mask: Tensor | None = None,
    prediction: Tensor | None = None,
    group: Group | None = None,
) -> Fields:
    """From tensors, a data set of fields, or an iterable of batches. `mask` serves those that have none."""
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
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
        return _stream(data, mask, batch_size, group)
    reader, indices = indexed
    fields = Indexed(reader, indices, batch_size, indices)
    return _shared(fields, data, group) if group.is_distributed else fields


def _indexed(data: Any, mask: Tensor | None, group: Group) -> tuple[Reader, Sequence[int]] | None:
    if isinstance(data, list | tuple):
        if group.is_distributed and any(map(_has_index, data)):
            return None
        batches = [as_batch(item, mask) for item in data]
        sizes = [len(batch.y) for batch in batches]
        return BatchReader(batches.__getitem__, sizes), range(sum(sizes))
    if isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
        return None
    if isinstance(data, Dataset) or (hasattr(data, "__getitem__") and not hasattr(data, "__iter__")):
        return DatasetReader(data, mask), range(len(data))
    is_plain = type(data) is DataLoader and data.collate_fn is default_collate
    if is_plain and not isinstance(data.dataset, IterableDataset):
        chunks = [*map(list, data.batch_sampler or ())]
        if all(isinstance(index, Integral) for index in chain(*chunks)):
            return LoaderReader(data, mask, max(map(len, chunks), default=1)), [*map(int, chain(*chunks))]
    return None


def _shared(fields: Indexed, data: Any, group: Group) -> Indexed:
    """Processes with the same data form a team and deal it out. Different data follow each other by rank."""
    length = len(data.dataset) if isinstance(data, DataLoader) else len(fields.indices)  # type: ignore[arg-type]
    size, sums = 1, dict[str, int]()
    for batch in fields.read([0, length // 2, length - 1] if length else [], 1):
        size, sums = fields_at_once(max(batch.x.numel(), batch.y.numel())), checksums(batch, sums)
    identity = length, None if _is_padded(data) else sums
    everyone = group.gather((identity, fields.indices))
    leaders = [[other for other, _ in everyone].index(identity) for identity, _ in everyone]
    ids, origin = list[int](), 0
    for leader in sorted(set(leaders)):
        team = [rank for rank in range(group.size) if leaders[rank] == leader]
        indices = sorted(set().union(*(everyone[rank][1] for rank in team)))
        if group.rank in team:
            fields = replace(
                fields, indices=indices, origin=origin, seat=team.index(group.rank), team=len(team)
            )
        ids += [origin + index for index in indices]
        origin += everyone[leader][0][0]
    batch_size = min(fields.batch_size or size, getattr(data, "batch_size", None) or math.inf)
    return replace(
        fields, ids=ids, batch_size=int(batch_size), hand=int(max(size - size % batch_size, batch_size))
    )


def _stream(data: Iterable[Any], mask: Tensor | None, batch_size: int | None, group: Group) -> Stream:
    if not group.is_distributed:
        return Stream(_numbered(data, mask), batch_size)
    batches = (batch for batch in _identified(data, mask, group.rank) if len(batch.y))
    first = next(batches, None)
    start = None if first is None else (first.origin == 0, checksums(first._replace(origin=0), {}))
    starts = [*filter(None, group.gather(start))]
    if not any(is_named for is_named, _ in starts) and any(starts.count(start) > 1 for start in starts):
        raise ValueError(
            "several processes were given the same batches, which would count twice: give each its own part, "
            'number the fields by "index", or pass a data set'
        )
    if len({is_named for is_named, _ in starts}) > 1:
        raise ValueError('the batches of some processes have an "index" and others have none')
    return Stream(chain([first] if first else [], batches), batch_size, any(named for named, _ in starts))


def _numbered(items: Iterable[Any], mask: Tensor | None) -> Iterator[Batch]:
    seen = 0
    for item in items:
        yield (batch := as_batch(item, mask, seen))
        seen += len(batch.y)


def _identified(data: Any, mask: Tensor | None, rank: int) -> Iterator[Batch]:
    """By the batches' "index", by a `DistributedSampler`, or else by their place in this process's stream."""
    sampled, seen = iter(data.batch_sampler or data.sampler) if _is_padded(data) else None, 0
    for item in data:
        batch = as_batch(item, mask, seen)
        seen += len(batch.y)
        indices = None if sampled is None else next(sampled)
        if (indices := item["index"] if _has_index(item) else indices) is None:
            yield batch._replace(origin=(rank + 1) * _STREAM_IDS)
            continue
        indices = torch.as_tensor(indices).flatten()
        if len(indices) != len(batch.y) or indices.is_floating_point() or (indices < 0).any():
            raise ValueError(
                f'a batch of {len(batch.y)} fields needs as many whole numbers from 0 on as its "index", '
                f"got {indices.tolist()[:8]}"
            )
        yield batch._replace(indices=indices.tolist())


def _has_index(item: object) -> bool:
    return isinstance(item, Mapping) and "index" in item


def _is_padded(data: object) -> bool:
    """Whether it is a loader whose shards a `DistributedSampler` has padded with repeats."""
    if not isinstance(data, DataLoader):
        return False
    return isinstance(getattr(data.batch_sampler, "sampler", data.sampler), DistributedSampler)


def _lot(id_: int) -> bytes:
    return hashlib.blake2b(id_.to_bytes(8, "little", signed=True), key=b"picp_fast tuning").digest()
