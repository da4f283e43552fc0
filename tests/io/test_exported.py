import contextlib
import io
import json
import zipfile

import pytest
import torch
from torch import nn

import picp_fast as pf
from picp_fast.io.exported import Exported
from tests.io.support import Touch, export

CPU, AUTO = torch.device("cpu"), torch.export.Dim.AUTO
GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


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


def edited(path, target, change):
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    parsed = {name: json.loads(content) for name, content in records.items() if name.endswith(".json")}
    change(records, parsed)
    with zipfile.ZipFile(target, "w") as archive:
        for name, content in records.items():
            archive.writestr(f"model/{name}", json.dumps(parsed[name]) if name in parsed else content)
    return target


def test_dynamic_shapes_run_and_their_guards_hold(exported):
    model, path = exported
    loaded = Exported(path, CPU)
    for x in torch.rand(1, 1, 5, 8), torch.rand(3, 1, 5, 12):
        assert torch.equal(loaded(x), model(x))
    with pytest.raises(ValueError, match=r"not exported for the shape \(2, 1, 5, 7\)"):
        loaded(torch.rand(2, 1, 5, 7))
    with pytest.raises(ValueError, match=r"exported for fields shaped \(1, 5, any\), got \(1, 6, 8\)"):
        loaded(torch.rand(2, 1, 6, 8))


def test_our_own_model_with_a_fixed_batch_takes_any(tmp_path):
    model = pf.Surrogate(pf.FNO(1, 1, (2, 2), width=4, layers=2), pf.Normalize(1, 2))
    x = torch.rand(7, 1, 6, 5)
    loaded = Exported(export(model, tmp_path / "model.pt2", x[:3]), CPU)
    torch.testing.assert_close(loaded(x.double()), model(x))


def test_a_model_from_a_gpu_loads_without_one(exported, tmp_path):
    def to_cuda(_, parsed):
        for name, content in parsed.items():
            parsed[name] = json.loads(
                json.dumps(content).replace('"cpu", "index": null', '"cuda", "index": 3')
            )
        assert all('"cuda"' in json.dumps(parsed[name]) for name in (GRAPH, WEIGHTS))

    x = torch.rand(2, 1, 5, 8)
    assert torch.equal(Exported(edited(exported[1], tmp_path / "gpu.pt2", to_cuda), CPU)(x), exported[0](x))


def pickled(marker):
    torch.save(Touch(marker), buffer := io.BytesIO())
    return buffer.getvalue()


def in_a_weight(records, parsed, marker):
    payload = next(iter(parsed[WEIGHTS]["config"].values()))
    payload["use_pickle"], records[f"data/weights/{payload['path_name']}"] = True, pickled(marker)


def in_a_shape(_, parsed, marker):
    size = parsed[GRAPH]["graph_module"]["graph"]["tensor_values"]["target"]["sizes"][0]
    size["as_expr"]["expr_str"] = f"open({str(marker)!r}, 'w').close()"


def in_a_guard(_, parsed, marker):
    parsed[GRAPH]["guards_code"].append(f"open({str(marker)!r}, 'w').close()")


def in_the_examples(records, _, marker):
    records["data/sample_inputs/model.pt"] = pickled(marker)


def in_legacy_weights(records, _, marker):
    records["data/weights/model.pt"] = pickled(marker)


@pytest.mark.parametrize("plant", [in_a_weight, in_a_shape, in_a_guard, in_the_examples, in_legacy_weights])
def test_code_that_torch_would_run_is_refused_or_left_behind(exported, tmp_path, plant):
    marker, x = tmp_path / "ran", torch.rand(2, 1, 5, 8)
    path = edited(exported[1], tmp_path / "bad.pt2", lambda *parts: plant(*parts, marker))
    if plant in (in_the_examples, in_legacy_weights):
        assert torch.equal(Exported(path, CPU)(x), exported[0](x))
    else:
        with pytest.raises(ValueError, match=r"bad.pt2 is refused: .* could run code"):
            Exported(path, CPU)
    assert not marker.exists()

    with contextlib.suppress(Exception):
        torch.export.load(path).module()(x)
    assert marker.exists() or torch.__version__ >= "2.14"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("target", "torch.load"),
        ("target", "_operator.attrgetter"),
        ("target", "torch.ops.aten.from_file.default"),
        ("target", "torch.ops.aten.__class__.__init__"),
        ("name", "x = 1; y"),
        ("name", "torch.ops"),
    ],
)
def test_only_operators_and_plain_names_pass(exported, tmp_path, key, value):
    def change(_, parsed):
        parsed[GRAPH]["graph_module"]["graph"]["nodes"][0][key] = value

    with pytest.raises(ValueError, match=f"its {key} .* could run code"):
        Exported(edited(exported[1], tmp_path / "bad.pt2", change), CPU)


def test_other_files_are_named(exported, tmp_path):
    class Pair(nn.Module):
        def forward(self, x):
            return x + 1, x + 2

    export(Pair(), tmp_path / "pair.pt2", torch.rand(2))
    torch.save({}, tmp_path / "saved.pt2")
    (tmp_path / "short.pt2").write_bytes(exported[1].read_bytes()[:-50])
    edited(
        exported[1],
        tmp_path / "compiled.pt2",
        lambda records, _: records.update({"data/aotinductor/m/m.so": b""}),
    )
    messages = {"pair": "takes one tensor and returns one", "saved": "not from torch.export.save"}
    for name, message in (messages | {"short": "truncated", "compiled": "compiled code"}).items():
        with pytest.raises(ValueError, match=f"{name}.pt2.*{message}"):
            Exported(tmp_path / f"{name}.pt2", CPU)
