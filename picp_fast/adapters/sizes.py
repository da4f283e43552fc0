"""Finds the input shapes for which a layer's Python code takes the same path as in one call.

In that call the sizes of the batch and the grid are `Size`s, which remember how they follow from the input's
shape. Each comparison of one becomes a condition on that shape.
"""

import builtins
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from picp_fast.adapters import purity
from picp_fast.adapters.state import unwatched
from picp_fast.adapters.trace import function_name, leaves

Shape = Sequence[int]
Formula = Callable[[Shape], Any]

# They read shapes only to choose the order of an einsum's products.
_PLANNERS = "opt_einsum", "tensorly.plugins"


class Conditions(TorchFunctionMode):
    """What the code that runs in `watching()` assumes about the shape of `x`."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self._input = id(x)
        self._results = {id(x): x}  # every tensor that the code has computed
        self._sized = {id(x)}  # those whose shape may depend on that of x
        self._outcomes: list[tuple[Formula, Any]] = []
        self.complete = True  # or else the code used a size in a way that no condition describes

    def hold_for(self, shape: Shape) -> bool:
        return self.complete and all(formula(shape) == outcome for formula, outcome in self._outcomes)

    def require(self, formula: Formula | None, outcome: Any) -> Any:
        if formula is None:
            self.complete = False
        elif self._results:  # a `Size` can outlive the call, in a library's cache
            self._outcomes.append((formula, outcome))
        return outcome

    @contextmanager
    def watching(self) -> Iterator[None]:
        # `len` turns any answer into a plain int, so it is replaced meanwhile, as torch.fx replaces it.
        plain, results = builtins.len, self._results
        builtins.len = lambda value, /: value.shape[0] if id(value) in results else plain(value)  # type: ignore[attr-defined]
        try:
            with self:
                yield
        finally:
            builtins.len = plain
            self._results.clear()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unwatched():
            return self._call(function, args, kwargs)

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        values, name = leaves((args, kwargs)), function_name(function)
        args, kwargs = _map(_plain, args), _map(_plain, kwargs or {})
        result = function(*args, **kwargs)
        for value in values:
            # Test grids of both parities show what `n // 2` does, but not what `n // 8` does.
            if type(value) is Size and value.divisor > 2:
                value.fixed()
            # TorchScript and NumPy compute tensors out of our sight.
            if isinstance(value, Tensor) and not (
                id(value) in self._results or isinstance(value, nn.Parameter)
            ):
                self.complete = False
        sized = any(type(value) is Size or id(value) in self._sized for value in values)
        for tensor in leaves(result):
            if isinstance(tensor, Tensor):
                self._results[id(tensor)] = tensor
                self._sized.update([id(tensor)] * sized)
        if sized and name in ("__getitem__", "__setitem__") and _is_clipped(args[0].shape, args[1]):
            self.complete = False
        if (
            sized
            and name in ("shape", "size", "numel", "__len__")
            and not _asked_by_planner(inspect.currentframe())
        ):
            return self._tracked(name, result, *args, *kwargs.values())
        return result

    def _tracked(self, name: str, answer: Any, tensor: Tensor, axis: int | None = None) -> Any:
        if name == "__len__":
            return self.require(None, answer)
        if name == "numel":
            return Size(answer, None, self)
        known = id(tensor) == self._input
        shape = tuple(
            Size(n, operator.itemgetter(i) if known else None, self) for i, n in enumerate(tensor.shape)
        )
        return shape if axis is None else shape[axis]


class Size(torch.SymInt):
    """An integer that depends on the input's shape, by a formula that may be unknown.

    It is a `SymInt` only so that torch's functions accept it. `Conditions` hands them its value.
    """

    def __init__(self, value: int, formula: Formula | None, conditions: Conditions, divisor: int = 1) -> None:
        self.value, self.formula, self.conditions = value, formula, conditions
        self.divisor = divisor  # the product of all that it has been divided by

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int  # for `isinstance`

    def fixed(self) -> int:
        """The value, on the condition that it stays the same."""
        return self.conditions.require(self.formula, self.value)


def _combined(function: Callable[..., Any], *operands: Any) -> tuple[Formula | None, Any]:
    """The formula and the value of `function(*operands)`."""
    formulas = [v.formula if type(v) is Size else lambda _, v=v: v for v in operands]
    known: list[Any] = [formula for formula in formulas if formula]
    formula = (lambda shape: function(*[f(shape) for f in known])) if known == formulas else None
    return formula, function(*map(_plain, operands))


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, name, None) or getattr(builtins, name)

    def method(self: Size, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if all(isinstance(value, int) for value in others):
            formula, value = _combined(function, *operands)
            divisor = max(operand.divisor for operand in operands if type(operand) is Size)
            if name in ("add", "sub", "mul", "neg"):
                return Size(value, formula, self.conditions, divisor)
            if name in ("floordiv", "mod") and type(operands[1]) is int:
                return Size(value, formula, self.conditions, divisor * abs(operands[1]))
            return self.conditions.require(formula, value)
        return function(*[value.fixed() if type(value) is Size else value for value in operands])

    return method


def _conversion(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self.fixed(), name)(*arguments)


for _name in ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "divmod", "lshift", "rshift", "and_"):
    setattr(Size, f"__{_name.strip('_')}__", _operator(_name))
    setattr(Size, f"__r{_name.strip('_')}__", _operator(_name, reflected=True))
for _name in ("neg", "eq", "ne", "lt", "le", "gt", "ge", "bool"):
    setattr(Size, f"__{_name}__", _operator(_name))
for _name in ("index", "int", "float", "round", "floor", "ceil", "abs", "hash", "repr", "str", "format"):
    setattr(Size, f"__{_name}__", _conversion(f"__{_name}__"))


def _plain(value: Any) -> Any:
    return value.value if type(value) is Size else value


def _map(function: Callable[[Any], Any], values: Any) -> Any:
    return fx.node.map_aggregate(values, function)


def _is_clipped(shape: Shape, index: Any) -> bool:
    """Whether a slice reaches past its axis, so that it would cut a larger tensor differently."""
    parts = [part for part in (index if isinstance(index, (tuple, list)) else [index]) if part is not None]
    ellipsis = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    pairs = [
        *zip(parts[:ellipsis], shape, strict=False),
        *zip(parts[:ellipsis:-1], shape[::-1], strict=False),
    ]
    return any(
        abs(bound or 0) > size
        for part, size in pairs
        if type(part) is slice
        for bound in (part.start, part.stop)
    )


def _asked_by_planner(frame: FrameType | None) -> bool:
    while frame and not purity.is_user_code(module := frame.f_globals.get("__name__", "")):
        if module.startswith(_PLANNERS):
            return True
        frame = frame.f_back
    return False
