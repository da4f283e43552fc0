"""Records what a function does with its tensors, and writes that down as straight-line Python.

A step is a kernel's launch, an allocation or any torch call. All else that the function does, such as
checking shapes, choosing tiles and looking up tables, leaves only constants behind. A layer gives about this:

    def replay(t0, t1):
        t2 = new_empty_0(t0, 1, 32, 24, 12, 2)
        analyze_3(tables_1, to_dlpack_2(t0), None, None, to_dlpack_2(t2), 8)
        t3 = new_empty_0(t2, 1, 32, 24, 12, 2)
        mix_4(to_dlpack_2(t2), False, to_dlpack_2(t1), False, to_dlpack_2(t3), 8)
        del t2
        ...

The text holds only names that are made here, and integers.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from picp_fast._utils.interrupts import FunctionMode

Conversion = Callable[[Tensor], object]

# What a function may ask about a tensor: the answer is the same for all tensors that share a recording.
_QUESTIONS = {
    "__get__", "__len__", "data_ptr", "dim", "element_size", "get_device", "is_complex", "is_contiguous",
    "is_floating_point", "is_neg", "numel", "promote_types", "size", "stride",
}  # fmt: skip
_NO_TENSORS = {type(None), bool, int, float, tuple, list}  # asking whether one is a Tensor is slow


class Replay(NamedTuple):
    """A recorded function. `run` takes tensors that are laid out like those of the recording."""

    run: Callable[..., Any]
    constants: list[object]
    source: str


class _Current(threading.local):
    def __init__(self) -> None:
        self.recorder: _Recorder | None = None


_current = _Current()


def active() -> bool:
    """Whether this thread is recording."""
    return _current.recorder is not None


def step(function: Callable[..., Any], *arguments: Any, convert: Conversion | None = None) -> Any:
    """`function(*arguments)`, for a call that torch does not see. Tensors go through `convert` first."""
    if (recorder := _current.recorder) is not None and not recorder.within_step:
        return recorder.step(function, arguments, convert)
    return function(*_converted(arguments, convert))


def record(function: Callable[..., Any], tensors: Sequence[Tensor | None]) -> tuple[Any, Replay | None]:
    """`function(*tensors)`, and its replay. A function that reads a tensor's values has none."""
    inputs = [t if t is None else t.detach() for t in tensors]  # so a tensor given twice has two names
    recorder = _Recorder(inputs)
    try:
        _current.recorder = recorder
        result = recorder.watch(function, *inputs)
    finally:
        _current.recorder, recorder.within_step = None, True  # inert, should it stay on torch's stack
    return result, recorder.replay(result) if recorder.is_complete else None


def _converted(arguments: Sequence[Any], convert: Conversion | None) -> Sequence[Any]:
    if convert is None:
        return arguments
    return [a if type(a) in _NO_TENSORS or not isinstance(a, Tensor) else convert(a) for a in arguments]


class _Recorder(FunctionMode):
    """It holds no tensor that the function makes, so a recording needs no more memory than a plain call."""

    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        self.is_complete, self.within_step = True, False
        # By id. A weak dictionary has callbacks, which swallow the KeyboardInterrupt that falls in them.
        self._variables: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self._constants: dict[int, tuple[str, object]] = {}
        self._lines: list[str] = []
        self._last_lines: dict[str, int] = {}  # on which each variable is used
        self._inputs = [self._assigned(t) for t in inputs]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.within_step:
            return function(*args, **kwargs or {})
        name = getattr(function, "__name__", "")
        result = self._run(function, args, kwargs or {})
        if args and self._is_view_of_constant(result, args[0]):  # which is a constant too
            return result
        if _holds_tensors(result) or name == "__setitem__":
            self._write(function, args, kwargs or {}, None, result)
        elif name not in _QUESTIONS:
            self.is_complete = False
        return result

    def step(self, function: Any, arguments: Sequence[Any], convert: Conversion | None) -> Any:
        result = self._run(lambda: function(*_converted(arguments, convert)), (), {})
        self._write(function, arguments, {}, convert, result)
        self.is_complete &= result is None or _holds_tensors(result)
        return result

    def replay(self, result: Any) -> Replay:
        text, ending = [f"def replay({', '.join(self._inputs)}):"], f"return {self._spelled(result)}"
        dead: dict[int, list[str]] = {}
        for name, index in self._last_lines.items():
            dead.setdefault(index, []).append(name)
        for index, line in enumerate(self._lines):
            text += [line, f"del {', '.join(dead[index])}"] if index in dead else [line]
        source, names = "\n    ".join([*text, ending]), dict(self._constants.values())
        constants = list(names.values())
        exec(compile(source, "<picp_fast replay>", "exec"), names)
        run: Any = names.pop("replay")  # which leaves no cycle to delay the release of the tables
        return Replay(run, constants, source)

    def _variable(self, tensor: Tensor) -> str | None:
        reference, name = self._variables.get(id(tensor), (None, None))
        return name if reference and reference() is tensor else None

    def _is_view_of_constant(self, result: object, base: object) -> bool:
        if not (isinstance(result, Tensor) and isinstance(base, Tensor)) or self._variable(base):
            return False
        return result is not base and result.untyped_storage() is base.untyped_storage()

    def _run(self, function: Any, arguments: Sequence[Any], options: Any) -> Any:
        self.within_step = True
        try:
            return function(*arguments, **options)
        finally:
            self.within_step = False

    def _write(
        self, function: Any, arguments: Sequence[Any], options: Any, convert: Conversion | None, result: Any
    ) -> None:
        values = [self._spelled(value, convert) for value in arguments]
        values += [f"{name}={self._spelled(value)}" for name, value in options.items()]
        call = f"{self._constant(function)}({', '.join(values)})"
        self._lines.append(call if result is None else f"{self._assigned(result)} = {call}")

    def _assigned(self, result: Any) -> str:
        """The left side of an assignment, with a new variable for each value."""
        if isinstance(result, (tuple, list)):
            return f"[{', '.join(map(self._assigned, result))}]"
        name = f"t{len(self._last_lines)}"
        self._last_lines[name] = len(self._lines)
        if result is not None:
            self._variables[id(result)] = weakref.ref(result), name
        return name

    def _spelled(self, value: Any, convert: Conversion | None = None) -> str:
        """An expression for a value."""
        if value is None or type(value) in (bool, int):
            return repr(value)
        if type(value) in (tuple, list):
            items = "".join(f"{self._spelled(item)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if not isinstance(value, Tensor):
            self.is_complete &= not _holds_tensors(value)
            return self._constant(value)
        if (name := self._variable(value)) is not None:
            self._last_lines[name] = len(self._lines)
        name = name or self._constant(value)
        return f"{self._constant(convert)}({name})" if convert else name

    def _constant(self, value: object) -> str:
        label = getattr(value, "__name__", "")
        name = f"{label if label.isidentifier() else 'constant'}_{len(self._constants)}"
        return self._constants.setdefault(id(value), (name, value))[0]


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, (tuple, list)) and any(map(_holds_tensors, value)))
