"""The peers' FNOs, given our weights so that their results can be compared with ours."""

import copy
import itertools
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from unittest.mock import MagicMock

import torch
from torch import Tensor, nn
from torch.nn import functional

import picp_fast as pf

HAVE_NEURALOPERATOR = find_spec("neuralop") is not None


def import_physicsnemo() -> ModuleType:
    """Its FNO. Its other models need timm, whose torchvision does not load beside torch for CPUs."""
    for unused in ("timm", "timm.layers", "timm.layers.attention", "timm.models.swin_transformer", "s3fs"):
        sys.modules.setdefault(unused, MagicMock())
    return import_module("physicsnemo.models.fno")


def _corners(modes: Sequence[int]) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Each corner's place in a full spectrum, and in our weight."""
    halves = [[(slice(m), slice(m, None)), (slice(-m, None), slice(m))] for m in modes[:-1]]
    for corner in itertools.product(*halves, [(slice(modes[-1]), slice(None))]):
        yield tuple(zip(*corner, strict=True))


class ClassicLayer(nn.Module):
    """rfftn, an einsum for each corner of modes, and irfftn."""

    def __init__(self, ours: pf.SpectralConv) -> None:
        super().__init__()
        weight = torch.view_as_complex(ours.weight.detach())
        self.places = [place for place, _ in _corners(ours.modes)]
        for index, (_, part) in enumerate(_corners(ours.modes), 1):
            self.register_parameter(
                f"weights{index}", nn.Parameter(weight[(..., *part)].contiguous().clone())
            )

    def forward(self, x: Tensor) -> Tensor:
        axes = tuple(range(2, x.ndim))
        spectrum = torch.fft.rfftn(x.to(self.weights1.real.dtype), dim=axes)  # autocast gives it bfloat16
        mixed = spectrum.new_zeros(len(x), self.weights1.shape[1], *spectrum.shape[2:])
        for place, weight in zip(self.places, self.parameters(), strict=True):
            mixed[(..., *place)] = torch.einsum("bi...,io...->bo...", spectrum[(..., *place)], weight)
        return torch.fft.irfftn(mixed, s=x.shape[2:], dim=axes)


def _convolution(ours: nn.Linear) -> nn.Conv1d:
    layer = nn.Conv1d(ours.in_features, ours.out_features, 1).to(ours.weight)
    layer.load_state_dict({"weight": ours.weight[..., None], "bias": ours.bias})
    return layer


class ClassicFNO(nn.Module):
    """The model of Li et al., with linear layers on channels last at both ends."""

    def __init__(self, ours: pf.FNO) -> None:
        super().__init__()
        self.padding, self.dropout = ours.padding, nn.Dropout(ours.dropout)
        self.lift, self.hidden, self.output = map(copy.deepcopy, (ours.lift, ours.hidden, ours.output))
        self.spectral = nn.ModuleList(ClassicLayer(block.spectral) for block in ours.blocks)
        self.skips = nn.ModuleList(_convolution(block.skip) for block in ours.blocks)

    def forward(self, x: Tensor) -> Tensor:
        batch, _, *grid = x.shape
        axes = torch.meshgrid(
            [torch.arange(n, dtype=x.dtype, device=x.device) / n for n in grid], indexing="ij"
        )
        h = torch.cat([x.movedim(1, -1), torch.stack(axes, -1).expand(batch, *grid, -1)], -1)
        h = self.lift(h).movedim(-1, 1).contiguous()
        if self.padding:
            h = functional.pad(h, [0, self.padding] * len(grid))
        for index, (spectral, skip) in enumerate(zip(self.spectral, self.skips, strict=True)):
            h = spectral(h) + skip(h.flatten(2)).view_as(h)
            if index < len(self.skips) - 1:
                h = functional.gelu(h)
            h = self.dropout(h)
        h = h[(..., *map(slice, grid))].movedim(1, -1)
        return self.output(functional.gelu(self.hidden(h))).movedim(-1, 1)


def _n_modes(modes: Sequence[int]) -> tuple[int, ...]:
    return (*[2 * m for m in modes[:-1]], 2 * modes[-1] - 2)


@torch.no_grad()
def neuraloperator_layer(ours: pf.SpectralConv) -> nn.Module:
    from neuralop.layers.spectral_convolution import SpectralConv

    layer = SpectralConv(ours.in_channels, ours.out_channels, _n_modes(ours.modes), bias=False)
    layer.weight.tensor.copy_(torch.view_as_complex(ours.weight))
    return layer.to(ours.weight.device)


@torch.no_grad()
def neuraloperator_fno(ours: pf.FNO) -> nn.Module:
    """Its FNO, cut down to the same layers as ours: a linear lift, and no MLP in the blocks."""
    from neuralop.models import FNO

    model = FNO(
        _n_modes(ours.modes),
        ours.in_channels,
        ours.out_channels,
        ours.width,
        n_layers=len(ours.blocks),
        lifting_channel_ratio=0,
        projection_channel_ratio=(ours.hidden.out_features + 0.5) / ours.width,
        use_channel_mlp=False,
    )
    # Without its MLP a block would still apply GELU twice, once on each side of the gap.
    activations = itertools.cycle([functional.gelu, nn.Identity()])
    model.fno_blocks.non_linearity = lambda h: next(activations)(h)
    pointwise = [*model.lifting.fcs, *model.projection.fcs]
    for theirs, layer in zip(pointwise, (ours.lift, ours.hidden, ours.output), strict=True):
        theirs.load_state_dict(_convolution(layer).state_dict())
    for conv, skip, block in zip(
        model.fno_blocks.convs, model.fno_blocks.fno_skips, ours.blocks, strict=True
    ):
        conv.weight.tensor.copy_(torch.view_as_complex(block.spectral.weight))
        conv.bias.copy_(block.skip.bias.view_as(conv.bias))
        skip.conv.weight.copy_(block.skip.weight[..., None])
    return model.to(ours.lift.weight.device)
