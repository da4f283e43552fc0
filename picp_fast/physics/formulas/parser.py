"""Reads a formula into a tree. Python's parser finds the structure, and nothing is ever run."""

import ast
import difflib
import keyword
import math
import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch

from picp_fast.ops.formula.functions import FUNCTIONS

AXES = "xyz"
MOST_CHARACTERS, MOST_LEVELS, MOST_DERIVATIVES = 4000, 64, 8


class Apply(NamedTuple):
    function: str  # "+", "*", or one of FUNCTIONS
    arguments: tuple["Node", ...]


class Derivative(NamedTuple):
    axis: int | None  # None: the sum over all axes
    times: int
    argument: "Node"


class GradientSquared(NamedTuple):
    argument: "Node"


type Node = float | str | Apply | Derivative | GradientSquared

_DERIVATIVES: dict[str, tuple[int | None, int]] = {"laplace": (None, 2)} | {
    f"d{power}_d{name}{power}": (axis, int(power or 1))
    for axis, name in enumerate(AXES)
    for power in ("", "2", "3", "4")
}
_ARGUMENTS = dict.fromkeys([*_DERIVATIVES, "gradient_squared"], 1) | {
    name: function.arguments for name, function in FUNCTIONS.items() if name not in ("divide", "gate")
}
_OPERATORS = {ast.Mult: "*", ast.Div: "divide", ast.Pow: "pow"}
_ARITHMETIC: dict[str, Callable[..., float]] = {"+": lambda *terms: sum(terms), "*": operator.mul}
_HINTS = {"^": "write a power as **", "=": "move everything to one side", "#": "a formula has no comments"}


class Parsed(NamedTuple):
    tree: Node
    names: frozenset[str]  # those that the tree holds
    derivatives: int  # the highest order
    needs_axis: Mapping[int, str]  # for each axis that the formula names, the error if a grid lacks it


def checked_name(name: object, role: str) -> str:
    """The name as the parser sees it, which reads a few characters as others: µ as μ."""
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"a {role} needs a name of letters, digits and underscores, got {name!r}")
    name = unicodedata.normalize("NFKC", name)
    if name in (*AXES, "t", "pi", *_ARGUMENTS) or keyword.iskeyword(name):
        raise ValueError(f"{name!r} is reserved in formulas: give the {role} another name, such as {name}_")
    return name


def parse(text: str, label: str, names: Collection[str], numbers: Mapping[str, float]) -> Parsed:
    """`names` stand for fields and `numbers` for constants. Errors begin with the `label`."""
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"{label} has {len(text)} characters, and the limit is {MOST_CHARACTERS}")
    return _Parser(" ".join(text.split()), label, names, {"pi": math.pi, **numbers}).parse()


