"""What the passes of one call share: the processes, the stores, the checkpoint and the progress."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any

from picp_fast._utils.files import PathLike
from picp_fast._utils.group import Group
from picp_fast.conformal.engine.batch import Batch
from picp_fast.conformal.engine.checkpoint import Checkpoint
from picp_fast.conformal.engine.samples import Indexed, Samples, stored
from picp_fast.conformal.engine.store import MEMORY_LIMIT, Columns, Store

Progress = Callable[[int, int | None], object]
"""(this process's samples so far, how many it has or None for a stream)."""


class Run(ExitStack):
    """Inside `with run:`, an error on one process is raised on all. Leaving closes the stores."""

    def __init__(
        self,
        group: Group,
        progress: Progress | None = None,
        memory_limit: float = MEMORY_LIMIT,
        spill_folder: PathLike | None = None,
    ) -> None:
        super().__init__()
        self.group = self.enter_context(group)
        self._progress = progress
        self._space = (memory_limit, spill_folder)
        self._checkpoint: Checkpoint | None = None
        self._total: int | None = None
        self._done = 0

    def expect(self, *parts: Samples) -> None:
        if self._progress is not None and all(isinstance(part, Indexed) for part in parts):
            self._total = sum(len(part) for part in parts if isinstance(part, Indexed))

    def resume_from(self, folder: PathLike, settings: Mapping[str, Any]) -> None:
        self._checkpoint = Checkpoint(folder, self.group, settings)
        self.enter_context(self._checkpoint.opened(self._space[0]))

    def indexed(self, samples: Samples) -> Indexed:
        """A stream is first stored whole."""
        return samples if isinstance(samples, Indexed) else stored(samples, self._store(0.25), self.group)

    def release(self, store: Store) -> None:
        if self._checkpoint is None:
            store.close()

    def count(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The same batches, each reported once the caller has worked on it."""
        for batch in batches:
            yield batch
            self._done += len(batch.y)
            if self._progress is not None:
                self._progress(self._done, self._total)
            self.group.poll()

    def fill(
        self, stage: str, samples: Samples, work: Callable[[Batch], Columns]
    ) -> tuple[Store, Iterator[Batch]]:
        """A store for the work on each sample, and the pass that yields each batch once it is there."""
        if self._checkpoint is not None:
            return self._checkpoint.stores[stage], self.count(self._checkpoint.fill(stage, samples, work))
        store = self._store(0.5)
        return store, self.count(batch for batch in samples if store.append(work(batch)))

    def _store(self, share: float) -> Store:
        return self.enter_context(closing(Store(*self._space, share)))
