"""Ordinary slips on the command line, which must not give a wrong result or lose a file."""

import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch

import picp_fast as pf
from tests.cli.support import picp, picp_json
from tests.io.support import fields, hdf5

pytestmark = pytest.mark.filterwarnings("ignore:too few samples to tune")
SMALL = "--width", 4, "--layers", 1, "--epochs", 1, "--device", "cpu"


def refused(*arguments, code=1):
    result = picp(*arguments)
    assert result.exit_code == code, result.output
    return result.stderr


def test_swapped_keys_are_refused_by_every_command(job, tmp_path):
    data = hdf5(tmp_path / "data.h5", {"k": job.x[:, 0], "drive": job.x[:, 0].flip(1), "p": job.y})
    model, band = ("--model", tmp_path / "m"), ("--calibration", tmp_path / "c")
    right, swapped = (data, "--x", "k,drive"), (data, "--x", "drive,k")
    picp_json("train", *right, "--y", "p", "--fields", ":20", *SMALL, "--out", model[1])
    rest = "--y", "p", "--fields", "20:60"
    picp_json("calibrate", *right, *rest, *model, "--out", band[1])
    picp_json("predict", *right, *model, *band, "--out", tmp_path / "right.h5")
    (tmp_path / "models.py").write_text("def first(x): return x[:, :1]")
    function = "--model", f"{tmp_path / 'models.py'}:first"
    picp_json("calibrate", *right, *rest, *function, "--out", tmp_path / "f")
    out = "--out", tmp_path / "wrong.h5"
    for command in (
        ("predict", *model, *out),
        ("predict", *model, *band, *out),
        ("predict", *function, "--calibration", tmp_path / "f", *out),
        ("calibrate", *rest, *model, *out),
        ("evaluate", *rest, *model, *band),
        ("train", *rest, *model, *out),
    ):
        assert "channel 0 of x is 'drive', where the model or its calibration had 'k'" in refused(
            *command, *swapped
        )
    assert not out[1].exists()


def test_a_zero_under_a_logarithm_is_named(job, tmp_path):
    x = job.x[140:, 0].clone()
    x[13, 2, 2] = 0
    data = hdf5(tmp_path / "new.h5", {"nu": x})
    for band in (), ("--calibration", job.calibration):
        message = refused(
            "predict", data, "--model", job.model, *band, "--batch-size", 5, "--out", tmp_path / "b.h5"
        )
        assert f"(That is sample 13 of 'nu' in {data}.)" in message
    assert list(tmp_path.iterdir()) == [data]


def test_another_model_does_not_resume_a_stopped_run(job, tmp_path, monkeypatch):
    for seed, name in enumerate("AB"):
        torch.manual_seed(seed)
        pf.Surrogate(pf.FNO(1, 1, (2, 2), width=4, layers=1)).save(tmp_path / name)
    command = "train", job.data, "--fields", ":20", "--epochs", 2, "--out", tmp_path / "out", "--model"

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setitem(pf.train.__kwdefaults__, "checkpoint_seconds", 0)
        patch.setitem(pf.train.__kwdefaults__, "on_epoch", stop)
        refused(*command, tmp_path / "A", code=130)
    assert "is the checkpoint of another run" in refused(*command, tmp_path / "B")
    assert len(picp_json(*command, tmp_path / "A")["losses"]) == 2


def test_identical_samples_need_saying_so(job, tmp_path):
    data = hdf5(
        tmp_path / "twice.h5",
        {"nu": job.x[40:60].repeat(2, 1, 1, 1), "tensor": job.y[40:60].repeat(2, 1, 1, 1)},
    )
    command = "calibrate", data, "--model", job.model, "--out", tmp_path / "c"
    assert "--allow-identical" in refused(*command)
    assert picp_json(*command, "--allow-identical")["fields"] == 40


def test_uneven_points_are_refused_with_a_built_in_equation(job, tmp_path):
    with h5py.File(data := shutil.copy(job.data, tmp_path), "r+") as file:
        file["y-coordinate"][:] = np.geomspace(1, 9, 8)
    command = "calibrate", data, "--fields", "40:60", "--model", job.model, "--out", tmp_path / "c"
    assert "the points along y are uneven" in refused(*command, "--physics", job.physics)
    picp_json(*command)


def test_inputs_that_are_numbers_from_training_to_bands(tmp_path):
    x = np.random.default_rng(0).random((60, 3), "f4")
    data = hdf5(tmp_path / "data.h5", {"x": x, "y": fields(60, (12, 12))[1][:, 0]})
    model, band, out = (
        ("--model", tmp_path / "m"),
        ("--calibration", tmp_path / "c"),
        ("--out", tmp_path / "p.h5"),
    )
    picp_json("train", data, "--fields", ":20", *SMALL, "--out", model[1])
    picp_json("calibrate", data, "--fields", "20:", *model, "--out", band[1])
    expected = pf.Surrogate.load(model[1])(torch.from_numpy(x)[..., None, None].expand(60, 3, 12, 12))
    for options in band, ("--grid", 12, "--grid", 12):
        picp_json("predict", data, "--x", "x", *model, *options, *out)
        with h5py.File(out[1]) as file:
            np.testing.assert_allclose(file["prediction"], expected.detach(), rtol=1e-5)
    assert "--grid" in refused("predict", data, "--x", "x", *model, *out)


def test_images_replace_an_earlier_run_and_nothing_else(job, tmp_path):
    (tmp_path / "notes.txt").touch()
    for samples in "140:145", "150:152":
        picp_json("predict", *job.test, "--fields", samples, "--vtk", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "field_000150.vti",
        "field_000151.vti",
        "notes.txt",
    ]
    (tmp_path / "field_000007.vti").write_text("the user's own")
    assert "field_000007.vti exists, and is not what" in refused("predict", *job.test, "--vtk", tmp_path)


def test_predictions_do_not_replace_their_input(job, tmp_path):
    picp_json("predict", *job.test, "--out", path := tmp_path / "b.h5")
    (tmp_path / "link.h5").symlink_to(path)
    (tmp_path / "models.py").write_text("def same(x): return x")
    before, model = path.read_bytes(), f"{tmp_path / 'models.py'}:same"
    for data in path, tmp_path / "link.h5", tmp_path:
        assert "is an input" in refused("predict", data, "--x", "prediction", "--model", model, "--out", path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--layers 10000000", 2, "256"),
        ("--width 1000000", 2, "8192"),
        ("--modes 1000000000", 2, "65536"),
        (f"--epochs {10**30}", 2, "1000000"),
        ("--width 8192 --modes 4000", 1, "training this FNO takes at least"),
        ("--padding 65536", 1, "training this FNO takes at least"),
    ],
)
def test_absurd_sizes_are_refused_against_a_stated_limit(job, tmp_path, options, code, message):
    assert message in refused("train", job.data, *options.split(), "--out", tmp_path / "m", code=code)


def test_a_wrong_formula_keeps_its_mark(job, tmp_path):
    (tmp_path / "p.toml").write_text('formulas = "laplace(u) + qq"')
    *_, formula, mark = refused(
        *job.calibrate, "--physics", tmp_path / "p.toml", "--out", tmp_path / "c"
    ).splitlines()
    assert formula[mark.index("^") :] == "qq"


def test_a_pipe_that_cannot_take_greek_letters():
    script = "from picp_fast_cli.ending import *\nwith one_line_errors(): typer.echo('\\u03b1')"
    run = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True
    )
    assert (run.returncode, run.stdout.strip()) == (0, rb"\u03b1")
