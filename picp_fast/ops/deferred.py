"""Errors that only a GPU can find, raised without waiting for it.

Reading a check's verdict would leave the card idle until the host had issued more work. So the verdict is
copied to the host behind the work that is queued, and a later check in this thread raises if it was bad.
The call at fault has by then returned NaN at the bad points. Code that waits anyway uses `at_once`.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Verdict(NamedTuple):
    arrived: Any  # a CUDA event
    is_faulty: Tensor  # on the host
    message: str


class _State(threading.local):
    def __init__(self) -> None:
        self.at_once = False
        self.verdicts: deque[_Verdict] = deque()


_state = _State()


@contextmanager
def at_once() -> Iterator[None]:
    """Within this, or a function that it decorates, each check waits for its verdict."""
    previous, _state.at_once = _state.at_once, True
    try:
        yield
    finally:
        _state.at_once = previous


def applies(x: Tensor) -> bool:
    """Whether a check of x is to be deferred."""
    return x.is_cuda and not _state.at_once


def refuse_if(is_faulty: Tensor, message: str) -> None:
    """Raise a `ValueError` later if this flag on a GPU is set, and now if an earlier one was."""
    settle(wait=False)
    copy, arrived = is_faulty.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record(torch.cuda.current_stream(is_faulty.device))
    _state.verdicts.append(_Verdict(arrived, copy, message))


def settle(wait: bool = True) -> None:
    """Raise the first of this thread's deferred errors, of those that have arrived or else of all."""
    verdicts = _state.verdicts
    while verdicts and (wait or verdicts[0].arrived.query()):
        arrived, is_faulty, message = verdicts.popleft()
        arrived.synchronize()
        if is_faulty:
            forget()
            raise ValueError(message)


def forget() -> None:
    """Drop the verdicts that are still to come, so that one fault raises once."""
    _state.verdicts.clear()