class _Parser:
    def __init__(self, text: str, label: str, names: Collection[str], numbers: Mapping[str, float]) -> None:
        self._text, self._label, self._names, self._numbers = text, label, names, numbers
        self._used: set[str] = set()
        self._needs_axis: dict[int, str] = {}
        self._derivatives = 0

    def parse(self) -> Parsed:
        if stray := re.search(r"[^\w .+\-*/(),]", self._text):
            hint = f": {_HINTS[stray[0]]}" if stray[0] in _HINTS else ""
            raise ValueError(self._message(f"{stray[0]!r} cannot stand here{hint}", *stray.span()))
        for word in re.finditer(r"[^\W\d]\w*", self._text):
            if keyword.iskeyword(word[0]):
                raise ValueError(self._message(f"{word[0]!r} is a reserved word", *word.span()))
        try:
            root = ast.parse(self._text, mode="eval").body
        except SyntaxError as error:
            start = (error.offset or len(self._text) + 1) - 1
            problem = error.msg.replace("Perhaps you forgot a comma?", "Is an operator missing?")
            raise ValueError(self._message(problem, start, start + 1)) from None
        except (RecursionError, MemoryError):  # how Python's parser reports its own limits
            raise ValueError(f"{self._label} is nested more than {MOST_LEVELS} levels deep") from None
        tree = self._node(root, 0, 0)
        return Parsed(tree, frozenset(self._used), self._derivatives, self._needs_axis)

    def _node(self, node: ast.expr, level: int, derivatives: int) -> Node:
        """`level` and `derivatives` count what stands around the node."""
        if level > MOST_LEVELS:
            raise ValueError(self._at(node, f"it is nested more than {MOST_LEVELS} levels deep"))

        def inner(child: ast.expr, sign: ast.AST | None = None) -> Node:
            tree = self._node(child, level + 1, derivatives)
            return self._apply(child, "*", -1.0, tree) if isinstance(sign, ast.Sub | ast.USub) else tree

        match node:
            case ast.Constant(value=int() | float() as number):
                return self._apply(node, "+", float(number) if abs(number) < 1e308 else math.inf)
            case ast.Name(id=name):
                return self._name(node, name)
            case ast.UnaryOp(op=ast.UAdd() | ast.USub()):
                return inner(node.operand, node.op)
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                terms, rest = [], node  # a long sum is not a deep one
                while isinstance(rest, ast.BinOp) and isinstance(rest.op, ast.Add | ast.Sub):
                    terms.append((rest.right, rest.op))
                    rest = rest.left  # type: ignore[assignment]
                return self._apply(node, "+", inner(rest), *[inner(*term) for term in reversed(terms)])
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return self._apply(node, _OPERATORS[type(node.op)], inner(node.left), inner(node.right))
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                return self._call(node, name, level, derivatives)
        raise ValueError(self._at(node, "expected a number, a name, a function, or one of + - * / **"))

    def _name(self, node: ast.expr, name: str) -> Node:
        if name in self._numbers:
            return self._numbers[name]
        if name in tuple(AXES):
            self._need(node, AXES.index(name))
        elif name in _ARGUMENTS:
            raise ValueError(self._at(node, f"{name} is a function: write {name}(...)"))
        elif name == "t" and name not in self._names:
            raise ValueError(self._at(node, "a steady equation has no time t: give a time_step"))
        elif name not in self._names:
            known = [*self._names, *self._numbers, *AXES]
            raise ValueError(self._at(node, f"unknown name {name!r}. {_suggestion(name, known)}"))
        self._used.add(name)
        return name

    def _call(self, node: ast.Call, name: str, level: int, derivatives: int) -> Node:
        if name not in _ARGUMENTS:
            raise ValueError(
                self._at(node.func, f"unknown function {name!r}. {_suggestion(name, _ARGUMENTS)}")
            )
        if len(node.args) != _ARGUMENTS[name]:
            raise ValueError(
                self._at(node, f"{name} takes {_ARGUMENTS[name]} argument(s), got {len(node.args)}")
            )
        axis, times = _DERIVATIVES.get(name, (None, int(name == "gradient_squared")))
        if (derivatives := derivatives + times) > MOST_DERIVATIVES:
            raise ValueError(
                self._at(node, f"derivatives go up to order {MOST_DERIVATIVES}, nested ones included")
            )
        self._derivatives = max(self._derivatives, derivatives)
        if axis is not None:
            self._need(node.func, axis)
        arguments = [self._node(argument, level + 1, derivatives) for argument in node.args]
        if not times:
            return self._apply(node, name, *arguments)
        return Derivative(axis, times, *arguments) if name in _DERIVATIVES else GradientSquared(*arguments)

    def _apply(self, node: ast.expr, function: str, *arguments: Node) -> Node:
        """Works out a function of numbers at once."""
        if function == "divide" and arguments[1] == 0:
            raise ValueError(self._at(node, "this divides by zero"))
        if not all(isinstance(argument, float) for argument in arguments):
            return Apply(function, arguments)
        run = _ARITHMETIC.get(function) or FUNCTIONS[function].run
        if not math.isfinite(
            number := float(run(*torch.tensor(arguments, dtype=torch.float64, device="cpu")))
        ):
            raise ValueError(self._at(node, f"this is {number}, and not a finite number"))
        return number

    def _need(self, node: ast.expr, axis: int) -> None:
        self._needs_axis.setdefault(axis, self._at(node, f"the solution's grid has no axis {AXES[axis]}"))

    def _at(self, node: ast.expr, problem: str) -> str:
        start, end = (
            len(self._text.encode()[:byte].decode()) for byte in (node.col_offset, node.end_col_offset)
        )
        return self._message(problem, start, end)

    def _message(self, problem: str, start: int, end: int) -> str:
        """The problem, with the text around it and a mark below the place."""
        first = max(start - 40, 0)
        shown = "..." * (first > 0) + self._text[first : start + 60] + "..." * (len(self._text) > start + 60)
        mark = " " * (3 * (first > 0) + start - first) + "^" * min(max(end - start, 1), 60)
        return f"{self._label}, at character {start + 1}: {problem}\n    {shown}\n    {mark}"


def _suggestion(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, 1)
    return f"Did you mean {close[0]!r}?" if close else f"Expected one of {', '.join(known)}."
