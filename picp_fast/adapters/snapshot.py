"""Remembers the contents of Python objects, to notice a change quickly and to undo it."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from operator import attrgetter, getitem, is_
from typing import Any

import numpy as np
from torch import Tensor

_SCALARS = bool, int, float, complex, str, bytes
_form = attrgetter("__class__", "shape", "dtype", "device")


class _Reads:
    """The results of many calls of one function. They are repeated by `map`, with no Python in the loop."""

    def __init__(self, function: Callable[..., Any], then: Callable[[Any], Any] | None = None) -> None:
        self._function, self._then = function, then
        self._arguments: tuple[list[Any], list[Any]] = [], []
        self.before: list[Any] = []

    def add(self, *arguments: Any) -> None:
        result = self._function(*arguments)
        self.before.append(self._then(result) if self._then else result)
        for column, argument in zip(self._arguments, arguments, strict=False):
            column.append(argument)

    def now(self) -> list[Any]:
        first, second = self._arguments
        results = map(self._function, first, second) if second else map(self._function, first)
        return list(map(self._then, results) if self._then else results)


class Snapshot:
    """Each method adds one thing that `matches` compares with how it is now."""

    def __init__(self) -> None:
        self._entries, self._attributes = _Reads(getitem), _Reads(getattr)
        self._lengths, self._arrays = _Reads(len), _Reads(lambda array: (array.shape, array.tobytes()))
        self._forms = _Reads(getitem, then=_form)
        self._containers: list[Iterable[Any]] = []
        self._items: list[Any] = []
        self._undo: list[Callable[[], bool]] = []

    def entry(self, mapping: Mapping[Any, Any], key: Any) -> None:
        self._entries.add(mapping, key)

    def length(self, container: Any) -> None:
        self._lengths.add(container)

    def form(self, mapping: Mapping[Any, Tensor], key: Any) -> None:
        """The class, shape, dtype and device of a tensor, which may be swapped for a similar one."""
        self._forms.add(mapping, key)

    def attribute(self, owner: object, name: str) -> None:
        self._attributes.add(owner, name)
        self._undo.append(partial(_restore_attribute, owner, name, getattr(owner, name)))

    def contents(self, container: dict[Any, Any] | list[Any] | set[Any] | deque[Any]) -> None:
        self.length(container)
        for live in (container, container.values()) if isinstance(container, dict) else (container,):
            self._containers.append(live)
            self._items += live
        self.protect(container)

    def array(self, array: np.ndarray[Any, Any]) -> None:
        self._arrays.add(array)
        self._undo.append(partial(_restore_array, array, array.copy()))

    def protect(self, container: Any) -> None:
        """Lets `restore` undo any change to a container or a class, which `matches` need not compare."""
        if isinstance(container, type):
            self._undo.append(partial(_restore_class, container, dict(vars(container))))
        else:
            self._undo.append(partial(_restore_contents, container, _items(container)))

    def protect_entry(self, mapping: dict[str, Any], key: str) -> None:
        self._undo.append(partial(_restore_entry, mapping, key, mapping.get(key, _ABSENT)))

    def matches(self) -> bool:
        try:
            return (
                self._lengths.now() == self._lengths.before
                and _same(self._entries.now(), self._entries.before)
                and _same(self._attributes.now(), self._attributes.before)
                and _same(list(chain.from_iterable(self._containers)), self._items)
                and self._forms.now() == self._forms.before
                and self._arrays.now() == self._arrays.before
            )
        except (KeyError, AttributeError, ValueError):  # something was deleted
            return False

    def restore(self) -> bool:
        """Puts back all that was changed, and tells whether anything was."""
        return sum(undo() for undo in self._undo) > 0

    def forget_how_to_restore(self) -> None:
        """Frees the copies, which would keep replaced parameters alive."""
        self._undo.clear()


_ABSENT = object()


def _same(now: Any, before: Any) -> bool:
    """Whether two sequences hold the same objects, equal numbers and strings, or sequences of those."""
    if len(now) != len(before):
        return False
    return all(map(is_, now, before)) or all(map(_equivalent, now, before))


def _equivalent(now: Any, before: Any) -> bool:
    if now is before or type(now) is not type(before):
        return now is before
    if isinstance(now, (list, tuple)):
        return _same(now, before)
    return type(now) in _SCALARS and now == before


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _restore_contents(container: Any, items: list[Any]) -> bool:
    if _same(_items(container), items):
        return False
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
    return True


def _restore_entry(mapping: dict[str, Any], key: str, value: Any) -> bool:
    if _equivalent(mapping.get(key, _ABSENT), value):
        return False
    if value is _ABSENT:
        del mapping[key]
    else:
        mapping[key] = value
    return True


def _restore_attribute(owner: object, name: str, value: Any) -> bool:
    if changed := not _equivalent(getattr(owner, name, _ABSENT), value):
        object.__setattr__(owner, name, value)
    return changed


def _restore_class(kind: type, attributes: dict[str, Any]) -> bool:
    now = vars(kind)
    changed = [
        name for name in {*now, *attributes} if now.get(name, _ABSENT) is not attributes.get(name, _ABSENT)
    ]
    for name in changed:
        setattr(kind, name, attributes[name]) if name in attributes else delattr(kind, name)
    return bool(changed)


def _restore_array(array: np.ndarray[Any, Any], values: np.ndarray[Any, Any]) -> bool:
    if changed := array.tobytes() != values.tobytes():
        array[...] = values
    return changed
