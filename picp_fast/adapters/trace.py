"""Records the ATen operations that a call runs, as a graph that can run in its place.

The call really runs, just below autograd, where operations are still whole: `linear`, not `addmm` between
reshapes. The module's own tensors are safe, since each operation gets stand-ins for them. Whatever a graph
could not repeat is refused.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from picp_fast._utils import private
from picp_fast.adapters.calls import PLAIN
from picp_fast.adapters.errors import Unsupported
from picp_fast.adapters.state import unwatched

aten = torch.ops.aten

# What Python may ask a tensor: the answers are the same in every call that shares a graph.
_FORM = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "__len__", "dtype", "device", "layout"),
    *("is_cuda", "is_cpu", "is_sparse", "is_nested", "is_complex", "is_floating_point", "get_device"),
    *("__setitem__", "__hash__", "__iter__"),
}
# These would act on a tensor itself, and not on its stand-in.
_SIDE_EFFECTS = "__set__", "register_", "requires_grad_", "retain_grad", "backward", "share_memory_"


def leaves(values: Any) -> list[Any]:
    """All that nested tuples, lists, dicts and slices hold."""
    found: list[Any] = []
    fx.node.map_aggregate(values, found.append)
    return found


def function_name(function: Any) -> str:
    """The name of a torch function, or of the attribute that it gets."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


def _map_tensors(function: Callable[[Tensor], Any], values: Any) -> Any:
    return fx.node.map_aggregate(
        values, lambda value: function(value) if isinstance(value, Tensor) else value
    )


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in leaves(values) if isinstance(value, Tensor)]


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    strided = a.layout == b.layout == torch.strided
    return a is b or (strided and a.untyped_storage() is b.untyped_storage())


def _shape_depends_on_values(op: Any, args: Any) -> bool:
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return op is aten.where.default or torch.Tag.dynamic_output_shape in op.tags


def _autograd_settings() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), private.any_autocast_enabled(), private.saved_tensors_hooks_active()


