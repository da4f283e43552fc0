"""A command under torchrun: joins the other processes, and ends them all if one fails.

A process that fails cannot say so in a collective, since it does not know which one the others are in. It
leaves its message in torchrun's store, where a thread of each process waits for it.
"""

import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import distributed
from torch.distributed.rendezvous import rendezvous

from picp_fast_cli.ending import EXPECTED, one_line

_KEY = "picp error"
_GRACE_SECONDS = 5  # to clean up. gloo notices that a process is gone, but NCCL would wait for its timeout.


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Joins the other processes. At the end of the block it ends this one, and does not return."""
    shared, rank, size = next(rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)  # the store outlives a restart
    store: Any = distributed.PrefixStore(f"picp/{attempt}", shared)  # type: ignore[attr-defined]
    watcher = _Watcher(store.clone())
    try:
        is_gpu = device.type == "cuda"
        distributed.init_process_group(
            "nccl" if is_gpu else "gloo",
            store=store,
            rank=rank,
            world_size=size,
            device_id=device if is_gpu else None,
        )
        yield
        distributed.barrier()  # rank 0 may yet fail to write
    except (KeyboardInterrupt, SystemExit) as error:
        watcher.end(getattr(error, "code", 130) or 0)
    except Exception as error:
        if not isinstance(error, EXPECTED):
            traceback.print_exc()
        message = one_line(error)
        message = message if re.search(r"\brank \d+: ", message) else f"rank {rank}: {message}"
        with suppress(RuntimeError):  # the store may be gone
            message = store.compare_set(_KEY, "", message).decode()  # the first is the cause of the rest
        watcher.message = watcher.message or message
    watcher.end(0)


class _Watcher:
    def __init__(self, store: Any) -> None:
        self.message: str | None = None
        self._ending = threading.Lock()
        threading.Thread(target=self._watch, args=(store,), daemon=True).start()

    def end(self, code: int) -> NoReturn:
        """At once: threads that wait in C++, ours and gloo's, can abort the interpreter's shutdown."""
        with self._ending:
            if self.message is not None:
                sys.stderr.write(f"Error: {self.message}\n")
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code if self.message is None else 1)

    def _watch(self, store: Any) -> None:
        with suppress(RuntimeError):
            store.wait([_KEY], timedelta(days=365))
            self.message = store.get(_KEY).decode()
            time.sleep(_GRACE_SECONDS)
            self.end(1)
