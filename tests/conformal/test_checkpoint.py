import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import picp_fast as pf
from picp_fast.conformal.engine import checkpoint
from tests.support import contents

X = (torch.arange(100 * 12) * 7 % 31 / 32).view(100, 1, 12)  # the same bits on every machine
Y = X + X * (torch.arange(100 * 12) * 11 % 37 / 32).view_as(X)


def calibrate(folder, stop=None, model=torch.clone, data=lambda: (X, Y), batch_size=8, **options):
    def progress(done, total):
        if stop is not None and done >= stop:
            raise KeyboardInterrupt

    predictor = pf.ConformalPredictor(model, **{"physics": lambda x, u: x} | options)
    return predictor.calibrate(
        data(), batch_size=batch_size, checkpoint=folder, progress=progress
    ).calibration


def interrupt(folder, stop=60, **options):
    with pytest.raises(KeyboardInterrupt):
        calibrate(folder, stop, **options)


def stream():
    return zip(X.split(9), Y.split(9), strict=True)


class Map:
    tunes = True

    def fit(self, tuning):
        size = tuning.error.abs().mean(0) + 0.1
        return lambda evidence: size


@pytest.mark.parametrize(
    "options",
    [{}, {"data": stream}, {"data": stream, "lam": 1.0}, {"guarantee": "simultaneous"}, {"method": Map()}],
    ids=["tensors", "stream", "untuned stream", "simultaneous", "user's method"],
)
def test_it_resumes_again_and_again_with_any_batch_size(options, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for stop, batch_size in (5, 8), (40, 3), (100, 11):
        interrupt(tmp_path, stop, batch_size=batch_size, **options)
    seen = []
    resumed = calibrate(tmp_path, model=lambda x: seen.append(len(x)) or x.clone(), **options)
    assert torch.equal(resumed.q, calibrate(None, **options).q)
    assert len(seen) <= 2
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def changed(sample):
    y = Y.clone()
    y[sample, 0, 5] += 1e-6
    return X, y


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 0.2}, "another alpha"),
        ({"method": "picp"}, "another method"),
        ({"guarantee": "pointwise"}, "another guarantee"),
        ({"physics": pf.Diffusion()}, "another physics"),
        ({"physics": lambda x, u: x**2}, "other data, model or code"),
        ({"model": lambda x: 1.01 * x}, "other data, model or code"),
        ({"model": nn.Linear(12, 12)}, "another model"),
        ({"data": lambda: (X[:99], Y[:99])}, "another number of samples"),
        ({"data": lambda: changed(20)}, "other data"),
        ({"data": lambda: changed(45)}, "other data"),
    ],
)
def test_it_refuses_another_run_and_keeps_the_checkpoint(options, message, tmp_path):
    def state():  # the record may be written again, with its keys in another order
        record = tmp_path / "rank-0/record.safetensors"
        return contents(tmp_path) | {record: checkpoint.FORMAT.read(record)[1]}

    interrupt(tmp_path)
    before = state()
    with pytest.raises(ValueError, match=f"checkpoint of a calibration with {message}"):
        calibrate(tmp_path, **options)
    assert state() == before
    assert torch.equal(calibrate(tmp_path).q, calibrate(None).q)


def test_a_stream_that_ends_early_is_refused(tmp_path):
    interrupt(tmp_path, data=stream, lam=1.0)
    with pytest.raises(ValueError, match="with more samples"):
        calibrate(tmp_path, data=lambda: iter([(X[:20], Y[:20])]), lam=1.0)


@pytest.mark.parametrize(
    "damage", [lambda raw: raw[:-1], lambda raw: b"\x01" + raw[1:]], ids=["cut", "changed"]
)
@pytest.mark.parametrize("name", ["rank-0/scores", "rank-0/tuning", "rank-0/record.safetensors"])
def test_damage_is_noticed(name, damage, tmp_path):
    interrupt(tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(ValueError, match=f"{Path(name).name} is damaged"):
        calibrate(tmp_path)


@pytest.mark.parametrize("call", ["write", "fsync"])
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(call, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    interrupt(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, full)
        with pytest.raises(OSError, match=f"No space left.*{tmp_path.name}"):
            calibrate(tmp_path)
    assert torch.equal(calibrate(tmp_path).q, calibrate(None).q)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with pytest.raises(RuntimeError, match="another calibration is using"):
        calibrate(tmp_path, model=lambda x: calibrate(tmp_path))


def test_a_later_version_is_refused(tmp_path):
    interrupt(tmp_path)
    record = tmp_path / "rank-0/record.safetensors"
    type(checkpoint.FORMAT)(checkpoint.FORMAT.name, 99).write(record, *checkpoint.FORMAT.read(record))
    with pytest.raises(ValueError, match="format version 99"):
        calibrate(tmp_path)


def test_a_version_1_checkpoint_resumes(tmp_path):
    """What a release wrote must open for ever. Add files for a new version; never replace these."""
    shutil.copytree(Path(__file__).parent / "stored/checkpoint-1", tmp_path / "copy")
    seen = []
    resumed = calibrate(tmp_path / "copy", model=lambda x: seen.append(len(x)) or x.clone(), method="picp")
    assert sum(seen) <= 100 - 60 + 2 * 8
    torch.testing.assert_close(resumed.q, calibrate(None, method="picp").q)
