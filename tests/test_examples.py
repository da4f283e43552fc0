import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.sparse.linalg import spsolve

import picp_fast as pf
from picp_fast.scenarios import SCENARIOS
from tests.support import relative_error

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "darcy_files.py"


def solve(a):
    """-div(a grad u) = 50 on points i / n, with u = 0 at i = 0 and at i = n, which is not stored."""
    n = len(a)
    a = np.pad(a, (0, 1), mode="edge")
    difference, identity = sparse.eye(n, n - 1) - sparse.eye(n, n - 1, -1), sparse.eye(n - 1)
    gradient = sparse.vstack([sparse.kron(difference, identity), sparse.kron(identity, difference)]) * n
    faces = [2 / (1 / a[1:, 1:-1] + 1 / a[:-1, 1:-1]), 2 / (1 / a[1:-1, 1:] + 1 / a[1:-1, :-1])]
    matrix = gradient.T @ sparse.diags(np.concatenate([face.ravel() for face in faces])) @ gradient
    return np.pad(spsolve(matrix.tocsc(), np.full((n - 1) ** 2, 50.0)).reshape(n - 1, n - 1), (1, 0))


def test_the_darcy_example_runs_on_files_of_neuraloperators_layout(tmp_path, monkeypatch):
    x = torch.nn.functional.interpolate(torch.randn(100, 1, 3, 3), size=16, mode="bicubic")[:, 0] > 0
    y = torch.tensor(np.stack([solve(1.0 + 17 * sample.numpy()) for sample in x]), dtype=torch.float32)
    column_major = {
        name: t.permute(2, 1, 0).contiguous().permute(2, 1, 0) for name, t in (("x", x), ("y", y))
    }
    torch.save(column_major, tmp_path / "darcy_train_16.pt")
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(tmp_path)])

    with pytest.warns(UserWarning, match="too few samples to tune"):
        names = runpy.run_path(str(EXAMPLE))

    x, y = x[:, None], y[:, None]
    assert names["physics"](x, y).abs().max() < 0.05  # beside a source of 50
    assert relative_error(names["surrogate"](x)[names["test"]], y[names["test"]]) < 0.3
    assert names["metrics"].coverage > 0.75


def test_the_docs_show_the_example_s_equation_as_it_is():
    code = re.search(r"(?s)# -div.*?\n\)\n", EXAMPLE.read_text())[0]
    assert code in (ROOT / "docs" / "how-to" / "darcy-files.md").read_text()


@pytest.mark.filterwarnings("ignore:the quantile is infinite")
def test_the_vorticity_example_restores_coverage(tmp_path, monkeypatch):
    x, y = SCENARIOS["vorticity"].generate(100, resolution=8)
    model = pf.train(pf.FNO(1, 8, (3, 3), width=8), x, y, epochs=20, learning_rate=0.02, progress=False)
    model.save(tmp_path / "model.safetensors")
    (tmp_path / "metrics.json").write_text('{"settings": {"resolution": 8, "seed": 0}}')
    monkeypatch.setattr(sys, "argv", ["vorticity_shift.py", str(tmp_path)])

    names = runpy.run_path(str(ROOT / "examples" / "vorticity_shift.py"))

    assert names["known"]["plain"].coverage < 0.85 < names["known"]["weighted"].coverage
    assert names["metrics"].coverage < 0.87 < names["coverage"]
