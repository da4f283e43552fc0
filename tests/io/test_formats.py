import os
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.torch
import scipy.io
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import picp_fast as pf
from picp_fast.io import arrays
from tests.io.support import WRITERS, Touch, assert_holds, fields, files_of_at_most, hdf5, write

X, Y = fields()
every_format = pytest.mark.parametrize("name", WRITERS)
HABITS = {
    "as it is": lambda values: values,
    "float64": lambda values: values.astype("f8"),
    "uint8": lambda values: values.astype("u1"),
    "int64": lambda values: values.astype("i8"),
    "column-major": np.asfortranarray,
    "channels last": lambda values: np.moveaxis(values, 1, -1),
    "no channel axis": lambda values: values[:, 0] if values.shape[1] == 1 else values,
}


@every_format
@pytest.mark.parametrize("habit", HABITS.values(), ids=HABITS)
def test_files_as_people_save_them_give_the_same_samples(tmp_path, name, habit):
    assert_holds(pf.FieldFiles(write(tmp_path, name, x=habit(X), y=habit(Y))), X, Y)


@every_format
def test_bool(tmp_path, name):
    assert_holds(pf.FieldFiles(write(tmp_path, name, x=X > 50, y=Y)), X > 50, Y)


@pytest.mark.parametrize("name", ["plain.h5", "gzip.h5", "plain.npz", "compressed.NPZ", "seven.mat"])
def test_big_endian(tmp_path, name):
    assert_holds(pf.FieldFiles(write(tmp_path, name, x=X.astype(">f8"), y=Y.astype(">i2"))), X, Y)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(tmp_path, dtype):
    halves = {"x": torch.from_numpy(X).to(dtype), "y": torch.from_numpy(Y).to(dtype)}
    torch.save(halves, tmp_path / "data.pt")
    safetensors.torch.save_file(halves, tmp_path / "data.safetensors")
    for path in tmp_path.iterdir():
        assert_holds(pf.FieldFiles(path), X, Y)


def test_float64_is_kept_when_asked(tmp_path):
    data = pf.FieldFiles(write(tmp_path, "plain.h5", x=X, y=Y.astype("f8") / 3), dtype=torch.float64)
    assert np.array_equal(data[:][1], Y.astype("f8") / 3)


def test_views_of_one_storage_in_a_tuple(tmp_path):
    whole = torch.from_numpy(np.concatenate([X, Y], 1))
    torch.save((whole[2:, :2, ::2], torch.nn.Parameter(whole[2:, 2:, ::2])), tmp_path / "data.pt")
    assert_holds(pf.FieldFiles(tmp_path / "data.pt", axes="ncxy"), X[2:, :, ::2], Y[2:, :, ::2])


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_pt_file_that_was_zipped_again(tmp_path, compression):
    """torch works out offsets from its own layout, which another zip tool does not keep."""
    with (
        zipfile.ZipFile(write(tmp_path, "zip.pt", x=X, y=Y)) as source,
        zipfile.ZipFile(tmp_path / "again.pt", "w", compression) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    assert_holds(pf.FieldFiles(tmp_path / "again.pt"), X, Y)


@pytest.mark.parametrize("compressed", [False, True])
def test_a_matlab_struct_among_other_variables(tmp_path, compressed):
    variables = {"note": "text", "data": {"cells": [1, "a"], "x": X, "none": [], "inner": {"y": Y}}, "n": 7}
    scipy.io.savemat(
        tmp_path / "data.mat", variables | {"sparse": scipy.sparse.eye(3)}, do_compression=compressed
    )
    assert_holds(pf.FieldFiles(tmp_path / "data.mat", "data/x", "y"), X, Y)


def test_files_that_matlab_itself_wrote_read_as_in_scipy():
    """SciPy's samples are of both byte orders, compressed or not, with doubles stored as small integers."""
    samples = sorted((Path(scipy.io.matlab.__file__).parent / "tests" / "data").glob("test*matrix_[67]*.mat"))
    if not samples:
        pytest.skip("this SciPy has no samples")
    for path in samples:
        (expected,) = (values for name, values in scipy.io.loadmat(path).items() if name[0] != "_")
        data = pf.FieldFiles(path, axes="nxy"[: expected.ndim], outputs=False)
        assert_holds(data, expected[:, None])


@pytest.mark.parametrize("count", [1, 7])
def test_a_compressed_matlab_variable_is_checked(tmp_path, count):
    content = bytearray(
        (path := write(tmp_path, "compressed.MAT", x=X[:count, :1, :5].astype("u1"))).read_bytes()
    )
    content[-1] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"compressed.MAT.*incorrect data check"):
        pf.FieldFiles(path, outputs=False, fields=":1")[0]


