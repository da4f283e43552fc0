"""Records the ATen operations that a call runs, as a graph that can run in its place.

The call really runs, just below autograd, where operations are still whole: `linear`, not `addmm` between
reshapes. Whatever such a graph could not repeat is refused.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from picp_fast.adapters.state import NotUnderstood

aten = torch.ops.aten

# What Python may ask a tensor: the answers are the same in every call that shares a graph.
_FORM = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "__len__", "dtype", "device", "layout"),
    *("is_cuda", "is_cpu", "is_sparse", "is_nested", "is_complex", "is_floating_point", "get_device"),
    *("__setitem__", "__hash__", "__iter__"),
}


def _context() -> tuple[object, ...]:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return torch.is_grad_enabled(), torch._C._is_any_autocast_enabled(), hooks


class Tracer:
    """`graph` takes the `inputs` given here, and then `constants`: whatever else the call used."""

    def __init__(self, inputs: Sequence[object]) -> None:
        self.graph = fx.Graph()
        self.constants: list[object] = []
        self._nodes: dict[int, tuple[object, fx.Node]] = {}  # holds each value, or its id could be reused
        self._paused = False
        self._context = _context()
        self._keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        self._refusal: str | None = None
        self._last_input = self.graph._root
        for value in inputs:
            self._add_input(value)

    def run(self, function: Callable[[], Any]) -> None:
        with torch._C._AutoDispatchBelowAutograd(), _Calls(self), _Operations(self):
            result = function()
        if self._refusal:  # not raised on the spot, where the module's own code could catch it
            raise NotUnderstood(self._refusal)
        results = result if type(result) in (tuple, list) else [result]
        if not all(isinstance(item, Tensor) for item in results):
            raise NotUnderstood("returns something other than tensors")
        self.graph.output(tree_map_only(Tensor, self.node, result))
        self._nodes.clear()

    def node(self, value: object) -> fx.Node:
        if id(value) not in self._nodes:
            self.constants.append(value)
            self._add_input(value)
        return self._nodes[id(value)][1]

    def record(self, target: Callable[..., Any], arguments: Sequence[Any], options: Any, result: Any) -> None:
        arguments, options = tree_map_only(Tensor, self.node, (tuple(arguments), options))
        node = self.graph.call_function(target, tuple(arguments), options)
        if isinstance(result, (tuple, list)):
            for index, item in enumerate(result):
                self._bind(item, self.graph.call_function(operator.getitem, (node, index)))
        else:
            self._bind(result, node)

    def is_blank(self, value: Tensor) -> bool:
        """Whether it was made from no other tensor."""
        if id(value) not in self._nodes:
            return not value.requires_grad
        node = self.node(value)
        return node.op == "call_function" and not node.all_input_nodes

    def check_context(self) -> None:
        if _context() != self._context:
            self.refuse("switches gradients, autocast or checkpointing on or off")

    def refuse(self, reason: str) -> None:
        self._refusal = self._refusal or reason

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """As if there were no trace: nothing is recorded, and autograd works."""
        with _disable_current_modes(), _pop_mode_temporarily(), torch._C._ForceDispatchKeyGuard(*self._keys):
            yield

    def _add_input(self, value: object) -> None:
        with self.graph.inserting_after(self._last_input):
            self._last_input = self.graph.placeholder(f"input_{len(self._nodes)}")
        self._bind(value, self._last_input)

    def _bind(self, value: object, node: fx.Node) -> None:
        self._nodes[id(value)] = value, node
        if isinstance(value, Tensor):
            with self.paused():
                node.meta.update(
                    shape=tuple(value.shape), dtype=value.dtype, contiguous=value.is_contiguous()
                )


class _Operations(TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first trace would spend seconds importing it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        with tracer.paused():
            result = op(*args, **kwargs)
        unchanged = bool(args) and result is args[0] and not op._schema.is_mutable  # such as dropout in eval
        if tracer._paused or unchanged:
            return result
        if op in (aten.detach.default, aten.detach_.default) and tracer.is_blank(args[0]):
            tracer._bind(result, tracer.node(args[0]))  # torch's own doing, after `zeros` or `tensor`
        else:
            if not all(isinstance(leaf, Tensor) or leaf is None for leaf in tree_leaves(result)):
                tracer.refuse(f"reads a tensor's values in Python ({op.__name__})")
            tracer.record(op, args, kwargs, result)
        return result


class _Calls(TorchFunctionMode):
    """Watches the ways out of a tensor that no operation shows, such as `.numpy()`, `.data` and hooks."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, result = self._tracer, function(*args, **(kwargs or {}))
        if tracer._paused or not any(id(leaf) in tracer._nodes for leaf in tree_leaves((args, kwargs))):
            return result
        tracer.check_context()
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        traced = all(id(leaf) in tracer._nodes and leaf is not None for leaf in tree_leaves(result))
        constant = name in _FORM or (name == "grad_fn" and isinstance(args[0], nn.Parameter))
        if not constant and (name == "requires_grad_" or not traced):
            tracer.refuse(f"uses a tensor in a way that no operation shows ({name})")
        return result
