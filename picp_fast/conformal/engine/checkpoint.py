"""Lets a killed calibration go on. Stores only grow, so a checkpoint says how much of each is whole."""

import math
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from picp_fast._utils.files import Format, PathLike
from picp_fast._utils.group import Group
from picp_fast.conformal.engine.batch import Batch
from picp_fast.conformal.engine.store import Columns, Segment, Store, naming

FORMAT = Format("picp_fast calibration checkpoint", version=2)

_STAGES = "tuning", "scores"
_PATIENCE, _LONGEST_WAIT = 20, 60.0  # between two commits: times as long as the last took, and seconds
_TOLERANCE = 1e-4  # a GPU need not give the same bits twice


class Checkpoint:
    """One process's files in `folder`: a store for each stage, and a record that is replaced atomically.

    The record has checksums of the data that were read. The first batch of each stage is worked on again,
    which shows a change in code that no setting names.
    """

    def __init__(self, folder: PathLike, group: Group, settings: Mapping[str, Any]) -> None:
        self.folder, self.settings = Path(folder), {**settings, "number of processes": group.size}
        self._group, self._own = group, self.folder / f"rank-{group.rank}"
        self._record = self._own / "record.safetensors"
        self._made_folder = not any(group.gather(self.folder.exists()))
        self._stages: dict[str, dict[str, Any]] = {}
        self._due, self._is_new = 0.0, False  # whether there is progress to commit
        self.stores: dict[str, Store] = {}

    @contextmanager
    def opened(self, memory_limit: float) -> Iterator[None]:
        """The files are removed if the block succeeds."""
        import filelock

        with naming(self.folder):
            self._own.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._own / "lock").acquire(blocking=False)
        except filelock.Timeout:
            raise RuntimeError(f"another calibration is using the checkpoint {self.folder}") from None
        has_succeeded = False
        try:
            with lock, ExitStack() as files:
                for stage in _STAGES:
                    (self._own / stage).touch()
                    file = files.enter_context((self._own / stage).open("r+b", buffering=0))
                    self.stores[stage] = Store(memory_limit, self.folder, file=file)
                if self._record.exists():
                    self._restore()
                self._group.wait()  # none writes if one refuses
                try:
                    yield
                    has_succeeded = True
                finally:
                    if self._is_new and not has_succeeded:
                        with suppress(OSError):  # the disk may be full, and the last record still holds
                            self._commit()
        finally:
            if has_succeeded or not self._record.exists():
                self._remove()

    def fill(self, stage: str, batches: Iterable[Batch], work: Callable[[Batch], Columns]) -> Iterator[Batch]:
        """Appends the work on each sample that the store lacks, and yields each batch once it is there."""
        store, saved = self.stores[stage], self._stages.get(stage, {})
        done, seen, data = len(store), 0, dict[str, int]()
        for batch in batches:
            if done and not seen and not self._agrees(store, work(batch.rows(0, done))):
                if "version" in saved:
                    self._refuse("other data, model or code: its first sample gives other results")
                done, saved, store.segments = 0, {}, []  # version 1 may have stored something else
            old, new = batch.rows(0, known := max(done - seen, 0)), batch.rows(known, None)
            if len(old.y):
                data = old.checksums(data)
                if seen + len(old.y) == done and data != saved["data"]:
                    self._refuse("other data")
            if len(new.y):
                if saved.get("is_whole"):
                    self._refuse("fewer samples")
                start = store.end
                store.append(work(new))
                data, crc = new.checksums(data), _crc(store, start, saved.get("crc", 0))
                saved = {"version": FORMAT.version, "crc": crc, "data": data, "rows": len(store)}
                self._advance(stage, saved)
            seen += len(batch.y)
            yield batch
        if seen < done:
            self._refuse("more samples")
        if saved:
            self._advance(stage, saved | {"is_whole": True, "rows": len(store)})

    def _agrees(self, store: Store, columns: Columns) -> bool:
        """Whether the store begins with these columns. It takes their shapes, as version 1 had others."""
        for name, values in columns.items():
            dtype, shape = store.segments[0].layout.get(name, (None, ()))
            if dtype != values.dtype or math.prod(shape) != values[0].numel():
                return False
            if not _is_near(values[0], next(store.read(name, range(1)))):
                return False
        shapes = {name: (values.dtype, tuple(values.shape[1:])) for name, values in columns.items()}
        store.segments[0].layout.update(shapes)
        return True

    def _advance(self, stage: str, state: dict[str, Any]) -> None:
        self._stages[stage], self._is_new = state, True
        if (start := time.monotonic()) >= self._due:
            self._commit()
            now = time.monotonic()
            self._due = now + min(_PATIENCE * (now - start), _LONGEST_WAIT)

    def _commit(self) -> None:
        for stage, state in self._stages.items():
            if rows := state.pop("rows", 0):  # a store may have grown since its state was noted
                state["segments"] = [
                    _described(s, rows) for s in self.stores[stage].segments if s.first < rows
                ]
        header = {"settings": self.settings, "stages": self._stages, "made_folder": self._made_folder}
        with naming(self.folder):
            for store in self.stores.values():
                assert store.file is not None
                os.fsync(store.file.fileno())
            FORMAT.write(self._record, {}, header)
        self._is_new = False

    def _restore(self) -> None:
        header = FORMAT.read(self._record)[1]
        for name, value in header["settings"].items():
            if self.settings.get(name := name.replace("fields", "samples")) != value:
                self._refuse(f"another {name}")
        self._stages, self._made_folder = header["stages"], header["made_folder"]
        for stage, state in self._stages.items():
            store = self.stores[stage]
            for offset, rows, columns in state["segments"]:
                layout = {name: (getattr(torch, dtype), tuple(shape)) for name, dtype, shape in columns}
                store.segments.append(Segment.of(len(store), rows, offset, layout))
            if (self._own / stage).stat().st_size < store.end or _crc(store, 0, 0) != state["crc"]:
                raise ValueError(f"{self._own / stage} is damaged: delete {self.folder} to start again")

    def _remove(self) -> None:
        for path in self._record, *(self._own / name for name in (*_STAGES, "lock")), *self._own.glob(".*"):
            path.unlink(missing_ok=True)
        with suppress(OSError):  # other files are left alone
            self._own.rmdir()
            if self._made_folder:
                self.folder.rmdir()

    def _refuse(self, difference: str) -> NoReturn:
        self._is_new = False
        raise ValueError(
            f"{self.folder} is the checkpoint of a calibration with {difference}. Repeat that call to resume "
            "it, or delete the folder to start again"
        )


def _described(segment: Segment, rows: int) -> list[Any]:
    layout = [
        [name, str(dtype).removeprefix("torch."), shape] for name, (dtype, shape) in segment.layout.items()
    ]
    return [segment.offset, min(segment.rows, rows - segment.first), layout]


def _crc(store: Store, start: int, crc: int) -> int:
    for first in range(start, store.end, store.block_bytes):
        crc = zlib.crc32(store.read_bytes(first, min(first + store.block_bytes, store.end)).data, crc)
    return crc


def _is_near(values: Tensor, stored: Tensor) -> bool:
    values, stored = (t.flatten().cpu().double().nan_to_num(0, 0, 0) for t in (values, stored))
    return bool((values - stored).norm() <= _TOLERANCE * stored.norm())
