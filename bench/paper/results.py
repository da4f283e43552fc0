"""results.json: every finished row, and the settings, cost and hardware of every model."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bench.paper.measurements import Figures
from picp_fast._utils.files import write_atomically

VERSION = 1


@dataclass(frozen=True)
class Results:
    preset: str
    experiments: dict[str, list[Figures]]
    models: dict[str, Figures]

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(vars(self)).encode()).hexdigest()[:16]

    def rows(self, experiment: str, **labels: Any) -> list[Figures]:
        rows = self.experiments.get(experiment, [])
        return [row for row in rows if all(row[name] == value for name, value in labels.items())]

    def row(self, experiment: str, **labels: Any) -> Figures:
        """An IndexError if it has not been measured."""
        return self.rows(experiment, **labels)[0]

    def model(self, row: Figures) -> Figures:
        return self.models[row["models"][0]]

    def save(self, path: Path) -> None:
        content = json.dumps(
            {"version": VERSION, **vars(self)}, indent=1, ensure_ascii=False, allow_nan=False
        )
        # Each row on one line: what is indented further is joined.
        write_atomically(path, (re.sub(r"\n {4,}|\n {3}(?=[}\]])", " ", content) + "\n").encode())

    @classmethod
    def load(cls, path: Path) -> Self:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or content.pop("version", None) != VERSION:
            raise ValueError(f"{path} is not a results.json of format version {VERSION}")
        return cls(**content)


def model_names(experiments: dict[str, list[Figures]]) -> list[str]:
    return sorted({name for rows in experiments.values() for row in rows for name in row["models"]})
