"""train, calibrate, predict and evaluate, against the same work in Python."""

import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import picp_fast as pf
from picp_fast._utils.seeding import seeded
from picp_fast.scenarios import SCENARIOS
from picp_fast_cli import SCENARIO_NAMES
from tests.cli.support import picp, picp_json
from tests.io.support import export, files_of_at_most, hdf5, read_image
from tests.support import contents

MODELS = """
import torch
def build(): return torch.nn.Conv2d(1, 1, 3, padding=1)
def halve(x): return x / 2
def broken(x): return x / (x.flatten(1)[:, :1, None, None] != VALUE)
"""


def loaded(job):
    return pf.ConformalPredictor.load(job.calibration, pf.Surrogate.load(job.model))


def test_train_gives_pythons_model(job):
    with seeded(0):
        model = pf.Surrogate(pf.FNO(1, 1, (4, 4), width=8), [pf.Log([0]), pf.Normalize()], pf.Normalize())
    losses = []
    pf.train(
        model, job.x[:40], job.y[:40], epochs=3, progress=False, on_epoch=lambda _, loss: losses.append(loss)
    )
    torch.testing.assert_close(pf.Surrogate.load(job.model).state_dict(), model.state_dict(), rtol=0, atol=0)
    assert (job.trained["fields"], job.trained["losses"]) == (40, losses)
    assert {path.suffix for path in job.folder.iterdir()} == {".h5", ".toml", ".safetensors"}


def test_calibrate_and_evaluate_give_pythons_numbers(job):
    predictor = pf.ConformalPredictor(pf.Surrogate.load(job.model), SCENARIOS["darcy"].physics, [0.1, 0.2])
    predictor.calibrate(job.x[40:140], job.y[40:140])
    np.testing.assert_allclose(job.calibrated["q"], predictor.calibration.q, rtol=1e-5)
    assert job.calibrated["uses_physics"]
    assert job.calibrated["fields"] + job.calibrated["tuning_fields"] == 100

    metrics = loaded(job).evaluate(job.x[140:], job.y[140:], alpha=0.2)
    report = picp_json("evaluate", *job.test, "--alpha", 0.2)
    assert (report["fields"], report["alpha"], report["coverage"]) == (20, 0.2, metrics.coverage)
    assert report["mean_width"] == pytest.approx(metrics.mean_width)
    result = picp("evaluate", *job.test)
    assert "coverage" in result.stdout
    assert "nu (160, 8, 8) as nxy" in result.stderr
    assert "100%" in result.stderr
    assert picp("evaluate", *job.test, "--quiet").stderr == ""


