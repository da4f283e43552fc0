"""The Fourier Neural Operator of Li et al., on fused blocks."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor, nn
from torch.nn import functional

from picp_fast import ops
from picp_fast._utils.checks import checked_count
from picp_fast._utils.private import member
from picp_fast.nn import network
from picp_fast.nn.dropout import Dropout
from picp_fast.nn.fusion import is_bare, parameters_of, pointwise
from picp_fast.nn.padding import Padding, Points, checked_padding
from picp_fast.nn.resampling import checked_shape, resampled
from picp_fast.nn.spectral_conv import SpectralConv, checked_modes
from picp_fast.ops import dispatch
from picp_fast.ops.layer import check_field

HEAD_WIDTH = 128
_STATE = "_extra_state"  # the key under which torch's tools expect what is neither parameter nor buffer


class FourierBlock(nn.Module):
    """`gelu(spectral(x) + skip(x))`, then dropout, for x `(batch, width, *grid)`.

    It is one op, unless something is attached to `spectral` or `skip`. Then they are called.
    """

    def __init__(
        self, width: int, modes: Sequence[int], gelu: bool, dropout: float, factorized: bool = False
    ) -> None:
        super().__init__()
        self.spectral = SpectralConv(width, width, modes, factorized)
        self.skip = nn.Linear(width, width)
        self.gelu = gelu
        self.dropout = Dropout(dropout) if dropout else None

    def forward(self, x: Tensor) -> Tensor:
        if weights := self.fusable_weights():
            y = network.block(x, network.Block(weights, self.form(dropout=None)))
        else:
            y = self.spectral(x) + pointwise(self.skip, x)
            y = functional.gelu(y) if self.gelu else y
        return y if self.dropout is None else self.dropout(y)

    def fusable_weights(self) -> tuple[Tensor, ...] | None:
        """The spectral weight, the skip's and its bias, if neither module needs to be called."""
        spectral = parameters_of(member(self, "spectral"), SpectralConv, "weight")
        skip = parameters_of(member(self, "skip"), nn.Linear, "weight", "bias")
        return spectral and skip and spectral + skip

    def form(self, dropout: float | None) -> network.Form:
        """What the block does with its weights."""
        spectral = member(self, "spectral")
        return network.Form(self.gelu, spectral.modes if spectral.factorized else None, dropout)


