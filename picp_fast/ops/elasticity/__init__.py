"""The residual of linear elasticity, load - K u / volume at each node, with the boundary free of traction.

`u` and `load` are (batch, d, *nodes) on a grid of d = 2 or 3 axes. Young's modulus is (batch, 1, *grid), on
the nodes or on the elements, and is not checked. `element.py` describes the element.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from picp_fast.ops import dispatch, memory
from picp_fast.ops.elasticity import reference
from picp_fast.ops.elasticity.element import couplings
from picp_fast.ops.fields import packed


def residual(u: Tensor, modulus: Tensor, load: Tensor | None, element: Sequence[float]) -> Tensor:
    """The residual at each node, shaped as `u`."""
    backend = dispatch.choose(u)
    if backend == "reference":
        return reference.residual(u, modulus, load, element)
    return (_run if dispatch.direct(u, modulus, load) else _RESIDUAL)(u, modulus, load, element, backend)


def _run(u: Tensor, modulus: Tensor, load: Tensor | None, element: Sequence[float], backend: str) -> Tensor:
    out = memory.empty(u.shape, u)
    kernel = dispatch.implementation("elasticity", backend, u).residual
    kernel(packed(u), packed(modulus), None if load is None else packed(load), couplings(tuple(element)), out)
    return out


def _elements(u: Tensor) -> tuple[int, ...]:
    return (u.shape[0], 1, *(points - 1 for points in u.shape[2:]))


def _run_products(u: Tensor, v: Tensor, element: Sequence[float], backend: str) -> Tensor:
    out = memory.empty(_elements(u), u)
    dispatch.implementation("elasticity", backend, u).products(packed(u), packed(v), tuple(element), out)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    u, modulus, _, ctx.element, ctx.backend = inputs
    ctx.save_for_backward(u, modulus)


def _backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    u, modulus = ctx.saved_tensors
    needs_u, needs_modulus, needs_load = ctx.needs_input_grad[:3]
    du = d_modulus = None
    volumes = reference.volumes(u)
    v = cotangent / volumes
    if needs_u:  # K is symmetric
        du = _RESIDUAL(v, modulus, None, ctx.element, ctx.backend).mul_(volumes)
    if needs_modulus:
        if torch.is_grad_enabled():  # create_graph
            d_modulus = -reference.products(u, v, ctx.element)
        else:
            d_modulus = _PRODUCTS(u, v, ctx.element, ctx.backend).neg_()
        if modulus.shape[2] == u.shape[2]:
            d_modulus = reference.on_nodes(d_modulus)
    return du, d_modulus, cotangent if needs_load else None, None, None


_RESIDUAL = dispatch.define(
    "elasticity_residual(Tensor u, Tensor modulus, Tensor? load, float[] element, str backend) -> Tensor",
    _run,
    lambda u, *_: u.new_empty(u.shape),
)
_PRODUCTS = dispatch.define(
    "elasticity_products(Tensor u, Tensor v, float[] element, str backend) -> Tensor",
    _run_products,
    lambda u, *_: u.new_empty(_elements(u)),
)
torch.library.register_autograd(_RESIDUAL, _backward, setup_context=_save, lib=dispatch.LIBRARY)
