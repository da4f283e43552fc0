"""Every use of a name that torch or Triton keeps private.

Any release of theirs may drop one. Each therefore has a substitute: a slower public call, or the cautious
answer, which turns a shortcut off. A missing name costs speed, and never the import or a right result.
"""

import pkgutil
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

MISSING: list[str] = []  # the names that this installation lacks


def _find(name: str, substitute: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        MISSING.append(name)
        return substitute


def _perhaps(*_: object) -> bool:
    return True


EXTENSION_FILE: str | None = _find("torch._C:__file__")  # a library that links to all of torch's others

# What is watching a call, or changing its meaning.

any_autocast_enabled: Callable[[], bool] = _find("torch._C:_is_any_autocast_enabled", _perhaps)
is_legacy_batched: Callable[[Tensor], bool] = _find("torch._C:_functorch.is_legacy_batchedtensor", _perhaps)
profiler_enabled: Callable[[], bool] = _find("torch._C:_autograd._profiler_enabled", _perhaps)
_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _perhaps)
_function_mode_enabled = _find("torch._C:_is_torch_function_mode_enabled", _perhaps)
_functorch_active = _find("torch._C:_are_functorch_transforms_active", _perhaps)
_functorch_stack = _find("torch._C:_functorch.get_interpreter_stack")
_functionalize = _find("torch._C:_functorch.TransformType.Functionalize")
_has_dual_levels = _find("torch.autograd.forward_ad:_current_level") is not None
_has_versions, _version_of = _find("torch:Tensor._version") is not None, attrgetter("_version")
_set_forward_mode = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")


def modes_active() -> bool:
    """Whether a `TorchDispatchMode` or a `TorchFunctionMode` sees this thread's operations."""
    return bool(_dispatch_modes() or _function_mode_enabled())


_precision_of = _find(
    "torch._C:_get_fp32_precision_getter", lambda *_: torch.backends.cuda.matmul.fp32_precision
)
matmul_precision: Callable[[], str] = partial(_precision_of, "cuda", "matmul")  # "tf32" if that is allowed


def transforms_active() -> bool:
    """Whether torch.func or forward mode is at work, under which a registered op silently gives zeros."""
    return _functorch_active() or not _has_dual_levels or forward_ad._current_level >= 0


def transforms_follow_rules() -> bool:
    """Whether each active transform uses an `autograd.Function`'s rules. `functionalize` does not."""
    if _functorch_stack is None or _functionalize is None or _set_forward_mode is None:
        return False
    return all(transform.key() != _functionalize for transform in _functorch_stack() or ())


def forward_mode_enabled() -> AbstractContextManager[None]:
    """Turns forward mode on again inside a `jvp` rule. It needs `transforms_follow_rules()`."""
    return _set_forward_mode(True)


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """How often each tensor was changed in place, or nothing if torch does not say."""
    return list(map(_version_of, tensors)) if _has_versions else []


def assume_constant_result[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Hooks on modules.

_global_hooks = _find("torch.nn.modules.module:_has_any_global_hook", _perhaps)


def has_global_hooks() -> bool:
    """Whether a hook was registered for all modules."""
    return bool(_global_hooks())


def has_hooks(module: nn.Module) -> bool:
    """Whether calling this module runs a forward or backward hook of its own."""
    try:
        forward = module._forward_hooks or module._forward_pre_hooks
        return bool(forward or module._backward_hooks or module._backward_pre_hooks)
    except AttributeError:
        return True


def member(module: nn.Module, name: str) -> Any:
    """A module's parameter or submodule. `getattr` first fails to find it, which takes ten times as long."""
    attributes = module.__dict__
    if name not in attributes:
        for table in "_parameters", "_modules":
            if name in (members := attributes.get(table, ())):
                return members[name]
    return getattr(module, name)


# Recording a call's operations, for `accelerate`. It needs `CAN_RECORD`.

_missing_before = len(MISSING)
_TorchDispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", object)
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd")
_saved_tensors_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks")
function_modes: Callable[[], list[Any]] = _find("torch.overrides:_get_current_function_mode_stack", list)
_DefaultDevice = _find("torch.utils._device:DeviceContext")
CAN_RECORD = len(MISSING) == _missing_before


class DispatchMode(_TorchDispatchMode):  # type: ignore[misc]
    """A `TorchDispatchMode` that does not spend seconds importing the compiler when it is first used."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def saved_tensors_hooks_active() -> bool:
    """Whether hooks handle the tensors that autograd saves, as in a checkpoint."""
    return _saved_tensors_hooks(False) is not None


def other_function_mode_active(expected: type) -> bool:
    """Whether a `TorchFunctionMode` is active, other than that class and the one for a default device."""
    return _function_mode_enabled() and any(
        type(m) not in (expected, _DefaultDevice) for m in function_modes()
    )


def _compiler() -> Any:
    """The object that is tracing this call for `torch.compile`."""
    return _find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx", lambda: None)()


@assume_constant_result
def graph_may_break() -> bool:
    """Whether the `torch.compile` that is tracing this call allows code outside its graph."""
    return not (
        getattr(_compiler(), "one_graph", True) or getattr(_compiler(), "error_on_graph_break", False)
    )


@assume_constant_result
def sizes_may_be_fixed() -> bool:
    """Whether the user has marked no size as dynamic, and the limit on recompiling is still some way off."""
    try:
        output = _compiler().output
        marks = [getattr(fake.symbolic_context, "constraint_sizes", ()) for fake in output.tracked_fakes]
        marked = any(mark and not mark.warn_only for sizes in marks for mark in sizes)
        return (
            not marked
            and output.dynamo_compile_id.frame_compile_id < torch._dynamo.config.recompile_limit - 3
        )
    except AttributeError:
        return False


def recompile_unless(condition: Callable[[], bool]) -> bool:
    """Makes the graph that `torch.compile` is building depend on a condition, and tells if it could."""
    install, source = (
        _find("torch._dynamo.guards:install_guard"),
        _find("torch._dynamo.source:GlobalStateSource"),
    )
    if not (install and source and _find("torch._C:_dynamo.guards.RootGuardManager.add_lambda_guard")):
        return False

    def accelerated_module(builder: Any, guard: Any) -> None:
        reason = ["an accelerated module is unchanged"]
        builder.guard_manager.root.add_lambda_guard(lambda _: condition(), reason, guard.user_stack)

    install(source().make_guard(accelerated_module))
    return True


# `torch.compiler.disable`, which imports the compiler only when the result is called.
uncompiled: Callable[[Any], Any] = _find("torch:_disable_dynamo", torch.compiler.disable)


def hook_tables(module: nn.Module) -> list[Any]:
    """The dictionaries that hold a module's forward and backward hooks."""
    forward = [module._forward_hooks, module._forward_pre_hooks]
    return [*forward, module._backward_hooks, module._backward_pre_hooks]


def is_mutating(op: Any) -> bool:
    """Whether an operator of `torch.ops` writes to one of its arguments."""
    return getattr(getattr(op, "_schema", None), "is_mutable", True)


# CUDA, where the public calls take as long as a small kernel does. A build without CUDA has neither.

current_cuda_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_cuda_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)


def triton_key(kernel: Any, device: int, arguments: Sequence[Any], constants: dict[str, Any]) -> Hashable:
    """What Triton compiles into this launch, by its own rules. None if it does not say."""
    try:
        *_, bind = kernel.device_caches[device]
        _, specialization, options = bind(*arguments, **constants)
        key = id(kernel), device, *specialization, *options.items()
    except (AttributeError, TypeError, ValueError):
        return None
    return key if len(specialization) == len(kernel.arg_names) else None
