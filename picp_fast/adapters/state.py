"""Notices when anything that a module's Python could read has changed."""

import dis
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

_LIBRARIES = {"torch", "numpy", "picp_fast", "tensorly", "tltorch", "opt_einsum", *sys.stdlib_module_names}
_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_MOST_VALUES = 50_000


class NotUnderstood(Exception):
    """Why a module stays as it is. The message completes the sentence "It ..."."""


class _Matching:
    """Equal to whatever passes a test, so that one comparison of dictionaries checks a whole module."""

    def __init__(self, test: Callable[[Any], bool]) -> None:
        self._test = test

    def __eq__(self, other: object) -> bool:
        return self._test(other)


def _like(tensor: Tensor | None) -> _Matching:
    if tensor is None:
        return _Matching(lambda other: other is None)
    form = tensor.shape, tensor.dtype, tensor.device
    return _Matching(lambda other: other is not None and (other.shape, other.dtype, other.device) == form)


class State:
    """The attributes of a module and of all it holds, its classes, and the globals that their code names.

    Parameters and buffers count by their form alone, since each call looks them up again.
    """

    def __init__(self, module: nn.Module) -> None:
        self._readers: list[Callable[[], object]] = []
        self._frozen: list[object] = []
        self._seen: set[object] = set()
        self._values = 0
        self._freeze(module)

    def holds(self) -> bool:
        try:
            return self._frozen == [read() for read in self._readers]
        except (RuntimeError, ValueError):  # a number became a tensor or an array, or a cell was emptied
            return False

    def _watch(self, read: Callable[[], object]) -> None:
        frozen = self._freeze(read())
        self._readers.append(read)
        self._frozen.append(frozen)

    def _freeze(self, value: Any) -> object:
        """Something that stays equal to `value` for as long as that does not change."""
        self._values += 1
        if self._values > _MOST_VALUES:
            raise NotUnderstood("refers to too much data to notice a change in it")
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, dict):
            return {key: self._freeze(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._freeze(item) for item in value]
        if isinstance(value, tuple):
            return tuple(self._freeze(item) for item in value)
        if isinstance(value, set):
            return set(value)
        if isinstance(value, np.ndarray):
            return _Matching(partial(np.array_equal, value.copy()))
        if id(value) not in self._seen and not isinstance(value, Tensor):
            self._seen.add(id(value))
            self._follow(value)
        by_identity = type(value).__eq__ is object.__eq__  # type: ignore[comparison-overlap]
        return value if by_identity else _Matching(lambda other: other is value)

    def _follow(self, value: Any) -> None:
        if isinstance(value, nn.Module):
            tensors = {kind: vars(value)[kind] for kind in ("_parameters", "_buffers")}
            frozen = {name: self._freeze(item) for name, item in vars(value).items() if name not in tensors}
            frozen |= {kind: {name: _like(t) for name, t in held.items()} for kind, held in tensors.items()}
            self._readers.append(partial(vars, value))
            self._frozen.append(frozen)
            self._freeze(type(value).__mro__)
        elif isinstance(value, MethodType):
            self._freeze((value.__self__, value.__func__))
        elif isinstance(value, partial):
            self._freeze((value.func, value.args, value.keywords))
        elif isinstance(value, property):
            self._freeze(value.fget)
        elif isinstance(value, (staticmethod, classmethod)):
            self._freeze(value.__func__)
        elif isinstance(value, FunctionType):
            if not _is_library(value.__globals__.get("__name__")):
                self._follow_function(value)
        elif isinstance(value, type):
            for name in [] if _is_library(value.__module__) else list(vars(value)):
                if not name.startswith("__"):
                    self._watch(partial(vars(value).get, name))
        elif hasattr(value, "__dict__") and not isinstance(value, ModuleType):
            kind = type(value)
            if not _is_library(kind.__module__) or kind.__name__.endswith("Namespace"):
                self._watch(partial(vars, value))
                self._freeze(kind.__mro__)

    def _follow_function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            self._watch(partial(getattr, cell, "cell_contents"))
        for path in _global_paths(function.__code__):
            scope = function.__globals__
            for name in path:  # such as `settings.flag`, where `settings` is a module
                value = scope.get(name)
                if not isinstance(value, ModuleType):
                    if (id(scope), name) not in self._seen:
                        self._seen.add((id(scope), name))
                        self._watch(partial(scope.get, name))
                    break
                if _is_library(value.__name__):
                    break
                scope = vars(value)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@cache
def _global_paths(code: CodeType) -> list[list[str]]:
    """Each global that the code loads, with the attributes that it then takes."""
    paths: list[list[str]] = []
    following = False
    for instruction in _instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            paths.append([])
        following = instruction.opname in ("LOAD_GLOBAL", *["LOAD_ATTR", "LOAD_METHOD"] * following)
        if following:
            paths[-1].append(instruction.argval)
    return paths


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
