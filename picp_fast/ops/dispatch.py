"""Decides, call by call, on an op's backend, and on whether it may skip torch's dispatcher.

An op runs on its kernels where it has some, and on its reference, in plain PyTorch, everywhere else.
"""

import importlib
import operator
import threading
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from picp_fast._utils import private
from picp_fast.ops import native, recording

Backend = Literal["reference", "cpu", "triton"]

LIBRARY = torch.library.Library("picp_fast", "DEF")
UP_TO_FLOAT32 = (torch.float32, torch.bfloat16, torch.float16)
OLDEST_CARD = (8, 0)  # the compute capability from which Triton supports NVIDIA's GPUs

transforms_active = private.transforms_active


class _Forced(threading.local):
    # Not a ContextVar: torch.compile can trace, and guard on, an attribute of a thread-local.
    def __init__(self) -> None:
        self.name: Backend | None = None


_forced = _Forced()


@contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Force the ops that this thread calls onto one backend. A call that cannot run there raises.

    `name` is "cpu" for the C++ kernels, "triton" for the GPU kernels, or "reference" for plain PyTorch,
    which runs on any device. A backward pass follows its forward pass, inside the context or after it.
    torch.export records a forced backend's kernels, and otherwise the reference.

        with pf.backend("reference"):
            expected = model(x)
    """
    if name not in get_args(Backend):
        raise ValueError(f"unknown backend {name!r}: expected one of {', '.join(get_args(Backend))}")
    previous, _forced.name = _forced.name, name
    try:
        yield
    finally:
        _forced.name = previous


def forced() -> Backend | None:
    """The backend that this thread has forced, if any."""
    return _forced.name


def choose(
    x: Tensor, dtypes: Collection[torch.dtype] = UP_TO_FLOAT32, transformable: bool = False
) -> Backend:
    """The backend for an op whose kernels take `dtypes`, called on `x`.

    A `transformable` op has rules for forward mode and torch.func.
    """
    forced = _forced.name
    if forced == "reference" or (forced is None and torch.compiler.is_exporting()):
        return "reference"
    obstacle = None
    if x.dtype not in dtypes:
        obstacle = f"it has no kernel for {x.dtype}"
    elif not (x.is_cpu or (x.is_cuda and forced != "cpu")):
        obstacle = f"the tensor is on {x.device}"
    elif x.is_cpu and forced != "triton" and not native.available():
        obstacle = "the C++ kernels were not built"
    elif (x.is_cuda or forced == "triton") and not _triton_supports(x.device):
        obstacle = "it needs Triton, a C compiler, and an NVIDIA GPU of compute capability 8.0 or later"
    elif is_tracing():
        obstacle = "torch.jit.trace cannot record the kernels"
    elif transforms_active() and not (transformable and _rules_are_followed()):
        obstacle = "this torch.func transform or forward-mode derivative needs the reference"
    if obstacle is None:
        return forced or ("cpu" if x.is_cpu else "triton")
    if forced is None:
        return "reference"
    raise RuntimeError(f"the {forced!r} backend was forced but cannot run: {obstacle}")


@private.assume_constant_result
def _triton_supports(device: torch.device) -> bool:
    return _is_supported(device)  # the compiler would look through a cache, but not through this


@cache
def _is_supported(device: torch.device) -> bool:
    if find_spec("triton") is None:
        return False
    if device.type == "cpu":  # in its interpreter
        return True
    # AMD's GPUs are "cuda" devices too.
    if torch.version.hip or torch.cuda.get_device_capability(device) < OLDEST_CARD:
        return False
    if obstacle := _import("launch").obstacle():
        warnings.warn(f"{device} takes the portable path, which is slower, since {obstacle}", stacklevel=1)
    return not obstacle


def float64_device(device: torch.device) -> torch.device:
    """Where to do float64 arithmetic for tensors on `device`. Some, such as Apple's GPUs, have none."""
    return device if device.type in ("cpu", "cuda", "meta") else torch.device("cpu")


def widened(x: Tensor) -> Tensor:
    """x in float64, on its `float64_device`."""
    return x.to(float64_device(x.device)).double()


def exporting() -> bool:
    """Whether torch.export, torch.onnx.export or torch.jit.trace is recording this call."""
    return torch.compiler.is_exporting() or is_tracing()


def shape_of(x: Tensor) -> tuple[int, ...]:
    """x's shape, for Python to decide on. Under torch.jit.trace, `x.shape` holds tensors."""
    return tuple(map(operator.index, x.shape)) if is_tracing() else x.shape


def is_eager() -> bool:
    """Whether no compiler, tracer or transform is at work, which should see plain code and no shortcut."""
    return not (torch.compiler.is_compiling() or is_tracing() or transforms_active())


def _rules_are_followed() -> bool:
    return not torch.compiler.is_compiling() and private.transforms_follow_rules()


def define(schema: str, run: Any, fake: Any) -> Any:
    """Register an op with what runs it and what gives its results' shapes."""
    LIBRARY.define(schema)
    name = schema.partition("(")[0]
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"picp_fast::{name}", fake, lib=LIBRARY)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.picp_fast, packet), overload or "default")


def define_layer(name: str, arguments: Sequence[str], results: str, run: Any, fake: Any) -> Any:
    """Register an op that takes its backend last, and that `run` sees with contiguous tensors."""

    def run_contiguous(*values: Any) -> Any:
        return run(*[v.contiguous() if isinstance(v, Tensor) else v for v in values])

    return define(f"{name}({', '.join(arguments)}, str backend) -> {results}", run_contiguous, fake)


def implementation(op: str, name: str, x: Tensor) -> ModuleType:
    """The module `ops/<op>/<name>.py`, imported on first use, for a call on `x`."""
    if name == "triton" and x.is_cpu and not _import("launch").INTERPRETED:
        raise RuntimeError("the 'triton' backend needs CUDA tensors, or TRITON_INTERPRET=1 at start-up")
    if name == "cpu" and not x.is_cpu:
        raise RuntimeError(f"this graph was traced for the 'cpu' backend, but the tensor is on {x.device}")
    return _import(f"{op}.{name}")


@cache
def _import(module: str) -> ModuleType:
    return importlib.import_module(f"picp_fast.ops.{module}")


PLAIN = Tensor, torch.nn.Parameter
_is_batched = private.is_legacy_batched


def modes_active() -> bool:
    """Whether a mode of torch's sees this thread's operations. Our own recorder, alone, does not count."""
    return private.modes_active() and not recording.active()


def unwatched() -> bool:
    """Whether no compiler, tracer, mode or profiler expects to see the registered ops."""
    return not (torch.compiler.is_compiling() or modes_active() or is_tracing() or private.profiler_enabled())


def unobserved(*values: Tensor | float | None, constant: bool = False) -> bool:
    """Whether any tensors among these are plain ones, and no compiler, tracer or mode watches the call.

    To be `constant` too, none may need a gradient.
    """
    if torch.compiler.is_compiling() or modes_active() or is_tracing():
        return False
    constant = constant and torch.is_grad_enabled()
    for t in values:
        if t is None or isinstance(t, (float, int)):
            continue
        if type(t) not in PLAIN or (constant and t.requires_grad) or t.is_neg() or _is_batched(t):
            return False
    return True


def direct(*values: Tensor | float | None) -> bool:
    """Whether a kernel may run outside its registered op, which takes longer than a small kernel does."""
    return unobserved(*values, constant=True)


def capturing(x: Tensor) -> bool:
    """Whether work on `x` is being recorded in a CUDA graph."""
    return x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
