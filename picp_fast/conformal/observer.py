"""From a batch to its evidence: runs the model, and checks what comes back."""

import reprlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from picp_fast._utils.checks import refuse_non_finite
from picp_fast._utils.group import Group
from picp_fast._utils.inputs import as_tensor, mapped, tensors_in
from picp_fast.conformal.engine.batch import Batch, Inputs
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.evidence import Evidence, Sources, checked_truth
from picp_fast.conformal.models import Model, inference, modules_of
from picp_fast.conformal.quantities import QuantityEvidence
from picp_fast.conformal.shapes import Shape, Shapes
from picp_fast.conformal.uncertainty import Sampler
from picp_fast.ops.dispatch import exporting, shape_of

Device = torch.device | str | None

OUTPUTS = "prediction", "spread", "low", "high"
_ALL = range(1 << 62)  # the indices of a batch of any size


class Observer:
    """With `has_quantiles`, the model returns its lower quantiles, its medians and its upper quantiles."""

    def __init__(self, model: Model | None, sources: Sources, has_quantiles: bool) -> None:
        self.model, self.modules = model, modules_of(model)
        self.sources, self.has_quantiles = sources, has_quantiles
        weight = next(iter(model.parameters()), None) if isinstance(model, nn.Module) else None
        self.device: Device = None if weight is None else weight.device  # None leaves batches where they are
        self.shapes = Shapes()
        self.prescribed: Tensor | None = None  # of the latest batch
        self._dtype = None if weight is None else weight.dtype.to_real()
        self._quantities: int | None = None
        self._worked_on: torch.device | None = None

    @property
    def band_shape(self) -> Shape:
        return self.shapes.shape if self.sources.quantity is None else (self._quantities,)

    def placed(self, x: Inputs) -> Inputs:
        """On the device. NumPy's default is float64, which a float32 module could not take."""
        if isinstance(x, Tensor) and x.dtype != torch.float64 and self.device in (None, x.device):
            return x
        return mapped(x, lambda t: t.to(self.device, self._dtype if t.dtype == torch.float64 else None))

    def evidence(self, x: Inputs, given: Tensor | None) -> Evidence:
        """Of new samples. The caller has the model in eval mode."""
        x = self.placed(x)
        outputs = self._outputs(x, given, _ALL)
        indices = _ALL if exporting() else range(outputs["prediction"].shape[0])
        evidence = Evidence(x, indices, self.sources, ids=None, **outputs)
        return evidence if self.sources.quantity is None else QuantityEvidence(evidence)

    def observe[T](self, batch: Batch, work: Callable[[Evidence], T], stored: Columns | None = None) -> T:
        """`work` on the evidence of samples whose truth is known. `stored` outputs spare the model a run."""
        try:
            with inference(self.model, self.modules):
                x = self.placed(batch.x)
                if stored is None:
                    outputs = self._outputs(x, batch.prediction, batch.indices)
                else:
                    outputs = {name: stored[name].to(self._worked_on) for name in OUTPUTS if name in stored}
                evidence = Evidence(x, batch.indices, self.sources, ids=batch.ids, **outputs)
                evidence.truth, evidence.mask, evidence.weights = checked_truth(batch, evidence.prediction)
                if self.sources.quantity is not None:
                    evidence = QuantityEvidence(evidence)
                    self._quantities = evidence.prediction.shape[1]
                if self.shapes.vary or (self.shapes.learns and self._worked_on is None):
                    self.prescribed = evidence.prescribed
                self._worked_on = evidence.prediction.device
                return work(evidence)
        except Exception as error:
            error.add_note(f"The batch held the samples {reprlib.repr([*batch.indices])}.")
            raise

    def agree(self, group: Group) -> torch.device:
        """After a pass, each process learns what the others have seen. Gives the device to work on."""
        device = self._worked_on or group.device
        if group.size > 1:
            self.shapes.agree(group)
            own = self._quantities, mapped(self.prescribed, Tensor.cpu)
            known = group.first(None if self._worked_on is None else own) or own
            self._quantities, self.prescribed = mapped(known, lambda points: points.to(device))
        return device

    def _outputs(self, x: Inputs, given: Tensor | None, indices: Sequence[int]) -> Columns:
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
        self.shapes.check(shape_of(output)[1:], indices)
        return {"prediction": output} | outputs
