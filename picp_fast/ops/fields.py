"""What the stencil ops share: how they take fields, refuse a coefficient, and skip torch's dispatcher."""

import torch
from torch import Tensor

from picp_fast.ops import dispatch

_PLAIN = Tensor, torch.nn.Parameter
_is_batched = torch._C._functorch.is_legacy_batchedtensor


def unobserved(*values: Tensor | float | None, constant: bool = False) -> bool:
    """Whether any tensors among these are plain ones, and no compiler, tracer or mode watches the call.

    To be `constant` too, none may need a gradient.
    """
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
    ):
        return False
    constant = constant and torch.is_grad_enabled()
    for t in values:
        if t is None or isinstance(t, (float, int)):
            continue
        if type(t) not in _PLAIN or (constant and t.requires_grad) or t.is_neg() or _is_batched(t):
            return False
    return True


def direct(*values: Tensor | float | None) -> bool:
    """Whether a kernel may run outside its registered op, which takes longer than a small field does."""
    return unobserved(*values, constant=True)


def capturing(x: Tensor) -> bool:
    """Whether work on `x` is being recorded in a CUDA graph."""
    return x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


def packed(fields: Tensor) -> Tensor:
    """The kernels take any stride between fields, but none within one."""
    return fields if fields.is_contiguous() or fields[0].is_contiguous() else fields.contiguous()


def positive(name: str, k: Tensor) -> Tensor:
    """`k`, if it is positive and finite. If not, this raises, or where nothing can, puts NaN there."""
    if torch.compiler.is_compiling() or dispatch.transforms_active() or k.is_meta or capturing(k):
        return k.where(_is_valid(k), torch.nan)
    require_positive(name, k)
    return k


def require_positive(name: str, k: Tensor) -> None:
    if not k.numel():
        return
    least, most = torch.stack(torch.aminmax(k.detach())).tolist()  # a GPU is waited for once
    if least > 0 and most < torch.inf:
        return
    first = torch.unravel_index(_is_valid(k).flatten().byte().argmin(), k.shape)
    field, _, *point = map(int, first)
    raise ValueError(
        f"the {name} must be positive and finite, but is {k[first].item():g} in field {field} of "
        f"the batch, at point {tuple(point)}. It must be in physical units: not normalised, not a "
        "logarithm. For a mask, give pf.Channel a scale and an offset."
    )


def _is_valid(k: Tensor) -> Tensor:
    return (k > 0) & (k < torch.inf)
