import io
import zipfile

import pytest
import torch
from torch import nn

import picp_fast as pf
from picp_fast_cli.models import Exported
from tests.cli.support import picp
from tests.io.support import Touch, export

CPU, AUTO = torch.device("cpu"), torch.export.Dim.AUTO


class Model(nn.Module):
    """A parameter, a buffer, a constant, a subgraph, a string, an infinity and a guard."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"first-layer": nn.Conv2d(1, 2, 1)})
        self.register_buffer("mix", torch.rand(1, 2))
        self.shift = torch.rand(1)

    def forward(self, target):
        with torch.no_grad():
            ramp = torch.arange(target.shape[-1]) / target.shape[-1]
        x = target + ramp if target.shape[-1] % 2 == 0 else target
        return (
            torch.einsum("oi,bixy->boxy", self.mix, self.layers["first-layer"](x)).clamp(-torch.inf, 9)
            + self.shift
        )


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, path = Model(), tmp_path_factory.mktemp("exported") / "model.pt2"
    return model, export(model, path, torch.rand(2, 1, 5, 8), {0: AUTO, 3: AUTO})


def test_dynamic_shapes_run_and_their_guards_hold(exported):
    model, path = exported
    loaded = Exported(path, CPU)
    for x in torch.rand(1, 1, 5, 8), torch.rand(3, 1, 5, 12):
        assert torch.equal(loaded(x), model(x))
    with pytest.raises(ValueError, match=r"not exported for the shape \(2, 1, 5, 7\)"):
        loaded(torch.rand(2, 1, 5, 7))
    with pytest.raises(ValueError, match=r"exported for samples shaped \(1, 5, any\), got \(1, 6, 8\)"):
        loaded(torch.rand(2, 1, 6, 8))


def test_our_own_model_with_a_fixed_batch_takes_any(tmp_path):
    model = pf.Surrogate(pf.FNO(1, 1, (2, 2), width=4, layers=2), pf.Normalize(1, 2))
    x = torch.rand(7, 1, 6, 5)
    loaded = Exported(export(model, tmp_path / "model.pt2", x[:3]), CPU)
    torch.testing.assert_close(loaded(x.double()), model(x))


def test_a_program_is_code_and_is_not_opened_unless_trusted(exported, job, tmp_path):
    marker, path = tmp_path / "ran", tmp_path / "bad.pt2"
    torch.save(Touch(marker), pickled := io.BytesIO())
    with zipfile.ZipFile(exported[1]) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, pickled.getvalue() if "sample_inputs" in name else source.read(name))
    calibration = "--calibration", job.calibration
    out = "--out", tmp_path / "out.h5"
    for command in ("predict", *out), ("calibrate", *out), ("evaluate", *calibration):
        result = picp(*command, job.data, "--model", path)
        assert (result.exit_code, "add --trust-model" in result.stderr) == (1, True)
    assert "cannot train" in picp("train", job.data, "--model", path, *out).stderr
    assert not marker.exists()


def test_other_files_are_named(exported, tmp_path):
    class Pair(nn.Module):
        def forward(self, x):
            return x + 1, x + 2

    export(Pair(), tmp_path / "pair.pt2", torch.rand(2))
    torch.save({}, tmp_path / "saved.pt2")
    (tmp_path / "short.pt2").write_bytes(exported[1].read_bytes()[:-50])
    messages = {"pair": "takes one tensor and returns one", "saved": "damaged", "short": "truncated"}
    for name, message in messages.items():
        with pytest.raises(ValueError, match=f"{name}.pt2.*{message}"):
            Exported(tmp_path / f"{name}.pt2", CPU)
