"""The commands on several real processes, and when they are stopped."""

import json
import os
import re
import signal
import time
from contextlib import contextmanager

import h5py
import numpy as np
import pytest
import torch

import picp_fast as pf
from picp_fast_cli import job as jobs
from picp_fast_cli import machine
from tests.cli.support import launched, picp_json, started

# A model that acts at a given call of a given rank. The last of its parameters goes unused.
MODELS = """
import os, time, torch
class Model(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Conv2d(1, 8, 1), torch.nn.Dropout(0.2), torch.nn.Conv2d(8, 1, 3, padding=1))
        self.unused, self.calls = torch.nn.Parameter(torch.ones(1)), 0
        torch.manual_seed(0)
        self[0].reset_parameters(), self[2].reset_parameters()
    def forward(self, x):
        self.calls += 1
        with open(os.environ.get("CALLS", os.devnull), "a") as log:
            log.write("." * len(x))
        time.sleep(float(os.environ.get("PAUSE", 0)))
        if os.environ.get("WHEN") == f"{os.environ.get('RANK')}:{self.calls}":
            exec(os.environ["WHAT"])
        return super().forward(x)
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    return "--model", f"{tmp_path / 'models.py'}:Model", "--device", "cpu"


def tensors(path):
    return pf.training.surrogate.FORMAT.read(path)[0]


def test_three_processes_train_the_model_of_one(job, tmp_path):
    """Batches of 13 leave a last one of one field, so that two processes have none.

    The three stream the fields, and the one holds them.
    """
    command = *job.train, "--batch-size", 13
    codes, outputs, errors = launched(3, tmp_path, *command, "--out", tmp_path / "three", "--json")
    assert codes == [0, 0, 0], errors
    assert outputs[1:] == errors[1:] == ["", ""]
    alone = picp_json(*command, "--out", tmp_path / "one")
    assert json.loads(outputs[0])["losses"] == pytest.approx(alone["losses"], rel=1e-5)
    torch.testing.assert_close(tensors(tmp_path / "three"), tensors(tmp_path / "one"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("count", [2, 3])
def test_bands_do_not_depend_on_the_processes(job, tmp_path, count):
    def report(*command):
        codes, outputs, errors = launched(count, tmp_path, *command, "--json")
        assert codes == [0] * count, errors
        return json.loads("".join(outputs))

    np.testing.assert_allclose(
        report(*job.calibrate, "--out", tmp_path / "c")["q"][0], job.calibrated["q"][0], rtol=1e-5
    )
    assert report("evaluate", *job.test) == pytest.approx(picp_json("evaluate", *job.test), rel=1e-5)
    report("predict", *job.test, "--batch-size", 6, "--out", tmp_path / "many.h5")
    picp_json("predict", *job.test, "--out", tmp_path / "one.h5")
    with h5py.File(tmp_path / "many.h5") as many, h5py.File(tmp_path / "one.h5") as one:
        np.testing.assert_allclose(many["lower"], one["lower"], atol=1e-6)


@pytest.mark.parametrize("command", ["train", "calibrate", "predict"])
def test_an_error_on_one_rank_ends_all_with_its_message(job, tmp_path, model, command):
    arguments = command, job.data, *model, "--batch-size", 6, "--out", tmp_path / "out" / "result.h5"
    codes, _, errors = launched(
        3, tmp_path, *arguments, WHEN="1:2", WHAT="raise MemoryError('out of memory')"
    )
    assert codes == [1, 1, 1]
    note = r" \(The batch held the samples \[.*\]\.\)" if command == "calibrate" else ""
    counts = [len(re.findall(f"Error: rank 1: out of memory{note}\n", text)) for text in errors]
    assert counts == [1, 1, 1], errors
    assert not [path for path in (tmp_path / "out").iterdir() if path.is_file()]


def test_each_rank_takes_its_own_card_before_it_joins_the_others(monkeypatch):
    events = []

    @contextmanager
    def joined(device):
        yield events.append(("join", device))

    for name, value in {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(machine, "_gpus", lambda: ["cuda:0", "cuda:1"])
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: events.append(("set", device)))
    monkeypatch.setattr(jobs, "joined", joined)
    with jobs.started("auto", False, True) as started_job:
        assert events == [("set", torch.device("cuda:1")), ("join", torch.device("cuda:1"))]
    assert (started_job.rank, started_job.device.index) == (5, 1)


def wait_until(is_ready):
    deadline = time.monotonic() + 120
    while not is_ready():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def stopped(count, folder, number, when, *arguments, **environment):
    """Sends the signal to every process, once rank 0's model has come to a given call."""
    # A file's finalizer would swallow the signal, and one long sleep would miss one that came just before it.
    what = f"os.mkdir({str(folder / 'there')!r})\nfor _ in range(2400): time.sleep(0.05)"
    with started(count, folder, *arguments, WHEN=f"0:{when}", WHAT=what, **environment) as workers:
        wait_until((folder / "there").exists)
        for worker in workers:
            os.kill(worker.pid, number)
        for worker in workers:
            worker.join(60)
        return [worker.exitcode for worker in workers]