class Tracer:
    """Builds `graph`, which takes the `inputs` and then `held`: whatever else the call used.

    `stand_ins` gives, by id, what operations get in the place of a held tensor. The default is a copy.
    """

    def __init__(self, inputs: Sequence[Tensor], stand_ins: dict[int, Tensor] | None = None) -> None:
        self.graph = fx.Graph()
        self.held: list[object] = []
        self.is_paused = False
        self._device = inputs[0].device
        self._stand_ins = dict(stand_ins or {})
        self._inputs = inputs
        self._nodes: dict[int, tuple[object, fx.Node]] = {}  # by id, which must not be reused meanwhile
        self._settings = _autograd_settings()
        self._refusal: str | None = None
        self._is_random = False
        self._constants = 0
        self._function = ""  # the name of the torch function that is running
        self._cleanup = ExitStack()
        self._last_input: fx.Node | None = None
        for value in inputs:
            self._add_input(value)

    def run(self, function: Callable[[], Any]) -> list[Tensor]:
        """Records the call, and gives its results."""
        with self._cleanup, private.below_autograd(), _Calls(self), _Operations(self):
            result = function()
        if self._refusal:  # the module's own code has caught it
            raise Unsupported(self._refusal)
        self.graph.output(self._output(result))
        self._nodes.clear()
        return _tensors(result)

    def rerun(self, function: Callable[[], Any]) -> list[Tensor]:
        """The results of another function, on the same stand-ins and the same random numbers."""
        with torch.no_grad(), self._same_random_numbers(), self.paused(), _Operations(self):
            return _tensors(function())

    def sharing(self, results: list[Tensor]) -> list[int]:
        """For each result, the first among the inputs, stand-ins and results whose memory it shares."""
        tensors = [*self._inputs, *self._stand_ins.values(), *results]
        return [next(at for at, other in enumerate(tensors) if _shares_memory(t, other)) for t in results]

    def node(self, value: object) -> fx.Node:
        if id(value) not in self._nodes:
            self.held.append(value)
            self._add_input(value)
        return self._nodes[id(value)][1]

    def record(
        self, target: Callable[..., Any], arguments: Sequence[Any], options: Any, result: Any
    ) -> fx.Node:
        node = self.graph.call_function(target, *_map_tensors(self.node, (tuple(arguments), options)))
        if isinstance(result, (tuple, list)):
            for index, item in enumerate(result):
                self._bind(item, self.graph.call_function(operator.getitem, (node, index)))
        else:
            self._bind(result, node)
        return node

    def check_settings(self) -> None:
        if _autograd_settings() != self._settings:
            self.refuse(
                "switches gradients, autocast or checkpointing on or off, or has its own backward pass"
            )

    def refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or reason
        raise Unsupported(reason)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def on_call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Watches the ways out of a tensor that no operation shows, such as `.numpy()` and hooks."""
        given = () if self.is_paused else {id(t) for t in leaves((args, kwargs)) if isinstance(t, Tensor)}
        self._function = self._function if self.is_paused else function_name(function)
        if not given:
            return function(*args, **kwargs)
        self.check_settings()
        name, constants = function_name(function), self._constants
        if name.startswith(_SIDE_EFFECTS):
            self.refuse(f"uses a tensor in a way that no operation shows ({name})")
        result = function(*args, **kwargs)
        # `torch.tensor([a, b])` reads tensors without an operation.
        listed = leaves([value for value in (*args, *kwargs.values()) if isinstance(value, (list, tuple))])
        if (
            self._constants > constants
            and name != "__setitem__"
            and any(isinstance(t, Tensor) for t in listed)
        ):
            self.refuse(f"reads a tensor's values in Python ({name})")
        traced = all(
            isinstance(t, Tensor) and (id(t) in self._nodes or id(t) in given) for t in leaves(result)
        )
        if not (traced or name in _FORM or (name == "grad_fn" and isinstance(args[0], nn.Parameter))):
            self.refuse(f"uses a tensor in a way that no operation shows ({name})")
        return result

    def on_operation(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.namespace == "prim":  # how a fake tensor is asked for its device
            return op(*args, **kwargs)
        recording = not self.is_paused
        with self.paused():
            if recording:
                self._prepare(op, args, kwargs)
            actual, options = _map_tensors(lambda t: self._stand_ins.get(id(t), t), (args, kwargs))
            result = op(*actual, **options)
            if recording and op is aten.lift_fresh.default:  # a constant, from `torch.tensor` or NumPy
                self._constants += 1
                self.record(aten.clone.default, args, kwargs, result).meta["constant"] = actual[0]
                return result
            if unchanged := bool(args) and result is actual[0]:  # as after dropout in eval mode
                result = args[0]
            if not recording or (unchanged and not private.is_mutating(op)):
                return result
            if not all(isinstance(leaf, Tensor) or leaf is None for leaf in leaves(result)):
                self.refuse(f"reads a tensor's values in Python ({op.__name__})")
            if op in (aten.detach.default, aten.detach_.default) and self._is_blank(args[0]):
                self._bind(result, self.node(args[0]))  # torch's own doing, after `zeros` or `tensor`
            else:
                pairs = itertools.product(_tensors(result), _tensors(actual))
                shares = not private.is_mutating(op) and any(itertools.starmap(_shares_memory, pairs))
                self.record(op, args, kwargs, result).meta["shares_memory"] = shares
        return result

    def _prepare(self, op: Any, args: Any, kwargs: Any) -> None:
        """Makes sure that running the operation leaves no mark."""
        if torch.is_grad_enabled() != self._settings[0]:
            self.refuse("switches gradients on or off, or has its own backward pass")
        if _shape_depends_on_values(op, args):
            self.refuse(f"makes a tensor whose shape depends on values ({op.__name__})")
        if op.namespace not in ("aten", "picp_fast"):
            self.refuse(f"runs {op}, which is not one of torch's own operations")
        for value in leaves((args, kwargs)):
            if (
                isinstance(value, Tensor)
                and id(value) not in self._stand_ins
                and not self._is_computed(value)
            ):
                if type(value) not in PLAIN:
                    self.refuse(f"uses a subclass of Tensor ({type(value).__name__})")
                self.node(value)
                self._stand_ins[id(value)] = value.clone()
        idle = op is aten.dropout.default and not args[2]
        if torch.Tag.nondeterministic_seeded in op.tags and not (idle or self._is_random):
            self._is_random = True
            self._cleanup.enter_context(self._same_random_numbers())

    def _same_random_numbers(self) -> AbstractContextManager[None]:
        # Only if need be, since it also rewinds the numbers that other threads draw meanwhile.
        if not self._is_random:
            return nullcontext()
        if self._device.type == "cpu":
            return torch.random.fork_rng([])
        return torch.random.fork_rng([self._device], device_type=self._device.type)

    def _is_computed(self, value: Tensor) -> bool:
        return id(value) in self._nodes and not any(value is other for other in self.held)

    def _is_blank(self, value: Tensor) -> bool:
        """Whether torch has only just made it, from no other tensor's values."""
        node = self.node(value)
        if node.users or self._function in ("detach", "detach_", "data"):
            return False
        name = getattr(node.target, "__name__", "").partition(".")[0]
        blank = name.endswith("_like") or name.startswith("new_") or "constant" in node.meta
        return node.op == "call_function" and (blank or not node.all_input_nodes)

    def _output(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._output, value))
        if type(value) is dict and all(type(key) is str for key in value):
            return {key: self._output(item) for key, item in value.items()}
        if not (value is None or isinstance(value, Tensor)):
            raise Unsupported("returns something other than tensors")
        return value if value is None else self.node(value)

    def _add_input(self, value: object) -> None:
        last = self._last_input
        with self.graph.inserting_after(last) if last else self.graph.inserting_before():
            self._last_input = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        self._bind(value, self._last_input)

    def _bind(self, value: object, node: fx.Node) -> None:
        nodes, key = self._nodes, id(value)
        nodes[key] = value, node
        if isinstance(value, Tensor):  # a deep model's results would not all fit in memory at once
            nodes[key] = weakref.ref(value, lambda _: nodes.pop(key, None)), node
            with self.paused():
                form = {"shape": tuple(value.shape), "dtype": value.dtype, "device": value.device}
                node.meta.update(form, contiguous=value.is_contiguous())


class _Calls(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unwatched():
            return self._tracer.on_call(function, args, kwargs or {})


class _Operations(private.DispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tracer.on_operation(op, args, kwargs or {})
