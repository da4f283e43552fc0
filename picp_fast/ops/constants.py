"""Tables that are built once and then shared by all calls."""

import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from picp_fast._utils import private
from picp_fast.ops import dispatch

Tables = TypeVar("Tables", bound=Iterable[object])
Builder = Callable[[Any, torch.dtype, torch.device], list[Tensor]]

_in_graphs: dict[int, object] = {}


def tables(build: Builder, key: Hashable, x: Tensor) -> list[Tensor]:
    """What `build(key, dtype, device)` gives for x, computed once, in float64.

    Where a stored tensor would not do, in torch.compile and among fake tensors, each call builds its own.
    """
    if torch.compiler.is_dynamo_compiling() or (private.modes_active() and not dispatch.exporting()):
        return build(key, x.dtype, x.device)
    return used_on(x, _stored(build, key, x.dtype, x.device))


@lru_cache(maxsize=64)
def _stored(build: Builder, key: Hashable, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    return built_apart(lambda: [t.to(device, dtype) for t in build(key, torch.float64, torch.device("cpu"))])


def built_apart(build: Callable[[], Tables]) -> Tables:
    """`build()` on a new thread, so that its tensors are ordinary ones that a cache may keep.

    Torch holds its state per thread. On the caller's, a tensor could come out fake (export), wrapped
    (torch.func), unfit for training (inference mode), or in a CUDA graph's pool, where nothing may stay.
    """
    result: Future[Tables] = Future()

    def run() -> None:
        try:
            result.set_result(build())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run).start()  # not an executor, which takes no work once the main thread ends
    return result.result()


def used_on(x: Tensor, tensors: Tables) -> Tables:
    """`tensors`, kept for good if a CUDA graph is recording the work on x: it stores their addresses."""
    if dispatch.capturing(x):
        _in_graphs.update({id(tensor): tensor for tensor in tensors})
    return tensors
