"""What a figure was measured on."""

import platform
from importlib import metadata

import torch

import picp_fast


def available(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # the second from a build without CUDA
        raise ValueError(
            f"device {str(device)!r} is not available: expected cpu, or cuda with a GPU"
        ) from error


def describe(device: torch.device) -> dict[str, str | int]:
    name, vectors = torch.cpu.get_capabilities()["cpu_name"], torch.backends.cpu.get_cpu_capability()
    return {
        "processor": f"{name}, {vectors}",  # a virtual machine's name hides the generation
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "system": platform.platform(),
        "torch": metadata.version("torch"),
        "picp_fast": picp_fast.__version__,
    }
