"""Copies of a tree of modules: one that shares its tensors, and one to experiment on."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


def twin(root: nn.Module, adjust: Callable[[nn.Module], None] = lambda module: None) -> nn.Module:
    """New modules with the same tensors, hooks and attributes. `adjust` sees each one after its children."""
    twins: dict[int, nn.Module] = {}
    for module in root.modules():
        scripted = isinstance(module, torch.jit.ScriptModule)
        twins[id(module)] = module if scripted else object.__new__(type(module))

    def rebound(value: Any) -> Any:
        if isinstance(value, MethodType) and id(value.__self__) in twins:
            return MethodType(value.__func__, twins[id(value.__self__)])
        if type(value) in (list, tuple) and any(id(item) in twins for item in value):
            return type(value)(map(rebound, value))
        return twins.get(id(value), value)

    copied = [module for module in root.modules() if twins[id(module)] is not module]
    for module in copied:
        attributes = vars(twins[id(module)])
        attributes.update({name: rebound(value) for name, value in vars(module).items()})
        attributes["_modules"] = {name: rebound(child) for name, child in module._modules.items()}
        attributes.pop("_compiled_call_impl", None)  # it would call the original
    for module in reversed(copied):
        adjust(twins[id(module)])
    return twins[id(root)]


def probe(root: nn.Module, values: Callable[[Tensor], Tensor]) -> nn.Module:
    """A twin that runs its original code, with its own attributes and with parameters of these values."""
    replaced: dict[int, Tensor] = {}

    def own(tensor: Tensor | None, make: Callable[[Tensor], Tensor]) -> Tensor | None:
        if tensor is not None and id(tensor) not in replaced:
            replaced[id(tensor)] = make(tensor.detach())
        return None if tensor is None else replaced[id(tensor)]

    def parameter(tensor: Tensor) -> Tensor:
        return nn.Parameter(values(tensor), requires_grad=tensor.is_floating_point() or tensor.is_complex())

    def isolate(module: nn.Module) -> None:
        module.__class__ = getattr(type(module), "original_class", type(module))
        attributes = vars(module)
        attributes.update({k: v.copy() for k, v in attributes.items() if isinstance(v, (list, dict, set))})
        attributes["_parameters"] = {name: own(t, parameter) for name, t in module._parameters.items()}
        attributes["_buffers"] = {name: own(t, torch.clone) for name, t in module._buffers.items()}

    return twin(root, isolate)
