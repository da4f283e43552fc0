"""Which Python code a check has to watch, which it can trust, and which reaches outside the program."""

import dis
import inspect
import sys
from collections import defaultdict
from functools import cache, lru_cache
from types import CodeType, FunctionType
from typing import NamedTuple

# Their results depend on their arguments alone, but for the names in `_IMPURE`.
_LIBRARIES = {
    "torch",
    "numpy",
    "picp_fast",
    "tensorly",
    "tltorch",
    "opt_einsum",
    "einops",
    "typing_extensions",
}
_PURE_STANDARD = {
    *(
        "builtins",
        "math",
        "cmath",
        "numbers",
        "operator",
        "_operator",
        "functools",
        "_functools",
        "itertools",
    ),
    *("collections", "typing", "abc", "enum", "types", "copy", "contextlib", "dataclasses", "string", "re"),
    "argparse",  # for its Namespace
}
_IMPURE = (
    *("torch.random.", "torch.serialization.", "torch.distributed.", "torch.cuda.", "torch.set_"),
    *("numpy.random.", "numpy.load", "numpy.save", "numpy.fromfile", "numpy.genfromtxt", "numpy.memmap"),
    *[f"builtins.{name}" for name in ("print", "input", "open", "eval", "exec", "globals", "__import__")],
    *("builtins.breakpoint", "torch.is_inference_mode_enabled"),
)
# Code that names one of these may read attributes that it does not name.
REFLECTION = {"getattr", "vars", "__dict__", "__getattribute__", "attrgetter", "asdict", "astuple"}


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


@cache
def is_library(module: str | None) -> bool:
    """Whether the module of this name belongs to torch or to one of the tensor libraries that we trust."""
    return _package(module) in _LIBRARIES


@cache
def is_user_code(module: str | None) -> bool:
    return not is_library(module) and _package(module) not in sys.stdlib_module_names


@cache
def is_impure(module: str | None, name: str) -> bool:
    """Whether this function or class may use a clock, a file, the terminal or a random number generator."""
    package = _package(module)
    standard = package in sys.stdlib_module_names and package not in _PURE_STANDARD
    return standard or f"{module}.{name}".startswith(_IMPURE)


class Names(NamedTuple):
    """The names on one line of source code."""

    globals: set[str]
    attributes: set[str]
    imports: set[str]


@lru_cache(maxsize=1024)
def names_by_line(code: CodeType) -> dict[int | None, Names]:
    lines: dict[int | None, Names] = defaultdict(lambda: Names(set(), set(), set()))
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            names = lines[instruction.positions and instruction.positions.lineno]
            if instruction.opname.endswith("_GLOBAL"):
                names.globals.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                names.imports.add(instruction.argval)
            else:
                names.attributes.add(instruction.argval)
    return dict(lines)


@lru_cache(maxsize=1024)
def names_reached(kind: type, method: str) -> set[str]:
    """The names in a method of the user's, and in the methods and global functions that those lead to."""
    names, seen = {method}, set[FunctionType]()
    while True:
        scopes = [*map(vars, kind.__mro__), *[function.__globals__ for function in seen]]
        values = [inspect.unwrap(v) for scope in scopes for name in names if callable(v := scope.get(name))]
        found = {v for v in values if isinstance(v, FunctionType) and is_user_code(v.__module__)} - seen
        if not found:
            return names
        seen |= found
        codes = [function.__code__ for function in found]
        for code in codes:
            names.update(code.co_names)
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
