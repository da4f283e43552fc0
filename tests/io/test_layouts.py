"""Keys, axes and folders."""

import re

import h5py
import numpy as np
import pytest
import torch

import picp_fast as pf
from tests.io.support import assert_holds, fields, hdf5, write

X, Y = fields(12)
RANDOM = np.random.default_rng(1)


def random(*shape):
    return RANDOM.random(shape, "f4")


def zeros(folder, x, y):
    return write(folder, "plain.npz", x=np.zeros(x, "u1"), y=np.zeros(y, "u1"))


@pytest.mark.parametrize(
    ("x", "y", "dimensions", "shapes"),
    [
        ((9, 64), (9, 64), None, [(1, 64), (1, 64)]),
        ((9, 3, 64), (9, 64, 2), None, [(3, 64), (2, 64)]),
        ((16, 16, 16), (16, 16, 16, 1), None, [(1, 16, 16), (1, 16, 16)]),
        ((9, 16, 32), (9, 16, 32), None, [(1, 16, 32), (1, 16, 32)]),
        ((9, 8, 8, 8), (9, 8, 8, 8), None, [(1, 8, 8, 8), (1, 8, 8, 8)]),
        ((9, 16, 16), (9, 16, 16, 40), None, [(1, 16, 16), (40, 16, 16)]),
        ((9, 10, 32, 32), (9, 10, 32, 32), 2, [(10, 32, 32), (10, 32, 32)]),
        ((9, 10, 32, 32), (9, 10, 32, 32), 3, [(1, 10, 32, 32), (1, 10, 32, 32)]),
        ((9, 4, 3), (9, 4, 3), 2, [(1, 4, 3), (1, 4, 3)]),
        ((16, 16, 2, 9), (16, 16, 9), None, [(2, 16, 16), (1, 16, 16)]),
        ((16, 16), (16, 16), 2, [(1, 16, 16), (1, 16, 16)]),
    ],
)
def test_axes_that_leave_no_doubt(tmp_path, x, y, dimensions, shapes):
    assert list(pf.FieldFiles(zeros(tmp_path, x, y), dimensions=dimensions).shapes) == shapes


@pytest.mark.parametrize(
    ("x", "y", "offered"),
    [
        ((9, 10, 32, 32), (9, 10, 32, 32), ["nxyz", "ncxy"]),
        ((16, 16, 100), (16, 16, 100), ["nxy", "ncx", "xyn"]),
        ((9, 16, 16), (9, 16, 16, 16), ["ncxy", "nxyc"]),
    ],
)
def test_ambiguous_axes_are_never_guessed_and_each_offer_works(tmp_path, x, y, offered):
    with pytest.raises(ValueError, match=r"plain.npz are ambiguous") as error:
        pf.FieldFiles(path := zeros(tmp_path, x, y))
    offers = re.findall(r"--axes (\w+) for (\d+) sample\(s\) on the grid (\(.*?\))", str(error.value))
    assert [axes for axes, _, _ in offers] == offered
    for axes, count, grid in offers:
        data = pf.FieldFiles(path, axes=axes)
        assert (str(len(data)), str(data.shapes[1][1:])) == (count, grid)


def test_matlabs_fields_last_on_a_rectangular_grid(tmp_path):
    path = write(tmp_path, "five.mat", x=X[:, 0].transpose(1, 2, 0), y=Y[:, 0].transpose(1, 2, 0))
    with pytest.raises(ValueError, match=r"ambiguous.*--axes xyn for 12 sample"):
        pf.FieldFiles(path)
    assert_holds(pf.FieldFiles(path, axes="xyn"), X[:, :1], Y)


