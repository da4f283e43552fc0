"""The scores of all processes, in which no sample counts twice."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils.checks import refuse_no_samples
from picp_fast._utils.group import Group
from picp_fast.conformal.engine.quantile import Pool
from picp_fast.conformal.engine.store import Columns, Store

Ids = Sequence[np.ndarray]  # of this process's samples, batch by batch


def first_rows(ids: Ids, group: Group) -> tuple[np.ndarray, range]:
    """Among the samples of all processes, by rank: the first with each id, in order of id; and our own."""
    everyone = group.gather(np.concatenate([np.empty(0, np.int64), *ids]))
    joined, start = np.concatenate(everyone), sum(map(len, everyone[: group.rank]))
    refuse_no_samples(len(joined))
    rises = (joined[1:] > joined[:-1]).all()
    first = np.arange(len(joined)) if rises else np.unique(joined, return_index=True)[1]
    return first, range(start, start + len(everyone[group.rank]))


def gathered(parts: Sequence[Columns], ids: Ids, group: Group) -> Columns:
    """The batches of all processes, joined on the CPU, with one row for each id, in order of id."""
    order = torch.from_numpy(first_rows(ids, group)[0])
    everyone = group.gather([{name: values.cpu() for name, values in part.items()} for part in parts])
    parts = [part for theirs in everyone for part in theirs]
    return {name: torch.cat([part[name] for part in parts])[order] for name in parts[0]}


class Scores:
    """A store whose columns are pools, `(samples, *rows, points)`, and what else is known of its samples."""

    def __init__(self, store: Store, group: Group) -> None:
        self.store, self.group, self.device = store, group, group.device
        self.ids, self._weights = list[np.ndarray](), list[np.ndarray]()
        self._has_gaps = self._has_weights = False

    def note(self, ids: np.ndarray, has_gaps: bool, weights: Tensor | None = None) -> None:
        """Of the samples that were last appended. `weights` are float64, on the CPU."""
        self.ids.append(ids)
        self._weights.append(np.ones(len(ids)) if weights is None else weights.numpy())
        self._has_gaps |= has_gaps
        self._has_weights |= weights is not None

    def pools(self, names: Sequence[str]) -> tuple[list[Pool], int]:
        """Those columns, and the number of samples. A repeated sample has the weight zero."""
        store, group = self.store, self.group
        first, own = first_rows(self.ids, group)
        kinds = {name: {segment.layout[name] for segment in store.segments} for name in names}
        counts, gaps, weighted, rooms, kinds_by_rank = zip(
            *group.gather((len(store), self._has_gaps, self._has_weights, store.block_bytes, kinds)),
            strict=True,
        )
        weights = None
        if any(weighted) or len(first) < sum(counts):
            weights = torch.from_numpy(np.concatenate([np.ones(0), *self._weights]) * np.isin(own, first))

        pools = []
        for name in names:
            dtypes, shapes = zip(*set().union(*(kinds[name] for kinds in kinds_by_rank)), strict=True)
            shape, points = one_grid({shape[:-1] for shape in shapes}), max(shape[-1] for shape in shapes)
            like = torch.empty(0, dtype=reduce(torch.promote_types, dtypes), device=self.device)
            # Scores that the kernels can read where they lie need no room.
            is_plain = group.size == len(store.segments) == len(names) == 1 and 1 in (
                math.prod(shape),
                points,
            )
            is_plain &= store.file is None and like.is_cpu and weights is None and not any(gaps)
            room = 1 << 62 if is_plain else min(rooms)
            read, whole = partial(self._read, name, like, room), partial(self._whole, name)
            pools.append(Pool(read, whole, shape, max(counts), points, like, any(gaps), weights, group, room))
        return pools, len(first)

    def _whole(self, name: str) -> Tensor:
        shapes = {segment.layout[name][1] for segment in self.store.segments}
        one_grid(set().union(*self.group.gather(shapes)))
        parts = [{name: block} for block in self.store.read(name, range(len(self.store)))]
        own = parts if self.group.size == 1 else [{name: part[name].clone()} for part in parts]
        return gathered(own, self.ids, self.group)[name].to(self.device)

    def _read(self, name: str, like: Tensor, room: int, rows: slice) -> Iterator[Tensor]:
        for segment in self.store.segments:
            samples, points = range(segment.first, segment.first + segment.rows), segment.layout[name][1][-1]
            for block in self.store.read(name, samples, slice(rows.start * points, rows.stop * points), room):
                self.group.poll()
                yield block.to(like).view(len(block), -1, points)


def one_grid(shapes: set[tuple[int, ...]]) -> tuple[int, ...]:
    if len(shapes) > 1:
        grids = " and ".join(str(shape[1:]) for shape in sorted(shapes)[:2])
        raise ValueError(f"this guarantee needs all samples on one grid, got {grids}")
    return next(iter(shapes))