class FNO(nn.Module):
    """A Fourier Neural Operator: maps `(batch, in_channels, *grid)` to `(batch, out_channels, *grid)`.

    A linear `lift` to `width` channels, Fourier `blocks` with GELU between them, and a head of two linear
    layers, `hidden` and `output`, with 128 channels between them. A trained model runs on any grid.

        model = pf.FNO(1, 1, modes=(12, 12), padding=0.125)
        y = model(torch.randn(20, 1, 64, 64))

    Neighbouring layers run as one kernel. A layer with a hook, an adapter or a parametrization, or one
    that you replaced, is called instead: a linear layer on channels last, as `nn.Linear` expects.

    Args:
        in_channels: channels of the input.
        out_channels: channels of the result.
        modes: the Fourier modes to keep on each axis, as in `SpectralConv`. There are one to four axes.
        width: channels in the blocks.
        layers: the number of blocks.
        coordinates: whether to append each point's position, i/N on each axis, to its channels.
        padding: zeros after the lifted field's far end, for fields that are not periodic. They are cut off
            again before the head. A float is a fraction of each axis, and a sequence has one for each. An
            integer counts points on the training grid, which the model notes and stores with its weights.
        dropout: the probability of dropping a value after each block, in training.
        factorized: whether each spectral layer is a sum of 1D layers, as in `SpectralConv`.
    """

    factorized = False  # for models that version 0.1 pickled

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        modes: int | Sequence[int],
        width: int = 32,
        layers: int = 4,
        coordinates: bool = True,
        padding: float | Sequence[float] = 0,
        dropout: float = 0.0,
        factorized: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels = checked_count("in_channels", in_channels)
        self.out_channels = checked_count("out_channels", out_channels)
        self.modes = checked_modes(modes)
        self.width = checked_count("width", width)
        self.coordinates = bool(coordinates)
        self.padding = padding
        if not 0 <= dropout < 1:
            raise ValueError(f"expected dropout in [0, 1), got {dropout}")
        self.dropout = float(dropout)
        self.factorized = bool(factorized)

        self.lift = nn.Linear(self.in_channels + len(self.modes) * self.coordinates, self.width)
        self.blocks = nn.ModuleList(
            FourierBlock(self.width, self.modes, index < layers - 1, self.dropout, self.factorized)
            for index in range(checked_count("layers", layers))
        )
        self.hidden = nn.Linear(self.width, HEAD_WIDTH)
        self.output = nn.Linear(HEAD_WIDTH, self.out_channels)

    @property
    def padding(self) -> Padding:
        """The padding as it was given. It can be set."""
        return self._padding

    @padding.setter
    def padding(self, padding: float | Sequence[float]) -> None:
        self._padding = given = checked_padding(padding, len(self.modes))
        self._points = Points(given) if given and isinstance(given, int) else None

    @property
    def config(self) -> dict[str, Any]:
        """The arguments that build this model again, ready for JSON."""
        names = ("in_channels", "out_channels", "width", "coordinates", "padding", "dropout", "modes")
        values = {name: getattr(self, name) for name in names} | {"layers": len(self.blocks)}
        if self.factorized:  # only then, so that other models still match their stored checkpoints
            values["factorized"] = True
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    def forward(self, x: Tensor, output_shape: Sequence[int] | None = None) -> Tensor:
        """`output_shape` gives the result on another grid of the same domain.

        It is interpolated: by its Fourier series or, if the model is padded, by local cubics.
        """
        check_field(x, self.in_channels, axes=len(self.modes))
        shape = None if output_shape is None else checked_shape(output_shape, len(self.modes))
        margins = self._margins(dispatch.shape_of(x)[2:])
        lift, hidden, output = (
            parameters_of(member(self, name), nn.Linear, "weight", "bias")
            for name in ("lift", "hidden", "output")
        )
        blocks = [_fused(block) for block in member(self, "blocks")]
        if lift and hidden and output and all(blocks):
            y = network.run(
                x, lift, cast(list[network.Block], blocks), hidden + output, self.coordinates, margins
            )
        else:
            y = self._calling_layers(x, margins)
        return y if shape is None else resampled(y, shape, periodic=not any(margins))

    def _calling_layers(self, x: Tensor, margins: Sequence[int]) -> Tensor:
        """`network.fno`, for a model in which some layers have to be called. The others stay fused."""
        first, *others = self.blocks
        fused = _fused(first)
        if fused and (lift := parameters_of(self.lift, nn.Linear, "weight", "bias")):
            h = network.lifted_block(x, lift, fused, self.coordinates, margins)
        else:
            h = first(network.padded(pointwise(self.lift, network.features(x, self.coordinates)), margins))
        for block in others:
            private = bool(fused)  # whether no hook and no user's module can have kept h
            fused = _fused(block)
            h = network.block(h, fused, consume=private) if fused else block(h)
        h = network.padded(h, [-margin for margin in margins])
        hidden = parameters_of(self.hidden, nn.Linear, "weight", "bias")
        output = parameters_of(self.output, nn.Linear, "weight", "bias")
        if hidden and output:
            return ops.mlp(h, *hidden, *output)
        return pointwise(self.output, functional.gelu(pointwise(self.hidden, h))).contiguous()

    def _margins(self, grid: Sequence[int]) -> list[int]:
        """The points of padding on each axis, or none at all."""
        if self._points is not None:
            return self._points.on(grid)
        if not (padding := self._padding):
            return []
        fractions = padding if isinstance(padding, tuple) else [padding] * len(grid)
        return [round(fraction * size) for fraction, size in zip(fractions, grid, strict=True)]

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(state, prefix, *rest)
        if self._points is not None and (points := self._points.state(len(self.modes))) is not None:
            state[prefix + _STATE] = points

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        points = state.pop(prefix + _STATE, None)  # torch passes a copy
        # A partial state, such as an adapter's, says nothing about the grid.
        whole = all(prefix + name in state for name, _ in self.named_parameters())
        if self._points is not None and (points is not None or whole):
            self._points = self._points.loaded(points)
        super()._load_from_state_dict(state, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "padding" in state:  # pickled by version 0.1
            self.padding = vars(self).pop("padding")
            self._points = self._points and self._points.loaded(None)


def _fused(block: nn.Module) -> network.Block | None:
    """A block as plain data, if nothing can see what enters or leaves it."""
    if not is_bare(block, FourierBlock):
        return None
    dropout = member(block, "dropout")
    if (dropout is None or is_bare(dropout, Dropout)) and (weights := block.fusable_weights()):
        return network.Block(weights, block.form(dropout.p if dropout and dropout.training else None))
    return None
