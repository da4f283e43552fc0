"""Puts a module's replacement into the graph that `torch.compile` is building.

The compiler interprets the functions here. It really calls only those marked `assume_constant_result`.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from picp_fast._utils import private
from picp_fast.adapters.calls import PLAIN, Call


def choose(accelerator: Any, module: nn.Module, call: Call) -> Callable[[], Any]:
    """What to run for `call`: a replacement within the graph, or else the eager path outside it.

    Only where the graph must not break does the compiler get the module's own code. The caller runs the
    result, since the compiler would compile each function between there and a break all over again.
    """
    values, tensors = [*call.arguments, *call.options.values()], call.tensors
    distinct = not any(a is b for at, a in enumerate(tensors) for b in tensors[:at])
    plain = all(type(tensor) in PLAIN for tensor in tensors)
    forms = [(_shape(v), v.dtype, v.device) if isinstance(v, Tensor) else v for v in values]
    if distinct and plain and private.CAN_RECORD and not private.transforms_active() and _is_constant(forms):
        arguments = [(isinstance(v, Tensor), form) for v, form in zip(values, forms, strict=True)]
        owner, override, names = call.owner, call.override, list(call.options)
        # Passing `training` makes the graph depend on it.
        if name := _prepare(accelerator, module, owner, override, arguments, names, module.training):
            return partial(getattr(accelerator.compiled, name), module, *tensors)
    elif not private.graph_may_break():
        _note_dynamic_arguments(accelerator)
    if private.graph_may_break():
        return partial(_run_eagerly, call.owner, call.arguments, call.options)
    return call.run


@private.uncompiled
def _run_eagerly(module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return module.forward(*arguments, **options)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    """A replacement is made for one shape. If the graph cannot break, the first few each get their own."""
    fixed = not private.graph_may_break() and private.sizes_may_be_fixed()
    return tuple([operator.index(size) for size in tensor.shape] if fixed else tensor.shape)


def _is_constant(value: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # the compiler has loaded it

    if isinstance(value, (tuple, list)):
        return all(_is_constant(item) for item in value)
    if isinstance(value, (int, float)):
        return has_static_value(value)
    return value is None or isinstance(value, (str, torch.dtype, torch.device))


@private.assume_constant_result
def _note_dynamic_arguments(accelerator: Any) -> None:
    accelerator.outcomes[False, "was compiled with fullgraph=True, for shapes or arguments that vary"] = None


@private.assume_constant_result
def _prepare(
    accelerator: Any, module: nn.Module, owner: nn.Module, override: type, arguments: list[tuple[bool, Any]],
    names: list[str], training: bool,
) -> str | None:  # fmt: skip
    """Checks a call on tensors of these forms, and gives its replacement's name in `accelerator.compiled`."""
    values = [torch.zeros(v[0], dtype=v[1], device=v[2]) if is_tensor else v for is_tensor, v in arguments]
    count = len(values) - len(names)
    call = Call(owner, override, tuple(values[:count]), dict(zip(names, values[count:], strict=True)))
    verdict, hooked = accelerator.verdict(module, call), private.has_global_hooks()
    guarded = private.recompile_unless(lambda: verdict.state.holds() and private.has_global_hooks() == hooked)
    if not (guarded and verdict.replacement):
        return None
    name = f"replacement_{len(vars(accelerator.compiled))}"
    setattr(accelerator.compiled, name, verdict.replacement)
    return name
