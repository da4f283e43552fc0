"""The samples that this process works on. Each has an id, which is the same however they were sharded."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from picp_fast._utils.checks import checked_count
from picp_fast._utils.group import ALONE, Group
from picp_fast.conformal.engine.batch import Batch, Data, as_batch, samples_at_once
from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.engine.readers import Reader, batch_reader, dataset_reader
from picp_fast.conformal.engine.store import Store

_MOST_TUNING_SAMPLES = 1024  # more would cost time and memory, and change no choice
STREAM_IDS = 1 << 40  # that each process has for a stream of unknown length


@dataclass(frozen=True)
class Indexed:
    """Samples that can be read again. Processes that hold the same ones take chunks of them in turn."""

    read: Reader
    batch_size: int | None
    indices: Sequence[int]  # rising, of the samples that this process holds
    ids: Sequence[int]  # of the samples of all processes
    offset: int = 0
    turn: int = 0
    turns: int = 1
    chunk: int = 1  # whole batches, so that any number of processes makes the same ones

    def __len__(self) -> int:
        return len(self._own())

    def __iter__(self) -> Iterator[Batch]:
        batches = self.read(self._own(), self.batch_size)
        return (batch._replace(offset=self.offset) for batch in batches) if self.offset else batches

    def split(self, alpha: Rational) -> tuple["Indexed | None", "Indexed"]:
        """Tuning and calibration samples. The rank's margin grows as 1/n, so a small set stays whole.

        Files are often sorted, so the first quarter would not do.
        """
        hashes = {id_: _hash(id_) for id_ in self.ids}
        tuning = sorted((id_ for id_, hash_ in hashes.items() if hash_[0] < 64), key=hashes.__getitem__)
        del tuning[_MOST_TUNING_SAMPLES:]
        if len(hashes) - len(tuning) < max(50, math.ceil(5 / alpha)) or not tuning:
            return None, self
        return self._only(set(tuning)), self._only(hashes.keys() - tuning)

    def _only(self, ids: set[int]) -> "Indexed":
        return replace(self, indices=[i for i in self.indices if i + self.offset in ids], ids=sorted(ids))

    def _own(self) -> Sequence[int]:
        if self.turns == 1:
            return self.indices
        return [i for place, i in enumerate(self.indices) if place // self.chunk % self.turns == self.turn]


Samples = Indexed | Iterator[Batch]  # the second is a stream, which can be read once


def samples_of(
    x: Data,
    y: Tensor | None,
    batch_size: int | None,
    mask: Tensor | None = None,
    prediction: Tensor | None = None,
    group: Group = ALONE,
) -> Samples:
    """From tensors, a data set of samples, or an iterable of batches. `mask` serves those that have none."""
    if batch_size is not None:
        batch_size = checked_count("batch_size", batch_size)
    if y is None and (x is None or isinstance(x, Tensor | np.ndarray)):
        raise TypeError("y is missing: pass the tensors x and y, or one iterable of (x, y) batches")
    if y is None and prediction is not None:
        raise TypeError('prediction= goes with the tensors x and y: a batch holds its own, as "prediction"')
    data: Any = x
    if y is not None:
        data = [{"x": x, "y": y, "prediction": prediction}]
    elif isinstance(x, Mapping) or (
        isinstance(x, tuple | list) and x and isinstance(x[-1], Tensor | np.ndarray)
    ):
        data = [x]

    indices: Sequence[int]
    if isinstance(data, list | tuple) and not any(map(_has_index, data)):
        batches = [as_batch(item, mask) for item in data]
        sizes = [len(batch.y) for batch in batches]
        read, indices = batch_reader(batches.__getitem__, sizes), range(sum(sizes))
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__") and not hasattr(data, "__iter__"):
        read, indices = dataset_reader(data, mask), range(len(data))
    elif chunks := _chunks_of(data):
        read, indices = dataset_reader(data.dataset, mask, data), sorted({*map(int, chain(*chunks))})
        longest = data.batch_size or max(map(len, chunks))
        batch_size = min(batch_size or longest, longest)
    else:
        return (part for batch in _stream(data, mask, group) for part in batch.cut(batch_size))
    samples = Indexed(read, batch_size, indices, indices)
    return _shared(samples, data, group) if group.size > 1 else samples


def stored(stream: Iterator[Batch], store: Store, group: Group) -> Indexed:
    """Reads a stream to its end, into the store. Its batches stay as large as they were."""
    rows, outlines, indices, offset = list[range](), list[Batch](), list[int](), 0
    for batch in stream:
        rows.append(range(len(store), len(store) + store.append(batch.tensors).rows))
        indices += batch.indices
        outlines.append(batch.map(lambda values: values.new_empty(len(values), 0), ()))
        offset = batch.offset
        group.poll()

    def load(number: int) -> Batch:
        columns = iter(store.take(rows[number]).values())
        return outlines[number]._replace(offset=0).map(lambda like: next(columns).to(like.device), ())

    read = batch_reader(load, [*map(len, rows)], {index: place for place, index in enumerate(indices)})
    batch_size = max(map(len, rows), default=1)
    everyone, offsets = zip(*group.gather((indices, offset)), strict=True)
    if any(offsets):  # each process has numbered its own, so they follow each other by rank
        counts = [*map(len, everyone)]
        return Indexed(read, batch_size, indices, range(sum(counts)), sum(counts[: group.rank]))
    own = set(indices).difference(*everyone[: group.rank])
    return Indexed(read, batch_size, sorted(own), sorted(set().union(*everyone)))


def _chunks_of(loader: Any) -> list[list[Any]]:
    """The indices of its batches, if it is a loader whose samples can be read without it."""
    if type(loader) is not DataLoader or loader.collate_fn is not default_collate:
        return []
    chunks = [] if isinstance(loader.dataset, IterableDataset) else [*map(list, loader.batch_sampler or ())]
    return chunks if all(isinstance(index, Integral) for index in chain(*chunks)) else []


def _shared(samples: Indexed, data: Any, group: Group) -> Indexed:
    """Processes with the same data share the work on them. Different data follow each other by rank."""
    length = len(data.dataset if isinstance(data, DataLoader) else samples.indices)  # type: ignore[arg-type]
    probes = samples.read([0, 0, length // 2, length - 1] if length else [], 1)
    found = [(batch.sample_size, batch.checksums({})) for batch in probes]
    is_random = found[:1] != found[1:2]
    everyone = group.gather(((length, None if is_random or _is_padded(data) else found), samples.indices))
    identities = [identity for identity, _ in everyone]

    ids, offset = list[int](), 0
    for first in sorted({*map(identities.index, identities)}):
        ranks = [rank for rank, identity in enumerate(identities) if identity == identities[first]]
        indices = sorted(set().union(*(everyone[rank][1] for rank in ranks)))
        if group.rank in ranks:
            turn = ranks.index(group.rank)
            samples = replace(samples, indices=indices, offset=offset, turn=turn, turns=len(ranks))
        ids += [offset + index for index in indices]
        offset += identities[first][0]
    default = samples_at_once(found[0][0] if found else 1)
    size = samples.batch_size or default
    return replace(samples, ids=ids, batch_size=size, chunk=max(default - default % size, size))


def _stream(data: Iterable[Any], mask: Tensor | None, group: Group) -> Iterator[Batch]:
    batches = (batch for batch in _numbered(data, mask, group) if len(batch.y))
    if group.size == 1:
        return batches
    first = next(batches, None)
    start = None if first is None else (first.offset == 0, first._replace(offset=0).checksums({}))
    starts = [*filter(None, group.gather(start))]
    has_indices = {has_index for has_index, _ in starts}
    if len(has_indices) > 1:
        raise ValueError('the batches of some processes have an "index" and others have none')
    if has_indices == {False} and any(starts.count(start) > 1 for start in starts):
        raise ValueError(
            "several processes were given the same batches, which would count twice: give each its own part, "
            'number the samples by "index", or pass a data set'
        )
    return chain([first] if first else [], batches)


def _numbered(data: Any, mask: Tensor | None, group: Group) -> Iterator[Batch]:
    """By the batches' "index", by a `DistributedSampler`, or else by their place in this process's stream."""
    sampled, seen, kinds = iter(data.batch_sampler or data.sampler) if _is_padded(data) else None, 0, set()
    for item in data:
        batch = as_batch(item, mask, seen)
        seen += len(batch.y)
        indices = None if sampled is None else next(sampled)
        indices = item["index"] if _has_index(item) else indices
        kinds.add(indices is None)
        if len(kinds) > 1:
            raise ValueError('some batches have an "index" and others have none: expected all or none')
        if indices is None:
            yield batch._replace(offset=(group.rank + 1) * STREAM_IDS) if group.size > 1 else batch
            continue
        indices = torch.as_tensor(indices).flatten()
        if len(indices) != len(batch.y) or indices.is_floating_point() or (indices < 0).any():
            raise ValueError(
                f'a batch of {len(batch.y)} samples needs as many whole numbers from 0 on as its "index", '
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


def _hash(id_: int) -> bytes:
    return hashlib.blake2b(id_.to_bytes(8, "little", signed=True), key=b"picp_fast tuning").digest()
