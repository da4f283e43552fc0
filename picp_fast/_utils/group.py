"""The processes that share a job. Alone, every exchange is the identity."""

import builtins
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor, distributed

from picp_fast._utils.checks import FieldError

_CPU = torch.device("cpu")
_READY, _BUSY, _FAILED = range(3)
_POLL_SECONDS = 3.0  # each makes the processes wait for the slowest one's batch


class Group:
    """Inside `with group:`, an error on one process is raised on all.

    Each exchange begins with a roll call. A process that fails answers the others' next one with its
    error, wherever they are. A busy one answers now and then, so that no wait reaches the backend's timeout.
    """

    def __init__(self, is_distributed: bool = False, device: torch.device | str | None = None) -> None:
        if is_distributed and not distributed.is_initialized():
            raise RuntimeError("distributed=True needs a process group: call init_process_group first")
        self.rank = distributed.get_rank() if is_distributed else 0
        self.size = distributed.get_world_size() if is_distributed else 1
        self.is_distributed, self.device = is_distributed, _CPU
        self.work_on(device)
        self._polled = time.monotonic()
        self._shared_error: BaseException | None = None

    def work_on(self, device: torch.device | str | None) -> None:
        """NCCL exchanges only through a card, which must be this process's own: the one that it works on."""
        if self.is_distributed and "cpu:" not in distributed.get_backend_config():
            card = (
                None if device is None or torch.device(device).type != "cuda" else torch.device(device).index
            )
            self.device = torch.device("cuda", torch.cuda.current_device() if card is None else card)

    def __enter__(self) -> Self:
        self._shared_error = None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.wait()
        elif isinstance(error, Exception) and error is not self._shared_error and self.size > 1:
            self._shared_error = error
            with suppress(RuntimeError):  # the connection itself may be what failed
                self._roll_call(_FAILED, error)

    def poll(self) -> None:
        """Call this often during long work."""
        if self.size > 1 and time.monotonic() - self._polled > _POLL_SECONDS:
            self._roll_call(_BUSY)

    def wait(self) -> None:
        while self.size > 1 and self._roll_call(_READY) == _BUSY:
            pass

    def gather[T](self, value: T) -> list[T]:
        """Each process's value, by rank. Tensors in it are on the CPU."""
        if self.size == 1:
            return [value]
        self.wait()
        return self._gather(value)

    def first[T](self, value: T) -> T:
        """The value of the lowest rank whose value is not None."""
        having = self.gather(value is not None)
        if self.size == 1 or not any(having):
            return value
        box = [value]
        distributed.broadcast_object_list(box, having.index(True), device=self.device)
        return box[0]

    def sum(self, counts: Tensor) -> Tensor:
        """`counts` may be overwritten."""
        if self.size == 1:
            return counts
        total = counts.to(self.device).contiguous()
        self.wait()
        distributed.all_reduce(total)
        return total.to(counts.device)

    def require_same(self, settings: dict[str, Any]) -> None:
        for rank, theirs in enumerate(everyone := self.gather(settings)):
            if names := [name for name in settings if theirs[name] != everyone[0][name]]:
                raise ValueError(f"all processes need the same {names[0]}, but ranks 0 and {rank} differ")

    def _gather[T](self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            distributed.all_gather_object(values, value)
        return values

    def _roll_call(self, state: int, error: BaseException | None = None) -> int:
        worst = torch.tensor([state], device=self.device)
        distributed.all_reduce(worst, distributed.ReduceOp.MAX)
        state, self._polled = int(worst), time.monotonic()
        if state == _FAILED:
            notes = getattr(error, "__notes__", [])
            reports = self._gather(None if error is None else (*_report(error, self.rank), notes))
            if error is None:
                self._shared_error = _rebuilt(*next(filter(None, reports)))
                raise self._shared_error
        return state


ALONE = Group()


def _report(error: BaseException, rank: int) -> tuple[str, Sequence[Any]]:
    """A type that every process has, and its arguments. The error itself might not pickle."""
    where = f"rank {rank}: "
    if isinstance(error, FieldError):
        return "FieldError", (error.index, error.problem, where)
    if isinstance(error, OSError) and error.errno:
        return "OSError", (error.errno, f"{where}{error.strerror}", error.filename)
    kinds = [kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"]
    # These need several arguments.
    kind = next(kind for kind in kinds if not kind.startswith("Unicode") and "Group" not in kind)
    return kind, (where + (str(error) if kind == type(error).__name__ else repr(error)),)


def _rebuilt(kind: str, arguments: Sequence[Any], notes: Sequence[str]) -> Exception:
    error: Exception = (FieldError if kind == "FieldError" else getattr(builtins, kind))(*arguments)
    for note in notes:
        error.add_note(note)
    return error
