"""Which modules may be other libraries' spectral layers or blocks, and guesses at what the layers compute."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from picp_fast.adapters import classic, neuraloperator
from picp_fast.adapters.wiring import Guess
from picp_fast.nn import SpectralConv

_CONTAINERS = nn.ModuleList, nn.ModuleDict


def looks_spectral(module: nn.Module) -> bool:
    """Whether it could be another library's spectral layer."""
    if isinstance(module, SpectralConv):
        return False
    if neuraloperator.recognises(module) or classic.corner_names(module):
        return True
    name = type(module).__name__.lower()
    return "spectralconv" in name or "sphericalconv" in name


def obstacle(module: nn.Module) -> str | None:
    """Why no convention can fit a module that looks like a spectral layer, whatever its input."""
    if "forward" in vars(module):
        return "has a `forward` that is not its class's"
    if isinstance(module, torch.jit.ScriptModule):
        return "was compiled by TorchScript"
    if neuraloperator.recognises(module):
        return neuraloperator.obstacle(module)
    return None if classic.corner_names(module) else "has weights in no layout that we know"


def guesses(module: nn.Module, *arguments: Any, **options: Any) -> Iterator[Guess]:
    """What the layer may compute when it gets these arguments after its input."""
    if neuraloperator.recognises(module):
        return neuraloperator.guesses(module, *arguments, **options)
    return classic.guesses(module)


def is_layer(module: nn.Module) -> bool:
    """Whether it is worth checking as a spectral layer."""
    return looks_spectral(module) and not obstacle(module)


def is_block(module: nn.Module) -> bool:
    """Whether it calls spectral layers itself, or is made of two or more 1x1 convolutions."""
    if isinstance(module, (*_CONTAINERS, torch.jit.ScriptModule)) or looks_spectral(module):
        return False
    weighted = [inner for inner in module.modules() if any(p is not None for p in inner._parameters.values())]
    pointwise = [
        isinstance(m, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) and math.prod(m.kernel_size) == 1 for m in weighted
    ]
    return any(map(is_layer, _called_by(module))) or (len(pointwise) > 1 and all(pointwise))


def _called_by(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _called_by(child) if isinstance(child, _CONTAINERS) else [child]
