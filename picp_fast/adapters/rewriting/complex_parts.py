"""Computes complex fields as two real ones, on which our kernels run.

A model for complex data takes each field apart for its layers, and puts it together again with sums and
factors of i. Here each such result becomes `complex(real, imaginary)`, and a part of that is an operand, so
the field is only put together where something else needs it.
"""

import operator
from functools import cache
from typing import Any

import numpy as np
from torch import fx

from picp_fast.adapters.rewriting import steps
from picp_fast.adapters.rewriting.nodes import aten, dtype_of, emit, op_of, shape_of, zeros


def separate(graph: fx.Graph) -> None:
    @cache
    def parts(node: Any) -> tuple[Any, ...]:
        if _is_joined(node):
            return tuple(node.args)
        if not dtype_of(node).is_complex:
            return node, zeros(node)
        both = emit(node, steps.parts, node, dtype=dtype_of(node).to_real())
        return tuple(emit(both, operator.getitem, both, index) for index in (0, 1))

    for node in list(graph.nodes):
        op, sources, dtype = op_of(node), node.all_input_nodes, dtype_of(node)
        if not (sources and dtype and all(_alike(source, node) for source in sources)) or node.kwargs:
            continue
        with graph.inserting_before(node):
            if op in (aten.real, aten.imag):
                node.replace_all_uses_with(parts(sources[0])[op is aten.imag])
                continue
            if not dtype.is_complex:
                continue
            if op is aten.to and not dtype_of(sources[0]).is_complex:
                real, imaginary = parts(sources[0])
            elif (
                op is aten.mul
                and node.args[1] == 1j
                and (_is_joined(sources[0]) or not _is_complex(sources[0]))
            ):
                real, imaginary = _sum(aten.sub, None, parts(sources[0])[1]), parts(sources[0])[0]
            elif op in (aten.add, aten.sub) and len(sources) == 2 and any(map(_is_joined, sources)):
                real, imaginary = (_sum(op, *pair) for pair in zip(*map(parts, node.args), strict=True))
            else:
                continue
            node.replace_all_uses_with(emit(node, aten.complex.default, real, imaginary))


def _is_complex(node: Any) -> bool:
    return bool(dtype_of(node).is_complex)


def _alike(source: Any, node: Any) -> bool:
    """Whether both have one precision and one device."""
    dtype = dtype_of(source)
    return (
        bool(dtype)
        and dtype.to_real() == dtype_of(node).to_real()
        and source.meta["device"] == node.meta["device"]
    )


def _is_joined(node: Any) -> bool:
    return op_of(node) is aten.complex and all(shape_of(part) == shape_of(node) for part in node.args)


def _sum(op: Any, a: Any, b: Any) -> Any:
    """a + b or a - b, without a pass over zeros."""
    if a is None:
        return b if op_of(b) is aten.zeros else emit(b, aten.neg.default, b)
    shape = np.broadcast_shapes(shape_of(a), shape_of(b))
    if op_of(b) is aten.zeros and shape_of(a) == shape:
        return a
    if op_of(a) is aten.zeros and shape_of(b) == shape:
        return b if op is aten.add else _sum(op, None, b)
    return emit(a, op.Tensor, a, b, shape=shape)
