"""Gives the fields of all processes ids, so that each counts once however they were sharded."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from picp_fast._utils.group import Group
from picp_fast.conformal.reading.batch import Batch, as_batch, checksums, fields_at_once
from picp_fast.conformal.reading.fields import Indexed, Stream

_STREAM_IDS = 1 << 40  # that each process has for a stream of unknown length


def shared(fields: Indexed, data: Any, group: Group) -> Indexed:
    """Processes with the same data form a team and deal it out. Different data follow each other by rank."""
    length = len(data.dataset if isinstance(data, DataLoader) else fields.indices)  # type: ignore[arg-type]
    probes = fields.read([0, 0, length // 2, length - 1] if length else [], 1)
    found = [(max(batch.x.numel(), batch.y.numel()), checksums(batch, {})) for batch in probes]
    is_random = found[:1] != found[1:2]
    everyone = group.gather(((length, None if is_random or _is_padded(data) else found), fields.indices))
    identities = [identity for identity, _ in everyone]

    ids, origin = list[int](), 0
    for leader in sorted({*map(identities.index, identities)}):
        team = [rank for rank, identity in enumerate(identities) if identity == identities[leader]]
        indices = sorted(set().union(*(everyone[rank][1] for rank in team)))
        if group.rank in team:
            fields = replace(
                fields, indices=indices, origin=origin, seat=team.index(group.rank), team=len(team)
            )
        ids += [origin + index for index in indices]
        origin += identities[leader][0]
    default = fields_at_once(found[0][0] if found else 1)
    size = fields.batch_size or default
    size = min(size, getattr(data, "batch_size", None) or size)
    return replace(fields, ids=ids, batch_size=size, hand=max(default - default % size, size))


def shared_stream(data: Iterable[Any], mask: Tensor | None, batch_size: int | None, group: Group) -> Stream:
    batches = (batch for batch in _identified(data, mask, group.rank) if len(batch.y))
    first = next(batches, None)
    start = None if first is None else (first.origin == 0, checksums(first._replace(origin=0), {}))
    starts = [*filter(None, group.gather(start))]
    named = {is_named for is_named, _ in starts}
    if len(named) > 1:
        raise ValueError('the batches of some processes have an "index" and others have none')
    if named == {False} and any(starts.count(start) > 1 for start in starts):
        raise ValueError(
            "several processes were given the same batches, which would count twice: give each its own part, "
            'number the fields by "index", or pass a data set'
        )
    return Stream(chain([first] if first else [], batches), batch_size, named == {True})


def _identified(data: Any, mask: Tensor | None, rank: int) -> Iterator[Batch]:
    """By the batches' "index", by a `DistributedSampler`, or else by their place in this process's stream."""
    sampled, seen = iter(data.batch_sampler or data.sampler) if _is_padded(data) else None, 0
    for item in data:
        batch = as_batch(item, mask, seen)
        seen += len(batch.y)
        indices = None if sampled is None else next(sampled)
        if (indices := item["index"] if has_index(item) else indices) is None:
            yield batch._replace(origin=(rank + 1) * _STREAM_IDS)
            continue
        indices = torch.as_tensor(indices).flatten()
        if len(indices) != len(batch.y) or indices.is_floating_point() or (indices < 0).any():
            raise ValueError(
                f'a batch of {len(batch.y)} fields needs as many whole numbers from 0 on as its "index", '
                f"got {indices.tolist()[:8]}"
            )
        yield batch._replace(indices=indices.tolist())


def has_index(item: object) -> bool:
    return isinstance(item, Mapping) and "index" in item


def _is_padded(data: object) -> bool:
    """Whether it is a loader whose shards a `DistributedSampler` has padded with repeats."""
    if not isinstance(data, DataLoader):
        return False
    return isinstance(getattr(data.batch_sampler, "sampler", data.sampler), DistributedSampler)
