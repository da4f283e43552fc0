"""A model together with its transforms, and the file that stores them."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from picp_fast._utils import provenance
from picp_fast._utils.files import Format, PathLike, tensors_of
from picp_fast.nn import FNO
from picp_fast.ops.dispatch import shape_of
from picp_fast.training.transforms import Chain, ChannelsLast, Log, Normalize, Transform

FORMAT = Format("picp_fast surrogate", version=3)
# All that a file can ask us to build.
STORABLE: dict[str, type[Transform]] = {"ChannelsLast": ChannelsLast, "Log": Log, "Normalize": Normalize}


class Surrogate(nn.Module):
    """A model with the transforms of its inputs and outputs, so that it works in physical units.

    `pf.train` returns one. A call computes `outputs.decode(model(inputs.encode(x)))`.

    `inputs` and `outputs` are each a transform or a list, written from the physical side towards the model:
    `[Log(), Normalize()]` means the same on both. Tensors are `(batch, channels, *grid)`, of any real dtype,
    bool included, and are converted to the model's.

    With `quantiles`, a lower one, 0.5 and an upper one, the model has three times the channels of the
    solution: all lower quantiles, then the medians, then the upper quantiles.
    """

    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        inputs: Transform | Sequence[Transform] | None = None,
        outputs: Transform | Sequence[Transform] | None = None,
        quantiles: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        levels = self.quantiles = None if quantiles is None else tuple(map(float, quantiles))
        if levels is not None and not (len(levels) == 3 and 0 < levels[0] < levels[1] < levels[2] < 1):
            raise ValueError(f"expected three rising quantiles, such as (0.05, 0.5, 0.95), got {quantiles!r}")
        if not callable(model):
            raise TypeError(f"expected a callable model, got {type(model).__name__}")
        self.model = model
        self.inputs = Chain(inputs)
        self.outputs = Chain(outputs)

    @property
    def trained_on(self) -> Tensor:
        """A hash of each y that `pf.train` has shown it. A band must not be calibrated on those."""
        return self._record["hashes"]

    @property
    def channel_names(self) -> provenance.ChannelNames | None:
        """Of the inputs and of the outputs, if it was trained on data that have names."""
        return self._record["channel_names"]

    @property
    def _record(self) -> provenance.Record:
        return next(iter(provenance.records([self.model, self])), provenance.empty())

    def forward(self, x: Tensor) -> Tensor:
        return self.decode(self.model(self.inputs.encode(self.convert(x, "x"))))

    def decode(self, output: Tensor) -> Tensor:
        """The model's output in physical units. The transforms are monotonic, so a quantile stays one."""
        if self.quantiles is None:
            return self.outputs.decode(output)
        axis = -1 if any(isinstance(step, ChannelsLast) for step in self.outputs) else 1
        if shape_of(output)[axis] % 3:
            raise ValueError(f"expected three output channels for each one of y, got {output.shape[axis]}")
        return torch.cat([self.outputs.decode(part) for part in output.chunk(3, axis)], 1)

    def convert(self, batch: Tensor, name: str) -> Tensor:
        """Checked samples in the model's dtype."""
        if not isinstance(batch, Tensor) or batch.is_complex():
            got = batch.dtype if isinstance(batch, Tensor) else type(batch).__name__
            raise TypeError(f"expected {name} to be a real torch.Tensor, got {got}")
        if batch.ndim < 3:
            raise ValueError(f"expected {name} shaped (batch, channels, *grid), got {tuple(batch.shape)}")
        for parameter in self.parameters():
            if parameter.is_floating_point():
                return batch.to(parameter.dtype)
        return batch if batch.is_floating_point() else batch.float()

    @torch.no_grad()
    def fit_transforms(self, x: Tensor, y: Tensor) -> Self:
        """Fit the transforms that have no statistics yet to these training samples. `pf.train` calls this."""
        self.inputs.fit(self.convert(x, "x"), "x")
        self.outputs.fit(self.convert(y, "y"), "y")
        return self

    def save(self, path: PathLike) -> None:
        """Write the weights, the transforms and a `pf.FNO`'s architecture to a safetensors file."""
        FORMAT.write(path, tensors_of(self) | {"trained_on": self.trained_on}, self.header())

    def header(self) -> dict[str, Any]:
        """All of its file but the tensors. It raises if a transform cannot be saved."""
        return {
            "fno": self.model.config if type(self.model) is FNO else None,
            "inputs": [_describe(step) for step in self.inputs],
            "outputs": [_describe(step) for step in self.outputs],
            "quantiles": self.quantiles,
            "trained_channels": self._record["channels"],
            "channel_names": self.channel_names,
        }

    @classmethod
    def load(cls, path: PathLike, model: nn.Module | None = None) -> Self:
        """The saved surrogate, in eval mode. A `pf.FNO` is rebuilt, on the CPU. Any other architecture is
        code, which a file does not hold: pass it as `model`, and it receives the weights.
        """
        tensors, header = FORMAT.read(path)
        if model is None and header.get("fno") is None:
            raise ValueError(f"{path} does not hold a pf.FNO: build the model, and pass it as `model`")
        try:
            inputs, outputs = ([_build(**step) for step in header[side]] for side in ("inputs", "outputs"))
            # On the meta device, the weights that are about to be replaced cost no memory or random numbers.
            with torch.device("meta"):
                network = FNO(**header["fno"]) if model is None else model
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} has a damaged header ({error!r})") from error
        surrogate = cls(network, inputs, outputs, header.get("quantiles"))
        trained_on = tensors.pop("trained_on", torch.empty(0, dtype=torch.int64))  # version 1 has none
        # Checked first, because load_state_dict copies what fits before it raises.
        stored, expected = shapes(tensors), shapes(tensors_of(surrogate))
        for name in sorted(stored.keys() | expected.keys()):
            if stored.get(name) != expected.get(name):
                raise ValueError(
                    f"{path} does not fit the model: {name} is {stored.get(name, 'absent')} in the file "
                    f"and {expected.get(name, 'absent')} in the model"
                )
        surrogate.load_state_dict(tensors, strict=False, assign=model is None)
        # Before version 3, only a pf.FNO tells how many channels it was trained to give.
        channels = [network.out_channels // (3 if surrogate.quantiles else 1)] if type(network) is FNO else []
        names = header.get("channel_names")
        provenance.record(network).update(
            provenance.Record(
                hashes=trained_on,
                channels=header.get("trained_channels", channels),
                channel_names=names and (tuple(names[0]), tuple(names[1])),
                starts={},
            )
        )
        return surrogate.to(next(surrogate.parameters(), torch.empty(0)).device).eval()


def normalized(
    model: nn.Module, log_inputs: Sequence[int] | None = None, quantiles: Sequence[float] | None = None
) -> Surrogate:
    """The usual surrogate: each channel is normalised, the `log_inputs` after their logarithm."""
    logarithm = [Log(log_inputs)] if log_inputs else []
    return Surrogate(model, [*logarithm, Normalize()], Normalize(), quantiles)


def shapes(state: dict[str, Tensor]) -> dict[str, str]:
    """The shape of each of a model's tensors. A transform's statistics take any shape."""
    return {
        name: str(tuple(tensor.shape)) if name.startswith("model.") else "present"
        for name, tensor in state.items()
        if not name.endswith("_extra_state")
    }


def _describe(step: Transform) -> dict[str, Any]:
    kind = type(step).__name__
    if STORABLE.get(kind) is not type(step):
        raise TypeError(f"only the built-in transforms can be saved, not {kind}: store state_dict() instead")
    return {"kind": kind, **step.config}


def _build(kind: str, **config: Any) -> Transform:
    return STORABLE[kind](**config)
