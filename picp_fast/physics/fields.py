"""Field arguments: the ways to tell an equation its coefficient, its source or a boundary's values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from picp_fast.ops.dispatch import shape_of
from picp_fast.physics.protocol import arguments, storable
from picp_fast.physics.solvers import Values


@storable
@dataclass(frozen=True)
class Channel:
    """A coefficient, source or boundary value from the model's input `x`: `scale * x[:, index] + offset`.

    For example, `pf.Diffusion(coefficient=pf.Channel(0))` takes k from the first channel of each sample.
    """

    index: int
    scale: float = 1.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.index, Integral):
            raise TypeError(f"a Channel's index must be an integer, got {self.index!r}")
        object.__setattr__(self, "index", int(self.index))
        object.__setattr__(self, "scale", finite_number("a Channel's scale", self.scale))
        object.__setattr__(self, "offset", finite_number("a Channel's offset", self.offset))


type Field = float | Tensor | Channel | Callable[[Tensor], Tensor]
type VectorField = Field | Sequence[Field]


def finite_number(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def positive_number(name: str, value: object) -> float:
    if (number := finite_number(name, value)) <= 0:
        raise ValueError(f"{name} must be positive, got {number}")
    return number


def checked_field(name: str, field: Any, positive: bool = False) -> Field:
    if isinstance(field, Real):
        return positive_number(name, field) if positive else finite_number(name, field)
    if isinstance(field, Tensor | Channel) or (callable(field) and not isinstance(field, type)):
        return field
    raise TypeError(
        f"{name} must be a number, a tensor, a pf.Channel or a function of x, got {type(field).__name__}"
    )


def checked_vector_field(name: str, field: Any) -> VectorField:
    if isinstance(field, tuple | list):
        return tuple(checked_field(name, component) for component in field)
    return checked_field(name, field)


def checked_solution(
    name: str, u: Tensor, channels: int | str = 1, axes: Sequence[int] = (1, 2, 3)
) -> Tensor:
    """`u` in float32 or float64: a stencil amplifies rounding by 1/h², so it never runs below float32.

    `channels` is their count, or a word for them if any count will do.
    """
    if not isinstance(u, Tensor) or not u.is_floating_point():
        kind = u.dtype if isinstance(u, Tensor) else type(u).__name__
        raise TypeError(f"{name} must be a floating-point tensor, got {kind}")
    shape = shape_of(u)
    if len(shape) - 2 not in axes or 0 in shape[1:] or (isinstance(channels, int) and shape[1] != channels):
        grids = " or ".join(f"{count}D" for count in axes)
        raise ValueError(f"{name} must be (batch, {channels}, *grid) on a {grids} grid, got {tuple(shape)}")
    return u if u.dtype in (torch.float32, torch.float64) else u.float()


def evaluate(
    name: str, field: Field, x: Tensor, u: Tensor, boundary: tuple[int, int] | None = None
) -> Tensor | float:
    """A field argument's values for the input `x`: a number, or a tensor of the shape and type of `u`.

    With a `boundary`, (dim, index), the tensor is only that layer of `u`.
    """
    if isinstance(field, (float, int)):
        return field
    if isinstance(field, Channel):
        return _channel(name, field, x, u, boundary)
    if isinstance(field, Tensor):
        # An equation has no `.to()`, so the tensors that it holds follow the solution to its device.
        there = field.to(u.device, non_blocking=u.is_cuda) if field.is_cpu else field
        return _on_grid(name, there, u, boundary)
    return _on_grid(name, field(x), u, boundary)


def evaluate_vector(
    name: str, field: VectorField, x: Tensor, u: Tensor, boundary: tuple[int, int] | None = None
) -> Values:
    """Likewise, but a sequence gives the values of each component."""
    if not isinstance(field, Sequence):
        return evaluate(name, field, x, u, boundary)
    if len(field) != u.shape[1]:
        raise ValueError(f"{name} has {len(field)} component(s), but the solution has {u.shape[1]}")
    scalar = u if is_uniform(field) else u[:, :1]
    values = tuple([evaluate(name, component, x, scalar, boundary) for component in field])
    return values if len(values) > 1 else values[0]


def is_uniform(field: VectorField) -> bool:
    return isinstance(field, float) or (isinstance(field, tuple) and all(map(is_uniform, field)))


def _channel(name: str, field: Channel, x: Tensor, u: Tensor, boundary: tuple[int, int] | None) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a channel of x, so x must be a tensor, got {type(x).__name__}")
    shape, wanted = shape_of(x), shape_of(u)
    if shape[2:] != wanted[2:] or shape[0] != wanted[0]:
        raise ValueError(
            f"{name} is a channel of x, so x must be (batch, channels, *grid) with the batch and grid of "
            f"the solution {tuple(u.shape)}, got {tuple(shape)}"
        )
    if not -shape[1] <= field.index < shape[1]:
        raise ValueError(f"{name} is channel {field.index} of x, but x has {shape[1]} channel(s)")
    if wanted[1] != 1:
        raise ValueError(
            f"{name} is a vector: expected a sequence of {u.shape[1]} fields, got one pf.Channel"
        )
    values = _on_grid(name, x if shape[1] == 1 else x.narrow(1, field.index, 1), u, boundary)
    return values if field.scale == 1 and field.offset == 0 else (values * field.scale).add_(field.offset)


def _on_grid(name: str, values: object, u: Tensor, boundary: tuple[int, int] | None) -> Tensor:
    if not isinstance(values, Tensor) or values.is_complex():
        kind = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise TypeError(f"{name} must give a real tensor, got {kind}")
    if values.device != u.device:
        raise ValueError(f"{name} is on {values.device}, but the solution is on {u.device}")
    if shape_of(values) != shape_of(u):
        values = _spread(name, values, u, boundary)
    if boundary is not None:
        values = values.narrow(*boundary, 1)
    return values if values.dtype == u.dtype else values.to(u.dtype, memory_format=torch.contiguous_format)


def _spread(name: str, values: Tensor, u: Tensor, boundary: tuple[int, int] | None) -> Tensor:
    """No general broadcasting: it would take a field of one row for a field on this grid."""
    batch, channels, *grid = u.shape
    shape, ones = list(values.shape), [1] * len(grid)
    leads = [[batch, channels], [1, channels], [channels], *([[]] if channels == 1 else [])]
    forms = [(grid, grid), (ones, ones), ([], ones)]  # as given, and with every axis in its place
    face = [points for dim, points in enumerate(grid, start=2) if boundary is None or dim != boundary[0]]
    if boundary is not None:
        layer = list(u.narrow(*boundary, 1).shape[2:])
        forms += [(layer, layer), (face, layer)]

    if channels == 1 and shape == [batch, *grid]:
        return values.unsqueeze(1)
    for given, full in forms:
        for lead in leads:
            if shape == [*lead, *given]:
                return values.reshape([*lead, *full]).expand(u.shape)
    place = "grid" if boundary is None else "boundary"
    one = tuple(face if channels == 1 else [channels, *face])
    raise ValueError(
        f"{name} has shape {tuple(shape)}, which is not on the solution's {place}: "
        f"expected {one} or {(batch, channels, *face)}"
    )


def from_latest_state(physics: Any, history: int) -> Any:
    """The equation, started from the latest of the input's `history` of states in place of the oldest."""
    given, count = arguments(physics) or {}, getattr(physics, "variables", None)
    if history > 1 and count and given.get("initial", False) in (None, Channel(0)):
        latest = tuple(Channel((history - 1) * count + index) for index in range(count))
        return replace(physics, initial=latest if count > 1 else latest[0])
    return physics
