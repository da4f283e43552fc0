"""The scores of all processes, in which no sample counts twice."""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils.group import Group
from picp_fast.conformal.engine.quantile import Pool
from picp_fast.conformal.engine.store import Store
from picp_fast.conformal.engine.table import Table, first_rows, one_grid


class Scores:
    """A store whose columns are pools, `(samples, *rows, points)`, and what else is known of its samples."""

    def __init__(self, store: Store, group: Group) -> None:
        self.store, self.group, self.device = store, group, group.device
        self._ids, self._weights, self._labels = list[np.ndarray](), list[np.ndarray](), list[np.ndarray]()
        self._has_gaps = self._has_weights = False
        self._counted: tuple[np.ndarray, int] | None = None

    def note(
        self, ids: np.ndarray, has_gaps: bool, weights: Tensor | None = None, labels: Tensor | None = None
    ) -> None:
        """Of the samples that were last appended. `weights` are float64, and `labels` name their groups."""
        self._ids.append(ids)
        self._weights.append(np.ones(len(ids)) if weights is None else weights.numpy())
        self._labels += [] if labels is None else [labels.numpy()]
        self._has_gaps |= has_gaps
        self._has_weights |= weights is not None
        self._counted = None

    @property
    def count(self) -> int:
        """Of all processes' samples."""
        return self._first()[1]

    @property
    def labels(self) -> list[int]:
        """Of all groups that have samples, rising."""
        is_first = self._first()[0]
        own = {*np.concatenate(self._labels)[is_first].tolist()} if self._labels else set()
        return sorted(set().union(*self.group.gather(own)))

    def kept(self) -> "Scores":
        """These scores, if they are in memory, for after the store is closed."""
        twin = copy(self)
        twin.store = copy(self.store)
        return twin

    def pools(self, names: Sequence[str], label: int | None = None) -> list[Pool]:
        """Those columns, of all samples or of one group's."""
        store, group, counts = self.store, self.group, self._first()[0]
        if any(name not in segment.layout for segment in store.segments for name in names):
            raise ValueError("the physics names prescribed points for some samples: expected all or none")
        if label is not None and self._labels:
            counts = counts & (np.concatenate(self._labels) == label)
        runs, kinds = _runs(counts), {name: {s.layout[name] for s in store.segments} for name in names}
        own = sum(map(len, runs)), self._has_gaps, self._has_weights, store.block_bytes, kinds
        samples, gaps, weighted, rooms, kinds_by_rank = zip(*group.gather(own), strict=True)
        weights = None
        if any(weighted):
            weights = torch.from_numpy(np.concatenate([np.ones(0), *self._weights])[counts])

        pools = []
        for name in names:
            dtypes, shapes = zip(*set().union(*(kinds[name] for kinds in kinds_by_rank)), strict=True)
            shape, points = one_grid({shape[:-1] for shape in shapes}), max(shape[-1] for shape in shapes)
            like = torch.empty(0, dtype=reduce(torch.promote_types, dtypes), device=self.device)
            # Scores that the kernels can read where they lie need no room.
            is_plain = group.size == len(store.segments) == len(names) == len(runs) == 1
            is_plain &= store.file is None and like.is_cpu and weights is None and not any(gaps)
            room = 1 << 62 if is_plain and 1 in (math.prod(shape), points) else min(rooms)
            read, whole = partial(self._read, name, runs, like, room), partial(self._whole, name)
            about = "" if label is None else f" in group {label}"
            pools.append(
                Pool(read, whole, shape, max(samples), points, like, any(gaps), weights, group, room, about)
            )
        return pools

    def _first(self) -> tuple[np.ndarray, int]:
        """Whether each of this process's samples is the first with its id, and how many are, of all."""
        if self._counted is None or self.group.size > 1:
            first, own = first_rows(self._ids, self.group)
            is_first = np.zeros(max(own.stop, first.max() + 1), bool)
            is_first[first] = True
            self._counted = is_first[own.start : own.stop], len(first)
        return self._counted

    def _whole(self, name: str) -> Tensor:
        shapes = {segment.layout[name][1] for segment in self.store.segments}
        one_grid(set().union(*self.group.gather(shapes)))
        table, ids = Table(), np.concatenate([np.empty(0, np.int64), *self._ids])
        for block in self.store.read(name, range(len(self.store))):
            table.append(ids[: len(block)], {name: block})
            ids = ids[len(block) :]
        return table.joined(self.group)[name].to(self.device)

    def _read(
        self, name: str, runs: Sequence[range], like: Tensor, room: int, rows: slice
    ) -> Iterator[Tensor]:
        for run in runs:
            for block in self.store.read(name, run, rows, room):
                self.group.poll()
                yield block.to(like)


def _runs(flags: np.ndarray) -> list[range]:
    """The stretches in which they are true."""
    if flags.all():
        return [range(len(flags))]
    ends = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return [*map(range, ends[::2], ends[1::2])]
