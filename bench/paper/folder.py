"""The folder of a run: the samples, models and predictions that its experiments and its workers share.

Each file is made once, under a lock, and appears atomically. The system frees a dead worker's locks.
"""

import json
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

import picp_fast as pf
from bench.paper import hardware
from bench.paper.architectures import ARCHITECTURES
from bench.paper.jobs import Job
from bench.paper.scenarios import SCENARIOS
from picp_fast._utils.files import Format, write_atomically
from picp_fast._utils.seeding import seeded
from picp_fast.training.surrogate import normalized

FIELDS = Format("picp_fast paper fields", version=1)
OUTPUTS = Format("picp_fast paper outputs", version=1)
RECORD_VERSION = 1


class Folder:
    """A method that needs a model which another worker is training raises `filelock.Timeout`."""

    def __init__(self, root: Path, device: torch.device, progress: bool = False) -> None:
        self.root, self.device, self.progress = root, device, progress
        self._verified: set[Path] = set()

    def held_out(self, job: Job) -> tuple[Tensor, Tensor]:
        """The test samples, then the calibration samples."""
        return self._fields(job, 0, job.held_out)

    def model(self, job: Job) -> pf.Surrogate:
        """The trained model. Training starts or resumes if it has to."""
        path = self._home(job.name) / "model.safetensors"
        if not path.exists():
            with FileLock(path.with_name("lock"), blocking=False):
                if not path.exists():
                    self._train(job, path)
        return pf.Surrogate.load(path, _network(job)).to(self.device)

    def outputs(
        self, job: Job, name: str, prepare: Callable[[nn.Module], Callable[[Tensor], Tensor]]
    ) -> Tensor:
        """What the function `prepare(model)` gives on the held-out samples, kept under `name`."""
        path = self._home(job.name) / f"{name}.safetensors"
        with FileLock(path.with_suffix(".lock"), blocking=False):
            if not path.exists():
                function, (x, _) = prepare(self.model(job)), self.held_out(job)
                with torch.no_grad():
                    values = torch.cat([function(part) for part in x.split(job.batch_size)])
                OUTPUTS.write(path, {"values": values}, {})
        return OUTPUTS.read(path)[0]["values"].to(self.device)

    def predictions(self, job: Job) -> Tensor:
        return self.outputs(job, "predictions", lambda model: model)

    def record(self, name: str) -> dict[str, Any]:
        """A job's settings and hardware, and each epoch's loss and times."""
        return json.loads((self._home(name) / "record.json").read_text())

    def _home(self, name: str) -> Path:
        return self.root / "models" / name

    def _fields(self, job: Job, start: int, stop: int) -> tuple[Tensor, Tensor]:
        # Not the scenarios' own cache, which starts anew after any edit of the physics. Samples that differ
        # in their last bits would part every checkpoint from its data.
        path = self.root / "fields" / f"{job.scenario}-{job.resolution}-{job.data_seed}.safetensors"
        with FileLock(path.with_suffix(".lock")):
            stored = FIELDS.read(path)[0] if path.exists() else {}
            if stored and path not in self._verified:
                _require_same(stored, _generate(job, 1), path)
            self._verified.add(path)
            if not stored or len(stored["x"]) < stop:
                extended = _generate(job, stop)
                for name, old in stored.items():
                    extended[name][: len(old)] = old
                FIELDS.write(path, stored := extended, {})
        x, y = (stored[name][start:stop].to(self.device, copy=True) for name in "xy")
        return x, y

    def _train(self, job: Job, path: Path) -> None:
        x, y = self._fields(job, job.held_out, job.held_out + job.training_fields)
        checkpoint = path.with_name("checkpoint.safetensors")
        pf.train(
            normalized(_network(job), SCENARIOS[job.scenario].log_inputs, job.quantiles),
            x,
            y,
            epochs=job.epochs,
            batch_size=job.batch_size,
            learning_rate=job.learning_rate,
            weight_decay=job.weight_decay,
            seed=job.seed,
            device=self.device,
            checkpoint=checkpoint,
            checkpoint_seconds=30,
            on_epoch=self._recorder(job),
            progress=self.progress,
        ).save(path)
        checkpoint.unlink()

    def _recorder(self, job: Job) -> Callable[[int, float], None]:
        """Times go by epoch, so that those which a resumed job repeats count once."""
        path = self._home(job.name) / "record.json"
        epochs = self.record(job.name)["epochs"] if path.exists() else []
        record = {"version": RECORD_VERSION, "job": asdict(job), "hardware": hardware.describe(self.device)}
        cpu, wall = time.process_time(), time.perf_counter()

        def note(finished: int, loss: float) -> None:
            nonlocal cpu, wall
            times = {"cpu_seconds": time.process_time() - cpu, "wall_seconds": time.perf_counter() - wall}
            cpu, wall = time.process_time(), time.perf_counter()
            epochs[finished - 1 :] = [{"loss": loss} | times]
            write_atomically(path, json.dumps(record | {"epochs": epochs}).encode())

        return note


def _network(job: Job) -> nn.Module:
    scenario = SCENARIOS[job.scenario]
    inputs, outputs = len(scenario.input_names), len(scenario.output_names) * (3 if job.quantiles else 1)
    with seeded(job.seed):
        grid = (job.resolution,) * scenario.dimensions
        return ARCHITECTURES[job.architecture](inputs, outputs, grid, **job.options)


def _generate(job: Job, count: int) -> dict[str, Tensor]:
    x, y = SCENARIOS[job.scenario].generate(count, resolution=job.resolution, seed=job.data_seed)
    return {"x": x, "y": y}


def _require_same(stored: dict[str, Tensor], fresh: dict[str, Tensor], path: Path) -> None:
    for name, new in fresh.items():
        old = stored[name][:1]
        if old.shape != new.shape or (old - new).norm() > 1e-4 * new.norm():
            raise ValueError(
                f"{path} holds other samples than its scenario now draws: give the changed scenario a new "
                "name, or run in another folder"
            )
