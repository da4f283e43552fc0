import re
import shlex
from pathlib import Path

import h5py

from tests.cli.support import picp

DOCS = Path(__file__).parents[2] / "docs" / "how-to"


def test_the_guide_leads_from_an_hdf5_file_to_bands_that_cover(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, physics_files = {}, iter(["darcy.toml", "heat.toml"])
    for language, text in re.findall(r"(?s)```(\w+)\n(.*?)```", (DOCS / "your-files.md").read_text("utf-8")):
        if language == "python":
            exec(text, names)
        elif language == "toml":
            Path(next(physics_files)).write_text(text)
        else:
            for line in text.replace("\\\n", "").splitlines():
                result = picp(*shlex.split(line)[1:])
                assert result.exit_code == 0, result.output
    assert 0.85 < float(capsys.readouterr().out) < 0.95
    assert len(list(Path("paraview").iterdir())) == 50
    with h5py.File("rollouts.h5") as file:
        truth = names["u"][110:, 1:4]
        assert 0.8 < ((file["lower"][:] <= truth) & (truth <= file["upper"][:])).mean() < 0.97
