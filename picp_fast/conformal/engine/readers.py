"""Reads any samples of data that can be indexed, in any order."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby, islice
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from picp_fast.conformal.engine.batch import Batch, as_batch

Reader = Callable[[Sequence[int], int | None], Iterator[Batch]]
"""(indices, batch size or None for the default) -> those samples, in that order."""

_WORKER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor"),
)


def batch_reader(
    load: Callable[[int], Batch], sizes: Sequence[int], places: Mapping[int, int] | None = None
) -> Reader:
    """For batches that `load` gives by number. `places` gives each index's position among their samples."""
    starts = [0, *accumulate(sizes)]
    place_of = int if places is None else places.__getitem__

    def read(indices: Sequence[int], batch_size: int | None) -> Iterator[Batch]:
        if places is None and indices == range(starts[-1]):  # with no work for each sample
            for number, start in enumerate(starts[:-1]):
                yield from load(number)._replace(indices=range(start, starts[number + 1])).cut(batch_size)
            return
        for number, run in groupby(indices, lambda index: bisect_right(starts, place_of(index)) - 1):
            whole = load(number)
            while chunk := [*islice(run, batch_size or whole.default_size)]:
                rows = [place_of(index) - starts[number] for index in chunk]
                is_range = rows == [*range(rows[0], rows[-1] + 1)]
                yield whole.map(itemgetter(slice(rows[0], rows[-1] + 1) if is_range else rows), chunk)

    return read


def dataset_reader(dataset: Any, mask: Tensor | None, loader: DataLoader[Any] | None = None) -> Reader:
    """For a data set whose items are single samples. It is read with the workers of `loader`, if any."""
    options = {name: getattr(loader, name) for name in _WORKER_OPTIONS} if loader is not None else {}
    generator = getattr(loader, "generator", None) or torch.Generator()

    def read(indices: Sequence[int], batch_size: int | None) -> Iterator[Batch]:
        if not indices:
            return
        size = batch_size or as_batch(default_collate([dataset[indices[0]]]), mask).default_size
        chunks = [[*indices[start : start + size]] for start in range(0, len(indices), size)]
        items = DataLoader(
            dataset, batch_sampler=chunks, collate_fn=_collated, generator=generator, **options
        )
        for parts, chunk in zip(items, chunks, strict=True):
            for part, own in zip(parts, [chunk] if len(parts) == 1 else zip(chunk), strict=True):
                yield as_batch(part, mask)._replace(indices=own)

    return read


def _collated(items: list[Any]) -> list[Any]:
    try:
        return [default_collate(items)]
    except (RuntimeError, ValueError):  # their shapes differ
        return [default_collate([item]) for item in items]
