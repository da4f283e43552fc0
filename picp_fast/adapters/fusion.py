"""Rewrites a traced graph so that 1x1 convolutions, sums and GELUs join our ops."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from picp_fast import ops
from picp_fast._utils import private
from picp_fast.adapters.errors import Unsupported
from picp_fast.adapters.unfused import is_pointwise
from picp_fast.adapters.wiring import Convention

aten = torch.ops.aten


def spectral(
    convention: Convention, module: nn.Module, x: Tensor,
    weight: Tensor | None = None, bias: Tensor | None = None, gelu: bool = False,
) -> Tensor:  # fmt: skip
    """A spectral layer, with a 1x1 convolution beside it and GELU after both."""
    return convention(module, x, None if weight is None else weight.flatten(1), bias, gelu)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, channels: int) -> Tensor:
    """A 1x1 convolution or a linear layer. `channels` is their axis."""
    return _moved(ops.linear(_moved(x, channels, 1), weight.flatten(1), bias), 1, channels)


def mlp(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, channels: int,
    residual: Tensor | None = None, gate: Tensor | None = None, gelu: bool = False,
) -> Tensor:  # fmt: skip
    """Two such layers around GELU, with a residual beside them and GELU after both."""
    if residual is not None:
        shape = (x.shape[0], w2.shape[0], *x.shape[2:])
        residual = residual if residual.shape == shape else residual.reshape(shape)
        gate = torch.ones_like(b2) if gate is None else gate.flatten()
    y = ops.mlp(_moved(x, channels, 1), w1.flatten(1), b1, w2.flatten(1), b2, residual, gate, gelu=gelu)
    return _moved(y, 1, channels)


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    return x if source == destination else x.movedim(source, destination)


def fuse(graph: fx.Graph) -> str:
    """Rewrites the graph, and says what it then runs on our kernels."""
    for node in graph.nodes:
        _make_replayable(node)
    rules = {
        **dict.fromkeys([aten.conv1d, aten.conv2d, aten.conv3d], _fuse_convolution),
        aten.linear: _fuse_linear,
        aten.add: _fuse_sum,
        aten.gelu: _fuse_gelu,
    }
    for node in list(graph.nodes):
        if node.meta.get("dtype") in (torch.float32, torch.float64) and (rule := rules.get(_op(node))):
            rule(node)
    for node in list(graph.nodes):
        if _op(node) is aten.reshape:
            _shorten_reshape(node)
    output = graph.output_node()
    with graph.inserting_before(output):  # the caller may take views
        output.args = fx.map_arg(
            output.args, lambda n: graph.call_method("contiguous", (n,)) if n.meta["contiguous"] else n
        )

    names = [_describe(node) for node in graph.nodes if node.target in (spectral, linear, mlp)]
    if set(names) <= {"spectral"}:
        raise Unsupported("has nothing to fuse")
    return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in Counter(names).items())


def _describe(node: Any) -> str:
    parts = [node.target.__name__]
    parts += ["skip"] * (node.target is spectral and "weight" in node.kwargs)
    return " + ".join(parts + [part for part in ("residual", "gelu") if part in node.kwargs])


def _op(node: Any) -> Any:
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def _make_replayable(node: Any) -> None:
    """Fused ops lay their results out in their own way, and run later than the ops that they replace."""
    if node.target in (aten.view.default, aten.view_as.default, aten.reshape_as.default):
        node.target, node.args = aten.reshape.default, (node.args[0], _shape(node))
    elif node.target is aten.detach_.default and node.args[0].op != "placeholder":
        node.target = aten.detach.default
    elif _op(node) is not None and private.is_mutating(node.target):
        target = node.args[0]
        counter = target.op == "placeholder" and target.meta.get("dtype") == torch.int64  # of a batch norm
        fresh = target.op == "call_function" and (target.target is spectral or _op(target) is not None)
        fresh = fresh and not getattr(target.target, "is_view", False) and len(target.users) == 1
        fresh = fresh and "constant" not in target.meta  # it may share its memory with an array
        if node.kwargs.get("out") is not None or not (counter or fresh):
            raise Unsupported(f"changes a shared tensor in place ({node.target.__name__})")
        if fresh and node.target is aten.add_.Tensor:
            node.target = aten.add.Tensor


def _shape(node: Any) -> tuple[int, ...]:
    return node.meta.get("shape", ()) if isinstance(node, fx.Node) else ()


def _origin(node: Any, exclusive: bool = False) -> Any:
    """The node before any reshapes of the grid. If `exclusive`, None unless nothing else uses it or them."""
    while isinstance(node, fx.Node) and not (exclusive and len(node.users) > 1):
        reshapes = _op(node) in (aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze)
        if not (reshapes and len(_shape(node.args[0])) > 2 and _shape(node)[:2] == _shape(node.args[0])[:2]):
            return node
        node = node.args[0]
    return None


def _exclusive(node: Any, target: Callable[..., Any], *without: str) -> Any:
    """The call of `target` that only `node` leads on from, if there is one that lacks those options."""
    found = _origin(node, exclusive=True)
    fits = found is not None and found.target is target and not any(name in found.kwargs for name in without)
    return found if fits else None


def _replace(node: Any, target: Callable[..., Any], shape: tuple[int, ...], options: dict[str, Any]) -> None:
    """Puts `target(**options)`, which has that shape, in the place of `node`."""
    graph = node.graph
    with graph.inserting_before(node):
        new = graph.call_function(target, kwargs=options)
        new.meta = node.meta | {"shape": shape}
        if shape != _shape(node):
            new = graph.call_function(aten.reshape.default, (new, _shape(node)))
            new.meta = node.meta
    node.replace_all_uses_with(new)
    _erase(node)


def _erase(node: fx.Node) -> None:
    """Erases a node, and those before it that it alone used."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for source in inputs:
        if source.op == "call_function" and not source.users and source in node.graph.nodes:
            _erase(source)


