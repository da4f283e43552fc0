"""A band in a file that runs without this package."""

import pytest
import torch
from torch import nn

import picp_fast as pf
from tests.support import relative_error

NAMES = "prediction", "center", "lower", "upper"
PHYSICS = pf.Diffusion(pf.Channel(0), 1.0, layout="node")


def data():
    x = torch.rand(80, 1, 8, 6) + 0.5
    return x, PHYSICS.solve(x) + 0.01 * torch.randn_like(x) * torch.arange(6)


def surrogate(outputs=1):
    return pf.Surrogate(pf.FNO(1, outputs, (2, 2), width=4, layers=1), pf.Log(), pf.Normalize(0.0, 0.02))


def assert_agree(results, band):
    for name, result in zip(NAMES, results, strict=True):
        result, expected = torch.as_tensor(result), getattr(band, name)
        assert (
            torch.equal(result, expected)
            if expected.isinf().all()
            else relative_error(result, expected) < 1e-5
        )


@pytest.mark.parametrize(
    "options", [{"method": "standard"}, {"physics": PHYSICS, "lam": 0.1}], ids=["standard", "picp"]
)
def test_onnx_runtime_gives_the_band_for_any_batch(options, tmp_path):
    import onnxruntime

    x, y = data()
    predictor = pf.ConformalPredictor(surrogate(), **options).calibrate(x, y)
    predictor.export(tmp_path / "band.onnx", x, alpha=0.2)
    session = onnxruntime.InferenceSession(tmp_path / "band.onnx")
    for batch in x[:1], x[:5]:
        assert_agree(session.run(NAMES, {"x": batch.numpy()}), predictor.predict(batch, 0.2))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (surrogate, {"guarantee": "pointwise", "side": "upper"}),
        (lambda: surrogate(3), {"method": "cqr"}),
        (lambda: pf.Ensemble([surrogate(), surrogate()]), {"method": "normalized"}),
        (surrogate, {"method": "standard", "quantity": lambda x, u: u.mean((2, 3))}),
    ],
    ids=["auto", "cqr", "ensemble", "quantity"],
)
def test_other_bands_become_torch_programs(model, options, tmp_path):
    x, y = data()
    predictor = pf.ConformalPredictor(model(), **options).calibrate(x, y)
    predictor.export(tmp_path / "band.pt2", x)
    results = torch.export.load(tmp_path / "band.pt2").module()(x[:3])
    assert_agree([results[name] for name in NAMES], predictor.predict(x[:3]))


@pytest.mark.parametrize(
    ("predictor", "message"),
    [
        (lambda: pf.ConformalPredictor(surrogate(), PHYSICS, correct=True), "solver cannot be exported"),
        (lambda: pf.ConformalPredictor(nn.Dropout(), method="normalized"), "MC dropout"),
        (lambda: pf.AdaptivePredictor(surrogate(), method="standard"), "one q for all samples"),
    ],
    ids=["estimate", "dropout", "adaptive"],
)
def test_what_cannot_be_exported_is_refused(predictor, message, tmp_path):
    x = data()[0]
    with pytest.raises(ValueError, match=message):
        predictor().calibrate(x, PHYSICS.solve(x)).export(tmp_path / "band.onnx", x)
    assert not list(tmp_path.iterdir())