@pytest.mark.parametrize(("count", "number", "code"), [(3, signal.SIGKILL, -9), (1, signal.SIGINT, 130)])
def test_training_that_is_stopped_resumes_to_the_same_bits(job, tmp_path, model, count, number, code):
    command = "train", job.data, "--fields", ":60", *model, "--epochs", 4, "--out"
    assert stopped(count, tmp_path, number, 8, *command, tmp_path / "resumed") == [code] * count
    assert not (tmp_path / "resumed").exists()
    for name in ("resumed", "whole"):
        assert (
            launched(count, tmp_path, *command, tmp_path / name, CALLS=f"{tmp_path / name}.calls")[0]
            == [0] * count
        )
    assert [(tmp_path / f"{name}.calls").stat().st_size for name in ("resumed", "whole")] == [120, 240]
    torch.testing.assert_close(tensors(tmp_path / "resumed"), tensors(tmp_path / "whole"), rtol=0, atol=0)


def test_a_calibration_that_is_killed_resumes_to_the_same_band(job, tmp_path, model):
    command = "calibrate", job.data, *model, "--method", "standard", "--batch-size", 8, "--json", "--out"
    assert stopped(2, tmp_path, signal.SIGKILL, 9, *command, tmp_path / "resumed", PAUSE="0.2") == [-9, -9]
    _, outputs, _ = launched(2, tmp_path, *command, tmp_path / "resumed", CALLS=str(tmp_path / "calls"))
    # Launched too, for one thread: torch's convolutions round differently on two.
    _, whole, _ = launched(1, tmp_path, *command, tmp_path / "whole")
    assert json.loads(outputs[0])["q"] == json.loads(whole[0])["q"]
    assert (tmp_path / "calls").stat().st_size < 160
    assert not (tmp_path / "resumed.checkpoint").exists()


def test_repeating_a_killed_prediction_removes_its_files(job, tmp_path, model):
    out = tmp_path / "out"
    command = (
        "predict",
        job.data,
        "--fields",
        ":9",
        "--batch-size",
        3,
        *model,
        "--out",
        out / "b.h5",
        "--vtk",
        out,
    )
    assert stopped(1, tmp_path, signal.SIGKILL, 3, *command) == [-9]
    assert [path.name[0] for path in out.iterdir()] == [".", "."]
    picp_json(*command)
    assert sorted(path.name for path in out.iterdir()) == ["b.h5", *(f"field_00000{i}.vti" for i in range(9))]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_prediction_that_is_stopped_leaves_nothing(job, tmp_path, model, number, code):
    command = "predict", job.data, *model, "--out", tmp_path / "out" / "bands.h5", "--quiet"
    assert stopped(1, tmp_path, number, 3, *command) == [code]
    assert not list((tmp_path / "out").iterdir())
    assert "Traceback" not in (tmp_path / "0.err").read_text()
