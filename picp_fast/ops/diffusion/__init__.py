"""The diffusion residual f + div(k grad u), alone or fused with the conformal score.

Tensors are (batch, 1, *grid), of one shape, type and device, with any strides. `stencil.py` describes the
stencil. A k that is not positive and finite raises, on a GPU in a later call. There, and where nothing can
raise (in a CUDA graph, and while the reference is traced or transformed), the residual is NaN at that point.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from picp_fast.ops import dispatch, memory
from picp_fast.ops.diffusion import reference
from picp_fast.ops.diffusion.stencil import pins
from picp_fast.ops.fields import packed, positive, refuse_flagged


def residual(
    u: Tensor, k: Tensor, source: Tensor | float, stencil: Sequence[float], harmonic: bool, check: bool = True
) -> Tensor:
    """Without `check`, k is taken on trust."""
    backend = dispatch.choose(u)
    if backend != "reference":
        run = _run_residual if dispatch.direct(u, k, source) else _RESIDUAL
        return run(u, k, *_split(source), stencil, harmonic, backend, check)
    return reference.residual(u, positive("coefficient", k) if check else k, source, stencil, harmonic)


def score(
    u: Tensor,
    k: Tensor,
    source: Tensor | float,
    stencil: Sequence[float],
    harmonic: bool,
    truth: Tensor,
    weight: float,
    check: bool = True,
) -> Tensor:
    """|truth - u| / (1 + weight · |residual|). Fused, unless it needs a gradient or the types differ."""
    backend = dispatch.choose(u)
    needs_gradient = torch.is_grad_enabled() and any(
        isinstance(t, Tensor) and t.requires_grad for t in (u, k, source, truth)
    )
    if backend == "reference" or needs_gradient or truth.dtype != u.dtype:
        return reference.score(residual(u, k, source, stencil, harmonic, check), u, truth, weight)
    run = _run_residual if dispatch.direct(u, k, source, truth) else _SCORE
    return run(u, k, *_split(source), stencil, harmonic, backend, check, truth, weight)


def _split(source: Tensor | float) -> tuple[Tensor | None, float]:
    return (source, 0.0) if isinstance(source, Tensor) else (None, source)


def _run_residual(
    u: Tensor,
    k: Tensor,
    source: Tensor | None,
    uniform_source: float,
    stencil: Sequence[float],
    harmonic: bool,
    backend: str,
    check: bool,
    truth: Tensor | None = None,
    weight: float = 0.0,
) -> Tensor:
    out = memory.empty(u.shape, u)
    source = None if source is None else packed(source)
    truth = None if truth is None else packed(truth)
    kernel = dispatch.implementation("diffusion", backend, u).residual
    faulty = kernel(packed(u), packed(k), source, uniform_source, truth, weight, stencil, harmonic, out)
    if check:
        refuse_flagged("coefficient", k, faulty)
    return out


def _run_gradients(
    u: Tensor, k: Tensor, cotangent: Tensor, stencil: list[float], harmonic: bool, backend: str, count: int
) -> list[Tensor]:
    """The gradient by u and, if `count` is 2, that by k."""
    gradients = [memory.empty(u.shape, u) for _ in range(count)]
    kernel = dispatch.implementation("diffusion", backend, u).gradients
    kernel(packed(u), packed(k), packed(cotangent), stencil, harmonic, *gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    u, k, _, _, ctx.stencil, ctx.harmonic, ctx.backend, _ = inputs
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
    return du, dk, df, None, None, None, None, None


_STENCIL = "float[] stencil, bool harmonic, str backend"
_OPERANDS = f"Tensor u, Tensor k, Tensor? source, float uniform_source, {_STENCIL}, bool check"
_RESIDUAL = dispatch.define(
    f"diffusion_residual({_OPERANDS}) -> Tensor", _run_residual, lambda u, *_: u.new_empty(u.shape)
)
_SCORE = dispatch.define(
    f"diffusion_score({_OPERANDS}, Tensor truth, float weight) -> Tensor",
    _run_residual,
    lambda u, *_: u.new_empty(u.shape),
)
_GRADIENTS = dispatch.define(
    f"diffusion_gradients(Tensor u, Tensor k, Tensor cotangent, {_STENCIL}, int count) -> Tensor[]",
    _run_gradients,
    lambda u, *rest: [u.new_empty(u.shape) for _ in range(rest[-1])],
)
torch.library.register_autograd(_RESIDUAL, _backward, setup_context=_save, lib=dispatch.LIBRARY)
