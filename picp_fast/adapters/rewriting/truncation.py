"""Replaces FFTs by the truncated transforms, and einsums over the modes by our product.

A forward FFT computes only the box of modes that is read from it. An inverse one takes only the box outside
which its input is zero. Whatever lies between them stays, and runs on those boxes.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from picp_fast.adapters.rewriting import steps
from picp_fast.adapters.rewriting.nodes import (
    arguments,
    aten,
    dtype_of,
    emit,
    op_of,
    replace,
    reshaped,
    resized,
    shape_of,
)
from picp_fast.adapters.rewriting.pieces import (
    Box,
    Piece,
    Pieces,
    assembled,
    cropped,
    hull,
    only_moves,
    whole,
)
from picp_fast.ops.spectral.transforms import POWERS, basis_of

_DEFAULT_AXES = {"": -1, "2": (-2, -1), "n": None}
# For each FFT: whether it is an inverse one, whether its field is real, and its default axes.
_FFTS = {
    getattr(aten, f"fft_{'i' * inverse}{'r' * real}fft{suffix}"): (inverse, real, axes)
    for inverse in (False, True)
    for real in (False, True)
    for suffix, axes in _DEFAULT_AXES.items()
}
_MOST_MODES = 63  # per corner, for which every backend has kernels
_LARGEST_SHARE = 1 / 8  # of a spectrum, for more modes than that to pay
_SHORT_AXIS = 32  # points, up to which the transforms are a small part of a block's work either way
_FEWEST_MIXED = 4  # modes, along which the product's kernel is vectorised


class _FFT(NamedTuple):
    inverse: bool
    real: bool
    double: bool
    axes: tuple[int, ...]
    grid: tuple[int, ...]
    power: float  # of the number of points, by which the forward transform divides

    def modes(self, box: Box) -> list[int]:
        """The bins in a box, as `basis_of` takes them."""
        aliases = [
            k if k <= size // 2 else k - size
            for axis, size in zip(self.axes, self.grid, strict=True)
            for k in box[axis]
        ]
        return [*(len(box[axis]) for axis in self.axes), *aliases]

    def pays(self, box: Box) -> bool:
        """Whether computing these modes is faster than the whole FFT."""
        share = math.prod(len(box[axis]) for axis in self.axes) * (1 + self.real) / math.prod(self.grid)
        if not basis_of(self.grid, self.modes(box), False).suits_tables(_MOST_MODES):
            return share <= _LARGEST_SHARE
        # A complex field takes two transforms, and float64 has no kernels.
        slowdown = (1 if self.real else 2) * (4 if self.double else 1)
        return min(share, 1) * slowdown <= 1 or max(self.grid) <= _SHORT_AXIS


def is_fft(node: fx.Node) -> bool:
    return op_of(node) in _FFTS


def _read_fft(node: Any) -> _FFT | None:
    if not is_fft(node) or dtype_of(node.args[0]).to_real() not in (torch.float32, torch.float64):
        return None
    inverse, real, default = _FFTS[op_of(node)]
    sizes, axes, norm = arguments(node, None, default, None)
    shape, before = shape_of(node), shape_of(node.args[0])
    if isinstance(axes, int):
        sizes, axes = None if sizes is None else [sizes], [axes]
    axes = [axis % len(shape) for axis in (range(-len(sizes or shape), 0) if axes is None else axes)]
    grid = [(shape if inverse else before)[axis] for axis in axes]
    pads = not inverse and sizes is not None and list(sizes) != grid
    if pads or not axes or 0 in before or (inverse and not dtype_of(node.args[0]).is_complex):
        return None
    return _FFT(
        inverse,
        real,
        dtype_of(node).to_real() == torch.float64,
        tuple(axes),
        tuple(grid),
        POWERS[norm or "backward"],
    )


def truncate(graph: fx.Graph) -> None:
    """Goes through the graph once. Each node that does more than move values gets its inputs from pieces."""
    for node in graph.find_nodes(op="call_function", target=aten.select.int):
        with graph.inserting_before(node):  # as a slice, it needs no more than its own index
            source, axis, index = node.args
            box = resized(whole(source), axis % len(shape_of(source)), (index % shape_of(source)[axis],))
            replace(node, reshaped(cropped(Piece(source, whole(source)), box), shape_of(node)))
    pieces, requests = Pieces(), dict[fx.Node, list[Piece]]()
    rebuilt = set[fx.Node]()  # what comes from an FFT or an assignment: elsewhere, pieces save nothing
    for node in list(graph.nodes):
        sources, fft = node.all_input_nodes, _read_fft(node)
        sparse = op_of(node) in (aten.zeros, aten.pad, aten.slice_scatter)
        if (sparse or any(s in pieces.followed or s in pieces.lazy for s in sources)) and only_moves(node):
            pieces.followed.add(node)
            if op_of(node) is aten.slice_scatter or rebuilt.intersection(sources):
                rebuilt.add(node)
            continue
        with graph.inserting_before(node):
            if fft and fft.inverse and (field := _synthesized(fft, node, pieces)):
                node.replace_all_uses_with(field)
                continue
            for source in [source for source in sources if source in rebuilt]:
                box = whole(source)
                node.replace_input_with(source, assembled(pieces.of(source, box), box, source))
        if fft and not fft.inverse:
            pieces.lazy[node] = partial(_request, node, requests.setdefault(node, []))
            rebuilt.add(node)
    for node, requested in requests.items():
        _analyze(node, requested)
    _connect(graph)


def _connect(graph: fx.Graph) -> None:
    """Hands spectra from step to step as real parts. The factors of a norm go along, and mostly cancel."""
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if op_of(node) is aten.view_as_complex and node.args[0].op != "placeholder":
                replace(node, _as_complex(node.args[0]))  # which takes any strides
            elif op_of(node) is aten.view_as_real:
                node.target = steps.as_real  # which takes a conjugate too
            elif op_of(node) is aten.einsum:
                _mix(node)
            elif node.target is steps.synthesis:
                parts, scale = _as_real(node.kwargs["spectrum"])
                if not math.isclose(scale := scale * node.meta["scale"], 1, rel_tol=1e-15):
                    parts = emit(parts, aten.mul.Tensor, parts, scale)
                node.update_kwarg("spectrum", parts)


def _request(fft: Any, requests: list[Piece], box: Box) -> Any:
    """A node that stands for a box of an FFT's result, until all such boxes are known."""
    requests.append(Piece(emit(fft, aten.alias.default, fft, shape=[*map(len, box)]), box))
    return requests[-1].node


