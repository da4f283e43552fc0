"""Which modules may be other libraries' spectral layers, and guesses at what they compute, to be checked."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from picp_fast.adapters import classic, neuraloperator
from picp_fast.adapters.wiring import Convention
from picp_fast.nn import SpectralConv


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
    if neuraloperator.recognises(module):
        return neuraloperator.obstacle(module)
    return None if classic.corner_names(module) else "has weights in no layout that we know"


def guesses(module: nn.Module, grid: Sequence[int], *arguments: Any, **options: Any) -> Iterator[Convention]:
    if neuraloperator.recognises(module):
        return neuraloperator.guesses(module, grid, *arguments, **options)
    return classic.guesses(module, grid)
