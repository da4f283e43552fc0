"""Runs the model on batches, and checks what comes back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from picp_fast._utils.checks import FieldError, refuse_non_finite
from picp_fast.conformal.evidence import Evidence, Observed, Sources
from picp_fast.conformal.modules import device_of
from picp_fast.conformal.reading.batch import Batch
from picp_fast.conformal.uncertainty import Sampler

Device = torch.device | str | None


@dataclass(frozen=True)
class Runner:
    model: Callable[[Tensor], Tensor] | None
    sources: Sources
    needs_quantiles: bool

    def evidence(
        self,
        x: Tensor,
        output: Tensor | None,
        indices: Sequence[int],
        device: Device,
        shape: Sequence[int] | None,
        keep: bool = False,
    ) -> Evidence:
        """`output` is the model's, if it is known. A field of the prediction must have that `shape`.

        What is to `keep` is copied: a loader, or a model in a CUDA graph, may refill the same tensors.
        """
        x = x.to(device_of(self.model) if device is None else device, copy=keep)
        spread = quantiles = None
        if output is not None:
            output = output.to(x.device)
        elif isinstance(self.model, Sampler):
            output, spread = self.model.moments(x)
        elif self.model is not None:
            output = self.model(x)
        else:
            raise TypeError("the predictor has no model, so each batch needs its prediction=")
        if not isinstance(output, Tensor) or output.is_complex():
            found = getattr(output, "dtype", type(output).__name__)
            raise TypeError(f"the model must return a tensor of real numbers, got {found}")
        output = output.detach().to(torch.promote_types(output.dtype, torch.float32), copy=keep)

        if self.needs_quantiles or getattr(self.model, "quantiles", None) is not None:
            if output.ndim < 2 or output.shape[1] % 3:
                raise ValueError(
                    "CQR needs a model with three times the channels of y: its lower quantiles, medians and "
                    f"upper quantiles, in that order. Got the shape {tuple(output.shape)}"
                )
            low, output, high = refuse_non_finite(output, indices, "prediction").chunk(3, 1)
            quantiles = low, high
        if shape is not None and output.shape[1:] != tuple(shape):
            raise FieldError(
                indices[0] if indices else 0,
                f"has the shape {tuple(output.shape[1:])}, but expected fields of shape {tuple(shape)}: "
                "a calibration holds for one grid only",
            )
        return Evidence(x, output, indices, self.sources, spread, quantiles)

    def observe(
        self, batch: Batch, device: Device, shape: Sequence[int] | None, keep: bool = False
    ) -> Observed:
        evidence = self.evidence(batch.x, batch.prediction, batch.indices, device, shape, keep)
        truth, mask = batch.truth_for(evidence.prediction)
        return Observed(evidence, truth.clone() if keep else truth, mask)