def test_a_few_steps_of_a_trajectory_that_cannot_fit(tmp_path):
    with h5py.File(tmp_path / "long.h5", "w") as file:
        file.create_dataset("u", (2, 10**11, 6, 5), "f4", chunks=(1, 1, 6, 5))[1, 6 * 10**10] = X[0, 0]
    data = pf.FieldFiles(tmp_path / "long.h5", f"u[t=::{6 * 10**10}]", axes="ntxy", outputs=False)
    assert np.array_equal(data[1][0], [0 * X[0, 0], X[0, 0]])


def test_unpacking_onto_a_full_disk_names_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    path = write(tmp_path, "compressed.NPZ", x=X, y=Y)
    with pytest.raises(OSError, match=f"cannot unpack 'x' .* into {tmp_path}"), files_of_at_most(100):
        pf.FieldFiles(path)
    assert list(tmp_path.iterdir()) == [path]


def test_hdf5_links_and_values_that_were_never_written(tmp_path):
    hdf5(tmp_path / "other.h5", {"padding": X, "values": Y})
    with h5py.File(tmp_path / "data.h5", "w", userblock_size=512) as file:
        file.create_dataset("x", X.shape, "f4", fillvalue=3)
        file["y"] = h5py.ExternalLink("other.h5", "values")
        file["loop"], file["nowhere"], file["note"] = h5py.SoftLink("/"), h5py.SoftLink("/gone"), "text"
    assert_holds(pf.FieldFiles(tmp_path / "data.h5"), np.full_like(X, 3), Y)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data(), st.sampled_from([*WRITERS, "odd chunks"]), st.permutations("ntcxy"), st.booleans())
def test_any_order_of_axes_and_any_cut_in_small_tiles(tmp_path_factory, data, name, axes, column_major):
    whole = np.arange(6 * 4 * 2 * 5 * 3, dtype="f4").reshape(6, 4, 2, 5, 3)
    stored = whole.transpose(["ntcxy".index(axis) for axis in axes]).copy("F" if column_major else "C")
    folder = tmp_path_factory.mktemp("any")
    if name in WRITERS:
        path = write(folder, name, u=stored)
    else:
        chunks = tuple(data.draw(st.integers(1, size)) for size in stored.shape)
        path = hdf5(folder / "u.h5", {"u": stored}, chunks=chunks, compression="lzf")
    cuts = []
    for size in whole.shape:
        start = data.draw(st.integers(0, size - 1))
        cuts.append(slice(start, data.draw(st.integers(start + 1, size)), data.draw(st.integers(1, 2))))
    text = ",".join(f"{axis}={c.start}:{c.stop}:{c.step}" for axis, c in zip("tcxy", cuts[1:], strict=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "PIECE_BYTES", data.draw(st.sampled_from([8, 100, 1000, 10**6])))
        files = pf.FieldFiles(path, f"u[{text}]", axes="".join(axes), fields=cuts[0], outputs=False)
        expected = whole[tuple(cuts)]
        assert_holds(files, expected.reshape(len(expected), -1, *expected.shape[3:]))


@every_format
@pytest.mark.parametrize(
    ("value", "found"), [(np.nan, "NaN"), (-np.inf, "an infinity"), (1e60, "a value too large")]
)
def test_a_value_that_is_not_finite_is_named_by_file_and_sample(tmp_path, name, value, found):
    y = Y.astype("f8")
    y[5, 0, 1, 2] = value
    data = pf.FieldFiles(write(tmp_path, name, x=X, y=y), fields="2:")
    assert torch.equal(data[2][1], torch.from_numpy(Y[4]))
    with pytest.raises(ValueError, match=f"sample 5 of 'y' in .*{name} holds {found}"):
        data[:]


@every_format
@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.95])
def test_a_truncated_file_is_named(tmp_path, name, share):
    path = write(tmp_path, name, x=X, y=Y)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(ValueError, match=name):
        pf.FieldFiles(path)[:]


