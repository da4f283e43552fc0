"""Fourier blocks with other activations than GELU, and with more modes than tables take."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import picp_fast as pf
from bench import layers, peers
from bench.case import Case, Contest
from bench.layers import Shape

MANY_MODES = [Shape(4, 32, (4096,), 1024), Shape(1, 16, (512, 512), 128), Shape(2, 16, (256, 256), 100)]


class Block(nn.Module):
    """A spectral layer beside a 1x1 convolution, and an activation: as one op, or as the classic three."""

    def __init__(self, spectral: nn.Module, skip: nn.Conv1d, activation: pf.ops.activations.Name) -> None:
        super().__init__()
        self.spectral, self.skip, self.activation = spectral, skip, activation

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.spectral, pf.SpectralConv):
            weights = self.spectral.weight, self.skip.weight.flatten(1), self.skip.bias
            return pf.ops.spectral_conv(x, *weights, activation=self.activation)
        z = self.spectral(x) + self.skip(x.flatten(2)).view_as(x)
        return pf.ops.activations.apply(z, pf.ops.activations.number(self.activation))


def contest(
    work: layers.Work, shape: Shape, device: torch.device, activation: pf.ops.activations.Name | None
) -> Contest:
    """Without an activation, of the spectral layer alone."""
    x, layer = layers.ours(False, shape, device)
    models = [layer, peers.ClassicLayer(layer)]
    if activation:
        skip = nn.Conv1d(shape.width, shape.width, 1, device=device)
        models = [Block(model, skip, activation) for model in models]
    ours, classic = (work(model, x, False) for model in models)
    # Rounding moves a few values across ReLU's kink, and each changes its whole gradient.
    return Contest(ours, {"classic": classic}, tolerance=2e-3 if activation == "relu" else 1e-4)


def cases(device: torch.device) -> Iterator[Case]:
    (usual,) = layers.sized_for(device, layers.SHAPES[:1])
    for way, work in ("forward", layers.inference), ("both ways", layers.both_ways):
        for name in "relu", "silu", "tanh":
            yield Case(f"block {way}", f"{usual}, {name}", None, partial(contest, work, usual, device, name))
        for shape in layers.sized_for(device, MANY_MODES):
            yield Case(f"many modes, layer {way}", str(shape), 1, partial(contest, work, shape, device, None))
            yield Case(
                f"many modes, block {way}", str(shape), 1, partial(contest, work, shape, device, "gelu")
            )
