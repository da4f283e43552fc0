import json
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

import picp_fast as pf
from picp_fast.scenarios import SCENARIOS, experiment
from tests.cli.support import picp
from tests.support import contents

SMALL = ["--resolution", "8", "--training-fields", "60", "--epochs", "12", "--device", "cpu"]


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PICP_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "[red]darcy"  # a name that rich would read as markup
    result = picp("run", "darcy", "--out", out, *SMALL)
    assert result.exit_code == 0, result.output
    return out, result


def test_the_metrics_are_those_of_the_saved_model_on_unseen_fields(finished):
    out, result = finished
    metrics = json.loads((out / "metrics.json").read_text(), parse_constant=pytest.fail)
    x, y = SCENARIOS["darcy"].generate(500, resolution=8)
    error = (pf.Surrogate.load(out / "model.safetensors")(x) - y).detach().abs().flatten(1)
    relative = (error.norm(dim=1) / y.flatten(1).norm(dim=1))[:300].mean().item()
    q = error[300:].flatten().sort().values[11578 - 1].item()  # ceil(0.9 · 201 · 64)

    assert metrics["relative_l2"] == pytest.approx(relative, rel=1e-4)
    assert relative < 0.2
    standard = metrics["methods"]["standard"]
    assert standard["mean_width"] == pytest.approx(2 * q, rel=1e-4)
    assert standard["coverage"] == pytest.approx((error[:300] <= q).float().mean().item(), abs=1e-3)
    for name in ("standard", "picp", "multigrid", "auto", "auto-corrected"):
        coverage = metrics["methods"][name]["coverage"]
        assert 0.85 < coverage < 0.95
        assert any(name in line and f"{coverage:.1%}" in line for line in result.stdout.splitlines())


def test_the_saved_calibration_is_that_of_auto_and_physics_narrows_it(finished):
    out, _ = finished
    methods = json.loads((out / "metrics.json").read_text())["methods"]
    model = pf.Surrogate.load(out / "model.safetensors")
    predictor = pf.ConformalPredictor.load(out / "calibration.safetensors", model)
    metrics = predictor.evaluate(*SCENARIOS["darcy"].generate(300, resolution=8))
    assert metrics.mean_width == pytest.approx(methods["auto"]["mean_width"], rel=1e-4)
    assert methods["auto"]["relative_width"] < 0.7
    assert methods["auto-corrected"]["relative_width"] < 0.15
    assert "The physics helped" in (out / "summary.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["bands.png", "diagnostics.png"])
def test_the_figures_are_written_and_named(finished, name):
    out, result = finished
    assert imread(out / name).std() > 0.1
    assert str(out / name) in result.stdout


def test_fields_are_cached_unless_refused(finished, cache, tmp_path):
    assert [folder.name.startswith("darcy-8-0-") for folder in cache.iterdir()].count(True) == 1
    arguments = "--no-cache", "--cache", tmp_path / "cache", "--epochs", 1
    assert picp("run", "darcy", "--out", tmp_path, *SMALL, *arguments).exit_code == 0
    assert not (tmp_path / "cache").exists()


# Darcy runs above. The other scenarios of formulas take the path of reaction-diffusion or of radiation.
NOT_REPEATED = "darcy", "shallow-water", "kuramoto-sivashinsky"


@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in NOT_REPEATED])
def test_every_kind_of_scenario_runs(name, tmp_path, monkeypatch):
    few = experiment.Settings(width=8, calibration_fields=12, test_fields=8, training_fields=12)
    monkeypatch.setitem(experiment.PRESETS, "quick", few)
    with pytest.warns(UserWarning, match="too few samples to tune"):
        result = picp("run", name, "--out", tmp_path, "--resolution", 6, "--epochs", 1, "--device", "cpu")
    assert result.exit_code == 0, result.output
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["scenario"] == name
    assert metrics["methods"]["standard"]["coverage"] > 0.7
    assert imread(tmp_path / "bands.png").std() > 0.1


def test_a_killed_run_resumes_to_the_same_result(finished, tmp_path):
    save_each_epoch = "import picp_fast as pf; pf.train.__kwdefaults__['checkpoint_seconds'] = 0"
    script = f"{save_each_epoch}; from picp_fast_cli import app; app()"
    command = [sys.executable, "-c", script, "run", "darcy", "--out", tmp_path, *SMALL]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        while process.poll() is None and not (tmp_path / "checkpoint.safetensors").exists():
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "model.safetensors").exists()

    assert picp("run", "darcy", "--out", tmp_path, *SMALL).exit_code == 0
    assert (tmp_path / "metrics.json").read_text() == (finished[0] / "metrics.json").read_text()
    resumed, whole = (pf.Surrogate.load(out / "model.safetensors") for out in (tmp_path, finished[0]))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_another_runs_folder_is_left_as_it_was(finished):
    before = contents(finished[0])
    result = picp("run", "darcy", "--out", finished[0], *SMALL, "--seed", 1)
    assert result.exit_code == 1
    assert "seed was 0 and is now 1" in result.stderr.splitlines()[-1]
    assert contents(finished[0]) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["heat"], "unknown scenario 'heat': expected one of darcy"),
        (["darcy", "--device", "cuda:99"], "device 'cuda:99' is not available"),
        (["darcy", "--alpha", "90"], "alpha must lie strictly between 0 and 1"),
        (["darcy", "--alpha", "0.001"], "infinite bands"),
        (["darcy", "--preset", "slow"], "'slow' is not one of"),
        (["darcy", "--epochs", "0"], "--epochs"),
    ],
)
def test_bad_arguments_end_in_one_line_before_any_work(tmp_path, arguments, message):
    result = picp("run", *arguments, "--out", tmp_path / "out")
    assert result.exit_code != 0
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    assert message in result.stderr.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    result = picp("run", "darcy", "--out", tmp_path / "file" / "out")
    assert result.exit_code == 1
    assert result.stderr.count("\n") == 1
    assert str(tmp_path / "file" / "out") in result.stderr


def test_divergence_is_one_line(tmp_path, monkeypatch):
    monkeypatch.setitem(experiment.PRESETS, "quick", replace(experiment.PRESETS["quick"], learning_rate=1e30))
    result = picp("run", "darcy", "--out", tmp_path, *SMALL)
    assert result.exit_code == 1
    assert result.stderr.splitlines()[-1].startswith("Error: training diverged")


@pytest.mark.parametrize("name", ["baseline", None])
def test_info_names_what_is_in_use(name):
    name = name or pf.ops.instruction_sets()[-1]
    with pf.ops.instruction_set(name):
        result = picp("info")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.exit_code == 0
    assert f"threads {torch.get_num_threads()}" in lines
    assert any(line.startswith("backend cpu for CPU tensors") for line in lines)
    assert any(line.startswith(f"instruction set {name} ") for line in lines)
