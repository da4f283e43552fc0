"""Lets a killed calibration go on. Tables only grow, so a checkpoint says how much of each is whole."""

import fcntl
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from picp_fast._utils.files import Format, PathLike
from picp_fast._utils.group import Group
from picp_fast.conformal.reading.batch import Batch, checksums
from picp_fast.conformal.streaming.table import Columns, Segment, Space, Table, naming

FORMAT = Format("picp_fast calibration checkpoint", version=1)

_STAGES = "tuning", "scores"
_PATIENCE, _LONGEST_WAIT = 20, 60.0  # between two commits: times as long as the last took, and seconds
_PROBE_VALUES, _PROBE_TOLERANCE = 1024, 1e-4  # a GPU need not give the same bits twice


class Checkpoint:
    """One process's files in `folder`: a table for each stage, and a record that is replaced atomically.

    The record has checksums of the data that were read, and a sample of the first batch's results, which
    shows a change in code that no setting names.
    """

    def __init__(self, folder: PathLike, group: Group, settings: Mapping[str, Any], space: Space) -> None:
        self.folder, self.settings = Path(folder), {**settings, "number of processes": group.size}
        self._group, self._own = group, self.folder / f"rank-{group.rank}"
        self._record = self._own / "record.safetensors"
        self._made_folder = not any(group.gather(self.folder.exists()))
        self._space, self._due = Space(space.memory_limit, folder), 0.0
        self._probes: dict[str, Tensor] = {}
        self._stages: dict[str, dict[str, Any]] = {}
        self._is_new = False  # whether there is progress to commit
        self.tables: dict[str, Table] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for stage in _STAGES:
                with naming(self.folder):
                    self._own.mkdir(parents=True, exist_ok=True)
                    (self._own / stage).touch()
                file = stack.enter_context((self._own / stage).open("r+b", buffering=0))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise RuntimeError(f"another calibration is using the checkpoint {self.folder}") from None
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a loader's workers hold the file too
                self.tables[stage] = Table(self._space, file=file)
            stack.push(self._leave)
            if self._record.exists():
                self._restore()
            self._group.wait()  # none writes if one refuses
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stack.__exit__(kind, error, traceback)

    def fill(self, stage: str, batches: Iterable[Batch], work: Callable[[Batch], Columns]) -> Iterator[int]:
        """Appends the work on each field that the stage's table lacks. Yields the size of each batch."""
        table, saved = self.tables[stage], self._stages.get(stage, {})
        done, seen, data, crc = len(table), 0, dict[str, int](), saved.get("crc", 0)
        for batch in batches:
            old, new = batch.rows(0, known := max(done - seen, 0)), batch.rows(known, None)
            if len(old.y):
                data = checksums(old, data)
                if not seen and not _is_near(_probe(work(old)), self._probes[stage]):
                    self._refuse("other data, model or code: its first field gives other results")
                if seen + len(old.y) == done and data != saved["data"]:
                    self._refuse("other data")
            if len(new.y):
                if saved.get("is_whole"):
                    self._refuse("fewer fields")
                start, columns = table.end, work(new)
                if not table.segments:
                    self._probes[stage] = _probe(columns)
                table.append(columns)
                data, crc = checksums(new, data), _crc(table, start, crc)
                segments = [*map(_described, table.segments)]
                self._advance(stage, {"segments": segments, "crc": crc, "data": data})
            seen += len(batch.y)
            yield len(batch.y)
        if seen < done:
            self._refuse("more fields")
        if stage in self._stages:
            self._advance(stage, self._stages[stage] | {"is_whole": True})

    def _leave(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._is_new:
            with suppress(OSError):  # the disk may be full, and the last record still holds
                self._commit()
        if error is None or not self._record.exists():
            tables = (self._own / stage for stage in _STAGES)
            for path in self._record, *tables, *self._own.glob(".*.partial"):
                path.unlink(missing_ok=True)
            with suppress(OSError):  # other files are left alone
                self._own.rmdir()
                if self._made_folder:
                    self.folder.rmdir()

    def _advance(self, stage: str, state: dict[str, Any]) -> None:
        self._stages[stage], self._is_new = state, True
        if (start := time.monotonic()) >= self._due:
            self._commit()
            now = time.monotonic()
            self._due = now + min(_PATIENCE * (now - start), _LONGEST_WAIT)

    def _commit(self) -> None:
        header = {"settings": self.settings, "stages": self._stages, "made_folder": self._made_folder}
        with naming(self.folder):
            for table in self.tables.values():
                assert table.file is not None
                os.fsync(table.file.fileno())
            FORMAT.write(self._record, self._probes, header)
        self._is_new = False

    def _restore(self) -> None:
        self._probes, header = FORMAT.read(self._record)
        for name, value in self.settings.items():
            if header["settings"].get(name) != value:
                self._refuse(f"another {name}")
        self._stages, self._made_folder = header["stages"], header["made_folder"]
        for stage, state in self._stages.items():
            table = self.tables[stage]
            table.segments = [_segment(*described) for described in state["segments"]]
            if (self._own / stage).stat().st_size < table.end or _crc(table, 0, 0) != state["crc"]:
                raise ValueError(f"{self._own / stage} is damaged: delete {self.folder} to start again")

    def _refuse(self, difference: str) -> NoReturn:
        self._is_new = False
        raise ValueError(
            f"{self.folder} is the checkpoint of a calibration with {difference}. Repeat that call to resume "
            "it, or delete the folder to start again"
        )


def _described(segment: Segment) -> list[Any]:
    offset, rows, layout = segment
    columns = [[name, str(dtype).removeprefix("torch."), shape] for name, (dtype, shape) in layout.items()]
    return [offset, rows, columns]


def _segment(offset: int, rows: int, columns: list[Any]) -> Segment:
    layout = {name: (getattr(torch, dtype), tuple(shape)) for name, dtype, shape in columns}
    return Segment(offset, rows, layout)


def _crc(table: Table, start: int, crc: int) -> int:
    for first in range(start, table.end, step := table.space.block_bytes):
        crc = zlib.crc32(table.read_bytes(first, min(first + step, table.end)).numpy().data, crc)
    return crc


def _probe(columns: Columns) -> Tensor:
    """(columns, values) of the first field."""
    rows = [values[0].flatten() for values in columns.values() if values.is_floating_point()]
    places = torch.arange(_PROBE_VALUES)
    sample = torch.stack([row[places * len(row) // _PROBE_VALUES].cpu().double() for row in rows])
    return sample.nan_to_num_(0, 0, 0)


def _is_near(probe: Tensor, stored: Tensor) -> bool:
    if probe.shape != stored.shape:
        return False
    return bool(((probe - stored).norm(dim=1) <= _PROBE_TOLERANCE * stored.norm(dim=1)).all())
