"""Field arguments: the ways to tell an equation its coefficient or its source."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

Field: TypeAlias = float | Tensor | Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Channel:
    """The field `scale * x[:, index] + offset` of the model's input `x`."""

    index: int
    scale: float = 1.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.index, Integral):
            raise TypeError(f"a Channel's index must be an integer, got {self.index!r}")
        object.__setattr__(self, "index", int(self.index))
        object.__setattr__(self, "scale", finite_number("a Channel's scale", self.scale))
        object.__setattr__(self, "offset", finite_number("a Channel's offset", self.offset))


def finite_number(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def checked_field(name: str, field: Any) -> Field | Channel:
    if isinstance(field, Real):
        return finite_number(name, field)
    if isinstance(field, Tensor | Channel) or (callable(field) and not isinstance(field, type)):
        return field
    raise TypeError(
        f"{name} must be a number, a tensor, a pf.Channel or a function of x, got {type(field).__name__}"
    )


def checked_solution(name: str, u: Tensor) -> Tensor:
    """`u` in float32 or float64: a stencil amplifies rounding by 1/h², so it never runs below float32."""
    if not isinstance(u, Tensor) or not u.is_floating_point():
        kind = u.dtype if isinstance(u, Tensor) else type(u).__name__
        raise TypeError(f"{name} must be a floating-point tensor, got {kind}")
    shape = u.shape
    if not 3 <= len(shape) <= 5 or shape[1] != 1 or 0 in shape[2:]:
        raise ValueError(f"{name} must be (batch, 1, *grid) on a 1D, 2D or 3D grid, got {tuple(shape)}")
    return u if u.dtype in (torch.float32, torch.float64) else u.float()


def evaluate(name: str, field: Field | Channel, x: Tensor, u: Tensor) -> Tensor | float:
    """A field argument's values for the input `x`: a number, or a tensor of the shape and type of `u`."""
    if isinstance(field, float | int):
        return field
    if isinstance(field, Tensor):
        # An equation has no `.to()`, so the tensors that it holds follow the solution to its device.
        return _on_grid(name, field.to(u.device) if field.is_cpu else field, u)
    if not isinstance(field, Channel):
        return _on_grid(name, field(x), u)

    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a channel of x, so x must be a tensor, got {type(x).__name__}")
    shape = x.shape
    if shape[2:] != u.shape[2:] or shape[0] != u.shape[0]:
        raise ValueError(
            f"{name} is a channel of x, so x must be (batch, channels, *grid) with the batch and grid of "
            f"the solution {tuple(u.shape)}, got {tuple(shape)}"
        )
    if not -shape[1] <= field.index < shape[1]:
        raise ValueError(f"{name} is channel {field.index} of x, but x has {shape[1]} channel(s)")
    values = _on_grid(name, x if shape[1] == 1 else x.narrow(1, field.index, 1), u)
    return values if field.scale == 1 and field.offset == 0 else (values * field.scale).add_(field.offset)


def _on_grid(name: str, values: object, u: Tensor) -> Tensor:
    if not isinstance(values, Tensor) or values.is_complex():
        kind = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise TypeError(f"{name} must give a real tensor, got {kind}")
    if values.device != u.device:
        raise ValueError(f"{name} is on {values.device}, but the solution is on {u.device}")
    if values.dtype != u.dtype:
        values = values.to(u.dtype, memory_format=torch.contiguous_format)
    if values.shape == u.shape:
        return values

    # No general broadcasting: it would take a field of one row for a field on this grid.
    batch, _, *grid = u.shape
    if list(values.shape) == [batch, *grid]:
        return values.unsqueeze(1)
    if list(values.shape) in ([], grid, [1, *grid], [1, 1, *grid]):
        return values.expand(u.shape)
    raise ValueError(
        f"{name} has shape {tuple(values.shape)}, which is not on the solution's grid: "
        f"expected {tuple(grid)} or {tuple(u.shape)}"
    )
