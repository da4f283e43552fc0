"""Torch's contexts, made to leave the thread as it was after a Ctrl-C.

Their own `__enter__` and `__exit__` are Python, so a Ctrl-C can fall in them. Gradients would then stay off,
or a mode on, in a notebook that goes on working.
"""

from collections.abc import Callable
from functools import wraps
from traceback import clear_frames
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from picp_fast._utils import private


def without_gradients[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """`torch.no_grad()` as a decorator."""

    @wraps(function)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        enabled = torch.is_grad_enabled()
        try:
            with torch.no_grad():
                return function(*arguments, **options)
        except KeyboardInterrupt:
            torch.set_grad_enabled(enabled)
            raise

    return run


class FunctionMode(TorchFunctionMode):
    """A mode for the caller's thread. Use `watch`, not `with`."""

    def watch[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments)`, in this mode."""
        try:
            with self:
                return function(*arguments)
        except KeyboardInterrupt as interrupt:
            # A frame may hold a generator of torch's that has lifted the mode, and puts it back when it dies.
            clear_frames(interrupt.__traceback__)
            while self in private.function_modes():
                self.__exit__(None, None, None)
            raise

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is not KeyboardInterrupt:  # or else the mode may be off already
            super().__exit__(kind, error, traceback)
