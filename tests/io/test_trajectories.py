"""Windows of trajectories for training, and whole ones for calibration."""

import pickle

import numpy as np
import pytest

import picp_fast as pf
from tests.io.support import assert_holds, hdf5, write

RANDOM = np.random.default_rng(0)
STATE, NU = RANDOM.random((4, 7, 3, 6, 5), "f4"), RANDOM.random(4, "f4")
ARRAYS = {"p": STATE[:, :, 0], "v": np.moveaxis(STATE[:, :, 1:], 2, -1), "nu": NU}
AXES = ["p=ntxy", "v=ntxyc"]


def windows(states, nu, starts, history, steps):
    x, y = [], []
    for trajectory, value in zip(states, nu, strict=True):
        for start in starts:
            x.append([*np.concatenate(trajectory[start : start + history]), np.full((6, 5), value)])
            y.append(np.concatenate(trajectory[start + history : start + history + steps]))
    return np.array(x), np.array(y)


@pytest.mark.parametrize("name", ["plain.h5", "gzip.h5", "compressed.NPZ", "five.mat"])
@pytest.mark.parametrize("history", [1, 2])
def test_pairs_and_rollouts_hold_states_with_time_slowest(tmp_path, name, history):
    path = write(tmp_path, name, **ARRAYS | {"nu": NU[:, None]})
    common = {"x": "nu", "axes": AXES, "history": history, "fields": "1::2"}
    pairs = pf.FieldFiles(path, trajectory="p,v", pairs=True, **common)
    assert_holds(
        pickle.loads(pickle.dumps(pairs)), *windows(STATE[1::2], NU[1::2], range(7 - history), history, 1)
    )
    assert pairs.name_of(8 - history) == f"sample 3 of 'p' in {path}, from step 1"

    whole = pf.FieldFiles(path, trajectory="p,v", **common)
    assert_holds(whole, *windows(STATE[1::2], NU[1::2], [0], history, 7 - history))
    assert whole.channel_names[0] == pairs.channel_names[0]
    assert whole.channel_names[1][:5] == ("p", "v[0]", "v[1]", "p[t+1]", "v[0][t+1]")
    whole.check_channel_names(pairs.channel_names)

    coarse = pf.FieldFiles(path, trajectory="p,v[t=::2]", steps=2, pairs=True, **common)
    assert_holds(coarse, *windows(STATE[1::2, ::2], NU[1::2], range(3 - history), history, 2))


def test_a_file_for_each_trajectory_and_starts_alone(tmp_path):
    for number, trajectory in enumerate(STATE):
        np.save(tmp_path / f"run_{number}.npy", trajectory)
    data = pf.FieldFiles(tmp_path, trajectory="run_*", axes="tcxy", steps=2)
    assert_holds(data, STATE[:, 0], STATE[:, 1:3].reshape(4, 6, 6, 5))
    assert_holds(pf.FieldFiles(tmp_path, trajectory="run_*[t=3]", axes="tcxy", outputs=False), STATE[:, 3])


def test_windows_are_not_for_calibration(tmp_path):
    data = pf.FieldFiles(hdf5(tmp_path / "runs.h5", ARRAYS), trajectory="p", axes="ntxy", pairs=True)
    with pytest.raises(ValueError, match="not exchangeable"):
        data.check_for_calibration(needs_even_grid=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"x": "p[t=:-1]", "y": "p[t=1:]"},
            "step 1 of 'p' .* both x and y.*one-step pairs give --trajectory",
        ),
        ({"x": "p[t=:3]", "y": "p[t=2:]"}, "step 2 of 'p' .* both x and y"),
        ({"x": "p", "y": "p[t=-1]"}, "step 6 of 'p' .* both x and y"),
        ({"x": "p[t=0]", "y": "p[t=0]"}, "step 0 of 'p' .* both x and y"),
        ({"trajectory": "p", "y": "p"}, "replaces --y"),
        ({"x": "p[t=0]", "y": "p[t=1]", "steps": 2}, "go with --trajectory"),
        ({"trajectory": "p", "history": 3, "steps": 5}, "at least 8 time steps, got .7."),
        ({"trajectory": "p", "history": 0}, "history must be"),
        ({"trajectory": ["p", "p[t=1:]"]}, "of one length"),
        ({"trajectory": "p", "axes": None}, "which axis of 'p' .* is time"),
        ({"trajectory": "p", "axes": "ncxy"}, "cannot cut 'p' .* along t"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        pf.FieldFiles(hdf5(tmp_path / "runs.h5", ARRAYS), **{"axes": "ntxy"} | options)


@pytest.mark.parametrize(("x", "y"), [("v[t=0]", "v"), ("v[c=0]", "v[c=1]"), ("v[x=::2]", "v")])
def test_an_output_may_extend_its_input(tmp_path, x, y):
    assert len(pf.FieldFiles(hdf5(tmp_path / "runs.h5", ARRAYS), x, y, axes="ntxyc")) == 4
