"""When a fused kernel may stand in for a submodule: only if calling it would do nothing more."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from picp_fast import ops
from picp_fast._utils.private import has_global_hooks, has_hooks, member


def is_bare[Kind: nn.Module](module: nn.Module, kind: type[Kind]) -> TypeGuard[Kind]:
    """Whether calling the module runs `kind.forward` and nothing else.

    Adapters, parametrizations and FSDP change its class. Pruning and `spectral_norm` add hooks.
    """
    return type(module) is kind and not (has_hooks(module) or has_global_hooks() or "forward" in vars(module))


def parameters_of(module: nn.Module, kind: type[nn.Module], *names: str) -> tuple[Tensor, ...] | None:
    """The named parameters of a bare module, unless one is absent or, say, quantized or sharded."""
    if not is_bare(module, kind):
        return None
    tensors = tuple([member(module, name) for name in names])
    for tensor in tensors:
        # An export replaces all tensors with fake ones.
        if type(tensor) not in (nn.Parameter, Tensor) and (
            tensor is None or not torch.compiler.is_exporting()
        ):
            return None
    return tensors


def pointwise(layer: nn.Module, x: Tensor) -> Tensor:
    """A linear layer, or whatever took its place, on the channels of x `(batch, channels, *grid)`."""
    if parameters := parameters_of(layer, nn.Linear, "weight", "bias"):
        return ops.linear(x, *parameters)
    return layer(x.movedim(1, -1).contiguous()).movedim(-1, 1)
