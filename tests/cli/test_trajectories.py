"""Trajectories from a file to bands, against the same work on tensors."""

from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
import xarray

import picp_fast as pf
from picp_fast._utils.seeding import seeded
from tests.cli.support import picp, picp_json
from tests.io.support import save_xarray

pytestmark = pytest.mark.filterwarnings("ignore:too few samples to tune")
PHYSICS = """
import torch
import picp_fast as pf
def decay(x, u): return u - torch.cat([x[:, 2:4], u[:, :-2]], 1) * x[:, 4:]
formulas = pf.Equation({"u": "log(rate) * u", "v": "log(rate) * v"}, {"rate": pf.Channel(4)}, time_step=1.0)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two variables that decay, each trajectory at its own rate, and a model that reads two past states."""
    folder, generator = tmp_path_factory.mktemp("run"), torch.Generator().manual_seed(0)
    rate = 0.5 + 0.4 * torch.rand(50, generator=generator)
    states = (
        torch.rand(50, 1, 2, 8, generator=generator) * (rate[:, None] ** torch.arange(6))[..., None, None]
    )
    variables = {name: (("run", "time", "x"), states[:, :, c].numpy()) for c, name in enumerate("uv")}
    path = save_xarray(
        folder / "runs.nc", xarray.Dataset(variables | {"rate": ("run", rate)}), engine="h5netcdf"
    )
    data, model = (path, "--trajectory", "u,v", "--x", "rate", "--device", "cpu"), ("--model", folder / "m")
    trained = picp_json(
        "train", *data, "--history", 2, "--fields", ":5", "--width", 4, "--epochs", 2, "--out", model[1]
    )
    (folder / "physics.py").write_text(PHYSICS)

    def inputs(start):
        return torch.cat(
            [states[:, start : start + 2].flatten(1, 2), rate.view(50, 1, 1).expand(50, 1, 8)], 1
        )

    return SimpleNamespace(**locals())


def test_training_takes_every_window(run):
    x = torch.stack([run.inputs(start)[:5] for start in range(4)], 1).flatten(0, 1)
    with seeded(0):
        model = pf.FNO(5, 2, (4,), width=4)
    expected = pf.train(model, x, run.states[:5, 2:].flatten(0, 1), epochs=2, progress=False)
    assert run.trained["fields"] == 20
    torch.testing.assert_close(pf.Surrogate.load(run.model[1]).state_dict(), expected.state_dict())


def test_bands_cover_rollouts_with_the_stored_history_and_steps(run, tmp_path):
    physics, band = ("--physics", f"{run.folder / 'physics.py'}:decay"), ("--calibration", tmp_path / "c")
    options = "--fields", "5:40", "--steps", 3, "--method", "picp", "--lam", 1, "--out", band[1]
    report = picp_json("calibrate", *run.data, *run.model, *physics, *options)

    exec(PHYSICS, names := {})
    rollout = pf.Rollout(pf.Surrogate.load(run.model[1]), 3, history=2)
    x, y = run.inputs(0), run.states[:, 2:5].flatten(1, 2)
    predictor = pf.ConformalPredictor(rollout, names["decay"], method="picp", lam=1.0)
    predictor.calibrate(x[5:40], y[5:40])
    np.testing.assert_allclose(report["q"], predictor.calibration.q, rtol=1e-5)

    test = *run.data, "--fields", "40:", *run.model, *band
    assert "--physics" in picp("evaluate", *test).stderr
    coverage = picp_json("evaluate", *test, *physics)["coverage"]
    assert coverage == pytest.approx(predictor.evaluate(x[40:], y[40:]).coverage)
    picp_json("predict", *test, *physics, "--out", tmp_path / "bands.h5")
    with h5py.File(tmp_path / "bands.h5") as file:
        np.testing.assert_allclose(file["upper"], predictor.predict(x[40:]).upper, rtol=1e-5, atol=1e-6)


def test_an_equation_starts_from_the_latest_state(run, tmp_path):
    physics = "--physics", f"{run.folder / 'physics.py'}:formulas"
    picp_json("calibrate", *run.data, "--fields", "5:40", *run.model, *physics, "--out", tmp_path / "c")
    rollout = pf.Rollout(pf.Surrogate.load(run.model[1]), 4, history=2)
    equation = pf.ConformalPredictor.load(tmp_path / "c", rollout).physics
    assert equation.check(run.inputs(0), run.states[:, 2:].flatten(1, 2)) < 1e-2


def test_a_trajectory_that_was_trained_on_is_refused(run, tmp_path):
    result = picp("calibrate", *run.data, "--fields", "4:", *run.model, "--out", tmp_path / "c")
    assert result.exit_code == 1
    assert "trained on" in result.stderr
    assert "That is sample 4 of 'u'" in result.stderr
