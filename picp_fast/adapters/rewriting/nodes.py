"""Reading and writing the nodes of a traced graph. Each tensor's node has its shape, dtype and device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from picp_fast._utils import private

aten = torch.ops.aten


def op_of(node: Any) -> Any:
    """The ATen operation that a node calls, whichever overload, or None."""
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def shape_of(node: Any) -> tuple[int, ...]:
    return node.meta.get("shape", ()) if isinstance(node, fx.Node) else ()


def dtype_of(node: Any) -> Any:
    return node.meta.get("dtype") if isinstance(node, fx.Node) else None


def arguments(node: Any, *defaults: Any) -> list[Any]:
    """The arguments after the first. A trace omits the last ones if they have their defaults."""
    given = node.args[1 : 1 + len(defaults)]
    return [*given, *defaults[len(given) :]]


def emit(
    like: Any, target: Callable[..., Any], /, *args: Any,
    shape: Sequence[int] | None = None, dtype: torch.dtype | None = None, **options: Any,
) -> Any:  # fmt: skip
    """Adds a call to the graph. Its result is `like` another node's, but for the `shape` or `dtype` given."""
    node = like.graph.call_function(target, args, options)
    shape = shape_of(like) if shape is None else tuple(shape)
    node.meta = {"shape": shape, "dtype": dtype or dtype_of(like), "device": like.meta["device"]}
    return node


def zeros(like: Any, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Any:
    node = emit(like, aten.zeros.default, shape=shape, dtype=dtype)
    node.args, node.kwargs = (shape_of(node),), {"dtype": dtype_of(node), "device": node.meta["device"]}
    return node


def reshaped(node: Any, shape: Sequence[int]) -> Any:
    return (
        node if shape_of(node) == tuple(shape) else emit(node, aten.reshape.default, node, shape, shape=shape)
    )


def resized(shape: Sequence[Any], axis: int, entry: Any) -> tuple[Any, ...]:
    """The same entries, with another one for this axis."""
    return (*shape[:axis], entry, *shape[axis + 1 :])


def replace(node: fx.Node, new: fx.Node) -> None:
    """Puts `new` in the place of `node`, and erases what only that used."""
    node.replace_all_uses_with(new)
    _erase([node])


def prune(graph: fx.Graph) -> None:
    """Erases all that neither leads to a result nor has an effect."""
    _erase(list(graph.nodes))


def _erase(nodes: list[fx.Node]) -> None:
    erased = set()
    while nodes:
        node = nodes.pop()
        if node.op == "call_function" and not (node.users or node in erased or _has_effect(node)):
            nodes += node.all_input_nodes
            erased.add(node)
            node.graph.erase_node(node)


def _has_effect(node: Any) -> bool:
    """Norms update their running statistics, although their schemas do not say so."""
    if op_of(node) is None:
        return "effect" in node.meta
    random = torch.Tag.nondeterministic_seeded in node.target.tags
    return random or private.is_mutating(node.target) or "norm" in node.target.__name__
