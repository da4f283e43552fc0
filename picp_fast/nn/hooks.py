"""Whether users' hooks could see what passes between modules, which rules out fusing or overwriting it."""

from torch import nn


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())
