"""Which modules may be other libraries' spectral layers or blocks, and guesses at what the layers compute."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from picp_fast.adapters import classic, neuraloperator, purity
from picp_fast.adapters.wiring import Guess
from picp_fast.nn import SpectralConv

_CONTAINERS = nn.ModuleList, nn.ModuleDict
_INVERSE_FFT = re.compile("ir?fft[2n]?")


def looks_spectral(module: nn.Module) -> bool:
    """Whether it could be another library's spectral layer."""
    if isinstance(module, SpectralConv):
        return False
    name = type(module).__name__.lower()
    if _has_known_layout(module) or "spectralconv" in name or "sphericalconv" in name:
        return True
    return inverts_fft(module) and any(True for _ in module.parameters())


def inverts_fft(module: nn.Module) -> bool:
    """Whether its own code names an inverse FFT, and it is not merely a model around spectral layers."""
    kind: Any = module.__class__
    named = any(map(_INVERSE_FFT.fullmatch, purity.names_reached(kind, "forward")))
    return named and not any(is_layer(inner) for inner in module.modules() if inner is not module)


def _has_known_layout(module: nn.Module) -> bool:
    return neuraloperator.recognises(module) or bool(classic.corner_names(module))


def obstacle(module: nn.Module) -> str | None:
    """Why a module that looks like a spectral layer cannot be checked, whatever its input."""
    if "forward" in vars(module):
        return "has a `forward` that is not its class's"
    if isinstance(module, torch.jit.ScriptModule):
        return "was compiled by TorchScript"
    if _has_known_layout(module) or inverts_fft(module):
        return None
    return "has weights in no layout that we know"


def guesses(module: nn.Module, *arguments: Any, **options: Any) -> Iterator[Guess]:
    """What a layer of a known layout may compute when it gets these arguments after its input."""
    if neuraloperator.recognises(module):
        return neuraloperator.guesses(module, *arguments, **options)
    return classic.guesses(module) if classic.corner_names(module) else iter(())


def is_layer(module: nn.Module) -> bool:
    """Whether it is worth checking as a spectral layer."""
    return looks_spectral(module) and not obstacle(module)


def is_block(module: nn.Module) -> bool:
    """Whether it calls spectral layers or FFTs itself, or is made of two or more 1x1 convolutions."""
    if isinstance(module, (*_CONTAINERS, torch.jit.ScriptModule)) or looks_spectral(module):
        return False
    weighted = [inner for inner in module.modules() if any(p is not None for p in inner._parameters.values())]
    pointwise = [
        isinstance(m, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) and math.prod(m.kernel_size) == 1 for m in weighted
    ]
    is_stack = len(pointwise) > 1 and all(pointwise)
    return is_stack or inverts_fft(module) or any(map(is_layer, _called_by(module)))


def _called_by(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _called_by(child) if isinstance(child, _CONTAINERS) else [child]
