"""Boundary conditions, and the faces that they belong to."""

from collections.abc import Mapping
from dataclasses import dataclass

from picp_fast.physics.fields import Field, VectorField, checked_field, checked_vector_field
from picp_fast.physics.protocol import storable

FACES = ("x-", "x+", "y-", "y+", "z-", "z+")
_KINDS = "pf.Dirichlet(...), pf.Neumann(...), pf.Robin(...) or pf.Periodic()"


@storable
@dataclass(frozen=True)
class Dirichlet:
    """u = value on the boundary. In elasticity, a clamp."""

    value: VectorField = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", checked_vector_field("a Dirichlet value", self.value))


@storable
@dataclass(frozen=True)
class Neumann:
    """k ∂u/∂n = value on the boundary, with n pointing outward: a positive value flows into the domain.

    In elasticity, a traction: σ n = value.
    """

    value: VectorField = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", checked_vector_field("a Neumann value", self.value))


@storable
@dataclass(frozen=True)
class Robin:
    """k ∂u/∂n = transfer · (value - u) on the boundary: exchange with surroundings that are at `value`.

    In elasticity, a bed of springs: σ n = transfer · (value - u).
    """

    transfer: Field
    value: VectorField = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "transfer", checked_field("a Robin transfer", self.transfer, positive=True))
        object.__setattr__(self, "value", checked_vector_field("a Robin value", self.value))


@storable
@dataclass(frozen=True)
class Periodic:
    """The boundary is joined to the opposite one. In the "node" layout, the last point repeats the first."""


Condition = Dirichlet | Neumann | Robin | Periodic
type Boundary = Condition | Mapping[str, Condition]


def checked_boundary(boundary: object) -> Boundary:
    if isinstance(boundary, Condition):
        return boundary
    if not isinstance(boundary, Mapping):
        raise TypeError(f"boundary must be {_KINDS}, or a mapping from faces to them, got {boundary!r}")
    for face, condition in boundary.items():
        if face not in FACES:
            raise ValueError(f"boundary names the face {face!r}: expected one of {', '.join(FACES)}")
        if not isinstance(condition, Condition):
            raise TypeError(f"boundary[{face!r}] must be {_KINDS}, got {condition!r}")
        opposite = FACES[FACES.index(face) ^ 1]
        if isinstance(condition, Periodic) and not isinstance(boundary.get(opposite), Periodic):
            raise ValueError(f"boundary[{face!r}] is periodic, so boundary[{opposite!r}] must be too")
    return dict(boundary)


def periodic_axes(boundary: Boundary) -> bool | tuple[bool, ...]:
    """Whether the grid wraps around. If the boundary names its faces, one answer for each axis."""
    if not isinstance(boundary, Mapping):
        return isinstance(boundary, Periodic)
    return tuple(isinstance(boundary[face], Periodic) for face in FACES[::2] if face in boundary)


def conditions(boundary: Boundary, dimensions: int) -> list[Condition]:
    """The condition on each face, in the order of `FACES`."""
    faces = FACES[: 2 * dimensions]
    if not isinstance(boundary, Mapping):
        return [boundary] * len(faces)
    if set(boundary) != set(faces):
        raise ValueError(
            f"boundary must name exactly the faces {', '.join(faces)} of a {dimensions}D grid, "
            f"but names {', '.join(boundary) or 'none'}"
        )
    return [boundary[face] for face in faces]
