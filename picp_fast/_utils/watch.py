"""Notices, in a few microseconds, that something which a callable depends on may have changed."""

import ctypes
import functools
import operator
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from picp_fast._utils import private
from picp_fast._utils.hashes import bytes_of

_MOST_ITEMS, _MOST_OBJECTS = 64, 1000  # of one container, and in all, beside modules and their tensors
_WATCHED_VALUES = 8  # of each tensor
_OPAQUE = type, types.ModuleType, Tensor, str, int, float, type(None)
_HOOKS = "forward_hooks", "forward_pre_hooks"
_LIBRARIES = "torch", "numpy", "picp_fast"  # whose functions' globals are not the user's


def reachable(*roots: object) -> list[Any]:
    """The roots, and what they hold: submodules, attributes, items, and the variables that functions read."""
    found, room = {id(root): root for root in roots}, _MOST_OBJECTS
    for holder in (queue := [*found.values()]):
        for item in _held_by(holder):
            if id(item) not in found and not isinstance(item, str | int | float | None):
                is_free = isinstance(holder, nn.Module) and isinstance(item, nn.Module | Tensor)
                if is_free or (room := room - 1) >= 0:
                    found[id(item)] = item
                    queue.append(item)
    return queue


def _held_by(holder: Any) -> Iterator[Any]:
    if isinstance(holder, nn.Module):
        yield from (*holder.children(), *holder.parameters(False), *holder.buffers(False))
        yield from (
            value for name, value in vars(holder).items() if not name.startswith("_") or callable(value)
        )
    elif isinstance(holder, types.FunctionType):
        yield from (read() for read in _variables(holder))
    elif isinstance(holder, types.MethodType):
        yield from (holder.__self__, holder.__func__)
    elif isinstance(holder, functools.partial):
        yield from (holder.func, holder.args, holder.keywords)
    elif isinstance(holder, list | tuple | dict):
        yield from islice(holder.values() if isinstance(holder, dict) else holder, _MOST_ITEMS)
    elif not isinstance(holder, _OPAQUE):
        yield from getattr(holder, "__dict__", {}).values()


def _variables(function: types.FunctionType) -> list[Callable[[], Any]]:
    """What reads each variable that the function takes from outside itself."""
    readers = [functools.partial(_contents, cell) for cell in function.__closure__ or ()]
    if str(function.__module__).partition(".")[0] not in _LIBRARIES:
        codes = function.__code__, *(c for c in function.__code__.co_consts if isinstance(c, types.CodeType))
        names = {name for code in codes for name in code.co_names if name in function.__globals__}
        readers += [functools.partial(function.__globals__.get, name) for name in names]
    return [*readers, lambda: function.__defaults__]


def _contents(cell: types.CellType) -> Any:
    with suppress(ValueError):  # it is empty
        return cell.cell_contents


class Watch:
    """`holds()` is false once an attribute, a variable or a tensor reachable from `roots` has changed.

    It may be false for a change that means nothing. Of each tensor it reads the address, the count of
    changes in place, and a few values, since fused optimizers and `.data` do not count theirs.
    """

    def __init__(self, *roots: object) -> None:
        self.roots, objects = roots, reachable(*roots)
        self._namespaces: list[Mapping[Any, Any]] = []
        self._readers: list[Callable[[], Any]] = []
        self._tensors: list[Tensor] = []
        for item in objects:
            if isinstance(item, types.FunctionType):
                self._readers += _variables(item)
            elif type(item) in (Tensor, nn.Parameter):
                self._tensors += [item] * (item.layout == torch.strided and not item.is_meta)
            elif isinstance(item, dict):
                self._namespaces += [item] * (len(item) <= _MOST_ITEMS)
            elif not isinstance(item, _OPAQUE) and (namespace := getattr(item, "__dict__", None)):
                # A module keeps its parameters, children and hooks in dicts of their own.
                parts = [v for k, v in namespace.items() if isinstance(v, dict) and (v or k.endswith(_HOOKS))]
                self._namespaces += [namespace, *parts * isinstance(item, nn.Module)]
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._changes_itself: bool | None = None
        self._note()

    def holds(self, *roots: object) -> bool:
        """Whether these are the roots, and nothing has changed."""
        copies, variables, marks, read, values = self._noted
        try:
            return (
                all(map(operator.is_, roots, self.roots))
                and self._namespaces == copies
                and all(map(operator.is_, map(operator.call, self._readers), variables))
                and self._marks() == marks
                and read() == values
            )
        except (RuntimeError, TypeError, ValueError):  # an array was replaced, and has no plain equality
            return False

    def after_use(self) -> None:
        """What the roots' own call has changed, such as a cache or a counter, is no change."""
        if self._changes_itself is None:
            self._changes_itself = not self.holds()
        if self._changes_itself:
            self._note()

    def _marks(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors), *private.versions(self._counted)]

    def _note(self) -> None:
        """Values on the CPU are read where they lie, which is safe while the addresses are the same."""
        buffers, views = [], defaultdict(list)
        for tensor in self._tensors:
            if tensor.numel() and tensor.untyped_storage().nbytes() and not tensor.is_quantized:
                size = tensor.numel() if tensor.is_contiguous() else 1
                view = tensor.detach().as_strided((size,), (1,))[size // 2 :][:_WATCHED_VALUES]
                if view.is_cpu:
                    buffers.append((ctypes.c_char * view.nbytes).from_address(view.data_ptr()))
                else:
                    views[view.device, view.dtype].append(view)

        def read() -> list[bytes]:
            return [b"".join(buffers), *(bytes_of(torch.cat(alike)).tobytes() for alike in views.values())]

        copies, variables = [*map(dict, self._namespaces)], [*map(operator.call, self._readers)]
        self._noted = copies, variables, self._marks(), read, read()