def test_the_first_sample_that_is_cut_short_is_named_even_after_opening(tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    data = pf.FieldFiles(path, outputs=False)
    os.truncate(path, path.stat().st_size - 2 * X[0].nbytes - 1)
    with pytest.raises(ValueError, match=r"sample 4 of .*x.npy is cut short"):
        pf.FieldFiles(path, outputs=False)
    with pytest.raises(ValueError, match=r"sample 4 of .*x.npy, which may be truncated"):
        data[4]


def test_a_damaged_chunk_is_named(tmp_path):
    path = hdf5(tmp_path / "data.h5", {"x": X}, chunks=(1, *X.shape[1:]), compression="gzip")
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((3, 0, 0, 0), b"not gzip")
    with pytest.raises(ValueError, match=r"sample 3 of 'x' in .*data.h5, which may be truncated or damaged"):
        pf.FieldFiles(path, outputs=False)[3]


def test_a_sample_that_cannot_fit_is_refused_from_the_header(tmp_path):
    shape = (2, 1, 40_000, 40_000, 40_000)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", shape, "f4", chunks=(1, 1, 8, 8, 8))
    with (tmp_path / "x.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    for path in tmp_path.iterdir():
        with pytest.raises(MemoryError, match=rf"one sample of .*{path.name}.* GiB, and this machine has"):
            pf.FieldFiles(path, outputs=False)


def test_pickled_objects_are_refused_and_never_run(tmp_path):
    touch = Touch(tmp_path / "ran")
    torch.save({"x": touch}, tmp_path / "a.pt")
    torch.save({"x": touch}, tmp_path / "b.pt", _use_new_zipfile_serialization=False)
    np.savez(tmp_path / "c.npz", x=np.array([touch]))
    for name, message in ("a.pt", "could run code"), ("b.pt", "could run code"), ("c.npz", "holds object"):
        with pytest.raises(ValueError, match=message):
            pf.FieldFiles(tmp_path / name, "x", outputs=False)
    assert not touch.path.exists()


@pytest.mark.parametrize("name", ["plain.h5", "plain.npz", "zip.pt", "five.mat", "plain.safetensors"])
def test_complex_values_are_refused(tmp_path, name):
    with pytest.raises(ValueError, match=r"holds complex.*real numbers"):
        pf.FieldFiles(write(tmp_path, name, x=X, y=Y * 1j))


@pytest.mark.parametrize("name", ["plain.h5", "chunked.HDF5", "compressed.NPZ"])
def test_forked_workers_and_pickled_copies_read_the_same(tmp_path, name):
    data = pf.FieldFiles(write(tmp_path, name, x=X, y=Y))
    assert_holds(pickle.loads(pickle.dumps(data)), X, Y)
    loader = DataLoader(data, batch_size=2, num_workers=2, multiprocessing_context="fork")
    batches = [(x, y, data[0]) for x, y in loader]  # the parent reads meanwhile
    assert np.array_equal(torch.cat([x for x, _, _ in batches]), X)
    assert np.array_equal(torch.cat([y for _, y, _ in batches]), Y)


@every_format
def test_reading_a_sample_costs_no_more_than_the_sample(tmp_path, name):
    if not (counters := Path("/proc/self/io")).exists():
        pytest.skip("needs Linux's counters")
    x = np.zeros((12, 1, 384, 384), "f4")  # a sample dwarfs the buffers that read a header, of 128 KiB
    data = pf.FieldFiles(write(tmp_path, name, x=x), outputs=False)
    data[0]
    before = int(counters.read_text().split()[1])
    tracemalloc.start()
    data[9]
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert int(counters.read_text().split()[1]) - before < 2 * x[0].nbytes  # mapped pages do not count
    assert x[0].nbytes <= allocated < 4 * x[0].nbytes
    assert name not in Path("/proc/self/maps").read_text()


def test_tiles_of_several_samples_each(tmp_path, monkeypatch):
    x, y = fields(20)
    monkeypatch.setattr(arrays, "PIECE_BYTES", 4 * x[0].nbytes)
    assert_holds(pf.FieldFiles(write(tmp_path, "compressed.NPZ", x=x, y=y)), x, y)


def test_an_old_torch_file_that_cannot_be_read_safely_says_so(tmp_path):
    torch.save({"x": np.ones((2, 1, 4))}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match=r"since 1\.6.*save its tensors again"):
        pf.FieldFiles(tmp_path / "old.pt", outputs=False)
