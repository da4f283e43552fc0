"""The elementary functions that a program may call, with their derivatives."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from picp_fast.ops.formula.program import Value


class Function(NamedTuple):
    run: Callable[..., Tensor]
    slopes: Callable[..., Sequence[Value | float]]  # by each argument, from (call, result, *arguments)
    arguments: int = 1


def _step(a: Tensor) -> Tensor:
    return (a.sign() + 1) / 2


def _gate(switch: Tensor, a: Tensor) -> Tensor:
    """`a` where the switch is not zero. Elsewhere 0, even if `a` is a NaN."""
    return torch.where(switch != 0, a, 0.0)


FUNCTIONS = {
    "abs": Function(torch.abs, lambda call, f, a: [call("sign", a)]),
    "sign": Function(torch.sign, lambda call, f, a: [0.0]),
    "heaviside": Function(_step, lambda call, f, a: [0.0]),
    "sqrt": Function(torch.sqrt, lambda call, f, a: [call("divide", 0.5, f)]),
    "exp": Function(torch.exp, lambda call, f, a: [f]),
    "log": Function(torch.log, lambda call, f, a: [call("divide", 1.0, a)]),
    "sin": Function(torch.sin, lambda call, f, a: [call("cos", a)]),
    "cos": Function(torch.cos, lambda call, f, a: [-call("sin", a)]),
    "tan": Function(torch.tan, lambda call, f, a: [f * f + 1]),
    "sinh": Function(torch.sinh, lambda call, f, a: [call("cosh", a)]),
    "cosh": Function(torch.cosh, lambda call, f, a: [call("sinh", a)]),
    "tanh": Function(torch.tanh, lambda call, f, a: [-f * f + 1]),
    "asin": Function(torch.asin, lambda call, f, a: [call("divide", 1.0, call("sqrt", -a * a + 1))]),
    "acos": Function(torch.acos, lambda call, f, a: [call("divide", -1.0, call("sqrt", -a * a + 1))]),
    "atan": Function(torch.atan, lambda call, f, a: [call("divide", 1.0, a * a + 1)]),
    "erf": Function(torch.erf, lambda call, f, a: [call("exp", -a * a) * (2 / math.sqrt(math.pi))]),
    "min": Function(torch.minimum, lambda call, f, a, b: [s := call("heaviside", b - a), -s + 1], 2),
    "max": Function(torch.maximum, lambda call, f, a, b: [s := call("heaviside", a - b), -s + 1], 2),
    "divide": Function(torch.div, lambda call, f, a, b: [r := call("divide", 1.0, b), -f * r], 2),
    "pow": Function(
        torch.pow, lambda call, f, a, b: [b * call("pow", a, b - 1), call("gate", a, f * call("log", a))], 2
    ),
    "gate": Function(_gate, lambda call, f, switch, a: [0.0, call("gate", switch, 1.0)], 2),
}
