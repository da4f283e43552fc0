"""From a batch to its evidence: runs the model, and checks what comes back."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from picp_fast._utils.checks import FieldError, refuse_non_finite
from picp_fast._utils.group import Group
from picp_fast.conformal.engine.batch import Batch
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.evidence import Evidence, Sources, checked_truth
from picp_fast.conformal.models import Model, inference
from picp_fast.conformal.uncertainty import Sampler

Device = torch.device | str | None
T = TypeVar("T")

OUTPUTS = "prediction", "spread", "low", "high"


@dataclass
class Observer:
    """Unless it is told, it learns the samples' shape and prescribed points from the first that it sees."""

    model: Model | None
    modules: Sequence[nn.Module]  # of the model
    sources: Sources
    has_quantiles: bool  # whether the model returns the lower quantiles, the medians and the upper ones
    device: Device = None  # None leaves batches where they are
    shape: tuple[int, ...] | None = None
    prescribed: Tensor | None = None
    worked_on: torch.device | None = None

    def outputs(self, x: Tensor, given: Tensor | None, indices: Sequence[int]) -> Columns:
        """The model's, or those that were `given` in its place."""
        outputs = {}
        if given is not None:
            output = given.to(x.device)
        elif isinstance(self.model, Sampler):
            output, outputs["spread"] = self.model.moments(x)
        elif self.model is not None:
            output = self.model(x)
        else:
            raise TypeError("the predictor has no model, so each batch needs its prediction=")
        if not isinstance(output, Tensor) or output.is_complex():
            found = getattr(output, "dtype", type(output).__name__)
            raise TypeError(f"the model must return a tensor of real numbers, got {found}")
        output = output.detach().to(torch.promote_types(output.dtype, torch.float32))
        if self.has_quantiles and (output.ndim < 2 or output.shape[1] % 3):
            raise ValueError(
                "CQR needs a model with three times the channels of y: its lower quantiles, medians and "
                f"upper quantiles, in that order. Got the shape {tuple(output.shape)}"
            )
        refuse_non_finite(output, indices, "prediction")
        if self.has_quantiles:
            outputs["low"], output, outputs["high"] = output.chunk(3, 1)
        if self.shape is not None and output.shape[1:] != self.shape:
            raise FieldError(
                indices[0] if indices else 0,
                f"has the shape {tuple(output.shape[1:])}, but expected samples of shape {self.shape}: "
                "a calibration holds for one grid only. Calibrate on samples of this grid",
            )
        return {"prediction": output} | outputs

    def evidence(self, x: Tensor, given: Tensor | None) -> Evidence:
        """Of new samples. The caller has the model in eval mode."""
        x, indices = x.to(self.device), range(len(x))
        return Evidence(x, indices, self.sources, ids=None, **self.outputs(x, given, indices))

    def observe(self, batch: Batch, work: Callable[[Evidence], T], outputs: Columns | None = None) -> T:
        """`work` on the evidence of samples whose truth is known. `outputs` spare the model its run."""
        try:
            with inference(self.model, self.modules):
                x = batch.x.to(self.device)
                if outputs is None:
                    outputs = self.outputs(x, batch.prediction, batch.indices)
                outputs = {name: outputs[name].to(x.device) for name in OUTPUTS if name in outputs}
                evidence = Evidence(x, batch.indices, self.sources, ids=batch.ids, **outputs)
                evidence.truth, evidence.mask = checked_truth(batch, evidence.prediction)
                if self.shape is None:
                    self.shape, self.prescribed = tuple(batch.y.shape[1:]), evidence.prescribed
                self.worked_on = evidence.prediction.device
                return work(evidence)
        except Exception as error:
            error.add_note(f"The batch held the samples {reprlib.repr([*batch.indices])}.")
            raise

    def agree(self, group: Group) -> torch.device:
        """After a pass, a process without samples learns from the others. Gives the device to work on."""
        device = self.worked_on or group.device
        if group.size > 1:
            shapes = sorted(set(group.gather(self.shape)) - {None})  # type: ignore[type-var]
            if len(shapes) > 1:
                raise ValueError(
                    f"the processes have samples of shape {shapes[0]} and {shapes[1]}: "
                    "a calibration holds for one grid only"
                )
            prescribed = group.first(None if self.prescribed is None else self.prescribed.cpu())
            self.shape = shapes[0] if shapes else None
            self.prescribed = None if prescribed is None else prescribed.to(device)
        return device
