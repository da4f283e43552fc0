"""Checks of users' input that the whole package shares. Their errors name the argument or the field."""

import math
from collections.abc import Sequence
from numbers import Integral

from torch import Tensor


class FieldError(ValueError):
    """Something is wrong with the field of that `index` in the user's data."""

    def __init__(self, index: int, problem: str, where: str = "") -> None:
        super().__init__(index, problem, where)
        self.index, self.problem = index, problem

    def __str__(self) -> str:
        return f"{self.args[2]}field {self.index} {self.problem}"


def refuse_fields(faulty: Tensor, indices: Sequence[int], problem: str) -> None:
    """Raise if any of `faulty`, which is (fields, ...), is true. `indices` number the fields."""
    rows = faulty.reshape(len(faulty), -1).any(1).nonzero()
    if len(rows):
        raise FieldError(indices[int(rows[0])], problem)


def refuse_non_finite(values: Tensor, indices: Sequence[int], name: str) -> Tensor:
    if not math.isfinite(values.sum()):  # a quick look first
        refuse_fields(~values.isfinite(), indices, f"has a NaN or an infinity in its {name}")
    return values


def refuse_no_fields(count: int) -> None:
    if not count:
        raise ValueError("the data hold no fields: expected at least one (an iterator can be read only once)")


def checked_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)
