"""One pass of the model over fields, on this process's share of them."""

import reprlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import torch
from torch import Tensor

from picp_fast._utils.group import Group
from picp_fast.conformal.evidence import Observed
from picp_fast.conformal.reading.batch import Batch
from picp_fast.conformal.reading.fields import Fields, Indexed, Stream
from picp_fast.conformal.runner import Device, Runner
from picp_fast.conformal.streaming.checkpoint import Checkpoint
from picp_fast.conformal.streaming.ledger import Ledger
from picp_fast.conformal.streaming.table import Columns, Space, Table

Progress = Callable[[int, int | None], object]
"""(this process's fields so far, how many it has or None for a stream)."""


@dataclass
class Job:
    """It learns the fields' shape, their prescribed points and the device from the first that it sees."""

    runner: Runner
    group: Group
    stack: ExitStack  # closes the tables
    device: Device = None
    progress: Progress | None = None
    space: Space = field(default_factory=Space)
    checkpoint: Checkpoint | None = None
    shape: tuple[int, ...] | None = None
    prescribed: Tensor | None = None
    _done: int = 0
    _total: int | None = None
    _worked_on: torch.device | None = None

    def expect(self, *parts: Fields | None) -> None:
        if not any(isinstance(part, Stream) for part in parts):
            self._total = sum(len(part) for part in parts if isinstance(part, Indexed))

    def indexed(self, fields: Fields) -> Indexed:
        return fields if isinstance(fields, Indexed) else fields.stored(self._table(0.25), self.group)

    def run(self, stage: str, fields: Fields, work: Callable[[Observed], Columns]) -> Ledger:
        """What `work` keeps of each field, on all processes."""

        def columns(batch: Batch) -> Columns:
            try:
                kept = work(self._observe(batch))
            except Exception as error:
                error.add_note(f"The batch held the fields {reprlib.repr([*batch.indices])}.")
                raise
            return kept | {"ids": batch.ids} if self.group.is_distributed else kept

        if self.checkpoint is None:
            table = self._table(0.5)
            counts: Iterator[int] = (table.append(columns(batch)).rows for batch in fields)
        else:
            table, counts = self.checkpoint.tables[stage], self.checkpoint.fill(stage, fields, columns)
        for count in counts:
            self._done += count
            if self.progress is not None:
                self.progress(self._done, self._total)
            self.group.poll()
        device = self._worked_on or self.group.device
        if self.group.size > 1:
            self._agree(device)
        return Ledger(table, self.group, device)

    def release(self, ledger: Ledger) -> None:
        if self.checkpoint is None:
            ledger.table.close()

    def _table(self, share: float) -> Table:
        return self.stack.enter_context(closing(Table(self.space, share)))

    def _observe(self, batch: Batch) -> Observed:
        observed = self.runner.observe(batch, self.device, self.shape)
        if self.shape is None:
            self.shape, self.prescribed = tuple(observed.truth.shape[1:]), observed.evidence.prescribed
        self._worked_on = observed.truth.device
        return observed

    def _agree(self, device: torch.device) -> None:
        """A process without fields learns from the others."""
        shapes = sorted(set(self.group.gather(self.shape)) - {None})  # type: ignore[type-var]
        if len(shapes) > 1:
            raise ValueError(
                f"the processes have fields of shape {shapes[0]} and {shapes[1]}: "
                "a calibration holds for one grid only"
            )
        prescribed = self.group.first(None if self.prescribed is None else self.prescribed.cpu())
        self.shape = shapes[0] if shapes else None
        self.prescribed = None if prescribed is None else prescribed.to(device)
