"""Reads any fields of data that can be indexed, in any order."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from picp_fast.conformal.reading.batch import Batch, as_batch

Reader = Callable[[Sequence[int], int | None], Iterator[Batch]]
"""(indices, batch size or None for the default) -> those fields, in that order."""


class BatchReader:
    """Batches that are in memory, or that `load` brings back. Their fields have these `indices`."""

    def __init__(
        self, load: Callable[[int], Batch], sizes: Sequence[int], indices: Sequence[int] | None = None
    ) -> None:
        self._load, self._starts = load, [0, *accumulate(sizes)]
        self._places = None if indices is None else {index: place for place, index in enumerate(indices)}

    def __call__(self, indices: Sequence[int], batch_size: int | None) -> Iterator[Batch]:
        for number, places, run in self._runs(indices):
            whole = self._load(number)
            size = batch_size or whole.default_size
            for rows, chunk in zip(_chunks(places, size), _chunks(run, size), strict=True):
                is_range = isinstance(rows, range) or rows == [*range(rows[0], rows[-1] + 1)]
                yield whole.map(itemgetter(slice(rows[0], rows[-1] + 1) if is_range else rows), chunk)

    def _runs(self, indices: Sequence[int]) -> Iterator[tuple[int, Sequence[int], Sequence[int]]]:
        """A batch's number, rows of it, and their indices."""
        starts = self._starts
        if self._places is None and indices == range(starts[-1]):  # with no work for each field
            yield from ((n, range(b - a), range(a, b)) for n, (a, b) in enumerate(pairwise(starts)))
            return
        for number, group in groupby(indices, lambda index: bisect_right(starts, self._place(index)) - 1):
            run = [*group]
            yield number, [self._place(index) - starts[number] for index in run], run

    def _place(self, index: int) -> int:
        return index if self._places is None else self._places[index]


@dataclass(frozen=True)
class DatasetReader:
    """Each item is one field, without the leading axis."""

    dataset: Any
    mask: Tensor | None

    def __call__(self, indices: Sequence[int], batch_size: int | None) -> Iterator[Batch]:
        start = 0
        while start < len(indices):
            items = [] if batch_size else self._items(indices[:1])  # the first tells how large they are
            batch_size = batch_size or self._joined(items, ()).default_size
            chunk = indices[start : (start := start + batch_size)]
            items += self._items(chunk[len(items) :])
            try:
                batches = [self._joined(items, chunk)]
            except RuntimeError:  # their shapes differ, and the field that is at fault will be named
                batches = [self._joined([item], [index]) for item, index in zip(items, chunk, strict=True)]
            yield from batches

    def _items(self, indices: Sequence[int]) -> list[Any]:
        if indices and getattr(self.dataset, "__getitems__", None):
            return [*self.dataset.__getitems__([*indices])]
        return [self.dataset[index] for index in indices]

    def _joined(self, items: list[Any], indices: Sequence[int]) -> Batch:
        return as_batch(default_collate(items), self.mask)._replace(indices=indices)


@dataclass(frozen=True)
class LoaderReader:
    """A loader's data set, through a loader with the same workers."""

    loader: DataLoader[Any]
    mask: Tensor | None
    longest: int  # of the loader's own batches

    def __call__(self, indices: Sequence[int], batch_size: int | None) -> Iterator[Batch]:
        names = "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"
        options = {name: getattr(self.loader, name) for name in (*names, "prefetch_factor", "generator")}
        chunks = _chunks(indices, min(batch_size or self.longest, self.longest))
        loader = DataLoader(self.loader.dataset, batch_sampler=[*map(list, chunks)], **options)
        for item, chunk in zip(loader, chunks, strict=True):
            yield from as_batch(item, self.mask)._replace(indices=chunk).cut(batch_size)


def _chunks(indices: Sequence[int], size: int) -> list[Sequence[int]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
