"""An FNO's forward pass as plain functions of its weights, for layers that need not be called."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from picp_fast import ops
from picp_fast.ops import dispatch, elementwise, memory, plans
from picp_fast.ops.layer import without_autocast
from picp_fast.ops.spectral import consuming_block, factorized_conv


class Form(NamedTuple):
    """What a block does with its weights."""

    gelu: bool
    factorized_modes: tuple[int, ...] | None
    dropout: float | None


class Block(NamedTuple):
    """A Fourier block as data."""

    weights: Sequence[Tensor]  # the spectral weight, the skip's, and its bias
    form: Form


def run(
    x: Tensor, lift: Sequence[Tensor], blocks: Sequence[Block], head: Sequence[Tensor], coordinates: bool,
    margins: Sequence[int],
) -> Tensor:  # fmt: skip
    """`fno`, as a single plan if it needs no gradient.

    In training each layer is a node with plans of its own. Autograd then frees what a layer saved as soon as
    the backward pass has left it, and DDP sends its gradients while the next layer's are computed.
    """
    tensors = (x, *lift, *[weight for each in blocks for weight in each.weights], *head)
    return _planned(fno, tensors, tuple([each.form for each in blocks]), coordinates, tuple(margins))


def fno(x: Tensor, *arguments: Any) -> Tensor:
    """The whole model, given the weights of the lift, the blocks and the head, and then its options."""
    lift, lift_bias, *weights, w1, b1, w2, b2, forms, coordinates, margins = arguments
    first, *others = (Block(weights[3 * index : 3 * index + 3], form) for index, form in enumerate(forms))
    h = lifted_block(x, (lift, lift_bias), first, coordinates, margins)
    for each in others:
        h = block(h, each, consume=True)
    return ops.mlp(padded(h, [-margin for margin in margins]), w1, b1, w2, b2)


def block(x: Tensor, layer: Block, consume: bool = False) -> Tensor:
    """A Fourier block. With `consume`, the result may overwrite x."""
    (weight, skip, bias), form = layer
    if form.factorized_modes:
        y = factorized_conv(x, weight, skip, bias, modes=form.factorized_modes, gelu=form.gelu)
    else:
        y = (consuming_block if consume else ops.spectral_conv)(x, weight, skip, bias, gelu=form.gelu)
    return y if form.dropout is None else elementwise.dropout(y, form.dropout)


def lifted_block(
    x: Tensor, lift: Sequence[Tensor], layer: Block, coordinates: bool, margins: Sequence[int]
) -> Tensor:
    """The lift and the first block.

    Both branches of the block are linear, so the lift moves into their weights. The block then transforms a
    few channels and not all of its width, and the lifted field never exists. A channel of ones carries the
    lift's bias, and becomes zeros in the padding.
    """
    h = _planned(_with_ones, (x,), coordinates, tuple(margins))
    matrix, (weight, skip, bias) = torch.cat([lift[0], lift[1].unsqueeze(1)], dim=1), layer.weights
    with without_autocast(x):
        weight, skip = ops.linear(weight.unsqueeze(0), matrix.T).squeeze(0), skip @ matrix
    return block(h, Block((weight, skip, bias), layer.form))


def features(x: Tensor, coordinates: bool, *constants: Tensor) -> Tensor:
    """x, perhaps its coordinates, and a channel for each constant."""
    grid, extras = dispatch.shape_of(x)[2:], []
    for axis, size in enumerate(grid if coordinates else []):
        if isinstance(size, int):
            positions = torch.linspace(0, 1 - 1 / size, size, dtype=x.dtype, device=x.device)
        else:  # linspace would fix the size in an export for any grid
            positions = (torch.arange(size, device=x.device) / size).to(x.dtype)
        extras.append(positions.view(size, *[1] * (len(grid) - 1 - axis)))
    channels = [x, *[t.expand(x.shape[0], 1, *grid) for t in (*extras, *constants)]]
    if not (x.is_cpu and dispatch.is_eager() and dispatch.direct(x)):
        return torch.cat(channels, dim=1)
    shape = x.shape[0], x.shape[1] + len(channels) - 1, *grid
    return torch.cat(
        channels, dim=1, out=memory.empty(shape, x)
    )  # fresh pages would take a twentieth of a call


def padded(x: Tensor, margins: Sequence[int]) -> Tensor:
    """x with so many zeros after each axis. A negative margin cuts points off."""
    return functional.pad(x, [n for margin in reversed(margins) for n in (0, margin)]) if margins else x


def _with_ones(x: Tensor, coordinates: bool, margins: Sequence[int]) -> Tensor:
    return padded(features(x, coordinates, x.new_ones(())), margins)


def _planned(function: plans.Pass, tensors: tuple[Tensor, ...], *options: Any) -> Tensor:
    """By a plan, if the function runs on kernels and needs no gradient."""
    backend = dispatch.choose(tensors[0], transformable=True)
    if backend == "reference" or plans.needs_gradient(tensors):
        return function(*tensors, *options)
    return plans.run(function, tensors, *options)
