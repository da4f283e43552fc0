"""A model with its band, as one file that runs without this package."""

from torch import Tensor, nn

from picp_fast._utils.files import PathLike
from picp_fast._utils.watch import reachable
from picp_fast.conformal.calibration import Calibration, outline_of
from picp_fast.conformal.observer import Observer
from picp_fast.conformal.uncertainty import MCDropout
from picp_fast.export import export


class _Banded(nn.Module):
    def __init__(self, observer: Observer, calibration: Calibration, q: Tensor) -> None:
        super().__init__()
        self.observer, self.calibration, self.q = observer, calibration, q
        self.parts = nn.ModuleList(
            m for m in reachable(observer.model, observer.sources) if isinstance(m, nn.Module)
        )

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        evidence, calibration = self.observer.evidence(x, None), self.calibration
        band = outline_of(evidence, calibration.scale, calibration.between_quantiles).band(self.q)
        return {name: values.clone() for name, values in vars(band).items()}  # each output needs its own


def export_band(
    observer: Observer, calibration: Calibration, q: Tensor, example: Tensor, path: PathLike
) -> None:
    module, sources = _Banded(observer, calibration, q), observer.sources
    if any(isinstance(part, MCDropout) for part in module.parts):
        raise ValueError("MC dropout draws its masks in Python, so its band cannot be exported")
    uses_estimate = calibration.beta is not None or getattr(calibration.scale, "uses_estimate", False)
    if uses_estimate and sources.estimates_error and sources.solve is None:
        raise ValueError(
            "this band needs the equation's error estimate, whose solver cannot be exported: calibrate with "
            "method='picp' or 'standard', and without correct=True"
        )
    export(module, example, path)
