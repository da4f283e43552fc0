"""Follows parts of tensors through the operations that only move values.

A layer picks its modes from a spectrum, and puts its results among zeros, by slices, shifts, padding and
sums. `Pieces.of` answers one question through any chain of these: which pieces of this tensor, within these
indices, are not zero, and how are they computed without the rest? Truncating either FFT comes down to that.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import fx

from picp_fast.adapters.rewriting.nodes import (
    arguments,
    aten,
    dtype_of,
    emit,
    op_of,
    resized,
    shape_of,
    zeros,
)

Box = tuple[tuple[int, ...], ...]  # for each axis some of its indices, in any order
# An operand of a sum. For each axis that it moves: from an index of the result to its own, if it has one.
Term = tuple[Any, dict[int, dict[int, int]]]

_VIEWS = aten.permute, aten.transpose, aten.movedim, aten.moveaxis, aten.unsqueeze
_RESHAPES = aten.reshape, aten.flatten, aten.unflatten, aten.squeeze
# Value by value, and zero where all their tensors are.
_KEEP_ZEROS = (
    *(aten.real, aten.imag, aten.view_as_real, aten.view_as_complex, aten.complex),
    *(aten.neg, aten._conj, aten.resolve_conj, aten.mul, aten.div, aten.sub, aten.to),
)


class Piece(NamedTuple):
    """A node that holds the values of another within a box."""

    node: Any
    box: Box


def whole(node: Any) -> Box:
    return tuple(tuple(range(size)) for size in shape_of(node))


def hull(boxes: Sequence[Box]) -> Box:
    """The least box around these, in the order in which they name their indices."""
    return tuple(tuple(dict.fromkeys(i for part in axis for i in part)) for axis in zip(*boxes, strict=True))


def only_moves(node: Any) -> bool:
    """Whether `Pieces` can follow parts of tensors through this node."""
    return bool(dtype_of(node)) and (_terms(node) is not None or _passed_axes(node) is not None)


class Pieces:
    """Adds the nodes for pieces to the graph, at the place where it is being written.

    It looks into the nodes in `followed`, and takes the others as they are, unless they are in `lazy`: a
    function that computes a box of that node alone.
    """

    def __init__(self) -> None:
        self.followed: set[fx.Node] = set()
        self.lazy: dict[fx.Node, Callable[[Box], Any]] = {}
        self._known: dict[tuple[fx.Node, Box], list[Piece]] = {}

    def of(self, node: Any, box: Box) -> list[Piece]:
        """Pieces within the box that add up to the node's values there."""
        if (node, box) not in self._known:
            self._known[node, box] = self._find(node, box) if all(box) else []
        return self._known[node, box]

    def _find(self, node: Any, box: Box) -> list[Piece]:
        if node in self.lazy:
            return [Piece(self.lazy[node](box), box)]
        if node not in self.followed:
            box = tuple(tuple(sorted(indices)) for indices in box)
            return [Piece(cropped(Piece(node, whole(node)), box), box)]
        if (terms := _terms(node)) is not None:
            return [piece for term in terms for piece in self._of_term(term, box)]
        return self._applied(node, box)

    def _of_term(self, term: Term, box: Box) -> list[Piece]:
        source, moves = term
        back = {axis: {own: index for index, own in move.items()} for axis, move in moves.items()}
        return [Piece(piece.node, _moved(piece.box, back)) for piece in self.of(source, _moved(box, moves))]

    def _applied(self, node: Any, box: Box) -> list[Piece]:
        """Runs the node's operation on less of each axis that it passes through."""
        passed, sources = _passed_axes(node) or {}, node.all_input_nodes
        back, full = {own: axis for axis, own in passed.items()}, whole(sources[0])
        found = [self.of(source, _taken(box, back, full)) for source in sources]
        if not any(found):
            return []
        held = hull([piece.box for pieces in found for piece in pieces])
        inputs = _taken(held, {own: own for own in back}, full)
        parts = {
            source: assembled(pieces, inputs, source) for source, pieces in zip(sources, found, strict=True)
        }
        outputs = _taken(held, passed, whole(node))
        shape, target, args = [*map(len, outputs)], node.target, fx.map_arg(node.args, parts.get)
        if op_of(node) in _RESHAPES:
            target, args = aten.reshape.default, (parts[sources[0]], shape)
        result = emit(node, target, *args, shape=shape)
        result.kwargs = node.kwargs
        kept = _taken(outputs, {axis: axis for axis in passed}, box)
        return [Piece(cropped(Piece(result, outputs), kept), kept)]


def _moved(box: Box, moves: dict[int, dict[int, int]]) -> Box:
    return tuple(
        tuple(moves[axis][i] for i in indices if i in moves[axis]) if axis in moves else indices
        for axis, indices in enumerate(box)
    )


def _taken(box: Box, axes: dict[int, int], otherwise: Box) -> Box:
    return tuple(box[axes[axis]] if axis in axes else indices for axis, indices in enumerate(otherwise))


def cropped(piece: Piece, box: Box) -> Any:
    """A node for a box within the piece's."""
    node = piece.node
    for axis, (held, wanted) in enumerate(zip(piece.box, box, strict=True)):
        if held != wanted:
            places = {index: place for place, index in enumerate(held)}
            parts = []
            for _, run in groupby(enumerate(wanted), lambda pair: places[pair[1]] - pair[0]):  # noqa: B023
                indices = [index for _, index in run]
                start, count = places[indices[0]], len(indices)
                shape = resized(shape_of(node), axis, count)
                parts.append(emit(node, aten.slice.Tensor, node, axis, start, start + count, shape=shape))
            node = _joined(parts, axis)
    return node


