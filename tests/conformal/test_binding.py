"""A calibration refuses another model, equation or method, and never the right one."""

import copy
import math
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import picp_fast as pf
from picp_fast.conformal.storage import FORMAT


def data(samples=20):
    x = torch.rand(samples, 1, 12, 12) + 0.5
    return x, x.sin() + 0.1 * torch.randn_like(x)


def fno(**options):
    torch.manual_seed(1)
    return pf.FNO(1, 1, (3, 3), width=4, layers=2, **options)


def standard(model, **options):
    return pf.ConformalPredictor(model, **{"method": "standard"} | options).calibrate(*data())


def step(model, **options):
    model(data()[0]).square().mean().backward()
    torch.optim.Adam(model.parameters(), 1e-2, **options).step()


@torch.no_grad()
def edit_one_weight(model):
    model.hidden.weight[0, 0] += 1


CHANGES = {
    "a step": step,
    "a fused step": lambda model: step(model, fused=True),
    "data": lambda model: model.output.bias.data.add_(1),
    "one weight": edit_one_weight,
    "a parameter": lambda model: setattr(model.output, "bias", nn.Parameter(model.output.bias + 1)),
    "a submodule": lambda model: setattr(model, "output", nn.Linear(128, 1)),
    "a hook": lambda model: model.register_forward_hook(lambda module, x, y: 2 * y),
    "a setting": lambda model: setattr(model, "padding", 0.5),
}


@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "function"]
)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_model_that_changes_after_calibrating_is_refused(change, wrap, tmp_path):
    model, (x, y) = fno(), data()
    predictor = standard(wrap(model))
    predictor.predict(x)
    change(model)
    for call in (
        lambda: predictor.predict(x),
        lambda: predictor.evaluate(x, y),
        lambda: predictor.save(tmp_path / "c"),
    ):
        with pytest.raises(ValueError, match=r"was calibrated with (other weights|another model)"):
            call()
    assert not list(tmp_path.iterdir())
    assert torch.equal(predictor.calibrate(x, y).predict(x).prediction, model(x))


def test_changes_that_mean_nothing_are_accepted():
    model, x = fno(), data()[0]
    predictor = standard(model)
    expected, state = predictor.predict(x).upper, copy.deepcopy(model.state_dict())
    step(model)
    model.load_state_dict(state)
    model.note = "best so far"
    model.register_forward_hook(lambda *_: None)
    assert torch.equal(predictor.predict(x).upper, expected)
    predictor.model = nn.Sequential(copy.deepcopy(model).double())
    torch.testing.assert_close(predictor.predict(x.double()).upper.float(), expected)


def test_an_unchanged_model_is_not_run_again_even_if_it_counts_its_calls():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    predictor = standard(Counting())
    for _ in range(5):
        predictor.predict(data()[0])
    assert predictor.model.calls == 6


def test_a_new_model_is_calibrated_and_stored_as_itself(tmp_path):
    predictor, other, (x, y) = standard(fno()), nn.Conv2d(1, 1, 1), data()
    predictor.model = other
    with pytest.raises(ValueError, match="other weights"):
        predictor.predict(x)
    predictor.calibrate(x, y).save(tmp_path / "c")
    assert predictor.calibration.q == pf.conformal_quantile((y - other(x)).abs(), 0.1)
    assert torch.equal(pf.ConformalPredictor.load(tmp_path / "c", other).predict(x).prediction, other(x))


def test_an_equation_that_changes_is_refused():
    source, factor, x = torch.ones(12, 12), 1.0, data()[0]
    built_in = standard(torch.sin, physics=pf.Diffusion(source=source), method="picp", lam=1.0)
    own = standard(torch.sin, physics=lambda x, u: u - factor * x, method="picp", lam=1.0)
    source += 1
    factor = 2.0
    for predictor in built_in, own:
        with pytest.raises(ValueError, match="another physics"):
            predictor.predict(x)


def surrogate(*inputs):
    return pf.Surrogate(fno(), [*inputs, pf.Normalize(1.0, 0.3)], pf.Normalize(101325.0, 30.0))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda x: x.sin(), lambda x: 1.01 * x.sin()),
        (lambda x: x.sin(), lambda x: x.sin().mT),
        (fno(padding=0.25), fno()),
        (surrogate(pf.Log()), surrogate()),
        (lambda x: x + 0.01 * torch.randn_like(x), lambda x: 2 * x + 0.01 * torch.randn_like(x)),
    ],
    ids=["scaled", "transposed", "padding", "logarithm", "sampling"],
)
def test_a_file_refuses_other_code(right, wrong, tmp_path):
    standard(right).save(tmp_path / "c")
    assert pf.ConformalPredictor.load(tmp_path / "c", right).calibration.fields == 20
    with pytest.raises(ValueError, match="was calibrated with another model"):
        pf.ConformalPredictor.load(tmp_path / "c", wrong)


