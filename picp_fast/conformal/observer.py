"""From a batch to its evidence: runs the model, and checks what comes back."""

import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from picp_fast._utils.checks import FieldError, refuse_non_finite
from picp_fast._utils.group import Group
from picp_fast._utils.inputs import as_tensor, mapped, tensors_in
from picp_fast.conformal.engine.batch import Batch, Inputs
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.evidence import Evidence, Sources, checked_truth
from picp_fast.conformal.models import Model, inference
from picp_fast.conformal.quantities import QuantityEvidence
from picp_fast.conformal.uncertainty import Sampler
from picp_fast.ops.dispatch import exporting, shape_of

Device = torch.device | str | None
Shape = tuple[
    Any, ...
]  # (channels, *grid), with None on the axes of a grid that differs from sample to sample
T = TypeVar("T")

OUTPUTS = "prediction", "spread", "low", "high"
_ALL = range(1 << 62)  # the indices of a batch of any size


@dataclass
class Observer:
    """While it `learns`, it takes the samples' shape from those that it sees. Afterwards it insists on it."""

    model: Model | None
    modules: Sequence[nn.Module]  # of the model
    sources: Sources
    has_quantiles: bool  # whether the model returns the lower quantiles, the medians and the upper ones
    device: Device = None  # None leaves batches where they are
    dtype: torch.dtype | None = None  # of a module's weights
    learns: bool = False
    needs_one_grid: bool = False
    shape: Shape = ()
    points: tuple[int, int] | None = None  # the fewest and the most that a sample had
    quantities: int | None = None
    prescribed: Tensor | None = None  # of the latest batch
    worked_on: torch.device | None = None

    @property
    def band_shape(self) -> Shape:
        return self.shape if self.sources.quantity is None else (self.quantities,)

    def placed(self, x: Inputs) -> Inputs:
        """On the device. NumPy's default is float64, which a float32 module could not take."""
        if isinstance(x, Tensor) and x.dtype != torch.float64 and self.device in (None, x.device):
            return x
        return mapped(x, lambda t: t.to(self.device, self.dtype if t.dtype == torch.float64 else None))

    def outputs(self, x: Inputs, given: Tensor | None, indices: Sequence[int]) -> Columns:
        """The model's, or those that were `given` in its place."""
        outputs = {}
        if given is not None:
            output = given.to(self.device or tensors_in(x)[0].device)
        elif isinstance(self.model, Sampler):
            output, outputs["spread"] = self.model.moments(x)
        elif self.model is not None:
            output = as_tensor(self.model(x))
        else:
            raise TypeError("the predictor has no model, so each batch needs its prediction=")
        if not isinstance(output, Tensor) or output.is_complex():
            found = getattr(output, "dtype", type(output).__name__)
            raise TypeError(f"the model must return a tensor of real numbers, got {found}")
        if output.requires_grad or output.dtype != torch.float32:
            output = output.detach().to(torch.promote_types(output.dtype, torch.float32))
        if self.has_quantiles and (output.ndim < 2 or shape_of(output)[1] % 3):
            raise ValueError(
                "CQR needs a model with three times the channels of y: its lower quantiles, medians and "
                f"upper quantiles, in that order. Got the shape {tuple(output.shape)}"
            )
        refuse_non_finite(output, indices, "prediction")
        if self.has_quantiles:
            outputs["low"], output, outputs["high"] = output.chunk(3, 1)
        self.check_shape(shape_of(output)[1:], indices)
        return {"prediction": output} | outputs

    def evidence(self, x: Inputs, given: Tensor | None) -> Evidence:
        """Of new samples. The caller has the model in eval mode."""
        x = self.placed(x)
        outputs = self.outputs(x, given, _ALL)
        indices = _ALL if exporting() else range(outputs["prediction"].shape[0])
        evidence = Evidence(x, indices, self.sources, ids=None, **outputs)
        return evidence if self.sources.quantity is None else QuantityEvidence(evidence)

    def observe(self, batch: Batch, work: Callable[[Evidence], T], outputs: Columns | None = None) -> T:
        """`work` on the evidence of samples whose truth is known. `outputs` spare the model its run."""
        try:
            with inference(self.model, self.modules):
                x = self.placed(batch.x)
                if outputs is None:
                    outputs = self.outputs(x, batch.prediction, batch.indices)
                else:
                    outputs = {name: outputs[name].to(self.worked_on) for name in OUTPUTS if name in outputs}
                evidence = Evidence(x, batch.indices, self.sources, ids=batch.ids, **outputs)
                evidence.truth, evidence.mask, evidence.weights = checked_truth(batch, evidence.prediction)
                if self.sources.quantity is not None:
                    evidence = QuantityEvidence(evidence)
                    self.quantities = evidence.prediction.shape[1]
                if None in self.shape or (self.learns and self.worked_on is None):
                    self.prescribed = evidence.prescribed
                self.worked_on = evidence.prediction.device
                return work(evidence)
        except Exception as error:
            error.add_note(f"The batch held the samples {reprlib.repr([*batch.indices])}.")
            raise

    def agree(self, group: Group) -> torch.device:
        """After a pass, each process learns what the others have seen. Gives the device to work on."""
        device = self.worked_on or group.device
        if group.size > 1:
            seen = [own for own in group.gather((self.shape, self.points, self.quantities)) if own[0]]
            shapes = sorted({shape for shape, _, _ in seen}, key=str)
            for other in shapes[1:]:
                if self._joined(shapes[0], other) is None:
                    problem = f"the processes have samples of shape {shapes[0]} and {other}"
                    raise ValueError(f"{problem}: this calibration holds for one grid only")
            for shape, points, quantities in seen:
                self._learn(self._joined(self.shape or shape, shape) or (), *points or ())
                self.quantities = quantities
            prescribed = group.first(None if self.prescribed is None else self.prescribed.cpu())
            self.prescribed = None if prescribed is None else prescribed.to(device)
        return device

    def check_shape(self, shape: Sequence[int], indices: Sequence[int]) -> None:
        if shape == self.shape:
            return
        joined = self._joined(self.shape or tuple(shape), tuple(shape))
        if joined is None or not (self.learns or joined == self.shape):
            raise FieldError(
                indices[0] if indices else 0,
                f"has the shape {tuple(shape)}, but expected samples of shape {self.shape}: this calibration "
                "holds for one grid only. Calibrate on samples of the new grid, or on a mix of the sizes "
                "to come",
            )
        if self.learns:
            self._learn(joined, math.prod(shape[1:]))

    def _joined(self, shape: Shape, other: Shape) -> Shape | None:
        """What both are a case of, if that is allowed."""
        if shape == other or (
            shape[:1] == other[:1] and len(shape) == len(other) and not self.needs_one_grid
        ):
            return shape if shape == other else (shape[0], *[None] * (len(shape) - 1))
        return None

    def _learn(self, shape: Shape, *points: int) -> None:
        points += self.points or ()
        self.shape, self.points = shape, (min(points), max(points))
