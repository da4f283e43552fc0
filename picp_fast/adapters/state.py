"""Finds all that a module's Python code depends on, by watching it run line by line."""

import gc
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from types import (
    BuiltinFunctionType,
    EllipsisType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    NoneType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from picp_fast._utils import private
from picp_fast.adapters import purity
from picp_fast.adapters.errors import Unsupported
from picp_fast.adapters.snapshot import Snapshot

_MOST_VALUES = 50_000
_IMMUTABLE = (
    *(int, float, complex, str, bytes, range, slice, NoneType, EllipsisType, np.generic, np.dtype),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(MemberDescriptorType, MethodDescriptorType, WrapperDescriptorType),
)
_CONTAINERS = {tuple, frozenset, torch.Size, list, set, deque, dict, OrderedDict}
# Classes written in C whose whole state we can read.
_TRANSPARENT = {*_CONTAINERS, object, defaultdict, SimpleNamespace}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # in a class's flags
_TORCHS_ATTRIBUTES = vars(nn.Module()).keys() - {"training"}

Place = tuple[dict[str, Any], str]  # where a module keeps a parameter or a buffer


class State:
    """The attributes, globals and closures that a module's code reads, and all that they hold.

    Before a line of the user's code runs, every name on it is looked up in each object, class and Python
    module found so far, and its value is remembered. A value whose changes we could not notice, such as an
    iterator or a random number generator, raises `Unsupported` before that line can use it. So does a
    function with effects outside the program.

    Parameters and buffers count by their form alone, since each call looks them up again.
    """

    def __init__(self) -> None:
        self._snapshot = Snapshot()
        self._included: list[State] = []
        self._found: dict[int, object] = {}  # holds each value, or its id could be reused
        self._places: dict[int, Place] = {}
        self.derived: list[tuple[nn.Module, str]] = []  # weights that `weight_norm` sets anew in each call
        self._scopes: list[Mapping[str, Any]] = []  # the attributes of each thing found
        self._user_scopes: list[Mapping[str, Any]] = []
        self._names = {"forward"}
        self._seen: set[object] = set()  # lines, and names in scopes
        self._reflects = self._importing = False
        self._values = 0
        self._refusal: Unsupported | None = None

    def holds(self) -> bool:
        """Whether everything is still as it was."""
        return self._snapshot.matches() and all(state.holds() for state in self._included)

    def include(self, other: "State") -> None:
        self._included.append(other)

    def place_of(self, value: object) -> Place | None:
        """Where to look a parameter or a buffer up. It is None for any other value."""
        return self._places.get(id(value))

    def has_found(self, value: object) -> bool:
        return id(value) in self._found

    def watch(self, module: nn.Module, function: Callable[[], Any]) -> Any:
        """Calls `function`, which runs the module's code. Whatever that changes is put back and refused."""
        if self._refusal:
            raise self._refusal
        with self._remembering_refusal():
            self._follow(module, root=True)
        was_collecting = gc.isenabled()
        gc.disable()  # its callbacks and finalizers would pass for the module's code
        sys.settrace(self._on_call)
        try:
            with self.derived_restored():
                result = function()
        finally:
            sys.settrace(None)
            if was_collecting:
                gc.enable()
            changed = self._snapshot.restore()
        if self._refusal or changed:
            raise self._refusal or Unsupported("changes attributes or globals as it runs")
        return result

    @contextmanager
    def derived_restored(self) -> Iterator[None]:
        before = [(vars(module), name, vars(module)[name]) for module, name in self.derived]
        try:
            yield
        finally:
            for attributes, name, weight in before:
                attributes[name] = weight

    def finish(self) -> None:
        """Frees what only `watch` needs."""
        self._snapshot.forget_how_to_restore()
        for working in (self._found, self._places, self._scopes, self._user_scopes, self._seen):
            working.clear()

    @contextmanager
    def _remembering_refusal(self) -> Iterator[None]:
        try:
            yield
        except Unsupported as refusal:
            self._refusal = Unsupported(*refusal.args)  # without the frames of its traceback
            raise

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._importing:
            return None
        if frame.f_code.co_name == "<module>":  # a library's lazy import
            self._importing = True
            return self._on_import
        return self._on_line if purity.is_user_code(frame.f_globals.get("__name__")) else None

    def _on_import(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._importing = event != "return"
        return self._on_import

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        line = id(frame.f_code), id(frame.f_globals), frame.f_lineno
        if event == "line" and line not in self._seen:
            self._seen.add(line)
            if names := purity.names_by_line(frame.f_code).get(frame.f_lineno):
                with self._remembering_refusal():
                    self._look_up(names, frame)
        return self._on_line

    def _look_up(self, names: purity.Names, frame: FrameType) -> None:
        for name in names.imports:
            if name not in sys.modules:
                raise Unsupported(f"imports {name or 'a module'} as it runs")
            self._follow_all([sys.modules[name], sys.modules[name.partition(".")[0]]])
        for name in names.globals:
            self._snapshot.protect_entry(frame.f_globals, name)
            if name in frame.f_globals:
                self._read(frame.f_globals, [name])
            else:
                self._follow(frame.f_builtins.get(name))
        if new := names.attributes - self._names:
            self._names |= new
            for scope in list(self._scopes):
                self._read(scope, new)
        if not self._reflects and purity.REFLECTION & (names.globals | names.attributes):
            self._reflects = True
            for scope in list(self._user_scopes):
                self._read(scope, _data_names(scope))

    def _read(self, scope: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in [name for name in names if name in scope and name not in _TORCHS_ATTRIBUTES]:
            if (id(scope), name) not in self._seen:
                self._seen.add((id(scope), name))
                self._snapshot.entry(scope, name)
                self._follow(scope[name])

    def _add_scope(self, scope: Mapping[str, Any], users: bool, whole: bool = False) -> None:
        self._scopes.append(scope)
        self._user_scopes += [scope] * users
        whole = whole or (users and self._reflects)
        self._read(scope, [*self._names & scope.keys(), *(_data_names(scope) if whole else ())])

    def _follow_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self._follow(value)

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > _MOST_VALUES:
            raise Unsupported("refers to too much data to notice a change in it")

    def _follow(self, value: Any, root: bool = False) -> None:
        if isinstance(value, _IMMUTABLE) or type(value).__module__.startswith(__package__):  # or ours
            return
        if isinstance(value, Tensor):
            self._follow_tensor(value, None)
            return
        if id(value) in self._found:
            return
        self._found[id(value)] = value
        if type(value) in _CONTAINERS:
            self._follow_items(value)
        elif isinstance(value, nn.Module):
            self._follow_module(value, root)
        elif isinstance(value, ModuleType):
            if users := purity.is_user_code(value.__name__):
                self._snapshot.protect(vars(value))
            self._add_scope(vars(value), users)
        elif isinstance(value, type):
            self._follow_class(value)
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            self._count(value.size // 100)
            self._snapshot.array(value)
        elif not self._follow_callable(value):
            self._follow_object(value)

    def _follow_tensor(self, tensor: Tensor, place: Place | None) -> None:
        self._snapshot.form(*place or ({"": tensor}, ""))
        if place and id(tensor) not in self._found:
            self._places[id(tensor)] = place
        else:  # A trace cannot tell by which way the code reached it, so all must keep leading to it.
            for known in filter(None, [place, self._places.pop(id(tensor), None)]):
                self._snapshot.entry(*known)
        self._found[id(tensor)] = tensor

    def _follow_module(self, module: nn.Module, root: bool) -> None:
        attributes, name = vars(module), module.__class__.__name__
        self._watch_attributes(module)
        for hooks in [] if root else private.hook_tables(module):  # the root's run outside its `forward`
            self._snapshot.contents(hooks) if hooks else self._snapshot.length(hooks)
            for hook in hooks.values():
                if type(hook) is not WeightNorm:
                    raise Unsupported("holds a module with hooks")
                self.derived.append((module, hook.name))
                self._seen.add((id(attributes), hook.name))
                self._follow_tensor(attributes[hook.name], (attributes, hook.name))
        if isinstance(module, torch.jit.ScriptModule) or nn.utils.parametrize.is_parametrized(module):
            raise Unsupported(f"holds a {name}")
        if not root and attributes.get("_compiled_call_impl"):
            raise Unsupported(f"holds a compiled {name}")
        for table in ("_parameters", "_buffers", "_modules"):
            self._snapshot.entry(attributes, table)
        for tensors in (module._parameters, module._buffers):
            self._snapshot.length(tensors)
            self._snapshot.protect(tensors)
            for key, tensor in tensors.items():
                if tensor is None:
                    self._snapshot.entry(tensors, key)
                else:
                    self._follow_tensor(tensor, (tensors, key))
        self._snapshot.contents(attributes["_modules"])
        self._follow_all([*attributes["_modules"].values(), module.__class__])
        # The lines of a library's module are not watched, so all its attributes count.
        bases = [base for base in module.__class__.__mro__ if base is not nn.Module]
        self._add_scope(attributes, True, whole=any(purity.is_library(base.__module__) for base in bases))

    def _watch_attributes(self, value: object) -> None:
        self._snapshot.attribute(value, "__class__")
        self._snapshot.length(vars(value))
        self._snapshot.protect(vars(value))

    def _follow_class(self, kind: type) -> None:
        _refuse_impure(kind.__module__, kind.__name__)
        self._follow_all(kind.__bases__)
        if kind.__flags__ & _IMMUTABLE_TYPE:
            return
        scope, users = vars(kind), purity.is_user_code(kind.__module__)
        if users:
            self._snapshot.length(scope)
            self._snapshot.protect(kind)
            # Python calls the special methods without naming them. These two do not run in a call.
            special = [name for name, value in scope.items() if name[:2] == "__" and callable(value)]
            self._read(scope, [name for name in special if name not in ("__init__", "__annotate_func__")])
        if users or (issubclass(kind, nn.Module) and kind is not nn.Module):
            self._add_scope(scope, users)

    def _follow_callable(self, value: Any) -> bool:
        """Whether it is a function of some kind."""
        if isinstance(value, FunctionType):
            module = value.__globals__.get("__name__")
            _refuse_impure(value.__module__, value.__name__)
            if purity.is_user_code(module):
                for name in ("__code__", "__defaults__"):
                    self._snapshot.attribute(value, name)
                for cell in value.__closure__ or ():
                    self._snapshot.attribute(cell, "cell_contents")
                    self._follow(cell.cell_contents)
                self._follow_all([value.__defaults__, value.__kwdefaults__, vars(value)])
            else:
                self._follow(getattr(value, "__wrapped__", None))
        elif isinstance(value, (BuiltinFunctionType, MethodWrapperType)):
            if isinstance(value.__self__, (ModuleType, NoneType)):
                _refuse_impure(value.__module__, value.__name__)
            else:
                self._follow(value.__self__)
        elif isinstance(value, MethodType):
            stateless = type(value.__self__).__module__.startswith("tensorly.backend")
            self._follow_all([value.__func__] if stateless else [value.__self__, value.__func__])
        elif isinstance(value, partial):
            self._follow_all([value.func, value.args, value.keywords])
        elif isinstance(value, property):
            self._follow_all([value.fget, value.fset])
        elif isinstance(value, cached_property):
            self._follow(value.func)
        elif isinstance(value, (staticmethod, classmethod)):
            self._follow(value.__func__)
        elif callable(value) and purity.is_library(type(value).__module__):
            _refuse_impure(getattr(value, "__module__", None), getattr(value, "__name__", ""))
        else:
            return False
        return True

    def _follow_items(self, value: Any) -> None:
        self._count(len(value))
        if not isinstance(value, (tuple, frozenset)):
            self._snapshot.contents(value)
        self._follow_all([*value, *(value.values() if isinstance(value, dict) else ())])

    def _follow_object(self, value: Any) -> None:
        kind = type(value)
        if not all(map(_is_transparent, kind.__mro__)):
            if "random" in kind.__module__ or kind is torch.Generator:
                raise Unsupported(f"draws random numbers outside torch's own generator ({kind.__name__})")
            raise Unsupported(f"uses an object whose changes cannot be seen ({kind.__name__})")
        self._follow(kind)
        if isinstance(value, tuple(_CONTAINERS)):
            self._follow_items(value)
        if kind.__dictoffset__:
            self._watch_attributes(value)
            self._add_scope(vars(value), users=True)
        for base in kind.__mro__:
            for name, slot in vars(base).items():
                if isinstance(slot, MemberDescriptorType) and name != "__dict__":
                    if not hasattr(value, name):
                        raise Unsupported(f"uses an object with an empty slot ({kind.__name__}.{name})")
                    self._snapshot.attribute(value, name)
                    self._follow(getattr(value, name))


@contextmanager
def unwatched() -> Iterator[None]:
    """For our own code within `State.watch`, which slows down every Python call."""
    watcher = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(watcher)


def _data_names(scope: Mapping[str, Any]) -> list[str]:
    return [name for name in scope if not name.startswith(("__", "_abc_"))]


def _is_transparent(kind: type) -> bool:
    """Whether the class adds no state to its instances but their attributes and items."""
    in_python = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    in_python = in_python and not isinstance(vars(kind).get("__new__"), BuiltinFunctionType)
    watched = not purity.is_library(kind.__module__) and not purity.is_impure(kind.__module__, kind.__name__)
    return kind in _TRANSPARENT or (in_python and watched)


def _refuse_impure(module: str | None, name: str) -> None:
    if purity.is_impure(module, name):
        raise Unsupported(f"uses {module}.{name}, whose effects a trace would not repeat")
