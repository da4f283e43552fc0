"""A few values of each sample, collected batch by batch and joined over processes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils.checks import refuse_no_samples
from picp_fast._utils.group import ALONE, Group
from picp_fast.conformal.engine.store import Columns


class Table:
    """Each column is one block on the CPU, which doubles when it is full.

    A small tensor kept from each batch would cut up the heap that the large ones have just left, and
    memory would grow by a batch each time.
    """

    def __init__(self) -> None:
        self._ids, self._rows = list[np.ndarray](), 0
        self._blocks: Columns = {}

    def append(self, ids: np.ndarray, columns: Columns) -> None:
        start, stop = self._rows, self._rows + len(ids)
        for name, values in columns.items():
            if (block := self._blocks.get(name)) is None:
                self._blocks[name] = values.to("cpu", copy=True)
                continue
            one_grid({block.shape[1:], values.shape[1:]}, "joining these tensors")
            if stop > len(block) or values.dtype != block.dtype:
                dtype = torch.promote_types(block.dtype, values.dtype)
                self._blocks[name] = block.new_empty(2 * stop, *block.shape[1:], dtype=dtype)
                self._blocks[name][:start] = block[:start]
            self._blocks[name][start:stop] = values
        self._ids.append(ids)
        self._rows = stop

    def joined(self, group: Group = ALONE) -> Columns:
        """Of all processes, with one row for each id, in order of id."""
        order = torch.from_numpy(first_rows(self._ids, group)[0])
        own = {name: block[: self._rows] for name, block in self._blocks.items()}
        columns: dict[str, list[Tensor]] = {}
        for part in group.gather(own):
            for name, values in part.items():
                columns.setdefault(name, []).append(values)
        for parts in columns.values():
            one_grid({values.shape[1:] for values in parts}, "joining these tensors")
        return {name: torch.cat(parts)[order] for name, parts in columns.items()}


def first_rows(ids: Sequence[np.ndarray], group: Group) -> tuple[np.ndarray, range]:
    """Among the samples of all processes, by rank: the first with each id, in order of id; and our own."""
    everyone = group.gather(np.concatenate([np.empty(0, np.int64), *ids]))
    joined, start = np.concatenate(everyone), sum(map(len, everyone[: group.rank]))
    refuse_no_samples(len(joined))
    rises = (joined[1:] > joined[:-1]).all()
    first = np.arange(len(joined)) if rises else np.unique(joined, return_index=True)[1]
    return first, range(start, start + len(everyone[group.rank]))


def one_grid(shapes: set[tuple[int, ...]], what: str = "this guarantee") -> tuple[int, ...]:
    if len(shapes) > 1:
        grids = " and ".join(str(tuple(shape[1:])) for shape in sorted(shapes)[:2])
        raise ValueError(f"{what} needs all samples on one grid, got {grids}")
    return next(iter(shapes))
