"""What the commands on users' files have in common: the device, the processes, the data and the report."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import typer

from picp_fast import FNO, Rollout, Surrogate
from picp_fast._utils.files import for_json, writing
from picp_fast._utils.progress import progress_bar
from picp_fast.conformal import FieldError
from picp_fast.io import FieldFiles, MeshFiles, formats, meshes
from picp_fast_cli.machine import choose_device
from picp_fast_cli.models import Exported, Model, dtype_of, imported
from picp_fast_cli.options import Source
from picp_fast_cli.processes import joined

REPORT_VERSION = 1

Samples = FieldFiles | MeshFiles


@dataclass(frozen=True)
class Job:
    """One process of a command."""

    device: torch.device
    rank: int
    world_size: int
    as_json: bool
    shows_progress: bool

    @contextmanager
    def reading(self, source: Source, model: object, **options: Any) -> Iterator[Samples]:
        """The samples, in the model's precision. An error in one of them says where it is stored."""
        if any(map(_holds_meshes, source.paths)):
            data: Samples = _meshes(source, dtype_of(model), options.get("outputs", True))
        else:
            data = _arrays(source, model, progress=self.shows_progress, **options)
        if self.shows_progress:
            typer.echo(data, err=True)
        try:
            yield data
        except FieldError as error:
            error.add_note(f"That is {data.name_of(error.index)}.")
            raise

    def progress(self, title: str, total: int | None = None) -> AbstractContextManager[Callable[..., None]]:
        """A bar on standard error, on rank 0."""
        return progress_bar(title, total, visible=self.shows_progress)

    def report(self, text: str, values: Mapping[str, Any]) -> None:
        """Print the result on rank 0: the text, or the values as JSON."""
        if self.rank == 0:
            typer.echo(json.dumps({"version": REPORT_VERSION} | for_json(values)) if self.as_json else text)


@contextmanager
def started(device_name: str, as_json: bool, quiet: bool) -> Iterator[Job]:
    """This process's job. Under torchrun it joins the others."""
    device = choose_device(device_name)
    if device.type == "cuda":  # NCCL sends objects through the current card
        torch.cuda.set_device(device)
    is_shared = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    rank, size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE")) if is_shared else (0, 1)
    with joined(device) if is_shared else nullcontext():
        yield Job(device, rank, size, as_json, shows_progress=rank == 0 and not quiet)


def _holds_meshes(path: Path) -> bool:
    """A folder does if it has no arrays, beside which meshes are mostly a solver's pictures."""
    if not path.is_dir() or path.suffix.lower() == ".zarr":
        return path.suffix.lower() in meshes.FORMATS
    has_mesh = False
    for file in path.rglob("*"):
        if file.suffix.lower() in formats.READERS:
            return False
        has_mesh |= file.suffix.lower() in meshes.FORMATS
    return has_mesh


def _meshes(source: Source, dtype: torch.dtype, outputs: bool) -> MeshFiles:
    if source.axes or source.trajectory or source.mask_missing:
        raise ValueError("--axes, --trajectory and --mask-missing are for arrays, and not for meshes")
    inputs = None if source.inputs is None else imported(source.inputs, "a function for --inputs")
    return MeshFiles(
        source.paths, source.x, source.y, fields=source.fields, inputs=inputs, outputs=outputs, dtype=dtype
    )


def _arrays(source: Source, model: object, dimensions: int | None = None, **options: Any) -> FieldFiles:
    if source.inputs is not None:
        raise ValueError("--inputs is for meshes")
    if source.trajectory:
        options |= {"history": history_of(source, model), "steps": source.steps}
    elif source.history is not None and source.steps is None:
        raise ValueError("--history goes with --trajectory or --steps")
    return FieldFiles(
        source.paths,
        source.x,
        source.y,
        axes=source.axes,
        fields=source.fields,
        trajectory=source.trajectory,
        mask_missing=source.mask_missing,
        dimensions=dimensions or _dimensions(model),
        dtype=dtype_of(model),
        **options,
    )


def history_of(source: Source, model: object) -> int:
    """How many past states the model reads: as the user says, else as its channels' names tell."""
    if not (source.trajectory or source.steps):
        return 1
    names = getattr(model, "channel_names", None) or [()]
    steps = [int(step) for name in names[0] for step in re.findall(r"\[t\+(\d+)\]$", name)]
    return source.history or 1 + max(steps, default=0)


def rolled_out(model: Model, source: Source, data: Samples | None = None) -> Model:
    """The model, or its rollout if the user asked for one: by default as long as the data's trajectories."""
    if not (source.trajectory or source.steps):
        return model
    return Rollout(model, source.steps or getattr(data, "steps", 1), history_of(source, model))


def check_output(path: Path, is_same_kind: Callable[[Path], bool]) -> None:
    """Before the work: a slip in --out must not replace data, and the folder must take a file."""
    if path.exists() and path.stat().st_size and not is_same_kind(path):
        raise ValueError(f"{path} exists, and is not what this command writes: choose another --out")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def checkpoint_beside(out: Path) -> Path:
    """Where a command that writes `out` keeps its state until it finishes."""
    return out.with_name(f"{out.name}.checkpoint")


def _dimensions(model: object) -> int | None:
    """The number of grid axes that the model takes, if it tells."""
    network = model.model if isinstance(model, Surrogate) else model
    if isinstance(network, FNO):
        return len(network.modes)
    return len(model.shape) - 2 if isinstance(model, Exported) and len(model.shape) > 2 else None
