"""The truncated transforms on their own, for layers of any design."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from picp_fast._utils.checks import checked_count
from picp_fast.ops import dispatch
from picp_fast.ops.layer import without_autocast
from picp_fast.ops.pointwise import linear
from picp_fast.ops.primitive import Primitive
from picp_fast.ops.spectral import passes, reference
from picp_fast.ops.spectral.basis import LARGEST_TABLE, Basis

Norm = Literal["backward", "ortho", "forward"]
POWERS = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}  # of the number of points, by which rfftn divides
_FEWEST_AFTER, _MOST_AS_LINEAR = 8, 96  # values after the axis, and modes, for a 1x1 convolution to pay


def rfftn(
    x: Tensor, modes: int | Sequence[int], dim: int | Sequence[int] | None = None, norm: Norm = "backward"
) -> Tensor:
    """The lowest modes of `torch.fft.rfftn(x, dim=dim, norm=norm)`, without computing the others.

    An entry m of `modes` keeps the frequencies 0..m-1 and then -m..-1 of its axis, in torch's order, and
    0..m-1 of the last axis in `dim`. An axis with fewer keeps all that it has. `dim` is by default the last
    axes, one for each entry. The result is complex64, or complex128 for float64.

        spectrum = pf.ops.rfftn(x, (12, 12))  # (batch, channels, 24, 12)
        smooth = pf.ops.irfftn(spectrum, x.shape[-2:])
    """
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"expected a real floating-point tensor, got {getattr(x, 'dtype', type(x).__name__)}")
    corners = [checked_count("modes", m) for m in _each(modes)]
    axes = _checked_axes(x, dim, len(corners), "modes")
    grid = [dispatch.shape_of(x)[axis] for axis in axes]
    kept = _held([*(2 * m for m in corners[:-1]), corners[-1]], grid)
    return as_complex(_scaled(transform(x, axes, grid, kept), grid, -_power(norm)))


def irfftn(
    spectrum: Tensor,
    shape: int | Sequence[int],
    dim: int | Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """`torch.fft.irfftn` onto a grid of this `shape`, of a spectrum that is zero outside its lowest modes.

    `spectrum` holds those alone, laid out as `rfftn` gives them. Modes that the grid cannot hold are left
    out. With `norm="forward"` on both sides, a wave keeps its amplitude on a grid of another size.
    """
    if not isinstance(spectrum, Tensor) or not spectrum.is_complex():
        raise TypeError(
            f"expected a complex tensor, got {getattr(spectrum, 'dtype', type(spectrum).__name__)}"
        )
    grid: list[Any] = [
        size if isinstance(size, torch.SymInt) else operator.index(size) for size in _each(shape)
    ]
    if not all(size > 0 for size in grid):
        raise ValueError(f"expected a shape of positive sizes, got {tuple(grid)}")
    axes = _checked_axes(spectrum, dim, len(grid), "shape")
    given = [dispatch.shape_of(spectrum)[axis] for axis in axes]
    kept, parts = _held(given, grid), torch.view_as_real(spectrum.resolve_conj())
    for axis, count, held in zip(axes, given, kept, strict=True):
        if held < count:
            negative = 0 if axis == axes[-1] else held // 2
            parts = torch.cat(
                [parts.narrow(axis, 0, held - negative), parts.narrow(axis, count - negative, negative)], axis
            )
    return transform(_scaled(parts, grid, _power(norm)), axes, grid, kept, normalized=True, adjoint=True)


def as_complex(parts: Tensor) -> Tensor:
    """The complex tensor whose real and imaginary parts are the last axis. It is a view if it can be."""
    interleaved = parts.stride(-1) == 1 and all(stride % 2 == 0 for stride in parts.stride()[:-1])
    return torch.view_as_complex(parts if interleaved else parts.clone(memory_format=torch.contiguous_format))


def _each(values: int | Sequence[int]) -> list[Any]:
    return list(values) if isinstance(values, Sequence) else [values]


def _checked_axes(x: Tensor, dim: int | Sequence[int] | None, count: int, name: str) -> tuple[int, ...]:
    axes = list(range(-count, 0)) if dim is None else _each(dim)
    if not count or len(axes) != count:
        raise ValueError(
            f"expected one entry of {name} for each axis in dim={dim}, and at least one, got {count}"
        )
    shape = dispatch.shape_of(x)
    valid = {axis % x.ndim for axis in axes if -x.ndim <= axis < x.ndim and shape[axis] > 0}
    if len(valid) < count:
        raise ValueError(
            f"expected different, non-empty axes of a tensor of shape {tuple(shape)}, got {axes}"
        )
    return tuple(axis % x.ndim for axis in axes)


def _held(modes: Sequence[int], grid: Sequence[int]) -> list[int]:
    """How many of so many modes a grid holds."""
    return [min(count, most) for count, most in zip(modes, [*grid[:-1], grid[-1] // 2 + 1], strict=True)]


def _power(norm: str) -> float:
    if norm not in POWERS:
        raise ValueError(f"unknown norm {norm!r}: expected one of {', '.join(POWERS)}")
    return POWERS[norm]


def _scaled(spectrum: Tensor, grid: Sequence[int], power: float) -> Tensor:
    return spectrum * math.prod(grid) ** power if power else spectrum


def basis_of(grid: Sequence[int], modes: Sequence[int], normalized: bool) -> Basis:
    """`modes` has a count for each axis. Their frequencies follow, unless they are those of `rfftn`."""
    (*counts, last), listed = modes[: len(grid)], modes[len(grid) :]
    leading = []
    for count in counts:
        leading.append(tuple(listed[:count]) or (*range(count - count // 2), *range(-(count // 2), 0)))
        listed = listed[count:]
    lowest = not listed or list(listed) == list(range(last))
    return Basis(tuple(grid), (*leading, range(last) if lowest else tuple(listed)), normalized)


def transform(
    t: Tensor, axes: Sequence[int], grid: Sequence[int], modes: Sequence[int],
    normalized: bool = False, adjoint: bool = False,
) -> Tensor:  # fmt: skip
    """The transform of `basis_of(grid, modes, normalized)` along any axes, or its adjoint, unchecked.

    Spectra have their real and imaginary parts as one more axis. Results may have any strides. `irfftn` is
    the adjoint of the normalized transform.
    """
    t = t.to(torch.promote_types(t.dtype, torch.float32))
    last = tuple(range(t.ndim - adjoint - len(axes), t.ndim - adjoint))
    with without_autocast(t):
        if len(axes) == 1 and _suits_linear(t, axes[0], grid[0], modes[0], adjoint):
            return _as_linear(t, axes[0], basis_of(grid, modes, normalized), adjoint)
        if tuple(axes) == last:
            return _along_last_axes(t, grid, modes, normalized, adjoint)
        moved = t.movedim(tuple(axes), last)
        return _along_last_axes(moved, grid, modes, normalized, adjoint).movedim(last, tuple(axes))


def _suits_linear(t: Tensor, axis: int, size: int, modes: int, adjoint: bool) -> bool:
    after = math.prod(dispatch.shape_of(t)[axis + 1 : t.ndim - adjoint])
    return after >= _FEWEST_AFTER and modes <= min(_MOST_AS_LINEAR, LARGEST_TABLE // size)


def _as_linear(t: Tensor, axis: int, basis: Basis, adjoint: bool) -> Tensor:
    """One axis as the channels of a 1x1 convolution, so that no field is transposed."""
    (table,) = reference.tables(basis, t)
    before, after = t.shape[:axis], t.shape[axis + 1 : t.ndim - adjoint]
    # Flattened before each view, which otherwise ties an export to its batch size.
    columns = (t.movedim(-1, axis) if adjoint else t).flatten()
    columns = columns.view(math.prod(before), table.shape[not adjoint], math.prod(after))
    if adjoint:
        return linear(columns, table.T).view(*before, *basis.grid, *after)
    return linear(columns, table).view(*before, 2, len(basis.frequencies[0]), *after).movedim(axis, -1)


def _along_last_axes(
    t: Tensor, grid: Sequence[int], modes: Sequence[int], normalized: bool, adjoint: bool
) -> Tensor:
    others = t.shape[: t.ndim - len(grid) - adjoint]
    if len(others) != 2:
        t = t.reshape(math.prod(others[:-1]), math.prod(others[-1:]), *t.shape[len(others) :])
    backend = dispatch.choose(t, transformable=True)
    if backend != "reference" and t.numel():
        result = _transform(t, grid, modes, normalized, adjoint, backend)
    elif adjoint:
        result = reference.synthesize(t.movedim((-1, 0, 1), (0, -2, -1)), basis_of(grid, modes, normalized))
    else:
        result = reference.analyze(t, basis_of(grid, modes, normalized)).movedim((0, -2, -1), (-1, 0, 1))
    return result if len(others) == 2 else result.reshape(*others, *result.shape[2:])


class _Transform(Primitive):
    """A basis's transform of `(batch, channels, *grid)`, or its adjoint. Each is the other's gradient."""

    linear = True

    def run(self, *arguments: Any) -> Tensor:
        t, grid, modes, normalized, adjoint, backend = arguments
        side = passes.side(basis_of(grid, modes, normalized), dispatch.implementation("spectral", backend, t))
        return side.synthesize(t, t) if adjoint else side.analyze(t)

    def fake(self, *arguments: Any) -> Tensor:
        t, grid, modes, _, adjoint, _ = arguments
        return t.new_empty(*t.shape[:2], *(grid if adjoint else [*modes[: len(grid)], 2]))

    def tangent(self, index: int, change: Tensor, *arguments: Any) -> Tensor:
        return self(change, *arguments[1:])

    def gradient(self, index: int, g: Tensor, *arguments: Any) -> Tensor:
        _, *basis, adjoint, backend = arguments
        return self(g, *basis, not adjoint, backend)

    def stacked(self, batched: Sequence[bool], *arguments: Any) -> Tensor:
        t, *options = arguments
        return self(t.flatten(0, 1), *options).unflatten(0, t.shape[:2])


_transform = _Transform(
    "truncated_transform",
    ["Tensor t"],
    ["SymInt[] grid", "SymInt[] modes", "bool normalized", "bool adjoint"],
)