def test_unknown_keys_list_the_file_and_coordinates_do_not_pass_for_fields(tmp_path):
    path = write(tmp_path, "plain.h5", x=random(6, 5), y=random(6, 5), k=X, p=Y.astype("f8"))
    listing = r"--x and --y.*holds: k \(12, 2, 6, 5\) float32; p \(12, 1, 6, 5\) float64; x \(6, 5\)"
    with pytest.raises(ValueError, match=listing):
        pf.FieldFiles(path)
    assert_holds(pf.FieldFiles(path, "k", "p"), X, Y)
    assert_holds(pf.FieldFiles(path, ["p", "k[c=1]"], "k,p"), np.hstack([Y, X[:, 1:]]), np.hstack([X, Y]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "k", "y": "y"}, r"no array is named 'k'.*holds: x \(12"),
        ({"x": "x"}, "give both --x and --y"),
        ({"x": "x[t=0]", "y": "y"}, "which axis of 'x'.* is time"),
        ({"x": "x[z=0]", "y": "y"}, "cannot cut 'x'.* along z: its axes are ncxy"),
        ({"x": "x[c=2]", "y": "y"}, "2:3 does not lie within the 2 entries along c"),
        ({"x": "x[c=::-1]", "y": "y"}, "expected an index, or a range"),
        ({"fields": "0:13"}, "0:13 does not lie within the 12 samples"),
        ({"fields": "5:5"}, "5:5 does not lie within"),
        ({"axes": "nchw"}, "cannot read --axes nchw"),
        ({"axes": "nxy"}, "--axes nxy fits no array"),
        ({"axes": "u=ncxy"}, "fits no array"),
        ({"axes": ["x=nxy", "ncxy"]}, "expected the axes nxy"),
        ({"dimensions": 1}, "on one grid of 1 axes"),
    ],
)
def test_bad_options_are_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        pf.FieldFiles(write(tmp_path, "plain.h5", x=X, y=Y), **options)


def test_counts_that_differ_are_named(tmp_path):
    path = write(tmp_path, "plain.h5", x=X, y=Y[1:])
    with pytest.raises(ValueError, match=r"same number of samples.*\(12, 2, 6, 5\).*\(11, 1, 6, 5\)"):
        pf.FieldFiles(path)
    with pytest.raises(ValueError, match=r"y has 11 sample\(s\) and x has 12"):
        pf.FieldFiles(path, axes="ncxy")


def test_a_number_for_each_field_and_a_map_for_all_become_channels(tmp_path):
    nu, shape = random(12), random(6, 5)
    path = write(tmp_path, "plain.h5", nu=nu, shape=shape, u=Y)
    data = pf.FieldFiles(path, "nu,shape", "u", axes=["nu=n", "shape=xy"])
    assert_holds(data, np.hstack(np.broadcast_arrays(nu[:, None, None, None], shape, Y)[:2]), Y)


@pytest.mark.parametrize(
    "pattern", ["{key}_{index}", "{key}/{index}", "run{index}/{key}", "{index:03}_{key}"]
)
def test_a_folder_with_an_array_per_file(tmp_path, pattern):
    for index in range(12):
        for key, values in ("x", X), ("y", Y):
            (path := tmp_path / pattern.format(key=key, index=index)).parent.mkdir(exist_ok=True)
            np.save(path, values[index])
    (tmp_path / "._x_0.npy").write_text("what macOS leaves behind")
    (tmp_path / "README.txt").touch()
    assert_holds(pf.FieldFiles(tmp_path, dimensions=2), X, Y)

    (tmp_path / f"{pattern.format(key='x', index=3)}.npy").unlink()
    (tmp_path / f"{pattern.format(key='y', index=7)}.npy").unlink()
    with pytest.raises(ValueError, match=r"3.*npy, with 1 sample.*would be paired with .*4.*npy"):
        pf.FieldFiles(tmp_path, axes="cxy")