def _analyze(node: Any, requests: list[Piece]) -> None:
    fft, spectrum = _read_fft(node), Piece(node, whole(node))
    if fft and requests and fft.pays(box := hull([request.box for request in requests])):
        box = tuple(box[axis] if axis in fft.axes else indices for axis, indices in enumerate(spectrum.box))
        with node.graph.inserting_before(node):
            spectrum = Piece(_analysis(fft, node.args[0], box), box)
    for request in requests:
        with node.graph.inserting_before(request.node):
            request.node.replace_all_uses_with(cropped(spectrum, request.box))


def _analysis(fft: _FFT, x: Any, box: Box) -> Any:
    if dtype_of(x).is_complex:
        parts = [emit(x, part.default, x, dtype=dtype_of(x).to_real()) for part in (aten.real, aten.imag)]
        real, imaginary = (_analysis(fft, part, box) for part in parts)
        return emit(real, aten.add.Tensor, real, imaginary, alpha=1j)
    plan: dict[str, Any] = {"axes": fft.axes, "grid": fft.grid, "modes": fft.modes(box)}
    spectrum = emit(x, steps.analysis, x=x, shape=[*map(len, box), 2], **plan)
    return _as_complex(spectrum, math.prod(fft.grid) ** -fft.power)


def _synthesized(fft: _FFT, node: Any, pieces: Pieces) -> Any:
    """The inverse FFT's result from the modes that are not zero, or None if that does not pay."""
    source, box = node.args[0], whole(node.args[0])
    for axis, size in zip(fft.axes, fft.grid, strict=True):  # it cuts off what its grid cannot hold
        box = resized(box, axis, box[axis][: size // 2 + 1 if fft.real and axis == fft.axes[-1] else size])
    found = pieces.of(source, box)
    held = hull([piece.box for piece in found])
    if not (found and fft.pays(held)):
        return None
    box = tuple(held[axis] if axis in fft.axes else indices for axis, indices in enumerate(box))
    spectrum = assembled(found, box, source)
    plan: dict[str, Any] = {
        "axes": fft.axes,
        "grid": fft.grid,
        "modes": fft.modes(box),
        "normalized": fft.real,
    }

    def real_part(spectrum: Any) -> Any:
        field = emit(node, steps.synthesis, spectrum=spectrum, dtype=dtype_of(node).to_real(), **plan)
        field.meta["scale"] = math.prod(fft.grid) ** (fft.power - (not fft.real))
        return field

    if fft.real:
        return real_part(spectrum)
    rotated = emit(spectrum, aten.mul.Tensor, spectrum, -1j)
    return emit(node, aten.complex.default, real_part(spectrum), real_part(rotated))


def _as_complex(parts: Any, scale: float = 1) -> Any:
    shape, dtype = shape_of(parts)[:-1], dtype_of(parts).to_complex()
    return emit(parts, steps.as_complex, parts, scale, shape=shape, dtype=dtype)


def _as_real(node: Any) -> tuple[Any, float]:
    """Parts, and a factor on them. Between our own steps neither a copy nor a product is needed."""
    if node.target is steps.as_complex:
        return node.args[0], node.args[1]
    return emit(node, steps.as_real, node, shape=[*shape_of(node), 2], dtype=dtype_of(node).to_real()), 1


def _mix(node: Any) -> None:
    """Replaces a complex einsum that is a matrix product for each index of the axes that all sides share."""
    equation, operands = node.args[:2]
    if len(operands) != 2 or "->" not in equation or {*map(dtype_of, operands)} != {torch.complex64}:
        return
    texts = equation.replace(" ", "").replace("->", ",").split(",")
    a, b, result = map(_labels, texts, map(shape_of, [*operands, node]))
    sizes = {*zip(a, shape_of(operands[0]), strict=True), *zip(b, shape_of(operands[1]), strict=True)}
    modes = [label for label in result if label in a and label in b]
    depth = [label for label in a if label not in result]
    plain = len(sizes) == len({*a, *b}) and len(a) == len({*a}) and len(b) == len({*b})  # no broadcast
    if not (plain and depth and {*depth} == {*b} - {*result}):
        return
    if math.prod(size for label, size in sizes if label in modes) < _FEWEST_MIXED:
        return
    if a[0] in depth:  # a weight, which is then read as it is stored
        a, b, operands = b, a, operands[::-1]
    rows, columns = ([label for label in result if label in own and label not in modes] for own in (a, b))
    if len(depth) == len(columns) == 1 and rows:
        (left, left_scale), (right, right_scale) = map(_as_real, operands)
        orders = _order(a, rows + depth + modes), _order(b, depth + columns + modes)
        back, shape = _order(rows + columns + modes, result), [*shape_of(node), 2]
        product = emit(left, steps.mix, left, right, *orders, back, shape=shape)
        replace(node, _as_complex(product, left_scale * right_scale))


def _labels(text: str, shape: Sequence[int]) -> list[str]:
    """An einsum's name for each axis. Those of an ellipsis are numbered from its end."""
    before, _, after = text.partition("...")
    return [*before, *map(str, range(len(before) + len(after) - len(shape), 0)), *after]


def _order(labels: list[str], wanted: list[str]) -> list[int]:
    return [*map(labels.index, wanted), len(labels)]
