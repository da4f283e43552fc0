import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import picp_fast as pf
from picp_fast.conformal.storage import FORMAT

STORED = Path(__file__).parent / "stored"
GRID = (6, 5)
PHYSICS = pf.Diffusion(
    pf.Channel(0, offset=1.0),
    torch.arange(30.0).view(GRID),
    {"x-": pf.Dirichlet(1.0), "x+": pf.Robin(2.0, 0.5), "y-": pf.Periodic(), "y+": pf.Periodic()},
    layout="node",
    extent=(2.0, 1.0),
)


def network():
    module = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Dropout(0.1))
    module.load_state_dict({"0.weight": torch.full((1, 1, 1, 1), 0.5), "0.bias": torch.ones(1)})
    return module


def data(samples=80):
    x = torch.rand(samples, 1, *GRID)
    return x, PHYSICS.solve(x) + 0.01 * torch.randn_like(x)


def assert_same_bands(loaded, predictor, x):
    actual, expected = loaded.predict(x), predictor.predict(x)
    assert torch.equal(actual.lower, expected.lower)
    assert torch.equal(actual.upper, expected.upper)
    assert loaded.summary() == predictor.summary()


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": [0.1, 1 / 3], "correct": True},
        {"method": pf.Multigrid(cycles=2), "guarantee": pf.Fraction(0.9)},
        {"method": "picp-normalized", "lam": 0.5, "guarantee": "simultaneous"},
        {"method": "standard", "guarantee": "pointwise"},
    ],
    ids=str,
)
def test_a_loaded_calibration_gives_the_same_bits(options, tmp_path):
    x, y = data()
    predictor = pf.ConformalPredictor(network(), PHYSICS, **options).calibrate(x, y)
    predictor.save(tmp_path / "c")
    loaded = pf.ConformalPredictor.load(tmp_path / "c", network())
    assert_same_bands(loaded, predictor, x[:5])
    with pytest.raises(ValueError, match="one grid only"):
        loaded.predict(x[..., 1:])


@pytest.mark.parametrize(
    "physics",
    [
        pf.Elasticity(pf.Channel(0), (0.0, -1.0), pf.Dirichlet((0.0, 0.5)), poisson=0.2, plane="strain"),
        pf.Vorticity(0.01, 0.5, forcing=pf.Channel(1), extent=3.0),
        pf.Burgers(pf.Channel(1), 0.1, boundary=pf.Neumann(1.0), layout="node"),
    ],
    ids=lambda physics: type(physics).__name__,
)
def test_every_equation_is_stored(physics, tmp_path):
    x = torch.rand(20, 2, *GRID[: 1 if isinstance(physics, pf.Burgers) else 2]) + 1
    predictor = pf.ConformalPredictor(torch.sin, physics, lam=1.0).calibrate(x, x)
    predictor.save(tmp_path / "c")
    assert_same_bands(pf.ConformalPredictor.load(tmp_path / "c", torch.sin), predictor, x)


def test_other_weights_are_refused_even_if_they_changed_before_saving(tmp_path):
    model = network()
    predictor = pf.ConformalPredictor(model, method="standard").calibrate(*data())
    original = copy.deepcopy(model)
    predictor.save(tmp_path / "c")
    model[0].bias.data += 1e-6
    with pytest.raises(ValueError, match="other weights"):
        predictor.save(tmp_path / "c")
    with pytest.raises(ValueError, match="other weights"):
        pf.ConformalPredictor.load(tmp_path / "c", model)
    assert pf.ConformalPredictor.load(tmp_path / "c", nn.Sequential(original)).calibration.fields == 80


class Exponential:
    def __init__(self, tunes):
        self.tunes = tunes

    def fit(self, tuning):
        return lambda evidence: evidence.x.exp()


@pytest.mark.parametrize(
    ("code", "other"),
    [
        ({"physics": lambda x, u: x}, PHYSICS),
        ({"physics": pf.Diffusion(torch.exp, 1.0)}, pf.Diffusion(torch.exp, 2.0)),
        ({"method": pf.Normalized(pf.MCDropout(network(), 3))}, pf.Normalized(pf.MCDropout(network(), 4))),
        ({"method": Exponential(tunes=False)}, "standard"),
    ],
    ids=["residual", "coefficient", "sigma", "method"],
)
def test_code_must_be_passed_again_and_must_fit(code, other, tmp_path):
    (x, y), (name,) = data(), code
    predictor = pf.ConformalPredictor(network(), **code).calibrate(x, y)
    predictor.save(tmp_path / "c")
    assert_same_bands(pf.ConformalPredictor.load(tmp_path / "c", network(), **code), predictor, x[:5])
    with pytest.raises(ValueError, match=f"holds code.* as {name}="):
        pf.ConformalPredictor.load(tmp_path / "c", network())
    with pytest.raises(ValueError, match=f"another {name}"):
        pf.ConformalPredictor.load(tmp_path / "c", network(), **{name: other})