def test_a_folder_of_uneven_shards_in_several_formats(tmp_path):
    shards = ("plain.h5", slice(0, 5)), ("compressed.NPZ", slice(5, 6)), ("five.mat", slice(6, 12))
    for number, (name, rows) in zip((2, 10, 11), shards, strict=True):
        write(tmp_path, name, x=X[rows], y=Y[rows]).rename(tmp_path / f"part{number}-{name}")
    assert_holds(pf.FieldFiles(tmp_path), X, Y)
    assert_holds(pf.FieldFiles([tmp_path, tmp_path / "part2-plain.h5"]), X, Y)
    data = pf.FieldFiles(tmp_path, fields="3:-2:2")
    assert_holds(data, X[3:-2:2], Y[3:-2:2])
    assert data.name_of(2) == f"sample 1 of 'x' in {tmp_path / 'part11-five.mat'}"

    hdf5(tmp_path / "part3.h5", {"X": X})
    with pytest.warns(UserWarning, match=r"1 file\(s\) without x, y are left out, such as .*part3.h5"):
        pf.FieldFiles(tmp_path, "x", "y")
    hdf5(tmp_path / "part3.h5", {"x": X})
    with pytest.raises(ValueError, match=r"part3.h5 holds only one of"):
        pf.FieldFiles(tmp_path, axes="ncxy")
    hdf5(tmp_path / "part3.h5", {"x": X[..., 1:], "y": Y})
    with pytest.raises(ValueError, match=r"part3.h5 is shaped \(12, 2, 6, 4\)"):
        pf.FieldFiles(tmp_path, axes="ncxy")


def test_two_npy_files(tmp_path):
    np.save(tmp_path / "k.npy", X)
    np.save(tmp_path / "p.npy", Y)
    assert_holds(pf.FieldFiles([tmp_path / "k.npy", tmp_path / "p.npy"], "k", "p"), X, Y)
    assert_holds(pf.FieldFiles(tmp_path / "k.npy", "[c=0]", "[c=1]"), X[:, :1], X[:, 1:])


def test_training_and_test_sets_are_not_joined_unasked(tmp_path):
    for name in ("train", "test"):
        (tmp_path / name).mkdir()
        write(tmp_path / name, "plain.h5", x=X, y=Y)
    with pytest.raises(ValueError, match=r"cannot tell.*test/x .*train/x"):
        pf.FieldFiles(tmp_path)
    with pytest.raises(ValueError, match="no array is named 'x'"):
        pf.FieldFiles(tmp_path, "x", "y")


def test_a_list_of_samples(tmp_path):
    samples = [{"x": torch.from_numpy(x), "y": torch.from_numpy(y)} for x, y in zip(X, Y, strict=True)]
    torch.save(samples, tmp_path / "data.pt")
    assert_holds(pf.FieldFiles(tmp_path / "data.pt", axes="cxy"), X, Y)


def test_missing_and_foreign_paths_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"data\.h5"):
        pf.FieldFiles(tmp_path / "data.h5")
    (tmp_path / "data.csv").touch()
    with pytest.raises(ValueError, match=r"format of .*data.csv: expected one of .h5"):
        pf.FieldFiles(tmp_path / "data.csv")
    with pytest.raises(ValueError, match="holds no file that ends in"):
        pf.FieldFiles(tmp_path)


LINES = {"x-coordinate": np.linspace(-1, 1, 6), "y-coordinate": np.linspace(0, 2, 5)}


def test_pdebench_darcy(tmp_path):
    data = pf.FieldFiles(hdf5(tmp_path / "darcy.hdf5", {"nu": X[:, 0], "tensor": Y, **LINES}))
    assert_holds(data, X[:, :1], Y)
    np.testing.assert_equal(data.coordinates, list(LINES.values()))


def test_pdebench_in_one_dimension(tmp_path):
    u = random(3, 11, 6)
    arrays = {"tensor": u, "x-coordinate": LINES["x-coordinate"], "t-coordinate": np.arange(12)}
    with pytest.raises(ValueError, match=re.escape("--x 'tensor[t=0]' --y 'tensor[t=1:]'")):
        pf.FieldFiles(path := hdf5(tmp_path / "burgers.hdf5", arrays))
    data = pf.FieldFiles(path, "tensor[t=0,x=::2]", "tensor[t=1:, x=::2]")
    assert_holds(data, u[:, :1, ::2], u[:, 1:, ::2])
    np.testing.assert_equal(data.coordinates, [LINES["x-coordinate"][::2]])


