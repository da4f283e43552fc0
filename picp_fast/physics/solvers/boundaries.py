"""The axes of a grid, its boundaries, and the values on them."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

# A "twin" is a periodic boundary whose points are stored on both sides.
Kind = Literal["dirichlet", "neumann", "robin", "periodic", "twin"]


# A number, a tensor, or one of those for each component. `joined` turns the last into a tensor.
type Values = Tensor | float | tuple[Tensor | float, ...]


class Line(NamedTuple):
    """The points along one axis. Gaps are in spacings."""

    points: int
    spacing: float
    lower_gap: float
    upper_gap: float

    @property
    def intervals(self) -> int:
        """How many spacings make up the axis."""
        return self.points if self.upper_gap else self.points - 1


class Boundary(NamedTuple):
    """A condition on one face. Its tensors have the shape of the layer of points nearest that face."""

    dim: int
    end: int  # 0 or -1
    gap: float  # to that layer, in spacings
    spacing: float
    kind: Kind
    value: Any = 0.0  # Values
    transfer: Tensor | float = 0.0

    def layer(self, field: Tensor) -> Tensor:
        return field.narrow(self.dim, self.end, 1)

    def opposite(self, field: Tensor) -> Tensor:
        return field.narrow(self.dim, -1 - self.end, 1)

    @property
    def pins(self) -> bool:
        """Whether the layer's values are prescribed."""
        return self.kind == "dirichlet" and self.gap == 0

    @property
    def share(self) -> float:
        """The width of the layer's volumes, in spacings. They reach the boundary where the flux is known."""
        return 1.0 if self.kind in ("dirichlet", "periodic") else self.gap + 0.5

    @property
    def width(self) -> float:
        return self.share * self.spacing


def refuse_legacy_onnx() -> None:
    """That exporter drops a write to a view, such as a boundary's layer, and so gives a wrong graph."""
    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():  # type: ignore[attr-defined]
        raise RuntimeError("this equation's boundaries need torch.onnx.export(..., dynamo=True)")


def components(values: Values) -> tuple[Tensor | float, ...]:
    return values if isinstance(values, tuple) else (values,)


def as_tensor(values: Tensor | float, u: Tensor) -> Tensor:
    return values if isinstance(values, Tensor) else u.new_full(u.shape[1:], values).expand(u.shape)


def joined(values: Values, u: Tensor) -> Tensor | float:
    if not isinstance(values, tuple):
        return values
    varies = any(isinstance(component, Tensor) for component in values)
    scalar = u[:, :1] if varies else u[:1, :1]  # one sample then serves the batch
    return torch.cat([as_tensor(component, scalar) for component in values], 1).expand(u.shape)
