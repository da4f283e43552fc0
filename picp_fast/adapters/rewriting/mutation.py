"""Turns changes in place into operations that return new tensors, so that later passes may reorder freely.

`out[:, :m] = y` becomes `slice_scatter(out, y, ...)`, and all that uses `out` afterwards uses that instead.
"""

import operator
from typing import Any

import torch
from torch import fx

from picp_fast._utils import private
from picp_fast.adapters.errors import Unsupported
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
    zeros,
)

_WRITABLE_VIEWS = aten.slice, aten.select, aten.alias


def remove(graph: fx.Graph) -> None:
    """It also frees the graph from its tensors' strides, since fused steps lay results out their own way."""
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if node.target in (aten.view.default, aten.view_as.default, aten.reshape_as.default):
                node.target, node.args = aten.reshape.default, (node.args[0], shape_of(node))
            elif op_of(node) in (aten.new_zeros, aten.zeros_like):
                replace(node, zeros(node))
            elif node.target is aten.detach_.default and node.args[0].op != "placeholder":
                node.target = aten.detach.default
            elif op_of(node) is not None and private.is_mutating(node.target) and not _counts(node):
                _remove(node)
            elif "dropout" in str(op_of(node)) and node.args[0].meta.get("contiguous"):
                node.update_arg(
                    0, emit(node, aten.contiguous.default, node.args[0])
                )  # it draws in that order


def _counts(node: Any) -> bool:
    """Whether it counts the batches of a batch norm."""
    return dtype_of(node.args[0]) == torch.int64 and node.args[0].op == "placeholder"


def _remove(write: Any) -> None:
    base, views = write.args[0], []
    while op_of(base) in _WRITABLE_VIEWS:
        views.append(base)
        base = base.args[0]
    # A constant may share its memory with an array.
    own = dtype_of(base) and base.op == "call_function" and not (_is_view(base) or "constant" in base.meta)
    reshapes = torch.Tag.inplace_view in write.target.tags and (views or len(base.users) > 1)
    if reshapes or not (own and op_of(write).__name__.endswith("_")):
        raise _shared(write)
    value = _written(write, base)
    for view in views:
        value = _scattered(view, value)
    write.replace_all_uses_with(write.args[0])
    _update(base, value, write)
    write.graph.erase_node(write)


def _shared(write: Any) -> Unsupported:
    return Unsupported(f"changes a shared tensor in place ({write.target.__name__})")


def _written(write: Any, base: Any) -> Any:
    """What the operation leaves in its target: a new tensor, if that is all of `base`."""
    target, *others = write.args
    fills = op_of(write) in (aten.copy_, aten.fill_)
    if op_of(write) is aten.zero_ or (fills and _is_zero(others[0])):
        return zeros(write)
    if fills and dtype_of(others[0]) == dtype_of(write) and others[0].meta["device"] == write.meta["device"]:
        value, shape = others[0], shape_of(write)
        value = value if shape_of(value) == shape else emit(write, aten.expand.default, value, shape)
        return value if shape != shape_of(base) else emit(write, aten.clone.default, value)
    name, _, overload = write.target.__name__.partition(".")
    pure = getattr(getattr(aten, name[:-1], None), overload, None)
    widens = any(
        torch.promote_types(dtype_of(n), dtype_of(write)) != dtype_of(write) for n in write.all_input_nodes
    )
    if not (pure and torch.Tag.pointwise in pure.tags and dtype_of(write).itemsize >= 4 and not widens):
        pure, target = write.target, emit(target, aten.clone.default, target)
    value = emit(write, pure, target, *others)
    value.kwargs = write.kwargs
    return value


def _is_zero(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return bool(value == 0)
    return "constant" in value.meta and not value.meta["constant"].any()


def _scattered(view: Any, value: Any) -> Any:
    """The tensor that `view` shows a part of, with `value` in that part."""
    whole = view.args[0]
    if op_of(view) is aten.select:
        axis, index = view.args[1] % len(shape_of(whole)), view.args[2] % shape_of(whole)[view.args[1]]
        value, place = reshaped(value, resized(shape_of(whole), axis, 1)), [axis, index, index + 1]
    elif shape_of(view) == shape_of(whole):
        return value
    else:
        place = arguments(view, 0, None, None, 1)
    return emit(whole, aten.slice_scatter.default, whole, value, *place)


def _update(old: Any, new: Any, write: Any) -> None:
    """Shows `new` to all that uses `old` after the write, itself or through a view."""
    for user in list(old.users):
        if user > write:
            user.replace_input_with(old, new)
        elif _is_view(user) and _is_used_after(user, write):
            if op_of(user) not in (*_WRITABLE_VIEWS, aten.permute, aten.transpose, aten.real, aten.imag):
                raise _shared(write)  # whether a reshape is a view depends on strides
            _update(user, emit(user, user.target, new, *user.args[1:]), write)


def _is_used_after(node: Any, write: Any) -> bool:
    return any(user > write or (_is_view(user) and _is_used_after(user, write)) for user in node.users)


def _is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False) or node.meta.get("shares_memory"))
