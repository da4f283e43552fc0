"""Launches Triton kernels on the device and current stream of their tensors."""

import inspect
import os
import shutil
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from picp_fast._utils import private
from picp_fast.ops import recording

INTERPRETED: bool = triton.knobs.runtime.interpret

# Stated, since Triton's default will change, and the kernels were checked and timed with fused multiply-adds.
_OPTIONS = {"enable_fp_fusion": True}

_compiled: dict[Hashable, Any] = {}


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run `programs` instances of `kernel`. The first argument is a tensor.

    `constants` are all the kernel's constexpr parameters, which come last, and options such as `num_warps`.
    The grid has one axis, since CUDA limits the others to 65,535.
    """
    if programs <= 0:
        return
    if INTERPRETED:
        recording.step(partial(kernel[(programs,)], **constants), *arguments)
        return
    names, narrow = _parameters(kernel.fn)
    for index in narrow:
        if arguments[index] >= 2**31:  # Triton would wrap it, silently
            raise OverflowError(
                f"the tensor is too large: {arguments[index]:,} {names[index]} need more than 32 bits"
            )
    device = arguments[0].get_device()
    with _made_current(device):
        # Triton's whole launch takes as long as a small layer's kernels. Only its key is needed every time.
        key = private.triton_key(kernel, device, arguments, constants)
        compiled = _compiled.get(key)
        if compiled is not None:
            start = _starter(
                compiled[programs, 1, 1], device, [constants[n] for n in names[len(arguments) :]]
            )
            recording.step(start, *arguments, convert=Tensor.data_ptr)
            return
    recording.step(partial(_start_through_triton, kernel, programs, constants, key), *arguments)


def _made_current(device: int) -> AbstractContextManager[Any]:
    return nullcontext() if device == private.current_cuda_device() else torch.cuda.device(device)


def _starter(run: Callable[..., None], device: int, constants: Sequence[Any]) -> Callable[..., None]:
    """What launches a compiled kernel, given addresses for tensors, on the stream that is current then."""

    def start(*values: Any) -> None:
        if device == private.current_cuda_device():
            run(*values, *constants, stream=private.current_cuda_stream(device))
        else:
            with torch.cuda.device(device):
                run(*values, *constants, stream=private.current_cuda_stream(device))

    return start


def _start_through_triton(
    kernel: Any, programs: int, constants: dict[str, Any], key: Hashable, *arguments: Any
) -> None:
    with _made_current(arguments[0].get_device()):
        compiled = _compile_and_run(kernel, programs, arguments, constants)
    if key is not None:
        _compiled[key] = compiled


@cache
def _parameters(function: Any) -> tuple[list[str], list[int]]:
    """A kernel's parameters, and the places of those that have 32 bits."""
    parameters = inspect.signature(function).parameters
    return list(parameters), [index for index, p in enumerate(parameters.values()) if p.annotation is int]


def _compile_and_run(kernel: Any, programs: int, arguments: Sequence[Any], constants: dict[str, Any]) -> Any:
    """Tiles are sized for the A100 and H100. A card with less shared memory gets a shorter pipeline."""
    try:
        return kernel[(programs,)](*arguments, **constants, **_OPTIONS)
    except triton.OutOfResources:
        if constants.get("num_stages", 1) == 1:
            raise
    return _compile_and_run(
        kernel, programs, arguments, constants | {"num_stages": constants["num_stages"] - 1}
    )


def obstacle() -> str | None:
    """Why we cannot launch on this machine's GPUs, or None. It builds each launcher from C source."""
    has_compiler = triton.knobs.build.impl or os.getenv("CC") or shutil.which("gcc") or shutil.which("clang")
    if not has_compiler and sys.platform != "win32":  # where Triton brings its own
        return "Triton needs a C compiler: install gcc, or name one in CC"
    try:
        triton.runtime.driver.active.get_current_target()  # builds its first module
    except Exception as error:  # as when Python's headers or libcuda.so.1 are missing
        return f"Triton could not build its driver ({error})"
    return None


class Card(NamedTuple):
    """What a kernel's tiles depend on in a GPU."""

    multiprocessors: int
    hopper: bool  # its matrix units read shared memory; on other cards both operands take registers


def card(x: Tensor) -> Card:
    """The GPU that x is on. Under the interpreter, a small H100."""
    return _card(x.get_device()) if x.is_cuda else Card(2, True)


def multiprocessors(x: Tensor) -> int:
    return card(x).multiprocessors


@cache
def _card(device: int) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.major == 9)
