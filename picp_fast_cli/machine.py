"""What this machine has, and which of its devices to use."""

import os
import platform
from collections.abc import Iterator
from importlib import metadata

import torch

from picp_fast import ops


def choose_device(name: str) -> torch.device:
    """`auto` is a CUDA or ROCm card if there is one. Under torchrun, each process takes its local rank's."""
    if name == "auto":
        name = "cuda" if "cuda:0" in _gpus() else "cpu"
    if f"{name}:0" in _gpus():
        name = f"{name}:{os.environ.get('LOCAL_RANK', 0)}"
    if name not in (available := ["cpu", *_gpus()]):
        raise ValueError(f"device {name!r} is not available: this machine has {', '.join(available)}")
    return torch.device(name)


def describe() -> Iterator[tuple[str, object]]:
    """The lines of `picp info`."""
    yield "picp_fast", _version("picp_fast")
    yield "python", platform.python_version()
    yield "torch", torch.__version__
    yield "triton", _version("triton")
    for name in _gpus():
        yield "gpu", f"{name} ({torch.cuda.get_device_name(name)})" if name.startswith("cuda") else name
    if not _gpus():
        yield "gpu", "none"
    yield "threads", torch.get_num_threads()
    backends = [ops.dispatch.choose(torch.empty(0, device=name)) for name in ["cpu", *_gpus()[:1]]]
    yield "backend", ", ".join(map("{} for {} tensors".format, backends, ["CPU", "GPU"]))
    if available := ", ".join(ops.instruction_sets()):
        yield "instruction set", f"{ops.native.current_instruction_set()} (available: {available})"
    else:
        yield "instruction set", "none (no kernels were built, so the portable path runs)"


def _gpus() -> list[str]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    return [f"{kind.type}:{index}" for index in range(torch.accelerator.device_count())] if kind else []


def _version(package: str) -> str:
    return next((found.version for found in metadata.distributions(name=package)), "not installed")
