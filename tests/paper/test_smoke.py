from statistics import fmean

import pytest
import torch

import picp_fast as pf
from bench.paper import PRESETS
from bench.paper.folder import Folder
from bench.paper.measurements import best_rate
from bench.paper.methods import dropout
from bench.paper.runner import titled_rows
from bench.paper.scenarios import CONTROLS
from picp_fast.scenarios import SCENARIOS

SMOKE = PRESETS["smoke"]


def test_every_row_is_measured_and_reported(smoke, smoke_folder, command):
    assert sum(map(len, smoke.experiments.values())) == len(titled_rows(SMOKE))
    assert "todo" not in command("smoke", "--out", smoke_folder, "--list").output
    report = (smoke_folder / "smoke" / "report.md").read_text(encoding="utf-8")
    assert all(f"| {name} | 2 |" in report for name in SCENARIOS)
    assert list(PRESETS["two-cores"].scenarios) == list(SMOKE.scenarios)
    assert len([*(smoke_folder / "smoke").glob("*.png")]) == 3
    for model in smoke.models.values():
        assert model["wall_seconds"] >= 0
        assert model["hardware"]["threads"] == torch.get_num_threads()


def test_a_second_run_does_nothing(smoke, smoke_folder, command):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in smoke_folder.glob("[fmr]*/**/*.[js]*")}

    before = stamps()
    assert command("smoke", "--out", smoke_folder).output == f"{smoke_folder / 'smoke' / 'report.md'}\n"
    assert len(before) > 200
    assert stamps() == before


def test_calibrated_methods_cover_and_the_others_need_not(smoke):
    rows = smoke.rows("methods", calibrated=True) + smoke.rows("coverage")
    assert 0.89 < fmean(row["coverage"] for row in rows) < 0.92
    assert all(row["coverage"] < 0.5 for row in smoke.rows("methods", calibrated=False))


def test_the_error_is_that_of_samples_which_were_not_trained_on(smoke, smoke_folder):
    job, row = SMOKE.main_job("heat2d"), smoke.row("errors", scenario="heat2d")
    model = pf.Surrogate.load(smoke_folder / "models" / row["models"][0] / "model.safetensors")
    x, y = SCENARIOS["heat2d"].generate(220, resolution=job.resolution)
    errors = (model(x) - y).flatten(1).norm(dim=1) / y.flatten(1).norm(dim=1)
    assert row["error"] == pytest.approx(errors[:100].mean().item(), rel=1e-4)
    torch.testing.assert_close(model.outputs[0].mean, y[200:].mean((0, 2, 3)))


def test_cached_outputs_give_what_the_live_models_give(smoke, smoke_folder):
    job, folder = SMOKE.short_job("cantilever2d"), Folder(smoke_folder, torch.device("cpu"))
    rows = smoke.rows("methods", scenario="cantilever2d")
    plain, calibrated = (
        next(r for r in rows if r["method"] == m) for m in ("ensemble, uncalibrated", "normalized, ensemble")
    )
    ensemble = pf.Ensemble(
        pf.Surrogate.load(smoke_folder / "models" / name / "model.safetensors") for name in plain["models"]
    )
    (x, y), generator = folder.held_out(job), torch.Generator().manual_seed(0)
    splits = [torch.randperm(200, generator=generator).split(100) for _ in range(2)]
    predictor = pf.ConformalPredictor(ensemble, SCENARIOS["cantilever2d"].physics, method="normalized")
    for row, live in (
        (plain, [ensemble.evaluate(x[new], y[new]) for new, _ in splits]),
        (calibrated, [predictor.calibrate(x[old], y[old]).evaluate(x[new], y[new]) for new, old in splits]),
    ):
        for name in "coverage", "mean_width", "width_cv", "interval_score":
            assert row[name] == pytest.approx(fmean(getattr(metrics, name) for metrics in live), rel=1e-3)


@pytest.mark.parametrize("control", CONTROLS.values(), ids=CONTROLS)
def test_a_control_s_inputs_are_three_numbers(control):
    x, y = control.generate(12, resolution=9)
    assert control.physics.check(x, y) < 1e-6
    x[:, 0].log_()
    assert torch.linalg.matrix_rank((x - x[0]).flatten(1), rtol=1e-6) == 3


def test_dropout_s_bands_are_centred_on_the_mean_of_its_passes(smoke, smoke_folder):
    job, folder = SMOKE.short_job("darcy"), Folder(smoke_folder, torch.device("cpu"))
    (trained,), center, _ = dropout(folder, job, SMOKE.dropout_passes)
    model, (x, _) = folder.model(trained), folder.held_out(job)
    torch.testing.assert_close(center, pf.MCDropout(model, SMOKE.dropout_passes)(x))
    assert not torch.allclose(center, model(x), atol=1e-4)


def test_a_baseline_takes_its_best_trial_s_rate(smoke):
    for row in smoke.rows("baselines"):
        assert smoke.model(row)["learning_rate"] == best_rate(dict(row["trials"]))


@pytest.mark.parametrize(
    ("errors", "rate"), [((0.157, 0.091, 0.046, 0.029), 1e-2), ((0.1852, 0.1848, 0.18453, 0.1845), 1e-3)]
)
def test_trials_that_tie_choose_their_middle_rate(errors, rate):
    assert best_rate(dict(zip((3e-4, 1e-3, 3e-3, 1e-2), errors, strict=True))) == rate


def test_multigrid_is_timed_at_the_surrogate_s_error(smoke):
    row = smoke.row("timings", scenario="cantilever3d")
    assert 0 < row["solver_error"] <= row["error"]
    assert row["solver_seconds"] > 0


@pytest.mark.parametrize("arguments", [["-k", "nothing"], ["-k", "("], ["--device", "abacus"]])
def test_bad_options_get_one_line(command, tmp_path, arguments):
    result = command("smoke", "--out", tmp_path, *arguments)
    assert result.exit_code == 1
    assert result.stderr.startswith("error: ")
    assert result.stderr.count("\n") == 1
