"""How much to compute. A preset gives each scenario's job, as changes to the paper's setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bench.paper.jobs import Job
from picp_fast.scenarios import SCENARIOS

type Changes = Mapping[str, Any]  # to the fields of a Job
type Rules = Mapping[str, Changes]  # for "all", then for "1d", "2d" or "3d", then for a scenario's name

PLANAR = ("darcy", "heat2d", "cantilever2d", "taylor-green")
SIX = (*PLANAR, "heat3d", "cantilever3d")
_OTHERS = tuple(name for name in SCENARIOS if name not in SIX)


@dataclass(frozen=True)
class Preset:
    name: str
    main: Rules  # each scenario's own model
    short: Rules  # on top of those, for models that are only compared with each other
    study: Changes  # on top of both, for the Darcy model that ablations and baselines start from
    ablations: Mapping[str, Sequence[Any]]  # values to try, for a field of the job or an option of the FNO
    baselines: Mapping[str, Changes]
    learning_rates: Sequence[float] = (3e-4, 1e-3, 3e-3, 1e-2)  # to try for each baseline
    splits: Mapping[str, int] = field(default_factory=lambda: {"all": 100})  # with the keys of Rules
    dropout_passes: int = 30
    scenarios: Sequence[str] = (*SIX, *_OTHERS)
    compared: Sequence[str] = PLANAR  # where all methods are compared
    without_coordinates: Sequence[str] = (*PLANAR, "heat3d")
    variants: Mapping[str, Changes] = field(default_factory=dict)  # of Darcy's own model

    def main_job(self, scenario: str) -> Job:
        if scenario not in SCENARIOS:
            raise ValueError(f"unknown scenario {scenario!r}: expected one of {', '.join(SCENARIOS)}")
        return _ruled(Job(scenario, SCENARIOS[scenario].resolution), self.main)

    def short_job(self, scenario: str) -> Job:
        return _ruled(self.main_job(scenario), self.short)

    def study_job(self) -> Job:
        return replace(self.short_job("darcy"), **self.study)

    def splits_of(self, scenario: str) -> int:
        """How often the held-out samples are split anew into calibration and test samples."""
        return next(self.splits[key] for key in reversed(_keys(scenario)) if key in self.splits)


def _keys(scenario: str) -> tuple[str, str, str]:
    return "all", f"{SCENARIOS[scenario].dimensions}d", scenario


def _ruled(job: Job, rules: Rules) -> Job:
    for key in _keys(job.scenario):
        job = replace(job, **rules.get(key, {}))
    return job


def _fno(modes: int, width: int, layers: int = 4) -> Changes:
    return {"options": {"modes": modes, "width": width, "layers": layers}}


def _baselines(width: int, basis: int, steps: int, mesh: int, epochs: Sequence[int]) -> dict[str, Changes]:
    """Both CNNs see 65 points or more. Batches are small, since the number of steps limits the error."""
    cnn = {"architecture": "cnn", "batch_size": 5}
    baselines: dict[str, Changes] = {
        "FNO": {},
        "CNN": cnn | {"options": {"width": width, "dilations": [1] * 16}},
        "CNN, dilated": cnn | {"options": {"width": width, "dilations": [1, 2, 4, 8, 4, 2, 1]}},
        "DeepONet": {"architecture": "deeponet", "options": {"width": 2 * width, "basis": basis}},
        "MeshGraphNet": {
            "architecture": "meshgraphnet",
            "options": {"width": width, "steps": steps},
            "resolution": mesh,
            "batch_size": 4,
        },
    }
    return {name: {**job, "epochs": n} for (name, job), n in zip(baselines.items(), epochs, strict=True)}


FULL = Preset(
    "full",
    main={"darcy": {"epochs": 300}},
    short={},
    study={"training_fields": 1800},
    ablations={
        "modes": (4, 8, 16),
        "width": (16, 64),
        "layers": (2, 6),
        "training_fields": (250, 500, 1000, 2000),
        "padding": (8,),
        "weight_decay": (0.0,),
    },
    baselines=_baselines(width=64, basis=256, steps=15, mesh=32, epochs=[300] * 5),
    variants={"padded": {"padding": 8}, "more samples": {"training_fields": 1800}},
)
_SHORT = {"epochs": 12, "learning_rate": 5e-3}
TWO_CORES = replace(
    FULL,
    name="two-cores",
    main={
        **FULL.main,
        "3d": {**_fno(6, 20), "batch_size": 5, "learning_rate": 3e-3},
        "heat3d": {"epochs": 45, "training_fields": 2000},  # it overfits 1000
        "cantilever3d": {"epochs": 70, "weight_decay": 0.0},  # it underfits
        "vorticity": _SHORT,
        **dict.fromkeys(("reaction-diffusion", "shallow-water", "radiation"), _SHORT | {"epochs": 20}),
    },
    short={"all": _SHORT, "3d": {"resolution": 16, "training_fields": 1000}},
    study={},
    ablations={**FULL.ablations, "training_fields": (250, 500, 2000)},
    baselines=_baselines(width=16, basis=128, steps=15, mesh=32, epochs=[30, 20, 30, 150, 30]),
    variants={**FULL.variants, "more samples": {**_SHORT, "training_fields": 1800, "epochs": 50}},
    splits={
        "1d": 100,
        "2d": 40,
        "3d": 20,
        **dict.fromkeys(("reaction-diffusion", "shallow-water", "kuramoto-sivashinsky"), 20),
    },
)
_FEW = {"training_fields": 20, "calibration_fields": 100, "test_fields": 100}
SMOKE = Preset(
    "smoke",
    main={
        "all": {**_fno(3, 8, 2), **_FEW, "resolution": 12, "epochs": 2, "learning_rate": 1e-2},
        "3d": {"resolution": 6},
        "kuramoto-sivashinsky": {"resolution": 64},  # on 12 points its solution blows up
    },
    short={},
    study={},
    ablations={"modes": (2,), "width": (4,), "layers": (1,), "training_fields": (40,)},
    baselines=_baselines(width=4, basis=8, steps=2, mesh=8, epochs=[1] * 5),
    variants={"padded": {"padding": 2}},
    learning_rates=(1e-3, 1e-2),
    splits={"all": 2},
    dropout_passes=3,
)
PRESETS = {preset.name: preset for preset in (SMOKE, TWO_CORES, FULL)}
