"""`picp export`."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import picp_fast as pf
from picp_fast import export as exports
from picp_fast.io.arrays import require_memory
from picp_fast_cli.bands import stored_predictor
from picp_fast_cli.job import Job, rolled_out
from picp_fast_cli.models import Model, dtype_of, load_model
from picp_fast_cli.options import BandSource, ModelSource, Source


def export(
    job: Job,
    source: Source,
    model_source: ModelSource,
    band: BandSource | None,
    channels: int | None,
    grid: Sequence[int],
    out: Path,
) -> None:
    """Write the model, with its band if there is a calibration. `source` says how to roll it out."""
    if model_source.name.lower().endswith(".pt2"):
        raise ValueError(f"{model_source.name} is exported already: give the model that it was made from")
    model, alpha = load_model(model_source, job.device), None
    if band is None:
        example = _example(model, channels, grid, None)
        module = rolled_out(model, source)
        exports.export(module if isinstance(module, nn.Module) else _Function(module), example, out)
    else:
        predictor = stored_predictor(source, model, band)
        calibration, alpha = predictor.calibration, band.alpha or predictor.alphas[0]
        example = _example(model, channels, grid or calibration.shape[1:], calibration.channel_names)
        predictor.export(out, example, alpha)
    shape = ", ".join(["batch", *map(str, example.shape[1:])])
    job.report(
        f"Wrote {out}, which takes inputs shaped ({shape})",
        {"file": out, "input_shape": example.shape[1:], "alpha": alpha},
    )


class _Function(nn.Module):
    def __init__(self, function: Model) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _example(
    model: Model, channels: int | None, grid: Sequence[int | None], names: Sequence[Sequence[str]] | None
) -> Tensor:
    """Ones, which a logarithm and a diffusion coefficient can both take."""
    network = model.model if isinstance(model, pf.Surrogate) else model
    names = names or getattr(model, "channel_names", None)
    channels = channels or (len(names[0]) if names else getattr(network, "in_channels", None))
    sizes = [size for size in grid if size is not None]
    if not channels or not sizes or len(sizes) < len(grid):
        wanted = "--grid, once for each axis" if channels else "--channels"
        raise ValueError(f"cannot tell the shape of the model's input: give {wanted}")
    require_memory(16 * channels * math.prod(sizes), f"an input on the grid {tuple(sizes)}")
    return torch.ones(1, channels, *sizes, dtype=dtype_of(model))
