"""Checks of the sizes that layers are built with."""

from collections.abc import Sequence
from numbers import Integral


def checked_size(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"expected an integer for {name}, got {value!r}")
    if int(value) < least:
        raise ValueError(f"expected {name} of at least {least}, got {value}")
    return int(value)


def checked_modes(modes: int | Sequence[int]) -> tuple[int, ...]:
    per_axis = tuple(modes) if isinstance(modes, Sequence) else (modes,)
    if not 1 <= len(per_axis) <= 3:
        raise ValueError(f"expected modes for one to three axes, such as (12, 12), got {modes!r}")
    return tuple(checked_size("modes", m) for m in per_axis)
