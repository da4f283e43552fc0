"""Joins 1x1 convolutions, sums and activations with the transforms, and with each other."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import torch
from torch import fx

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
from picp_fast.adapters.rewriting.steps import gelu, linear, mlp, spectral, synthesis
from picp_fast.adapters.unfused import is_pointwise

_ACTIVATIONS = {aten.gelu: "gelu", aten.relu: "relu", aten.silu: "silu", aten.tanh: "tanh"}

Term = tuple[Any, bool]  # of a sum, and whether it is subtracted


def fuse(graph: fx.Graph) -> None:
    rules = {
        **dict.fromkeys([aten.conv1d, aten.conv2d, aten.conv3d], _fuse_convolution),
        **dict.fromkeys([aten.add, aten.sub], _fuse_sum),
        **dict.fromkeys(_ACTIVATIONS, _fuse_activation),
        aten.linear: _fuse_linear,
    }
    for node in list(graph.nodes):
        if dtype_of(node) in (torch.float32, torch.float64) and (rule := rules.get(op_of(node))):
            with graph.inserting_before(node):
                rule(node)
    for node in list(graph.nodes):
        if op_of(node) is aten.reshape and node.users:
            _shorten_reshape(node)
        elif _activation(node) == "gelu":
            node.target = gelu


def _activation(node: Any) -> str | None:
    return None if node is None or node.kwargs else _ACTIVATIONS.get(op_of(node))  # not GELU's approximation


def _origin(node: Any, exclusive: bool = False) -> Any:
    """The node before any reshapes of the grid. If `exclusive`, None unless nothing else uses it or them."""
    while isinstance(node, fx.Node) and not (exclusive and len(node.users) > 1):
        reshapes = op_of(node) in (aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze)
        before = shape_of(node.args[0]) if reshapes else ()
        if len(before) <= 2 or before[:2] != shape_of(node)[:2]:
            return node
        node = node.args[0]
    return None


def _exclusive(node: Any, target: Callable[..., Any], *without: str) -> Any:
    """The call of `target` that only `node` leads on from, if there is one that lacks those options."""
    found = _origin(node, exclusive=True)
    fits = found is not None and found.target is target and not any(name in found.kwargs for name in without)
    return found if fits else None


def _extended(step: Any, **options: Any) -> Any:
    """The same step with more options."""
    return emit(step, step.target, **step.kwargs | options)


def _shorten_reshape(node: Any) -> None:
    """Skips reshapes that another undoes. Autograd cannot add up gradients in place if they are views."""
    source = node.args[0]
    while op_of(source) is aten.reshape and len(source.users) == 1:
        source = source.args[0]
    if source.target in (spectral, synthesis, linear, mlp) and shape_of(source) == shape_of(node):
        replace(node, source)


def _fuse_convolution(node: Any) -> None:
    x, weight, *others = node.args
    bias = others.pop(0) if others else None
    if is_pointwise(shape_of(weight)[2:], *others) and len(shape_of(x)) == len(shape_of(weight)):
        _fuse_pointwise(node, x, weight, bias, channels=1)


def _fuse_linear(node: Any) -> None:
    """On channels last this only pays next to a permutation, which then undoes ours."""
    x, (weight, bias) = node.args[0], arguments(node, None, None)
    source = x
    while _activation(source) or op_of(source) is aten.slice:
        source = source.args[0]
    beside = [source, *node.users]
    permuted = any(
        op_of(n) in (aten.permute, aten.movedim, aten.transpose) or n.target in (linear, mlp) for n in beside
    )
    if permuted and len(shape_of(x)) > 2 and len(shape_of(weight)) == 2:
        _fuse_pointwise(node, x, weight, bias, channels=len(shape_of(x)) - 1)


def _fuse_pointwise(node: Any, x: Any, weight: Any, bias: Any, channels: int) -> None:
    between = _origin(x, exclusive=True)
    first: Any = (hidden := _activation(between)) and _exclusive(between.args[0], linear)
    alike = (
        first and first.kwargs["channels"] == channels and (channels == 1 or shape_of(first) == shape_of(x))
    )
    if alike and first.kwargs["bias"] and bias:
        target, x = mlp, first.kwargs["x"]
        layers = {"w1": first.kwargs["weight"], "b1": first.kwargs["bias"], "w2": weight, "b2": bias}
        layers["hidden"] = hidden
    else:  # any shape of the grid will do
        target, x, layers = linear, _origin(x) if channels == 1 else x, {"weight": weight, "bias": bias}  # type: ignore[assignment]
    shape = resized(shape_of(x), channels, shape_of(weight)[0])
    replace(node, reshaped(emit(node, target, x=x, channels=channels, shape=shape, **layers), shape_of(node)))


def _is_sum(node: Any, like: Any) -> bool:
    adds = op_of(node) in (aten.add, aten.sub) and not node.kwargs and shape_of(node) == shape_of(like)
    return adds and [*map(dtype_of, node.all_input_nodes)] == [dtype_of(like)] * 2


def _terms(node: Any, negative: bool = False) -> Iterator[Term]:
    for term, flips in zip(node.args, (False, op_of(node) is aten.sub), strict=True):
        if _is_sum(term, node) and len(term.users) == 1:
            yield from _terms(term, negative != flips)
        else:
            yield term, negative != flips


def _fuse_sum(node: Any) -> None:
    """Takes a whole sum at once, in whatever order its terms were added."""
    if not _is_sum(node, node) or (len(node.users) == 1 and _is_sum(next(iter(node.users)), node)):
        return
    shape, before = shape_of(node), list(_terms(node))
    terms = _with_skip(before, shape)
    layers = [t for t in terms if shape_of(t[0]) == shape and _exclusive(t[0], mlp, "residual")]
    others = [term for term in terms if term not in layers]
    if not any(shape_of(term) == shape for term, _ in others) and layers:
        others.append(layers.pop(0))
    if terms == before and not layers:
        return
    (total, negative), *others = sorted(others, key=lambda term: (shape_of(term[0]) != shape, term[1]))
    if negative:
        total = emit(total, aten.neg.default, total)
    for term, negative in others:
        total = emit(node, (aten.sub if negative else aten.add).Tensor, total, term)
    for term, negative in layers:
        step = _exclusive(term, mlp)
        signed = {name: step.kwargs[name] for name in ("w2", "b2") if negative}
        signed = {name: emit(value, aten.neg.default, value) for name, value in signed.items()}
        residual, gate = _gated(total, step.kwargs["channels"])
        residual = reshaped(residual, shape_of(step))
        total = reshaped(_extended(step, residual=residual, gate=gate, **signed), shape)
    replace(node, total)


def _with_skip(terms: list[Term], shape: tuple[int, ...]) -> list[Term]:
    """The terms, with a 1x1 convolution and a bias moved into the transform beside them."""
    added = [term for term, negative in terms if not negative]
    fields = [term for term in added if shape_of(term) == shape]
    for one, other in ((one, other) for one in fields for other in fields):
        layer = _exclusive(one, spectral, "weight", "activation") or _exclusive(one, synthesis, "weight")
        if layer and (skip := _exclusive(other, linear)) and _is_beside(skip, layer):
            break
    else:
        return terms
    x = layer.kwargs.get("x") or reshaped(
        skip.kwargs["x"], resized(shape_of(layer), 1, shape_of(skip.kwargs["x"])[1])
    )
    offsets = [term for term in added if term not in fields and _is_per_channel(term, shape)]
    biases = [reshaped(b, shape[1:2]) for b in (layer.kwargs.get("bias"), skip.kwargs["bias"], *offsets) if b]
    bias = reduce(lambda a, b: emit(a, aten.add.Tensor, a, b), biases) if biases else None
    joined = one, other, *offsets
    fused = reshaped(_extended(layer, x=x, weight=skip.kwargs["weight"], bias=bias), shape)
    return [(fused, False), *[(term, negative) for term, negative in terms if negative or term not in joined]]


def _is_beside(skip: Any, layer: Any) -> bool:
    """Whether the layer's kernel can take this 1x1 convolution in."""
    if skip.kwargs["channels"] != 1:
        return False
    if layer.target is synthesis:
        return tuple(layer.kwargs["axes"]) == tuple(range(2, len(shape_of(layer))))
    x = layer.kwargs["x"]
    return _origin(skip.kwargs["x"]) is _origin(x) and shape_of(x)[2:] == shape_of(layer)[2:]


def _is_per_channel(node: Any, shape: tuple[int, ...]) -> bool:
    full = (1, shape[1], *[1] * (len(shape) - 2))
    return shape_of(node) in (full, full[1:])


def _gated(node: Any, channels: int) -> tuple[Any, Any]:
    """A residual, and the factor on each of its channels if it has one."""
    if channels == 1 and (product := _exclusive(node, aten.mul.Tensor)):
        for gate, factor in (product.args, product.args[::-1]):
            fits = shape_of(factor) == shape_of(product) and _is_per_channel(gate, shape_of(product))
            if fits and dtype_of(gate) == dtype_of(factor):
                return factor, gate
    return node, None


def _fuse_activation(node: Any) -> None:
    before = _origin(node.args[0], exclusive=True)
    if _activation(node) and before is not None and "activation" not in before.kwargs:
        needs = {spectral: "x", synthesis: "weight", mlp: "residual"}  # for an activation to follow
        if needs.get(before.target) in before.kwargs:
            replace(node, reshaped(_extended(before, activation=_activation(node)), shape_of(node)))
