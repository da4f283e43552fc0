"""Tables that are built once and then shared by all calls."""

from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from picp_fast._utils.threads import in_new_thread
from picp_fast.ops import dispatch

Builder = Callable[[Any, torch.dtype, torch.device], list[Tensor]]

_in_graphs: dict[int, object] = {}


def tables(build: Builder, key: Hashable, x: Tensor) -> list[Tensor]:
    """What `build(key, dtype, device)` gives for x, computed once, in float64.

    Where a stored tensor would not do, in torch.compile and among fake tensors, each call builds its own.
    """
    if torch.compiler.is_dynamo_compiling() or (dispatch.modes_active() and not dispatch.exporting()):
        return build(key, x.dtype, x.device)
    return used_on(x, _stored(build, key, x.dtype, x.device))


@lru_cache(maxsize=64)
def _stored(build: Builder, key: Hashable, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    def built() -> list[Tensor]:
        exact = build(key, torch.float64, torch.device("cpu"))
        return [t.to(device, dtype if t.is_floating_point() else t.dtype) for t in exact]

    return in_new_thread(built)


def used_on[Tables: Iterable[object]](x: Tensor, tensors: Tables) -> Tables:
    """`tensors`, kept for good if a CUDA graph is recording the work on x: it stores their addresses."""
    if dispatch.capturing(x):
        _in_graphs.update({id(tensor): tensor for tensor in tensors})
    return tensors
