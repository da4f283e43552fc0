"""Boundary conditions, and the faces that they belong to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from picp_fast.physics.fields import finite_number

FACES = ("x-", "x+", "y-", "y+", "z-", "z+")


@dataclass(frozen=True)
class Dirichlet:
    """u = value on the wall."""

    value: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", finite_number("a Dirichlet value", self.value))


@dataclass(frozen=True)
class Neumann:
    """k ∂u/∂n = value on the wall, with n pointing outward: a positive value flows into the domain."""

    value: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", finite_number("a Neumann value", self.value))


Condition: TypeAlias = Dirichlet | Neumann
Boundary: TypeAlias = Condition | Mapping[str, Condition]


def checked_boundary(boundary: object) -> Boundary:
    if isinstance(boundary, Condition):
        return boundary
    if not isinstance(boundary, Mapping):
        raise TypeError(
            f"boundary must be pf.Dirichlet(...), pf.Neumann(...) or a mapping from faces to them, "
            f"got {boundary!r}"
        )
    for face, condition in boundary.items():
        if face not in FACES:
            raise ValueError(f"boundary names the face {face!r}: expected one of {', '.join(FACES)}")
        if not isinstance(condition, Condition):
            raise TypeError(
                f"boundary[{face!r}] must be pf.Dirichlet(...) or pf.Neumann(...), got {condition!r}"
            )
    return dict(boundary)


def conditions_per_axis(boundary: Boundary, dimensions: int) -> list[tuple[Condition, Condition]]:
    """The conditions on the lower and the upper wall of each axis."""
    if not isinstance(boundary, Mapping):
        return [(boundary, boundary)] * dimensions
    faces = FACES[: 2 * dimensions]
    if set(boundary) != set(faces):
        raise ValueError(
            f"boundary must name exactly the faces {', '.join(faces)} of a {dimensions}D grid, "
            f"but names {', '.join(boundary) or 'none'}"
        )
    return [(boundary[faces[2 * axis]], boundary[faces[2 * axis + 1]]) for axis in range(dimensions)]