def test_predict_writes_pythons_bands_at_the_files_coordinates(job, tmp_path):
    picp_json(
        "predict", *job.test, "--batch-size", 7, "--out", tmp_path / "BANDS.H5", "--vtk", tmp_path / "vtk"
    )
    band = loaded(job).predict(job.x[140:])
    with h5py.File(tmp_path / "BANDS.H5") as file:
        for name in ("prediction", "center", "lower", "upper"):
            np.testing.assert_allclose(file[name], getattr(band, name), atol=1e-6)
        assert file["index"][:].tolist() == list(range(140, 160))
    attributes, _, arrays = read_image(tmp_path / "vtk" / "field_000159.vti")
    assert (attributes["Origin"], attributes["Spacing"]) == ([1, -7, 0], [1, 2, 1])
    np.testing.assert_allclose(arrays["upper"][:, :, 0, 0], band.upper[-1, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("text", "origin", "spacing"),
    [
        (None, [1 / 16, 1 / 16], [1 / 8, 1 / 8]),
        ('equation = "diffusion"\nextent = [8, 4]', [0.5, 0.25], [1, 0.5]),
        ('equation = "diffusion"\nextent = [7, 14]\nlayout = "node"', [0, 0], [1, 2]),
    ],
)
def test_without_coordinates_the_equation_places_the_image(job, tmp_path, text, origin, spacing):
    (tmp_path / "physics.toml").write_text(text or "")
    physics = ["--physics", tmp_path / "physics.toml"] if text else []
    common = "--model", job.model, "--device", "cpu"
    picp_json(
        "calibrate",
        job.data,
        "--fields",
        "40:60",
        *common,
        "--method",
        "standard",
        *physics,
        "--out",
        tmp_path / "c",
    )
    np.save(tmp_path / "nu.npy", job.x[0, 0])
    picp_json("predict", tmp_path / "nu.npy", *common, "--calibration", tmp_path / "c", "--vtk", tmp_path)
    attributes = read_image(tmp_path / "field_000000.vti")[0]
    assert (attributes["Origin"][:2], attributes["Spacing"][:2]) == (origin, spacing)


def test_an_exported_model_gives_the_same_band(job, tmp_path):
    path = export(pf.Surrogate.load(job.model), tmp_path / "model.pt2", job.x[:3])
    model = "--model", path, "--trust-model"
    report = picp_json(*job.calibrate, *model, "--out", tmp_path / "c")
    np.testing.assert_allclose(report["q"][0], job.calibrated["q"][0], rtol=1e-4)
    assert picp_json("evaluate", *job.test, *model, "--calibration", tmp_path / "c")["coverage"] > 0.8


def test_models_by_import_path(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_models.py").write_text(MODELS.replace("VALUE", repr(job.x[150, 0, 0, 0].item())))
    picp_json(
        "train", job.data, "--model", "my_models:build", "--epochs", 1, "--device", "cpu", "--out", "weights"
    )
    del sys.modules["my_models"]
    trained = pf.Surrogate.load("weights", torch.nn.Conv2d(1, 1, 3, padding=1))
    for options, expected in [
        (["my_models.py:halve"], job.x / 2),
        (["my_models.py:build", "--weights", "weights"], trained(job.x).detach()),
    ]:
        picp_json("predict", job.data, "--device", "cpu", "--out", "p.h5", "--model", *options)
        with h5py.File("p.h5") as file:
            np.testing.assert_allclose(file["prediction"], expected, atol=1e-5)
    result = picp("predict", job.data, "--fields", "100:", "--model", "my_models.py:broken", "--out", "p.h5")
    assert (
        f"sample 50 has a NaN or an infinity in its prediction (That is sample 150 of 'nu' in {job.data}.)"
        in result.stderr
    )


@pytest.mark.parametrize(
    ("training", "calibration"),
    [
        (["--quantiles", 0.05, 0.5, 0.95], ["--method", "cqr", "--guarantee", "pointwise"]),
        (
            ["--dropout", 0.1, "--modes", 2],
            ["--method", "normalized", "--guarantee", "fraction", "--gamma", 0.9],
        ),
    ],
)
def test_other_methods_and_guarantees(job, tmp_path, training, calibration):
    model, stored = ("--model", tmp_path / "m"), tmp_path / "c"
    picp_json(*job.train, *training, "--out", tmp_path / "m")
    assert calibration[1] in picp_json(*job.calibrate, *model, *calibration, "--out", stored)["summary"]
    assert picp_json("evaluate", *job.test, *model, "--calibration", stored)["coverage"] > 0.8


def test_training_samples_are_refused_for_calibration_from_any_file(job, tmp_path):
    np.savez(tmp_path / "copy.npz", nu=job.x[39:], tensor=job.y[39:].double())
    result = picp("calibrate", tmp_path / "copy.npz", "--model", job.model, "--out", tmp_path / "c")
    assert result.exit_code == 1
    assert "sample 0 is one that the model was trained on" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["copy.npz"]
    with pytest.warns(UserWarning, match="trained on some of these samples"):
        picp_json("evaluate", *job.test, "--fields", "30:")


def test_a_slip_in_out_replaces_no_other_file(job, tmp_path):
    copy, model = Path(shutil.copy(job.data, tmp_path)), job.model.read_bytes()
    for command in job.train, job.calibrate, ["predict", *job.test]:
        assert "is not what this command writes" in picp(*command, "--out", copy).stderr
    assert "is not what this command writes" in picp(*job.calibrate, "--out", job.model).stderr
    assert copy.read_bytes() == job.data.read_bytes()
    assert job.model.read_bytes() == model


def test_a_disk_that_takes_no_more_gives_one_line_and_keeps_the_old_files(job, tmp_path):
    for path in job.model, job.calibration:
        shutil.copy(path, tmp_path)
    picp_json("predict", *job.test, "--out", tmp_path / "bands.h5")
    before = contents(tmp_path)
    for command, name in (
        (job.train, job.model.name),
        (job.calibrate, job.calibration.name),
        (["predict", *job.test], "bands.h5"),
    ):
        with files_of_at_most(500):
            result = picp(*command, "--out", tmp_path / name, "--quiet")
        assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
        assert "File too large" in result.stderr
        assert str(tmp_path / name) in result.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("predict {data} --model {model}", 2, "give --out, --vtk or both"),
        ("predict {data} --model {model} --out {out}.vti", 2, "give --vtk FOLDER"),
        ("predict {data} --model missing --out {out}.h5", 1, "No such file or directory: 'missing'"),
        ("predict {data} --model model.pt --out {out}.h5", 1, "import path of a function"),
        ("predict {data} --model no_such_module:f --out {out}.h5", 1, "No module named 'no_such_module'"),
        ("predict {data} --model math:pi --out {out}.h5", 1, "gives a float"),
        ("predict {data} --model {model} --x nu,nu --out {out}.h5", 1, "(batch, 1, "),
        (
            "predict {data} --model {model} --calibration {model} --out {out}.h5",
            1,
            "is not a picp_fast calibration",
        ),
        (
            "predict {data} --model {model} --calibration {calibration} --alpha 1.5 --out {out}.h5",
            1,
            "alpha",
        ),
        ("calibrate {data} --model {model} --gamma 0.9 --out {out}", 2, "go together"),
        ("calibrate {data} --model {model} --method picp --out {out}", 1, "physics"),
        ("train {data} --x k --y tensor --out {out}", 1, "holds: nu (160, 8, 8) float32 as nxy; tensor"),
        ("train {data} --model {model} --width 3 --out {out}", 1, "--width describes a new FNO"),
        ("train {data} --device cuda:99 --out {out}", 1, "is not available"),
        ("train {bad} --out {out}", 1, "sample 1 of 'y' in {bad} holds NaN"),
        ("train {bad} --fields 2: --out {out}", 1, "(That is sample 3 of 'x' in {bad}.)"),
    ],
)
def test_mistakes_end_in_one_line_and_write_nothing(job, tmp_path, arguments, code, message):
    y = job.y[:4] * torch.tensor([1, torch.nan, 1, 0]).view(4, 1, 1, 1)
    names = vars(job) | {"out": tmp_path / "out", "bad": hdf5(tmp_path / "bad.h5", {"x": job.x[:4], "y": y})}
    result = picp(*(word.format(**names) for word in arguments.split()), "--json")
    assert (result.exit_code, result.stdout) == (code, "")
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    assert message.format(**names) in result.stderr.splitlines()[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["bad.h5"]


def test_help_does_not_wait_for_torch():
    script = "import sys, picp_fast_cli as c; c.app(['run', '--help'], standalone_mode=False)"
    script += "; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
    assert "--preset" in output
    assert not {"torch", "numpy"} & set(output.split())
    assert SCENARIO_NAMES.split(", ") == list(SCENARIOS)