def test_pdebench_split_vectors(tmp_path):
    vx, vy = random(2, 3, 4, 6, 5)
    path = hdf5(tmp_path / "cfd.hdf5", {"Vx": vx, "Vy": vy, "density": vx + 1, **LINES})
    data = pf.FieldFiles(path, "Vx,Vy,density[t=0]", "Vx,Vy[t=-1]")
    assert_holds(data, np.stack([vx, vy, vx + 1], 1)[:, :, 0], np.stack([vx, vy], 1)[:, :, -1])


def test_pdebench_with_a_group_for_each_trajectory(tmp_path):
    u, arrays = random(3, 4, 6, 5, 2), {}
    for index, values in enumerate(u):
        group = {"data": values, "grid/t": np.arange(4), **{f"grid/{k[0]}": v for k, v in LINES.items()}}
        arrays |= {f"{index:04}/{name}": values for name, values in group.items()}
    with pytest.raises(ValueError, match=re.escape("*/data (4, 6, 5, 2) float32 as txyc, 3 of them")):
        pf.FieldFiles(path := hdf5(tmp_path / "reaction.h5", arrays))
    first = np.moveaxis(u, -1, 2)
    assert_holds(
        pf.FieldFiles(path, "*/data[t=0]", "*/data[t=2:]"), first[:, 0], first[:, 2:].reshape(3, 4, 6, 5)
    )


def test_pdebench_incompressible(tmp_path):
    v, force = random(3, 4, 6, 5, 2), random(3, 6, 5, 2)
    path = hdf5(
        tmp_path / "ns.h5", {"velocity": v, "particles": v[..., :1], "force": force, "t": random(3, 4)}
    )
    x = np.moveaxis(np.concatenate([v[:, 0], force], -1), -1, 1)
    assert_holds(pf.FieldFiles(path, "velocity,force[t=0]", "particles[t=1:]"), x, v[:, 1:, ..., 0])


def test_the_well(tmp_path):
    expected_x, expected_y = [], []
    for number, count in enumerate((2, 3)):
        velocity, stress = random(count, 4, 6, 5, 2), random(count, 4, 6, 5, 2, 2)
        speed, profile, wall, reynolds = random(6, 5), random(count, 1, 5), random(count, 6), 100.0 + number
        with h5py.File(tmp_path / f"flow_{number}.hdf5", "w") as file:
            file.attrs.update(n_spatial_dims=2, n_trajectories=count)
            file["dimensions/r"], file["dimensions/z"] = LINES.values()
            file["dimensions"].attrs["spatial_dims"] = ["r", "z"]
            for name, values, by_sample, by_time, by_axis in [
                ("t1_fields/velocity", velocity, True, True, [True, True]),
                ("t2_fields/stress", stress, True, True, [True, True]),
                ("t0_fields/speed", speed, False, False, [True, True]),
                ("t0_fields/profile", profile, True, False, [False, True]),
                ("t0_fields/wall", wall, True, False, [True, False]),
                ("scalars/Re", reynolds, False, False, []),
            ]:
                file[name] = values
                file[name].attrs.update(sample_varying=by_sample, time_varying=by_time, dim_varying=by_axis)
        channels = *np.moveaxis(velocity[:, 0], -1, 0), speed, profile, wall[..., None], reynolds
        expected_x.append(np.stack(np.broadcast_arrays(*channels), 1))
        expected_y.append(np.moveaxis(stress[:, 3].reshape(count, 6, 5, 4), -1, 1))
    data = pf.FieldFiles(tmp_path, "velocity,speed,profile,wall,Re[t=0]", "t2_fields/stress[t=3]")
    assert_holds(data, np.concatenate(expected_x), np.concatenate(expected_y))
    np.testing.assert_equal(data.coordinates, list(LINES.values()))