def assembled(pieces: Sequence[Piece], box: Box, like: Any) -> Any:
    """A node for the sum of the pieces within the box, which is zero where there are none."""
    held = [[set(indices) for indices in piece.box] for piece in pieces]
    for axis, indices in enumerate(box):
        runs = [(has, tuple(run)) for has, run in groupby(indices, lambda i: [i in h[axis] for h in held])]  # noqa: B023
        if not all(all(has) for has, _ in runs):
            parts = [
                assembled(
                    [p for p, there in zip(pieces, has, strict=True) if there], resized(box, axis, run), like
                )
                for has, run in runs
            ]
            return _joined(parts, axis)
    terms = [cropped(piece, box) for piece in pieces] or [zeros(like, [*map(len, box)])]
    return reduce(lambda a, b: emit(a, aten.add.Tensor, a, b), terms)


def _joined(parts: list[Any], axis: int) -> Any:
    shape = resized(shape_of(parts[0]), axis, sum(shape_of(part)[axis] for part in parts))
    return parts[0] if len(parts) == 1 else emit(parts[0], aten.cat.default, parts, axis, shape=shape)


def _terms(node: Any) -> list[Term] | None:
    """The node as a sum of operands that are moved along some axes, if it is one."""
    op, shape = op_of(node), shape_of(node)
    if op is aten.zeros:
        return []
    if not all(
        dtype_of(n) == dtype_of(node) and len(shape_of(n)) == len(shape) for n in node.all_input_nodes
    ):
        return None
    if op in (aten.clone, aten.contiguous, aten.alias):
        return [(node.args[0], {})]
    if op is aten.add and not node.kwargs and shape and all(shape_of(term) == shape for term in node.args):
        return [(term, {}) for term in node.args]
    if op in (aten.cat, aten.concat, aten.concatenate):
        axis = arguments(node, 0)[0] % len(shape)
        starts = accumulate((shape_of(part)[axis] for part in node.args[0]), initial=0)
        return [_shifted(part, {axis: start}) for part, start in zip(node.args[0], starts, strict=False)]
    if op is aten.slice_scatter:
        base, (part, axis, *bounds) = node.args[0], arguments(node, None, 0, None, None, 1)
        axis, place = axis % len(shape), range(shape[axis])[slice(*bounds)]
        rest = {axis: {i: i for i in range(shape[axis]) if i not in place}}
        return [(base, rest), _shifted(part, {axis: place.start})] if place.step == 1 else None
    offsets = _offsets(node)
    if offsets is not None:
        return [_shifted(node.args[0], offsets, op in (aten.roll, aten.fft_fftshift, aten.fft_ifftshift))]
    return None


def _offsets(node: Any) -> dict[int, int] | None:
    """How far a slice, a shift or padding with zeros moves its operand, along each axis that it changes."""
    op = op_of(node)
    shape = shape_of(node.args[0]) if op and node.args else ()
    if op is aten.slice:
        axis, *bounds = arguments(node, 0, None, None, 1)
        place = range(shape[axis])[slice(*bounds)]
        return {axis % len(shape): -place.start} if place.step == 1 else None
    if node.target is aten.narrow.default:
        axis, start, _ = node.args[1:]
        return {axis % len(shape): -(start + shape[axis] if start < 0 else start)}
    if op is aten.pad and arguments(node, (), "constant", None)[1:] in (["constant", None], ["constant", 0]):
        return {len(shape) - 1 - at: before for at, before in enumerate(node.args[1][::2])}
    if op is aten.roll:
        shifts, axes = arguments(node, (), ())
    elif op in (aten.fft_fftshift, aten.fft_ifftshift):
        axes = arguments(node, None)[0] or range(len(shape))
        shifts = [(shape[axis] + (op is aten.fft_ifftshift)) // 2 for axis in axes]
    else:
        return None
    offsets = {axis % len(shape): shift for axis, shift in zip(axes, shifts, strict=False)}
    return offsets if len(offsets) == len(shifts) else None


def _shifted(source: Any, offsets: dict[int, int], wraps: bool = False) -> Term:
    sizes = shape_of(source)
    return source, {
        axis: {(i + offset) % sizes[axis] if wraps else i + offset: i for i in range(sizes[axis])}
        for axis, offset in offsets.items()
    }


def _passed_axes(node: Any) -> dict[int, int] | None:
    """For each axis that the operation treats index by index, that of its operands, if we know."""
    op, shape, sources = op_of(node), shape_of(node), node.all_input_nodes
    if not sources or any(shape_of(source) != shape_of(sources[0]) for source in sources):
        return None
    before = shape_of(sources[0])
    if op in _VIEWS:  # found by trying it on axes of different lengths
        sizes = [max(before) + 2 + axis for axis in range(len(before))] if before else []
        after = node.target(torch.empty((), device="meta").expand(sizes), *node.args[1:]).shape
        return {axis: sizes.index(size) for axis, size in enumerate(after) if size in sizes}
    if op in _RESHAPES:
        places = {(math.prod(before[:axis]), size): axis for axis, size in enumerate(before) if size > 1}
        keys = [(math.prod(shape[:axis]), size) for axis, size in enumerate(shape)]
        return {axis: places[key] for axis, key in enumerate(keys) if key in places}
    if op is aten.stack:
        new = arguments(node, 0)[0] % len(shape)
        return {axis + (axis >= new): axis for axis in range(len(before))}
    if op is aten.div and (node.kwargs or isinstance(node.args[1], fx.Node) or not node.args[1]):
        return None
    if op is aten.sub and not isinstance(node.args[1], fx.Node):
        return None
    return {axis: axis for axis in range(min(len(before), len(shape)))} if op in _KEEP_ZEROS else None