def _shorten_reshape(node: Any) -> None:
    """Skips reshapes that another undoes. Autograd cannot add up gradients in place if they are views."""
    source = node.args[0]
    while _op(source) is aten.reshape and len(source.users) == 1:
        source = source.args[0]
    if source.target in (spectral, linear, mlp) and _shape(source) == _shape(node):
        node.replace_all_uses_with(source)
        _erase(node)


def _fuse_convolution(node: Any) -> None:
    x, weight, *others = node.args
    bias = others.pop(0) if others else None
    if is_pointwise(_shape(weight)[2:], *others) and len(_shape(x)) == len(_shape(weight)):
        _fuse_pointwise(node, x, weight, bias, channels=1)


def _fuse_linear(node: Any) -> None:
    """On channels last this only pays next to a permutation, which then undoes ours."""
    x, weight = node.args[:2]
    bias = node.args[2] if len(node.args) > 2 else None
    beside = [x.args[0] if _op(x) is aten.gelu else x, *node.users]
    permuted = any(
        _op(n) in (aten.permute, aten.movedim, aten.transpose) or n.target is linear for n in beside
    )
    if permuted and len(_shape(x)) > 2 and len(_shape(weight)) == 2:
        _fuse_pointwise(node, x, weight, bias, channels=-1)


def _fuse_pointwise(node: Any, x: Any, weight: Any, bias: Any, channels: int) -> None:
    activation = _exclusive(x, aten.gelu.default, "approximate")
    first = activation and _exclusive(activation.args[0], linear)
    alike = first and first.kwargs["channels"] == channels and (channels == 1 or _shape(first) == _shape(x))
    if alike and first.kwargs["bias"] and bias:
        layers = {"w1": first.kwargs["weight"], "b1": first.kwargs["bias"], "w2": weight, "b2": bias}
        shape = [*_shape(first)]
        shape[channels] = _shape(weight)[0]
        _replace(node, mlp, tuple(shape), {"x": first.kwargs["x"], "channels": channels, **layers})
    else:
        source = _origin(x) if channels == 1 else x  # any shape of the grid will do
        shape = [*_shape(source)]
        shape[channels] = _shape(weight)[0]
        _replace(
            node, linear, tuple(shape), {"x": source, "weight": weight, "bias": bias, "channels": channels}
        )


def _fuse_sum(node: Any) -> None:
    if node.kwargs or not all(
        _shape(term) == _shape(node) and term.meta["dtype"] == node.meta["dtype"] for term in node.args
    ):
        return None
    for one, other in (node.args, node.args[::-1]):
        layer, skip = _exclusive(one, spectral, "weight", "gelu"), _exclusive(other, linear)
        if layer and skip and skip.kwargs["channels"] == 1:
            x = layer.kwargs["x"]
            if _origin(skip.kwargs["x"]) is _origin(x) and _shape(x)[2:] == _shape(layer)[2:]:
                joined = {"weight": skip.kwargs["weight"], "bias": skip.kwargs["bias"]}
                return _replace(node, spectral, _shape(layer), layer.kwargs | joined)
    for one, other in (node.args, node.args[::-1]):
        if (
            (layers := _exclusive(one, mlp, "residual"))
            and layers.kwargs["channels"] == 1
            and other is not one
        ):
            return _replace(node, mlp, _shape(layers), layers.kwargs | _gated(other))
    return None


def _gated(node: Any) -> dict[str, Any]:
    if product := _exclusive(node, aten.mul.Tensor):
        for gate, factor in (product.args, product.args[::-1]):
            per_channel = (1, _shape(product)[1], *[1] * (len(_shape(product)) - 2))
            fits = _shape(factor) == _shape(product) and _shape(gate) in (per_channel, per_channel[1:])
            if fits and gate.meta["dtype"] == factor.meta["dtype"]:
                return {"residual": factor, "gate": gate}
    return {"residual": node}


def _fuse_gelu(node: Any) -> None:
    before = _exclusive(node.args[0], spectral, "gelu") or _exclusive(node.args[0], mlp, "gelu")
    if before and not node.kwargs and (before.target is spectral or "residual" in before.kwargs):
        _replace(node, before.target, _shape(before), before.kwargs | {"gelu": True})
