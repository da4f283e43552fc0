"""Measures the rows that a folder still lacks, in step with any other workers on it."""

import json
import re
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from bench.paper import hardware
from bench.paper.experiments import EXPERIMENTS, Row
from bench.paper.folder import Folder
from bench.paper.measurements import Figures
from bench.paper.presets import Preset
from bench.paper.results import VERSION, Results, model_names
from picp_fast._utils.files import for_json, write_atomically

_PAUSE_SECONDS = 0.2  # after meeting another worker's lock


def titled_rows(preset: Preset, only: str = "") -> dict[str, Row]:
    """The rows whose title, such as "methods: darcy: cqr", the regular expression `only` finds."""
    rows = {
        ": ".join(map(str, [name, *row.labels.values()])): row
        for name, experiment in EXPERIMENTS.items()
        for row in experiment(preset)
    }
    if not (chosen := {title: row for title, row in rows.items() if re.search(only, title)}):
        raise ValueError(f"no row matches {only!r}: titles start with one of {', '.join(EXPERIMENTS)}")
    return chosen


def result_path(root: Path, row: Row) -> Path:
    return root / "rows" / f"{row.key}.json"


def run(
    preset: Preset,
    out: Path | str,
    only: str = "",
    *,
    device: torch.device | str = "cpu",
    again: bool = False,
    log: Callable[[str], object] | None = None,
) -> Results:
    """Measure the rows that `only` chooses, and give all of the preset's that are finished.

    `again` measures finished rows anew, with the models that are there. With `log`, training shows a bar too.
    """
    folder = Folder(Path(out), hardware.available(device), progress=log is not None)
    waiting = deque(titled_rows(preset, only).items())
    for _, row in waiting if again else ():
        result_path(folder.root, row).unlink(missing_ok=True)
    while waiting:
        title, row = waiting.popleft()
        path = result_path(folder.root, row)
        try:
            with FileLock(path.with_suffix(".lock"), blocking=False):
                if not path.exists():
                    _measure(folder, row, path)
                    if log:
                        log(title)
        except Timeout:  # another worker has this row, or a model that it needs
            waiting.append((title, row))
            time.sleep(_PAUSE_SECONDS)
    return _gather(preset, folder)


def _measure(folder: Folder, row: Row, path: Path) -> None:
    figures = {name: _rounded(value) for name, value in row.measure(folder, *row.arguments).items()}
    stored = {"version": VERSION, "figures": figures | {"hardware": hardware.describe(folder.device)}}
    write_atomically(path, json.dumps(stored).encode())


def _gather(preset: Preset, folder: Folder) -> Results:
    experiments = {
        name: [
            row.labels | json.loads(path.read_text())["figures"]
            for row in experiment(preset)
            if (path := result_path(folder.root, row)).exists()
        ]
        for name, experiment in EXPERIMENTS.items()
    }
    models = {name: _summary(folder.record(name)) for name in model_names(experiments)}
    return Results(preset.name, experiments, models)


def _summary(record: dict[str, Any]) -> Figures:
    epochs = record["epochs"]
    times = {name: round(sum(epoch[name] for epoch in epochs), 2) for name in ("cpu_seconds", "wall_seconds")}
    return record["job"] | times | {"loss": _rounded(epochs[-1]["loss"]), "hardware": record["hardware"]}


def _rounded(value: Any) -> Any:
    """To five digits."""
    return for_json(float(f"{value:.5g}") if isinstance(value, float) else value)
