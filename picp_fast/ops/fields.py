"""What the stencil ops share: how they take fields, and refuse a coefficient."""

import torch
from torch import Tensor

from picp_fast.ops import deferred, dispatch

_ADVICE = (
    "It must be in physical units: not normalised, not a logarithm. For a mask, give pf.Channel a scale and "
    "an offset."
)


def packed(x: Tensor) -> Tensor:
    """The kernels take any stride between samples, but none within one."""
    return x if x.is_contiguous() or x[0].is_contiguous() else x.contiguous()


def positive(name: str, k: Tensor) -> Tensor:
    """`k`, if it is positive and finite. If not, this raises, or where nothing can yet, puts NaN there."""
    if not dispatch.is_eager() or k.is_meta or dispatch.capturing(k):
        return k.where(_is_valid(k), torch.nan)
    if deferred.applies(k):
        is_valid = _is_valid(k)
        refuse_flagged(name, k, ~is_valid.all())
        return k.where(is_valid, torch.nan)
    require_positive(name, k)
    return k


def refuse_flagged(name: str, k: Tensor, is_faulty: Tensor | bool) -> None:
    """Raise if a kernel found that `k` is not positive and finite. On a GPU, a later call does."""
    if isinstance(is_faulty, Tensor) and deferred.applies(k):
        deferred.refuse_if(
            is_faulty,
            f"the {name} must be positive and finite, but was not in an earlier call on the GPU, which gave "
            f"NaN at those points. {_ADVICE}",
        )
    elif is_faulty:
        require_positive(name, k)  # only now is k read again, to name the place


def require_positive(name: str, k: Tensor) -> None:
    """Raise, naming the first bad point, unless `k` is positive and finite."""
    if not k.numel():
        return
    least, most = torch.stack(torch.aminmax(k.detach())).tolist()  # a GPU is waited for once
    if least > 0 and most < torch.inf:
        return
    deferred.forget()
    first = torch.unravel_index(_is_valid(k).flatten().byte().argmin(), k.shape)
    sample, _, *point = map(int, first)
    raise ValueError(
        f"the {name} must be positive and finite, but is {k[first].item():g} in sample {sample} of "
        f"the batch, at point {tuple(point)}. {_ADVICE}"
    )


def _is_valid(k: Tensor) -> Tensor:
    return (k > 0) & (k < torch.inf)
