"""All processes' tables, read as one in which no field counts twice."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils.checks import refuse_no_samples
from picp_fast._utils.group import Group
from picp_fast.conformal.streaming.table import Segment, Table


class Ledger:
    """Of the rows with the same "ids", only the first on the lowest rank counts. Reads go to `device`."""

    def __init__(self, table: Table, group: Group, device: torch.device) -> None:
        self.table, self.group, self.device = table, group, device
        has_ids = [segment.rows for segment in table.segments if "ids" in segment.layout]
        ids = table.column("ids").numpy() if has_ids else np.empty(0, np.int64)
        layouts = {tuple(segment.layout.items()) for segment in table.segments}
        counts, all_ids, all_layouts = zip(*group.gather((len(table), ids, layouts)), strict=True)
        self.layouts = [dict(layout) for layout in set().union(*all_layouts)]
        self.fields: int = sum(counts)
        refuse_no_samples(self.fields)

        self._order: Tensor | None = None  # of the rows that count, by id
        self._counts: Tensor | None = None  # for each of this process's rows, unless all do
        if self.has("ids"):
            if not all("ids" in layout for layout in self.layouts):
                raise ValueError("some fields have an index and others have none: expected all or none")
            _, first = np.unique(np.concatenate(all_ids), return_index=True)
            is_first = torch.zeros(self.fields, dtype=torch.bool)
            is_first[torch.from_numpy(first)] = True
            self._order, self.fields = torch.from_numpy(first.argsort().argsort()), len(first)
            if not (own := is_first.split(counts)[group.rank]).all():
                self._counts = own
        self._first_rows = np.cumsum([0, *(segment.rows for segment in table.segments)])
        self._offsets = np.array([segment.offset for segment in table.segments])

    def has(self, name: str) -> bool:
        return any(name in layout for layout in self.layouts)

    def shapes(self, name: str) -> set[tuple[int, ...]]:
        return {layout[name][1] for layout in self.layouts}

    def dtype(self, name: str) -> torch.dtype:
        return reduce(torch.promote_types, (layout[name][0] for layout in self.layouts if name in layout))

    def is_plain(self, name: str, dtype: torch.dtype) -> bool:
        """Whether the table is that column alone, in one piece of memory that can be used as it lies."""
        segments = self.table.segments
        is_held = self.table.file is None and self.device.type == "cpu" and len(segments) == 1
        return is_held and [*segments[0].layout] == [name] and segments[0].layout[name][0] == dtype

    def blocks(self, whole: bool = False, row_bytes: int | None = None) -> list[Segment]:
        """Of this process."""
        return [b for b in (self.table.segments if whole else self.table.blocks(row_bytes)) if self.count(b)]

    def count(self, block: Segment) -> int:
        return block.rows if (counts := self._counts_in(block)) is None else int(counts.sum())

    def read(self, block: Segment, name: str, part: slice | None = None) -> Tensor:
        values, counts = self.table.read(block, name, part), self._counts_in(block)
        return (values if counts is None or counts.all() else values[counts]).to(self.device)

    def weights(self, block: Segment) -> Tensor:
        """On the CPU. A field without one weighs 1."""
        if "weights" in block.layout:
            return self.read(block, "weights").cpu()
        return torch.ones(self.count(block), dtype=torch.float64)

    def gather(self, name: str) -> Tensor:
        """That column of all processes, in new memory, in the order of the ids if there are any."""
        own = [self.read(block, name).to("cpu", copy=True) for block in self.blocks()]
        values = torch.cat([part for parts in self.group.gather(own) for part in parts])
        return (values if self._order is None else values[self._order]).to(self.device)

    def _counts_in(self, block: Segment) -> Tensor | None:
        if self._counts is None:
            return None
        segment = self._offsets.searchsorted(block.offset, "right") - 1
        first = self._first_rows[segment] + (block.offset - self._offsets[segment]) // block.pitch
        return self._counts[first : first + block.rows]
