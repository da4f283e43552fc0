"""`picp export`, against the model and the band in Python."""

import torch

import picp_fast as pf
from tests.cli.support import picp, picp_json


def test_a_model_on_the_grid_that_is_asked_for(job, tmp_path):
    command = "export", "--model", job.model, "--out", tmp_path / "m.pt2"
    assert "give --grid" in picp(*command).stderr
    assert picp(*command, "--alpha", 0.1).exit_code == 2
    assert picp_json(*command, "--grid", 8, "--grid", 10, "--steps", 1)["input_shape"] == [1, 8, 10]
    x = torch.rand(3, 1, 8, 10) + 1
    exported = torch.export.load(tmp_path / "m.pt2").module()
    torch.testing.assert_close(exported(x), pf.Surrogate.load(job.model)(x))


def test_a_band_at_the_level_that_is_asked_for(job, tmp_path):
    picp_json(*job.calibrate, "--method", "standard", "--alpha", 0.1, "--alpha", 0.2, "--out", tmp_path / "c")
    band = "--calibration", tmp_path / "c", "--alpha", 0.2
    picp_json("export", "--model", job.model, *band, "--out", tmp_path / "band.pt2")
    upper = torch.export.load(tmp_path / "band.pt2").module()(job.x[140:])["upper"]
    predictor = pf.ConformalPredictor.load(tmp_path / "c", pf.Surrogate.load(job.model))
    torch.testing.assert_close(upper, predictor.predict(job.x[140:], 0.2).upper)
