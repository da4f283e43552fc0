import re
import shlex
from pathlib import Path

import h5py

from tests.cli.support import picp

HOW_TO = Path(__file__).parents[2] / "docs" / "how-to"


def follow(page, physics_file):
    names = {}
    for language, text in re.findall(r"(?s)```(\w+)\n(.*?)```", (HOW_TO / page).read_text("utf-8")):
        if language == "python":
            exec(text, names)
        elif language == "toml":
            Path(physics_file).write_text(text)
        else:
            for line in text.replace("\\\n", "").splitlines():
                result = picp(*shlex.split(line)[1:])
                assert result.exit_code == 0, result.output
    return names


def test_the_guide_leads_from_an_hdf5_file_to_bands_that_cover(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = follow("your-files.md", "darcy.toml")
    assert 0.85 < float(capsys.readouterr().out) < 0.95
    assert 0.85 < names["diagnostics"].metrics.coverage < 0.95
    assert len(list(Path("paraview").iterdir())) == 50


def test_the_guide_covers_rollouts_from_tensors_and_from_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = follow("rollouts.md", "heat.toml")
    widths = names["metrics"].field_width.mean(0)
    assert names["metrics"].coverage > 0.8
    assert widths[-1] > 2 * widths[0]
    with h5py.File("rollouts.h5") as file:
        truth = names["u"][110:, 1:4]
        assert 0.8 < ((file["lower"][:] <= truth) & (truth <= file["upper"][:])).mean() < 0.97
