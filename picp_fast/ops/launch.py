"""Launches Triton kernels on the device and current stream of their tensors."""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from picp_fast._utils import private

INTERPRETED: bool = triton.knobs.runtime.interpret

_compiled: dict[Hashable, tuple[Any, list[Any]]] = {}


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run `programs` instances of `kernel`. The first argument is a tensor.

    `constants` are all the kernel's constexpr parameters, which come last, and options such as `num_warps`.
    The grid has one axis, since CUDA limits the others to 65,535.
    """
    if programs <= 0:
        return
    if INTERPRETED:
        kernel[(programs,)](*arguments, **constants)
        return
    device = arguments[0].get_device()
    if device != private.current_cuda_device():
        with torch.cuda.device(device):
            launch(kernel, programs, *arguments, **constants)
        return

    # Triton's own look-up takes twice as long as the launch, and as long as a small layer's kernels.
    key: list[object] = [id(kernel), device, *constants, *constants.values()]
    values = _specialize(arguments, key)
    if (found := _compiled.get(frozen := tuple(key))) is None:
        for parameter, value in zip(kernel.params, arguments, strict=False):
            if parameter.annotation_type == "i32" and value >= 2**31:  # Triton would wrap it, silently
                raise OverflowError(
                    f"the tensor is too large: {value:,} {parameter.name} need more than 32 bits"
                )
        compiled = _compile_and_run(kernel, programs, arguments, constants)
        _compiled[frozen] = compiled, [constants[name] for name in kernel.arg_names[len(arguments) :]]
    else:
        found[0][programs, 1, 1](*values, *found[1], stream=private.current_cuda_stream(device))


def _specialize(arguments: Sequence[Any], key: list[object]) -> list[Any]:
    """The arguments with tensors as addresses. Adds to `key` all that Triton compiles into a kernel."""
    values = []
    for value in arguments:
        if isinstance(value, Tensor):
            key.append(value.dtype)
            value = value.data_ptr()
            key.append(value % 16 == 0)
        elif type(value) is int:
            key.append((value == 1, value % 16 == 0, -(2**31) <= value < 2**31))
        elif isinstance(value, tuple):
            value = tuple(_specialize(value, key))
            key.append(len(value))
        else:
            key.append(type(value))
        values.append(value)
    return values


def _compile_and_run(kernel: Any, programs: int, arguments: Sequence[Any], constants: dict[str, Any]) -> Any:
    """Tiles are sized for the A100 and H100. A card with less shared memory gets a shorter pipeline."""
    try:
        return kernel[(programs,)](*arguments, **constants)
    except triton.OutOfResources:
        if constants.get("num_stages", 1) == 1:
            raise
    return _compile_and_run(
        kernel, programs, arguments, constants | {"num_stages": constants["num_stages"] - 1}
    )


class Card(NamedTuple):
    multiprocessors: int
    hopper: bool  # its matrix units read shared memory; on other cards both operands take registers


def card(x: Tensor) -> Card:
    """What tiles are chosen by. Under the interpreter, a small H100."""
    return _card(x.get_device()) if x.is_cuda else Card(2, True)


def multiprocessors(x: Tensor) -> int:
    return card(x).multiprocessors


@cache
def _card(device: int) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.major == 9)
