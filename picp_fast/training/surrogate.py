"""A model together with its transforms, and the file that stores them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from picp_fast._utils import provenance
from picp_fast._utils.files import Format, PathLike, tensors_of
from picp_fast._utils.inputs import as_tensor, mapped, tensors_in
from picp_fast._utils.interrupts import without_gradients
from picp_fast.nn import FNO
from picp_fast.ops.dispatch import shape_of
from picp_fast.training.batch import Batch, as_batch, refuse_bad_values
from picp_fast.training.history import History
from picp_fast.training.transforms import (
    Chain,
    ChannelsLast,
    FillMissing,
    Log,
    Normalize,
    Resample,
    Transform,
    checked_encode,
)

FORMAT = Format("picp_fast surrogate", version=3)
# All that a file can ask us to build.
STORABLE: dict[str, type[Transform]] = {
    kind.__name__: kind for kind in (ChannelsLast, FillMissing, Log, Normalize, Resample)
}


class Surrogate(nn.Module):
    """A model with the transforms of its inputs and outputs, so that it works in physical units.

    `pf.train` returns one. A call computes `outputs.decode(model(inputs.encode(x)))`, where x is a tensor or
    a NumPy array, (samples, channels, *grid), of any real dtype. It is converted to the model's. An x that is
    a dict or a tuple of tensors takes no transforms, and its integers stay integers.

        surrogate = pf.Surrogate(model, inputs=[pf.Log(), pf.Normalize()], outputs=pf.Normalize())
        pf.train(surrogate, x, y).save("model.safetensors")

    Args:
        model: a torch module, or any other function of one batch.
        inputs: a transform or a list of them, written from the physical side towards the model.
        outputs: likewise, so they are undone from the last to the first.
        quantiles: a lower one, 0.5 and an upper one. The model then has three times the channels of the
            solution: all lower quantiles, then the medians, then the upper quantiles.

    Attributes:
        history: the losses of the latest `pf.train`, or None. It is not saved.
    """

    history: History | None = None

    def __init__(
        self,
        model: Callable[[Any], Tensor],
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
        """Hashes of each y that it was trained or validated on. `calibrate` refuses those samples."""
        return self._record["hashes"]

    @property
    def channel_names(self) -> provenance.ChannelNames | None:
        """The names of the input's and the output's channels, if its training data had any."""
        return self._record["channel_names"]

    @property
    def fills_missing(self) -> bool:
        """Whether it takes an x that is NaN where values are missing."""
        return any(isinstance(step, FillMissing) for step in self.inputs)

    def fill_missing(self) -> Self:
        """From now on, take an x that is NaN where values are missing. See `pf.FillMissing`."""
        if not self.fills_missing:
            self.inputs.insert(0, FillMissing())
        return self

    @property
    def _record(self) -> provenance.Record:
        return next(iter(provenance.records([self.model, self])), provenance.empty())

    def forward(self, x: Any) -> Tensor:
        return self.decode(self.model(self.inputs.encode(self.convert(x, "x"))))

    def decode(self, output: Tensor) -> Tensor:
        """The model's output in physical units. The transforms are monotonic, so a quantile stays one."""
        if self.quantiles is None:
            return self.outputs.decode(output)
        axis = -1 if any(isinstance(step, ChannelsLast) for step in self.outputs) else 1
        if shape_of(output)[axis] % 3:
            raise ValueError(f"expected three output channels for each one of y, got {output.shape[axis]}")
        return torch.cat([self.outputs.decode(part) for part in output.chunk(3, axis)], 1)

    def convert(self, batch: Any, name: str) -> Any:
        """x or y, as `name` says, checked and in the model's dtype."""
        batch = as_tensor(batch)
        dtype = next((p.dtype for p in self.parameters() if p.is_floating_point()), None)
        if name == "x" and not isinstance(batch, Tensor) and tensors_in(batch):
            if len(self.inputs):
                raise TypeError(
                    f"the inputs' transforms take one tensor, got a {type(batch).__name__}: leave them out, "
                    "and scale the inputs in the model"
                )
            return mapped(batch, lambda part: part.to(dtype) if part.is_floating_point() else part)
        if not isinstance(batch, Tensor) or batch.is_complex():
            got = batch.dtype if isinstance(batch, Tensor) else type(batch).__name__
            raise TypeError(f"expected {name} to be a real tensor or NumPy array, got {got}")
        if batch.ndim < 3:
            raise ValueError(f"expected {name} shaped (batch, channels, *grid), got {tuple(batch.shape)}")
        return batch.to(dtype or (batch.dtype if batch.is_floating_point() else torch.float32))

    def converted(self, batch: Batch) -> Batch:
        """Training samples in the model's dtype, whose y is NaN outside their mask."""
        x, y = self.convert(batch.x, "x"), self.convert(batch.y, "y")
        weights = None if batch.point_weights is None else batch.point_weights.to(y)
        y = y if batch.mask is None else y.where(batch.mask, math.nan)
        return batch._replace(
            x=x, y=y, point_weights=weights, x_may_be_missing=batch.x_may_be_missing or self.fills_missing
        )

    def fit_transforms(self, x: Any, y: Any, mask: Any = None) -> Self:
        """Fit the transforms that have no statistics yet, for a training loop of your own.

        x, y and `mask` are as in `pf.train`: tensors or NumPy arrays of the training samples.
        """
        batch = self.converted(as_batch({"x": x, "y": y}, mask))
        refuse_bad_values(batch)
        self.check_transforms(batch, fit=True)
        return self

    @without_gradients
    def check_transforms(self, batch: Batch, *, fit: bool) -> None:
        """Refuse converted samples that a transform turns into NaN. With `fit`, each is first fitted."""
        if batch.has_missing_inputs:
            self.fill_missing()
        for chain, values, name in (self.inputs, batch.x, "x"), (self.outputs, batch.y, "y"):
            for step in chain:
                if fit:
                    step.fit(values)
                values = checked_encode(step, values, name, batch.indices)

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
        """The saved surrogate, in eval mode.

        A `pf.FNO` is rebuilt, on the CPU. Any other architecture is code, which a file does not hold: pass
        it as `model`, and it receives the weights.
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
