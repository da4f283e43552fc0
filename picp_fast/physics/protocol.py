"""What the rest of the package asks of an equation, and the registry of the classes that files may name."""

import inspect
from dataclasses import fields, is_dataclass
from typing import Any, Protocol

from torch import Tensor


class Physics(Protocol):
    """An equation: any callable `(x, u) -> residual`.

    `x` is the model's input and `u` a solution, (batch, channels, *grid), both in physical units. The
    residual has the shape of `u`, or one channel. An equation may also have any of these members:

    - `estimate_error(x, u)`: an approximation of solution - u, shaped like `u`.
    - `further_estimates(x, u)`: a list of other approximations, for the fitted filter to combine.
    - `prescribed(x, u)`: a bool tensor of the grid's shape, true where a boundary condition gives the value.
    - `score(x, prediction, truth, weight)`: |truth - prediction| / (1 + weight · |residual|), in one pass.
    - `positions(grid)`: for each axis of a grid of that shape, a NumPy array of its coordinates.
    - `variables`: the number of channels in one snapshot. Absent or None, the equation is steady.
    - `periodic`: whether the grid wraps around, or one bool for each axis. Absent, it does not.

    No sample's result may depend on the others in its batch.
    """

    def __call__(self, x: Tensor, u: Tensor, /) -> Tensor: ...


STORABLE: dict[str, type] = {}
"""The classes that a file may name, by their names. Loading builds no others."""


def storable[Class: type](kind: Class) -> Class:
    """A class decorator that lets calibrations and physics files hold instances of a frozen dataclass.

    A file holds the class's name and its `arguments`, and no code. So the class must be defined, under the
    same name, before the file is loaded.

        @pf.physics.storable
        @dataclass(frozen=True)
        class Decay:
            rate: float

            def __call__(self, x, u):
                return x * math.exp(-self.rate) - u
    """
    if not is_dataclass(kind) or not kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        raise TypeError(f"{kind.__name__} must be a frozen dataclass, so that its arguments describe it")
    known = STORABLE.get(kind.__name__, kind)
    if known.__module__ != kind.__module__:  # a notebook may well define its class again
        raise ValueError(f"{known.__module__} already has a storable {kind.__name__}: choose another name")
    STORABLE[kind.__name__] = kind
    return kind


def arguments(value: object) -> dict[str, Any] | None:
    """What builds `value` again, as `STORABLE[name](**arguments)`, or None if it is not storable."""
    if STORABLE.get(type(value).__name__) is not type(value):
        return None
    return {f.name: getattr(value, f.name) for f in fields(value) if f.init}  # type: ignore[arg-type]


def equations() -> dict[str, type]:
    """The storable classes that are equations, by their names in lower case, as physics files give them."""
    return {name.lower(): kind for name, kind in STORABLE.items() if _is_equation(kind)}


def _is_equation(kind: type) -> bool:
    """Whether its instances are called with two arguments, as `(x, u)`."""
    return "__call__" in dir(kind) and len(inspect.signature(kind.__call__).parameters) == 3
