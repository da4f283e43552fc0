import sys
from types import SimpleNamespace

import numpy as np
import pytest

from picp_fast.scenarios import SCENARIOS
from tests.cli.support import picp_json
from tests.io.support import hdf5

PHYSICS = """
equation = "diffusion"
coefficient = { channel = 0 }
[boundary]
"x-" = { dirichlet = 1 }
"x+" = { dirichlet = 0 }
"y-" = { neumann = 0 }
"y+" = { neumann = 0 }
"""


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """Darcy flow in PDEBench's layout, with a model of fields 0 to 39 and a calibration on 40 to 139."""
    folder = tmp_path_factory.mktemp("job")
    x, y = SCENARIOS["darcy"].generate(160, resolution=8)
    lines = {"x-coordinate": np.linspace(1, 8, 8), "y-coordinate": np.linspace(-7, 7, 8)}
    data = hdf5(folder / "darcy.h5", {"nu": x[:, 0], "tensor": y, **lines})
    (physics := folder / "darcy.toml").write_text(PHYSICS)
    model, calibration = folder / "model.safetensors", folder / "calibration.safetensors"
    train = [
        "train",
        data,
        "--fields",
        ":40",
        "--width",
        8,
        "--log-input",
        0,
        "--epochs",
        3,
        "--device",
        "cpu",
    ]
    calibrate = [
        "calibrate",
        data,
        "--fields",
        "40:140",
        "--model",
        model,
        "--physics",
        physics,
        "--device",
        "cpu",
    ]
    trained = picp_json(*train, "--out", model)
    calibrated = picp_json(*calibrate, "--alpha", 0.1, "--alpha", 0.2, "--out", calibration)
    test = [data, "--fields", "140:", "--model", model, "--calibration", calibration, "--device", "cpu"]
    return SimpleNamespace(**locals())


@pytest.fixture(autouse=True)
def _imports_are_forgotten(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