@pytest.mark.parametrize(
    ("kind", "name", "code"),
    [
        (pf.ConformalPredictor, "physics", lambda k: lambda x, u: u - k * x),
        (pf.ConformalPredictor, "physics", lambda k: pf.Diffusion(lambda x: k * x)),
        (pf.ConformalPredictor, "method", lambda k: pf.Normalized(lambda x, u: x**k)),
        (pf.WeightedPredictor, "ratio", lambda k: lambda x: x.mean((1, 2, 3)) + k),
    ],
    ids=["residual", "coefficient", "sigma", "ratio"],
)
def test_a_file_refuses_another_function_for_an_option(kind, name, code, tmp_path):
    options = {"physics": {"lam": 1.0}, "method": {}, "ratio": {"method": "standard"}}[name]
    kind(torch.sin, **{name: code(1)}, **options).calibrate(*data()).save(tmp_path / "c")
    assert kind.load(tmp_path / "c", torch.sin, **{name: code(1)}).calibration.fields == 20
    with pytest.raises(ValueError, match=f"another {name}"):
        kind.load(tmp_path / "c", torch.sin, **{name: code(2)})


def chaotic(x, order=lambda x: 3.9 * x * (1 - x)):
    x = x / 2
    for _ in range(200):
        x = order(x)
    return x


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        (lambda x: x + random.gauss(0, 1),) * 2,
        (lambda x: x * (random.random() > 0.2),) * 2,
        (chaotic, lambda x: chaotic(x, lambda x: (x - x * x) * 3.9)),
        (lambda x: x.sin(), lambda x: x.double().sin().float()),
    ],
    ids=["samples", "drops", "chaotic", "rounding"],
)
def test_a_file_accepts_a_model_that_samples_or_rounds_differently(saved, loaded, tmp_path):
    random.seed(0)
    for _ in range(10):
        standard(saved).save(tmp_path / "c")
        state = torch.get_rng_state()
        assert pf.ConformalPredictor.load(tmp_path / "c", loaded).calibration.fields == 20
        assert torch.equal(torch.get_rng_state(), state)


def test_a_file_accepts_its_model_on_every_backend_and_thread_count(device, set_threads, tmp_path):
    with pf.backend("reference"):
        standard(fno()).save(tmp_path / "c")
    set_threads(3)
    assert pf.ConformalPredictor.load(tmp_path / "c", fno().to(device)).calibration.fields == 20


def test_a_file_holds_no_value_of_a_sample(tmp_path):
    x, y = data()
    x[:, :, 0] = 0.7231
    pf.ConformalPredictor(torch.clone, method="standard").calibrate(x, y).save(tmp_path / "c")
    tensors, header = FORMAT.read(tmp_path / "c")
    assert header["probe"]
    assert not any(
        torch.isin(tensor, torch.cat([x, y]).to(tensor.dtype)).any() for tensor in tensors.values()
    )


def test_a_predictor_can_be_copied_and_pickled():
    predictor, x = standard(fno()), data()[0]
    expected = predictor.predict(x).upper
    for twin in copy.deepcopy(predictor), pickle.loads(pickle.dumps(predictor)):
        assert torch.equal(twin.predict(x).upper, expected)
        step(twin.model)
        with pytest.raises(ValueError, match="other weights"):
            twin.predict(x)


def test_a_prediction_that_is_not_finite_names_its_sample():
    predictor, x = standard(surrogate(pf.Log())), data()[0]
    x[13, 0, 2, 2] = 0
    with pytest.raises(pf.conformal.FieldError, match="sample 13 has a NaN or an infinity"):
        predictor.predict(x)


def test_covers_does_not_broadcast():
    x, y = data()
    band = standard(torch.sin).predict(x)
    assert band.covers(y).shape == band.covers(math.pi).shape == y.shape
    with pytest.raises(ValueError, match=r"the band's shape \(20, 1, 12, 12\), got \(20, 12, 12\)"):
        band.covers(y[:, 0])


@pytest.mark.parametrize("method", ["standard", pf.Normalized()], ids=["plain", "MC dropout"])
def test_threads_share_a_predictor_whose_module_is_in_training_mode(method):
    model, x = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.Dropout(0.5), nn.Conv2d(8, 1, 1)), data(2)[0]
    predictor = standard(model, method=method)
    expected = predictor.predict(x).upper
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: torch.equal(predictor.predict(x).upper, expected), range(160)))
    assert all(module.training for module in model.modules())
