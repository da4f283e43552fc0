"""The Fourier Neural Operator of Li et al., on fused blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from picp_fast import ops
from picp_fast._utils.checks import checked_count
from picp_fast._utils.private import has_global_hooks, has_hooks
from picp_fast.nn.dropout import Dropout
from picp_fast.nn.spectral_conv import SpectralConv, checked_modes
from picp_fast.ops.layer import check_field, without_autocast
from picp_fast.ops.spectral import consuming_block

HEAD_WIDTH = 128


class FourierBlock(nn.Module):
    """`gelu(spectral(x) + skip(x))` as one op, then dropout. `spectral` and `skip` only hold parameters."""

    def __init__(self, width: int, modes: Sequence[int], gelu: bool, dropout: float) -> None:
        super().__init__()
        self.spectral = SpectralConv(width, width, modes)
        self.skip = nn.Linear(width, width)
        self.gelu = gelu
        self.dropout = Dropout(dropout) if dropout else None

    def forward(self, x: Tensor, lift: Tensor | None = None, consume: bool = False) -> Tensor:
        """Given `lift`, a matrix `(width, channels)`, this is the block applied to `lift · x`.

        Both branches are linear, so the lift moves into their weights. The block then transforms a few
        channels and not `width` of them, and the lifted field never exists.

        With `consume`, the result may overwrite x.
        """
        weight: Tensor = self.spectral.weight
        skip: Tensor = self.skip.weight
        if lift is not None:
            with without_autocast(x):
                weight, skip = ops.linear(weight.unsqueeze(0), lift.T).squeeze(0), skip @ lift
        block = consuming_block if consume else ops.spectral_conv
        y = block(x, weight, skip, self.skip.bias, gelu=self.gelu)
        return y if self.dropout is None else self.dropout(y)


class FNO(nn.Module):
    """Maps `(batch, in_channels, *grid)` to `(batch, out_channels, *grid)`, in one to three dimensions.

    A linear lift to `width` channels, `layers` Fourier blocks with GELU between them, and a head with
    128 hidden channels.

    Args:
        modes: per axis, as in `SpectralConv`.
        coordinates: whether to append each point's position, i/N on each axis, to its channels.
        padding: points of zeros after the lifted field's far end, on each axis, for fields that are not
            periodic. They are cut off again before the head.
        dropout: the probability of dropping a value after each block, in training.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        modes: int | Sequence[int],
        width: int = 32,
        layers: int = 4,
        coordinates: bool = True,
        padding: int = 0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.in_channels = checked_count("in_channels", in_channels)
        self.out_channels = checked_count("out_channels", out_channels)
        self.modes = checked_modes(modes)
        self.width = checked_count("width", width)
        self.coordinates = bool(coordinates)
        self.padding = checked_count("padding", padding, least=0)
        if not 0 <= dropout < 1:
            raise ValueError(f"expected dropout in [0, 1), got {dropout}")
        self.dropout = float(dropout)

        self.lift = nn.Linear(self.in_channels + len(self.modes) * self.coordinates, self.width)
        self.blocks = nn.ModuleList(
            FourierBlock(self.width, self.modes, gelu=index < layers - 1, dropout=self.dropout)
            for index in range(checked_count("layers", layers))
        )
        self.hidden = nn.Linear(self.width, HEAD_WIDTH)
        self.output = nn.Linear(HEAD_WIDTH, self.out_channels)

    @property
    def config(self) -> dict[str, Any]:
        """The arguments that build this model again, ready for JSON."""
        names = ("in_channels", "out_channels", "width", "coordinates", "padding", "dropout")
        return {name: getattr(self, name) for name in names} | {
            "modes": [*self.modes],
            "layers": len(self.blocks),
        }

    def forward(self, x: Tensor) -> Tensor:
        check_field(x, self.in_channels, axes=len(self.modes))
        grid = x.shape[2:]
        h = self._features(x)
        if self.padding:
            h = functional.pad(h, [0, self.padding] * len(grid))
        lift = torch.cat([self.lift.weight, self.lift.bias.unsqueeze(1)], dim=1)
        later = {"consume": True} if self._blocks_are_private() else {}
        for index, block in enumerate(self.blocks):
            h = block(h, lift) if index == 0 else block(h, **later)
        if self.padding:
            h = functional.pad(h, [0, -self.padding] * len(grid))
        return ops.mlp(h, self.hidden.weight, self.hidden.bias, self.output.weight, self.output.bias)

    def _blocks_are_private(self) -> bool:
        """Whether, in inference, no hook and no user's module can keep a field that passes between blocks."""
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or has_global_hooks():
            return False
        return all(
            type(module) in (FourierBlock, Dropout) and not (has_hooks(module) or "forward" in vars(module))
            for block in self.blocks
            for module in (block, getattr(block, "dropout", None))
            if module is not None
        )

    def _features(self, x: Tensor) -> Tensor:
        """x, its coordinates, and ones, which carry the lift's bias and become zeros in the padding."""
        batch, _, *grid = x.shape
        extras = []
        for axis, size in enumerate(grid if self.coordinates else []):
            positions = torch.linspace(0, 1 - 1 / size, size, dtype=x.dtype, device=x.device)
            extras.append(positions.view(size, *[1] * (len(grid) - 1 - axis)))
        extras.append(x.new_ones(()))
        return torch.cat([x, *[extra.expand(batch, 1, *grid) for extra in extras]], dim=1)
