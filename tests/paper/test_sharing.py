from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

import pytest
import torch
from filelock import FileLock

import picp_fast as pf
from bench.paper import PRESETS, run
from bench.paper.folder import Folder
from bench.paper.jobs import Job
from bench.paper.runner import titled_rows
from picp_fast.scenarios import SCENARIOS

SMOKE, CPU = PRESETS["smoke"], torch.device("cpu")


def test_a_job_keeps_its_name():
    """Or every stored model would be trained again."""
    assert Job("darcy", epochs=300).name == "darcy-fno-b73982f395"
    assert Job("darcy", options={"a": 1, "b": 2}).name == Job("darcy", options={"b": 2, "a": 1}).name


def test_the_full_preset_goes_on_from_two_cores():
    small, full = (
        {row.key for row in titled_rows(PRESETS[n], "^errors").values()} for n in ("two-cores", "full")
    )
    assert len(small & full) == 8  # those that have the paper's model and schedule


def test_a_worker_passes_a_locked_model_and_comes_back(tmp_path):
    finished, passed = [], Event()

    def log(title):
        finished.append(title)
        passed.set()

    lock = FileLock(tmp_path / "models" / SMOKE.main_job("darcy").name / "lock")
    with ThreadPoolExecutor() as pool:
        with lock:
            worker = pool.submit(run, SMOKE, tmp_path, "^errors: (darcy|heat2d)$", log=log)
            assert passed.wait(30)
            assert finished == ["errors: heat2d"]
        worker.result(30)
    assert finished == ["errors: heat2d", "errors: darcy"]


def test_a_stopped_training_resumes_to_the_same_model(tmp_path, monkeypatch):
    job, train, epochs_run = replace(SMOKE.main_job("darcy"), epochs=4), pf.train, []
    expected = Folder(tmp_path / "whole", CPU).predictions(job)

    def stopping(*arguments, on_epoch, **options):
        def note(finished, loss):
            on_epoch(finished, loss)
            epochs_run.append(finished)
            if finished == 2:
                raise KeyboardInterrupt

        return train(*arguments, **options | {"checkpoint_seconds": 0, "on_epoch": note})

    monkeypatch.setattr(pf, "train", stopping)
    with pytest.raises(KeyboardInterrupt):
        Folder(tmp_path, CPU).model(job)
    folder = Folder(tmp_path, CPU)
    assert torch.equal(folder.predictions(job), expected)
    assert epochs_run == [1, 2, 3, 4]
    assert len(folder.record(job.name)["epochs"]) == 4


def test_a_changed_scenario_is_refused(tmp_path, monkeypatch):
    run(SMOKE, tmp_path, "^errors: heat2d")
    heat = SCENARIOS["heat2d"]
    doubled = replace(heat, draw=lambda *arguments: [2 * part for part in heat.draw(*arguments)])
    monkeypatch.setitem(SCENARIOS, "heat2d", doubled)
    with pytest.raises(ValueError, match="other samples than its scenario now draws"):
        run(SMOKE, tmp_path, "^residuals: heat2d")


def test_again_measures_anew_and_keeps_the_model(tmp_path):
    first = run(SMOKE, tmp_path, "^timings: darcy")
    second = run(SMOKE, tmp_path, "^timings: darcy", again=True)
    assert second.models == first.models
    assert second.rows("timings") != first.rows("timings")
