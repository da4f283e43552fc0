"""Launches Triton kernels on the device and current stream of their tensors."""

from typing import Any

import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run `programs` instances of `kernel`. The first argument is a tensor.

    `constants` are the kernel's constexpr parameters, which come last, and options such as `num_warps`.
    The grid has one axis, since CUDA limits the others to 65,535.
    """
    if programs > 0:
        with torch.cuda.device(arguments[0].get_device()):
            kernel[(programs,)](*arguments, **constants)


def multiprocessors(x: Tensor) -> int:
    """How many multiprocessors the card of `x` has; a small number under the interpreter."""
    return torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
