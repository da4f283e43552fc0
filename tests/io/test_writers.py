import shutil

import h5py
import numpy as np
import pytest

from picp_fast.io import writers
from tests.io.support import files_of_at_most, read_image


def bands(count, channels, grid, dtype="f4"):
    values = np.random.default_rng(0).random((count, channels, *grid)).astype(dtype)
    return {"prediction": values, "lower": values - 1, "upper": values + 2}


def header(indices, uneven=False):
    def lines(grid):
        return [(axis - 1 + 0.1 * (axis + 1) * np.arange(n)) ** (1 + uneven) for axis, n in enumerate(grid)]

    return writers.Header(indices, lines, 0.1)


@pytest.mark.parametrize(
    ("channels", "grid", "dtype"), [(1, (5,), "f4"), (2, (4, 3), "f8"), (3, (4, 3, 2), "f4")]
)
def test_both_formats_hold_what_was_written(tmp_path, channels, grid, dtype):
    arrays, given = bands(3, channels, grid, dtype), header(range(7, 10))
    for writer, name in (writers.hdf5_writer, "bands.h5"), (writers.vtk_writer, "images"):
        with writer(tmp_path / name, given) as write:
            for rows in slice(0, 2), slice(2, 3):
                write(rows.start, {name: values[rows] for name, values in arrays.items()})

    with h5py.File(tmp_path / "bands.h5") as file:
        assert dict(file.attrs) == {"format": "picp_fast bands", "version": 1, "alpha": 0.1}
        np.testing.assert_equal({name: file[name][:] for name in arrays}, arrays)
        np.testing.assert_equal([line[:] for line in file["coordinates"].values()], given.lines(grid))
        assert file["index"][:].tolist() == [7, 8, 9]

    assert sorted(p.name for p in (tmp_path / "images").iterdir()) == [
        f"field_00000{i}.vti" for i in (7, 8, 9)
    ]
    attributes, notes, stored = read_image(tmp_path / "images" / "field_000009.vti")
    assert attributes["Origin"][: len(grid)] == pytest.approx([-1, 0, 1][: len(grid)])
    assert attributes["Spacing"][: len(grid)] == pytest.approx([0.1, 0.2, 0.3][: len(grid)])
    assert notes == {"picp_fast_bands_version": 1, "alpha": 0.1}
    for name, values in (arrays | {"width": arrays["upper"] - arrays["lower"]}).items():
        assert np.array_equal(stored[name].reshape(*grid, channels), np.moveaxis(values[2], 0, -1))


def test_uneven_points_make_no_image(tmp_path):
    with (
        pytest.raises(ValueError, match="along x are uneven"),
        writers.vtk_writer(tmp_path, header([0], True)) as write,
    ):
        write(0, bands(1, 1, (9, 9)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["bands.h5", "field_000000.vti"])
@pytest.mark.parametrize("batches_that_fit", [0, 1])
def test_a_write_that_fails_is_named_and_leaves_the_old_file(tmp_path, name, batches_that_fit):
    (tmp_path / name).write_text("old")
    writer, path = (
        (writers.hdf5_writer, tmp_path / name) if name == "bands.h5" else (writers.vtk_writer, tmp_path)
    )

    def write_both():
        with writer(path, header([1, 0])) as write:
            if batches_that_fit:
                write(0, bands(1, 1, (900, 900)))
            with files_of_at_most(2**21):
                write(1, bands(1, 1, (900, 900)))

    with pytest.raises(OSError, match=f"File too large.*{name}"):
        write_both()
    assert [p.read_text() for p in tmp_path.iterdir() if p.name != "field_000001.vti"] == ["old"]


def test_a_disk_without_room_for_all_fields_is_refused_at_the_first(tmp_path):
    count = shutil.disk_usage(tmp_path).total // 10**6
    with (
        pytest.raises(OSError, match=r"No space left.*bands\.h5"),
        writers.hdf5_writer(tmp_path / "bands.h5", header(range(count))) as write,
    ):
        write(0, bands(1, 1, (500, 500)))
    assert not list(tmp_path.iterdir())
