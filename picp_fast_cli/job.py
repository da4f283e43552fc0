"""What the commands on users' files have in common: the device, the processes, the data and the report."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import typer
from torch import nn

from picp_fast import FNO, FieldFiles, Surrogate
from picp_fast._utils.files import for_json, writing
from picp_fast._utils.progress import progress_bar
from picp_fast.conformal import FieldError
from picp_fast.io.exported import Exported
from picp_fast.io.models import Model, load_model
from picp_fast_cli.machine import choose_device
from picp_fast_cli.options import Source
from picp_fast_cli.processes import joined

REPORT_VERSION = 1


@dataclass(frozen=True)
class Job:
    device: torch.device
    rank: int
    processes: int
    as_json: bool
    shows_progress: bool

    def model(self, name: str, weights: Path | None) -> Model:
        return load_model(name, weights, self.device)

    @contextmanager
    def reading(
        self, source: Source, model: object, dimensions: int | None = None, outputs: bool = True
    ) -> Iterator[FieldFiles]:
        """The fields, in the model's precision. An error in one of them says where it is stored."""
        parameters = model.parameters() if isinstance(model, nn.Module) else ()
        data = FieldFiles(
            source.paths,
            source.x,
            source.y,
            axes=source.axes,
            fields=source.fields,
            dimensions=dimensions or _dimensions(model),
            outputs=outputs,
            dtype=torch.float64 if any(p.dtype == torch.float64 for p in parameters) else torch.float32,
            progress=self.shows_progress,
        )
        if self.shows_progress:
            typer.echo(data, err=True)
        try:
            yield data
        except FieldError as error:
            error.add_note(f"That is {data.name_of(error.index)}.")
            raise

    def progress(self, title: str, total: int | None = None) -> AbstractContextManager[Callable[..., None]]:
        return progress_bar(title, total, visible=self.shows_progress)

    def report(self, text: str, values: Mapping[str, Any]) -> None:
        if self.rank == 0:
            typer.echo(json.dumps({"version": REPORT_VERSION} | for_json(values)) if self.as_json else text)


@contextmanager
def started(device_name: str, as_json: bool, quiet: bool) -> Iterator[Job]:
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    is_shared = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    rank, size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE")) if is_shared else (0, 1)
    with joined(device) if is_shared else nullcontext():
        yield Job(device, rank, size, as_json, shows_progress=rank == 0 and not quiet)


def check_output(path: Path, is_same_kind: Callable[[Path], bool]) -> None:
    """Before the work: a slip in --out must not replace data, and the folder must take a file."""
    if path.exists() and path.stat().st_size and not is_same_kind(path):
        raise ValueError(f"{path} exists, and is not what this command writes: choose another --out")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def checkpoint_beside(out: Path) -> Path:
    return out.with_name(f"{out.name}.checkpoint")


def _dimensions(model: object) -> int | None:
    network = model.model if isinstance(model, Surrogate) else model
    if isinstance(network, FNO):
        return len(network.modes)
    return len(model.shape) - 2 if isinstance(model, Exported) and len(model.shape) > 2 else None
