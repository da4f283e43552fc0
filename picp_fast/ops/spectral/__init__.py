"""The spectral convolution, alone or as a whole Fourier block."""

from collections.abc import Sequence

import torch
from torch import Tensor

from picp_fast.ops import activations, dispatch, plans
from picp_fast.ops.layer import check_field, check_parameter
from picp_fast.ops.spectral import passes
from picp_fast.ops.spectral.factorized import factorized_conv
from picp_fast.ops.spectral.transforms import irfftn, rfftn

__all__ = ["MOST_AXES", "consuming_block", "factorized_conv", "irfftn", "rfftn", "spectral_conv"]

MOST_AXES = 4


def spectral_conv(
    x: Tensor,
    weight: Tensor,
    skip: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: activations.Name | None = None,
    gelu: bool = False,
    output_shape: Sequence[int] | None = None,
    frequencies: Sequence[Sequence[tuple[int, int]]] | None = None,
) -> Tensor:
    """A spectral convolution or a whole Fourier block, computed on the kept modes alone.

    The result is `activation(irfftn(weight · rfftn(x)) + skip · x + bias)`, and is differentiable.

        y = pf.ops.spectral_conv(x, layer.weight, skip.weight, skip.bias, activation="gelu")

    Args:
        x: `(batch, inputs, *grid)`, on one to four axes.
        weight: `(inputs, outputs, *modes, 2)`, with real and imaginary parts last. On a leading axis of K
            modes, entry j is frequency j - K//2. On the last it is j. Modes that a grid cannot hold are left
            out.
        skip: `(outputs, inputs)`, the weight of a 1x1 convolution beside the spectral one.
        bias: `(outputs,)`.
        activation: "gelu", "relu", "silu", "tanh" or None.
        gelu: True is short for `activation="gelu"`.
        output_shape: another grid of the same domain to evaluate the result on. It takes no `skip`.
        frequencies: for other conventions. For each leading axis, and each entry of the weight along it, the
            frequency that the entry reads and the one that it writes.
    """
    shape = dispatch.shape_of(weight)
    if not 1 <= len(shape) - 3 <= MOST_AXES or shape[-1] != 2 or 0 in shape:
        raise ValueError(
            "expected a non-empty real weight of shape (inputs, outputs, *modes, 2) with one to four "
            f"axes of modes, got {tuple(weight.shape)}"
        )
    inputs, outputs = shape[:2]
    check_field(x, inputs, axes=weight.ndim - 3)
    check_parameter("skip weight", skip, outputs, inputs)
    check_parameter("bias", bias, outputs)
    grid = smallest = output_grid = tuple(dispatch.shape_of(x)[2:])
    if output_shape is not None:
        output_grid = tuple(output_shape)
        if len(output_grid) != len(grid) or min(output_grid) < 1:
            raise ValueError(f"expected an output_shape of {len(grid)} positive sizes, got {output_grid}")
        if skip is not None and output_grid != grid:
            raise ValueError(f"a skip needs the output on the input's grid {grid}, got {output_grid}")
        smallest = tuple([min(sizes) for sizes in zip(grid, output_grid, strict=True)])
    weight = _cropped(weight, smallest, leading=frequencies is None)
    listed = () if frequencies is None else _listed(frequencies, shape[2:-2], grid, output_grid)
    return passes.layer(x, (weight, skip, bias), output_grid, activations.number(activation, gelu), listed)


def consuming_block(x: Tensor, weight: Tensor, skip: Tensor, bias: Tensor, gelu: bool) -> Tensor:
    """`spectral_conv` on a field that nothing else will use, so that the result may take its memory.

    That halves a model's peak memory in inference. The C++ kernel allows it: it reads all channels of some
    points before it writes them.
    """
    if (
        plans.needs_gradient((x, weight, skip, bias))
        or not dispatch.is_eager()
        or dispatch.choose(x) != "cpu"
        or not (x.is_contiguous() and x.numel() and weight.shape[:2] == skip.shape == (x.shape[1],) * 2)
        or not all(t.dtype == torch.float32 and t.is_cpu for t in (x, weight, skip, bias))
    ):
        return spectral_conv(x, weight, skip, bias, gelu=gelu)
    passes.overwrite((x, _cropped(weight, x.shape[2:], leading=True), skip, bias), int(gelu), "cpu")
    return x


def _listed(
    frequencies: Sequence[Sequence[tuple[int, int]]], modes: Sequence[int], *grids: Sequence[int]
) -> tuple[int, ...]:
    """The frequencies that are read and then those that are written, each as its alias nearest to 0."""
    if [len(pairs) for pairs in frequencies] != list(modes):
        raise ValueError(f"expected {list(modes)} pairs of frequencies for the weight's leading axes")
    listed = []
    for side, grid in enumerate(grids):
        for pairs, size in zip(frequencies, grid, strict=False):
            aliases = [(pair[side] + size // 2) % size - size // 2 for pair in pairs]
            if len(set(aliases)) < len(aliases):
                raise ValueError(f"expected frequencies that differ on {size} points, got {list(pairs)}")
            listed += aliases
    return tuple(listed)


def _cropped(weight: Tensor, grid: Sequence[int], leading: bool) -> Tensor:
    *centred, last, _ = dispatch.shape_of(weight)[2:]
    for axis, modes in enumerate(centred if leading else []):
        if modes > grid[axis]:
            weight = weight.narrow(2 + axis, modes // 2 - grid[axis] // 2, grid[axis])
    return weight.narrow(-2, 0, grid[-1] // 2 + 1) if last > grid[-1] // 2 + 1 else weight
