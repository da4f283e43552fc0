"""Checks of the arguments of `Equation`."""

from collections.abc import Mapping, Sequence
from typing import Any

from picp_fast.physics.boundaries import FACES, Boundary, checked_boundary, periodic_axes
from picp_fast.physics.fields import Field, checked_field, checked_vector_field
from picp_fast.physics.formulas.parser import Parsed, checked_name, parse

MOST_VARIABLES = 32


def checked_formulas(formulas: object) -> dict[str, str]:
    formulas = {"u": formulas} if isinstance(formulas, str) else formulas
    if not isinstance(formulas, Mapping) or not all(isinstance(text, str) for text in formulas.values()):
        raise TypeError(
            'formulas must map each variable to a text, such as {"u": "laplace(u) - u**3"}, or be a function '
            f"(x, state) -> tensor, got {formulas!r:.200}"
        )
    if not 1 <= len(formulas) <= MOST_VARIABLES:
        raise ValueError(f"an equation has 1 to {MOST_VARIABLES} formulas, got {len(formulas)}")
    return _by_checked_name(formulas, "variable")


def checked_parameters(parameters: object) -> dict[str, Field]:
    if not isinstance(parameters, Mapping):
        raise TypeError(f"parameters must map names to their values, got {type(parameters).__name__}")
    return {
        n: checked_field(f"the parameter {n}", v)
        for n, v in _by_checked_name(parameters, "parameter").items()
    }


def _by_checked_name(items: Mapping[Any, Any], role: str) -> dict[str, Any]:
    checked = {checked_name(name, role): item for name, item in items.items()}
    if len(checked) < len(items):
        raise ValueError(
            f"two {role}s have names that differ only in the form of a letter: {', '.join(items)}"
        )
    return checked


def parsed(formulas: Mapping[str, str], parameters: Mapping[str, Field], in_time: bool) -> dict[str, Parsed]:
    if both := formulas.keys() & parameters.keys():
        raise ValueError(f"{min(both)!r} is both a variable and a parameter")
    numbers = {name: value for name, value in parameters.items() if isinstance(value, float)}
    names = [*formulas, *(name for name in parameters if name not in numbers), *["t"] * in_time]
    return {name: parse(text, f"the formula for {name}", names, numbers) for name, text in formulas.items()}


def checked_boundaries(boundary: object, names: Sequence[str]) -> Boundary | dict[str, Boundary]:
    if not (names and isinstance(boundary, Mapping) and boundary.keys() - FACES):
        return checked_boundary(boundary)
    if boundary.keys() != set(names):
        raise ValueError(
            f"boundary must name either faces, such as 'x-', or each of the variables {', '.join(names)}, "
            f"but names {', '.join(map(repr, boundary))}"
        )
    checked = {name: checked_boundary(boundary[name]) for name in names}
    wraps = [periodic_axes(each) for each in checked.values()]
    axes = max((len(each) for each in wraps if isinstance(each, tuple)), default=1)
    if len({each if isinstance(each, tuple) else (each,) * axes for each in wraps}) > 1:
        raise ValueError("the variables share one grid, so their boundaries must have the same periodic axes")
    return checked


def checked_initial(initial: Any, names: Sequence[str]) -> tuple[Field, ...]:
    if isinstance(initial, Mapping) and initial.keys() == set(names):
        initial = [initial[name] for name in names]
    initial = checked_vector_field("initial", initial)
    initial = initial if isinstance(initial, tuple) else (initial,)
    if len(initial) != (len(names) or max(len(initial), 1)):
        wanted = ", ".join(names) or "the variables"
        raise ValueError(f"initial must have one field for each of {wanted}, got {len(initial)}")
    return initial
