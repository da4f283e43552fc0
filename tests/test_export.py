import errno
import zipfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import nn

import picp_fast as pf
from picp_fast.export import export
from picp_fast.ops.band import bounds
from tests.nn.support import lively, small_fno
from tests.ops.support import special
from tests.support import needs_trace, relative_error

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

STORED = Path(__file__).parent / "nn" / "stored"


def in_onnx_runtime(path):
    session = onnxruntime.InferenceSession(path)

    def run(*inputs):
        results = session.run(
            None, {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
        )
        return {
            output.name: torch.from_numpy(y) for output, y in zip(session.get_outputs(), results, strict=True)
        }

    return run


def assert_agrees_at_any_batch(exported, model, x):
    for batch in 1, 5:
        other = torch.rand(batch, *x.shape[1:]) + 0.5
        assert relative_error(exported(other), model(other)) < 1e-5


def surrogate():
    x = torch.rand(3, 2, 7, 6) + 0.5
    model = small_fno(padding=0.25, dropout=0.1)
    return pf.Surrogate(model, [pf.Log([0]), pf.Normalize()], pf.Normalize()).fit_transforms(
        x, x[:, [0, 1, 0]]
    ), x


def test_torchs_onnx_export_gives_standard_ops(tmp_path):
    model, x = small_fno(modes=(2, 9, 2), layers=1).eval(), torch.randn(2, 2, 4, 5, 6)
    batch = {0: torch.export.Dim("batch")}
    torch.onnx.export(
        model, (x,), tmp_path / "m.onnx", dynamic_shapes=[batch], output_names=["y"], verbose=False
    )
    nodes = onnx.load(tmp_path / "m.onnx").graph.node
    assert {node.domain for node in nodes} == {""}
    assert "DFT" not in {node.op_type for node in nodes}
    run = in_onnx_runtime(tmp_path / "m.onnx")
    assert_agrees_at_any_batch(lambda x: run(x)["y"], model, x)


def test_a_surrogate_in_training_mode_exports_for_inference(tmp_path, capfd):
    model, x = surrogate()
    for name in "m.onnx", "m.pt2":
        export(model, x[:1], tmp_path / name)
    assert all(part.training for part in model.modules())
    assert capfd.readouterr() == ("", "")
    run, program = in_onnx_runtime(tmp_path / "m.onnx"), torch.export.load(tmp_path / "m.pt2")
    assert_agrees_at_any_batch(lambda x: run(x)["y"], model.eval(), x)
    assert_agrees_at_any_batch(program.module(), model, x)
    assert not [node for node in program.graph.nodes if "picp_fast" in str(node.target)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.pt2"]
    with zipfile.ZipFile(tmp_path / "m.pt2") as archive:
        contents = [*map(archive.read, archive.namelist()), (tmp_path / "m.onnx").read_bytes()]
    for private in x[0].numpy().tobytes(), str(Path(pf.__file__).parent).encode():
        assert not any(private in content for content in contents)


@needs_trace
def test_torchs_trace_takes_any_batch_and_no_other_grid():
    layer = lively(pf.SpectralConv(2, 2, (2, 2, 2))), torch.randn(2, 2, 4, 6, 5)
    for model, x in surrogate(), (small_fno(modes=4, padding=3), torch.randn(2, 2, 19)), layer:
        traced = torch.jit.trace(model.eval(), x)
        assert_agrees_at_any_batch(traced, model, x)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        traced(x.transpose(2, 3))


@pytest.mark.parametrize("grid", [(9,), (9, 8), (5, 6, 7)], ids=str)
def test_torchs_export_puts_no_condition_on_the_batch(grid):
    layer, x = lively(pf.SpectralConv(2, 3, (3,) * len(grid))), torch.randn(2, 2, *grid)
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert_agrees_at_any_batch(program.module(), layer, x)


def test_many_modes_export_as_tables_up_to_a_limit():
    layer, x = lively(pf.SpectralConv(1, 1, 300)), torch.randn(2, 1, 700)
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert not [node for node in program.graph.nodes if "fft" in str(node.target)]
    assert_agrees_at_any_batch(program.module(), layer, x)
    with pytest.raises(ValueError, match="got 300 times 200,000"):
        torch.export.export(layer, (torch.ones(1, 1, 200_000),))


def test_torchs_export_takes_any_grid():
    model, free = small_fno(layers=1, padding=0.25), torch.export.Dim.DYNAMIC
    shapes = [{0: free, 2: free, 3: free}]
    program = torch.export.export(model, (torch.randn(2, 2, 8, 9),), dynamic_shapes=shapes)
    assert_agrees_at_any_batch(program.module(), model, torch.empty(1, 2, 13, 20))


def test_a_forced_backend_keeps_its_kernels_in_a_program():
    model, x = small_fno(), torch.randn(2, 2, 8, 8)
    with pf.backend("cpu"):
        program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert torch.ops.picp_fast.spectral_conv.activated in {node.target for node in program.graph.nodes}
    assert_agrees_at_any_batch(program.module(), model, x)


def test_a_program_of_the_first_release_runs():
    with pytest.warns(UserWarning, match="do not record the grid"):
        stored = torch.load(STORED / "padded-0.1.pt", weights_only=False)
    program = torch.export.load(STORED / "program-0.1.pt2").module()
    assert relative_error(program(stored["x"]), stored["y"]) < 1e-6


class Results(NamedTuple):
    diffusion: torch.Tensor
    elasticity: torch.Tensor
    differences: torch.Tensor
    small: torch.Tensor
    lower: torch.Tensor
    upper: torch.Tensor


class Physics(nn.Module):
    def forward(self, x, values):
        diffusion = pf.Diffusion(pf.Channel(0), source=1e-9)(x, 1e-12 * x[:, 1:])
        one = values.new_ones(())
        band = bounds(values, values, one, 0 * one)
        differences = pf.FiniteDifferences(4).laplacian(x)
        return Results(diffusion, pf.Elasticity()(None, x), differences, 1e-9 * x + 1e-9, *band)


def test_physics_and_bounds_export_in_small_units_too(tmp_path):
    values = torch.cat([special(60, torch.float32), torch.randn(60)]).view(3, 1, 40)
    x = torch.rand(3, 2, 7, 9) + 0.5
    export(Physics(), (x, values), tmp_path / "m.onnx")
    actual, expected = in_onnx_runtime(tmp_path / "m.onnx")(x, values), Physics()(x, values)
    for name in Results._fields[:4]:
        assert relative_error(actual[name], getattr(expected, name)) < 1e-5
    for name, sign in ("lower", -1), ("upper", 1):
        assert (sign * actual[name] >= sign * getattr(expected, name)).all()
        finite = values.abs() < 1e38
        torch.testing.assert_close(actual[name][finite], values[finite], rtol=3e-7, atol=1e-37)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"path": "m.pt"}, ValueError, r"ends in \.onnx or \.pt2"),
        ({"module": torch.sin}, TypeError, r"torch\.nn\.Module"),
        ({"example": torch.ones(0, 1, 8)}, ValueError, "at least one sample"),
        ({"example": torch.ones(1, 2, 8)}, ValueError, r"shape \(batch, 1, n1\)"),
        ({}, OSError, r"No space.*m\.pt2"),
    ],
)
def test_a_failed_export_names_the_cause_and_keeps_the_old_file(
    tmp_path, monkeypatch, change, error, message
):
    def full_disk(program, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(torch.export, "save", full_disk)
    (path := tmp_path / "m.pt2").write_bytes(b"old")
    with pytest.raises(error, match=message):
        export(**{"module": pf.SpectralConv(1, 1, 2), "example": torch.ones(1, 1, 8), "path": path} | change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {path: b"old"}