def test_a_scale_that_is_fitted_code_cannot_be_saved(tmp_path):
    with pytest.raises(TypeError, match="is code"):
        pf.ConformalPredictor(network(), method=Exponential(tunes=True)).calibrate(*data()).save(
            tmp_path / "c"
        )
    assert not list(tmp_path.iterdir())


def ratio(x):
    return x.mean((1, 2, 3)) ** 4


def test_weighted_and_adaptive_predictors_go_on_where_they_were(tmp_path):
    (x, y), mask = data(), torch.rand(80, 1, *GRID) < 0.8
    weighted = pf.WeightedPredictor(network(), PHYSICS, ratio=ratio).calibrate(x, y, mask=mask)
    weighted.save(tmp_path / "w")
    assert_same_bands(pf.WeightedPredictor.load(tmp_path / "w", network(), ratio=ratio), weighted, x)
    with pytest.raises(ValueError, match="holds a WeightedPredictor"):
        pf.ConformalPredictor.load(tmp_path / "w", network())

    adaptive = pf.AdaptivePredictor(network(), PHYSICS, rate=0.01).calibrate(x, y, mask=mask)
    adaptive.update(adaptive.predict(x[:3]), y[:3] + 1)
    adaptive.save(tmp_path / "a")
    loaded = pf.AdaptivePredictor.load(tmp_path / "a", network())
    for predictor in adaptive, loaded:
        predictor.update(predictor.predict(x[3:6]), y[3:6])
    assert_same_bands(loaded, adaptive, x)


def test_damaged_and_foreign_files(tmp_path):
    path = tmp_path / "c"
    pf.ConformalPredictor(network(), PHYSICS, lam=1.0).calibrate(*data()).save(path)
    tensors, header = FORMAT.read(path)
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    with pytest.raises(ValueError, match="is damaged"):
        pf.ConformalPredictor.load(path, network())
    header["options"]["physics"]["class"] = "Unknown"
    FORMAT.write(path, tensors, header)
    with pytest.raises(ValueError, match="damaged header"):
        pf.ConformalPredictor.load(path, network())
    pf.Surrogate(network()).save(path)
    with pytest.raises(ValueError, match="not a picp_fast calibration"):
        pf.ConformalPredictor.load(path, network())


def ramp(samples):
    """Small integers over a power of two, so that the inputs have the same bits on every machine."""
    return (torch.arange(samples * 30) * 7 % 31 / 32).view(samples, 1, *GRID)


def test_version_1_files_give_the_bands_that_they_gave():
    """What a release wrote must open for ever. Add files for a new version; never replace these."""
    loaded = [
        pf.ConformalPredictor.load(STORED / "calibration-1.safetensors", network()),
        pf.WeightedPredictor.load(STORED / "weighted-1.safetensors", network(), ratio=ratio),
        pf.AdaptivePredictor.load(STORED / "adaptive-1.safetensors", network()),
    ]
    expected = [(6.968185, 0.085939), (1.229687, 14.843582), (1.229687, 18.476616)]
    for predictor, (center, width) in zip(loaded, expected, strict=True):
        band = predictor.predict(ramp(1))
        assert (band.center.mean().item(), band.width.mean().item()) == pytest.approx(
            (center, width), rel=1e-4
        )


@pytest.mark.filterwarnings("ignore:these weights do not record the grid")
def test_version_2_files_of_a_padded_model_and_of_plain_functions_give_the_bands_that_they_gave():
    padded = pf.Surrogate.load(STORED.parents[1] / "training/stored/surrogate-2.safetensors")
    x = (torch.arange(24) * 5 % 13 + 1.0).view(1, 2, 4, 3)
    for name, model, code, expected in [
        ("padded", padded, {}, (19.391966, 39.316654)),
        ("function", lambda x: 3 * x[:, :1], {"physics": lambda x, u: u - x[:, 1:]}, (20.5, 127.384766)),
    ]:
        band = pf.ConformalPredictor.load(STORED / f"{name}-2.safetensors", model, **code).predict(x)
        assert (band.center.mean().item(), band.width.mean().item()) == pytest.approx(expected, rel=1e-5)


def test_a_version_2_file_gives_the_band_that_it_gave():
    band = pf.WeightedPredictor.load(STORED / "weighted-2.safetensors", network(), ratio=ratio).predict(
        ramp(1)
    )
    assert band.width.mean().item() == pytest.approx(14.843582, rel=1e-4)
