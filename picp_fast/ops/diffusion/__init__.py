"""The diffusion residual f + div(k grad u), alone or fused with the conformal score.

Tensors are (batch, 1, *grid), of one shape, type and device, with any strides. `stencil.py` describes the
stencil. A k that is not positive and finite raises. Where nothing can (in a CUDA graph, and while the
reference is traced or transformed), the residual is NaN at that point.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from picp_fast.ops import dispatch, memory
from picp_fast.ops.diffusion import reference
from picp_fast.ops.diffusion.stencil import pins


def residual(
    u: Tensor, k: Tensor, source: Tensor | float, stencil: Sequence[float], harmonic: bool
) -> Tensor:
    backend = dispatch.choose(u)
    if backend != "reference":
        return _RESIDUAL(u, k, *_split(source), stencil, harmonic, backend)
    if torch.compiler.is_compiling() or dispatch.transforms_active() or k.is_meta:
        return reference.residual(u, k, source, stencil, harmonic).where(_is_valid(k), torch.nan)
    _check_coefficient(k)
    return reference.residual(u, k, source, stencil, harmonic)


def score(
    u: Tensor,
    k: Tensor,
    source: Tensor | float,
    stencil: Sequence[float],
    harmonic: bool,
    truth: Tensor,
    weight: float,
) -> Tensor:
    """|truth - u| / (1 + weight · |residual|). Fused, unless it needs a gradient or the types differ."""
    backend = dispatch.choose(u)
    needs_gradient = torch.is_grad_enabled() and any(
        isinstance(t, Tensor) and t.requires_grad for t in (u, k, source, truth)
    )
    if backend == "reference" or needs_gradient or truth.dtype != u.dtype:
        return reference.score(residual(u, k, source, stencil, harmonic), u, truth, weight)
    return _SCORE(u, k, *_split(source), stencil, harmonic, backend, truth, weight)


def _split(source: Tensor | float) -> tuple[Tensor | None, float]:
    return (source, 0.0) if isinstance(source, Tensor) else (None, source)


def _is_valid(k: Tensor) -> Tensor:
    return (k > 0) & (k < torch.inf)


def _check_coefficient(k: Tensor) -> None:
    invalid = ~_is_valid(k)
    if invalid.any():
        first = torch.unravel_index(invalid.flatten().byte().argmax(), k.shape)
        field, _, *point = map(int, first)
        raise ValueError(
            f"the coefficient must be positive and finite, but is {k[first].item():g} in field {field} of "
            f"the batch, at point {tuple(point)}. It must be in physical units: not normalised, not a "
            "logarithm. For a mask, give pf.Channel a scale and an offset."
        )


def _packed(fields: Tensor) -> Tensor:
    """The kernels take any stride between fields, but none within one."""
    return fields if fields.is_contiguous() or fields[0].is_contiguous() else fields.contiguous()


def _run_residual(
    u: Tensor,
    k: Tensor,
    source: Tensor | None,
    uniform_source: float,
    stencil: list[float],
    harmonic: bool,
    backend: str,
    truth: Tensor | None = None,
    weight: float = 0.0,
) -> Tensor:
    out = memory.empty(u.shape, u)
    source = None if source is None else _packed(source)
    truth = None if truth is None else _packed(truth)
    kernel = dispatch.implementation("diffusion", backend, u).residual
    if not kernel(_packed(u), _packed(k), source, uniform_source, truth, weight, stencil, harmonic, out):
        _check_coefficient(k)  # the kernel saw a fault, and only now is k read again, to name the place
    return out


def _run_gradients(
    u: Tensor, k: Tensor, cotangent: Tensor, stencil: list[float], harmonic: bool, backend: str, count: int
) -> list[Tensor]:
    """The gradient by u and, if `count` is 2, that by k."""
    gradients = [memory.empty(u.shape, u) for _ in range(count)]
    kernel = dispatch.implementation("diffusion", backend, u).gradients
    kernel(_packed(u), _packed(k), _packed(cotangent), stencil, harmonic, *gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    u, k, _, _, ctx.stencil, ctx.harmonic, ctx.backend = inputs
    ctx.save_for_backward(u, k)


def _backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    u, k = ctx.saved_tensors
    needs_u, needs_k, needs_source = ctx.needs_input_grad[:3]
    du = dk = df = None
    if torch.is_grad_enabled():  # create_graph
        # Aliases keep the derivatives partial when k was computed from u.
        u, k = (t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in (u, k))
        recomposed = reference.residual(u, k, 0.0, ctx.stencil, ctx.harmonic)
        du, dk = torch.autograd.grad(recomposed, (u, k), cotangent, create_graph=True)
    elif needs_k:
        du, dk = _GRADIENTS(u, k, cotangent, ctx.stencil, ctx.harmonic, ctx.backend, 2)
    elif needs_u:
        (du,) = _GRADIENTS(u, k, cotangent, ctx.stencil, ctx.harmonic, ctx.backend, 1)
    if needs_source:
        df = cotangent.masked_fill(reference.pinned(ctx.stencil, u), 0) if pins(ctx.stencil) else cotangent
    return du, dk, df, None, None, None, None


def _define(schema: str, run: Any, fake: Any) -> Any:
    name = dispatch.LIBRARY.define(schema)
    dispatch.LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"picp_fast::{name}", fake, lib=dispatch.LIBRARY)
    return getattr(torch.ops.picp_fast, name).default


_STENCIL = "float[] stencil, bool harmonic, str backend"
_OPERANDS = f"Tensor u, Tensor k, Tensor? source, float uniform_source, {_STENCIL}"
_RESIDUAL = _define(
    f"diffusion_residual({_OPERANDS}) -> Tensor", _run_residual, lambda u, *_: u.new_empty(u.shape)
)
_SCORE = _define(
    f"diffusion_score({_OPERANDS}, Tensor truth, float weight) -> Tensor",
    _run_residual,
    lambda u, *_: u.new_empty(u.shape),
)
_GRADIENTS = _define(
    f"diffusion_gradients(Tensor u, Tensor k, Tensor cotangent, {_STENCIL}, int count) -> Tensor[]",
    _run_gradients,
    lambda u, *rest: [u.new_empty(u.shape) for _ in range(rest[-1])],
)
torch.library.register_autograd(_RESIDUAL, _backward, setup_context=_save, lib=dispatch.LIBRARY)
