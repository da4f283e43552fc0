import re
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from bench.paper import ARCHITECTURES, METHODS, PRESETS, Method, run
from bench.paper.methods import dropout, sigma
from picp_fast import Auto
from picp_fast.scenarios import SCENARIOS

SMOKE = PRESETS["smoke"]


@pytest.fixture(autouse=True)
def _own_tables():
    with patch.dict(METHODS), patch.dict(SCENARIOS), patch.dict(ARCHITECTURES):
        yield


def test_the_documented_method_and_scenario(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "how-to" / "reproduce.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    standard, ours = names["results"].rows("methods", scenario="contrast")
    assert ours["mean_width"] < standard["mean_width"] / 5
    assert "| two cycles |" in Path("runs/mine/report/report.md").read_text(encoding="utf-8")


def test_a_method_with_sigma_and_a_baseline(tmp_path):
    METHODS["blend"] = Method(dropout, method=Auto(sigma=sigma))
    ARCHITECTURES["mine"] = lambda inputs, outputs, grid: torch.nn.Conv2d(inputs, outputs, 1)
    preset = replace(SMOKE, baselines={"Mine": {"architecture": "mine", "options": {}}})
    results = run(preset, tmp_path, "darcy: blend|Mine")
    assert 0.8 < results.row("methods", method="blend")["coverage"] < 0.97
    assert results.row("baselines", architecture="Mine")["parameters"] == 2


def test_an_edited_method_is_measured_again(tmp_path):
    widths = []
    for lam in 0.0, 1.0:
        METHODS["mine"] = Method(method="picp", lam=lam)
        widths.append(run(SMOKE, tmp_path, "darcy: mine").row("methods", method="mine")["mean_width"])
    assert widths[0] < widths[1]


def test_an_unknown_scenario_is_named(tmp_path):
    with pytest.raises(ValueError, match="unknown scenario 'darsy'"):
        run(replace(SMOKE, scenarios=["darsy"]), tmp_path)
