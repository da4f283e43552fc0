"""Runs other libraries' FNOs on our kernels."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import nn

from picp_fast.adapters import conventions
from picp_fast.adapters.accelerated import Accelerated, Ledger, accelerated_class
from picp_fast.adapters.copies import twin
from picp_fast.adapters.report import acceleration_report

__all__ = ["accelerate", "acceleration_report"]

Model = TypeVar("Model", bound=nn.Module)
_CONTAINERS = nn.ModuleList, nn.ModuleDict
_WRAPPERS = torch.jit.ScriptModule, nn.parallel.DistributedDataParallel


def accelerate(model: Model, strict: bool = False, example: Any = None) -> Model:
    """A model with the same Parameters, state_dict keys, outputs and gradients, that runs on our kernels.

    Spectral layers, the blocks around them and stacks of 1x1 convolutions are each checked against their own
    code when they meet a new shape, mode or setting. Where the check fails, that code runs.
    `acceleration_report` tells what was replaced. `model` itself does not change.

    Args:
        strict: raise if there is no spectral layer, or if one must be left, now or in a later call.
        example: the input for a first call, made now: a tensor, a tuple of arguments or a dict of them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if hasattr(model, "_orig_mod") or isinstance(model, _WRAPPERS):
        raise TypeError(
            f"expected the model itself, got a {type(model).__name__}: accelerate before wrapping it"
        )
    fourier = any(map(_is_candidate, model.modules()))

    def adopt(module: nn.Module) -> None:
        if _is_candidate(module) or (fourier and _is_block(module)):
            if not isinstance(module, Accelerated):
                module.__class__ = accelerated_class(cast(Any, type(module)))
            vars(module)["_ledger"] = Ledger(strict)

    fast = twin(model, adopt)
    if example is not None:
        _rehearse(fast, example)
    layers = [entry for entry in acceleration_report(fast) if entry.spectral]
    if strict and (not layers or any(entry.left for entry in layers)):
        found = "; ".join(str(entry) for entry in layers if entry.left) or "no spectral layer was found"
        raise RuntimeError(f"strict=True, but {found}")
    return cast(Model, fast)


def _is_candidate(module: nn.Module) -> bool:
    return _adoptable(module) and conventions.looks_spectral(module) and not conventions.obstacle(module)


def _adoptable(module: nn.Module) -> bool:
    return "forward" not in vars(module) and not nn.utils.parametrize.is_parametrized(module)


def _is_block(module: nn.Module) -> bool:
    """Whether it calls spectral layers itself, or is made of two or more 1x1 convolutions."""
    if isinstance(module, _CONTAINERS) or not _adoptable(module) or conventions.looks_spectral(module):
        return False
    weighted = [inner for inner in module.modules() if any(p is not None for p in inner._parameters.values())]
    pointwise = [
        isinstance(m, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) and math.prod(m.kernel_size) == 1 for m in weighted
    ]
    return any(map(_is_candidate, _called_by(module))) or (len(pointwise) > 1 and all(pointwise))


def _called_by(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _called_by(child) if isinstance(child, _CONTAINERS) else [child]


def _rehearse(model: nn.Module, example: Any) -> None:
    """One call that leaves buffers and random numbers as they were."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    try:
        with torch.random.fork_rng(devices):
            if isinstance(example, Mapping):
                model(**example)
            else:
                model(*example if isinstance(example, tuple) else [example])
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)
