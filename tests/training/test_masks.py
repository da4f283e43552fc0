import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import picp_fast as pf
from picp_fast.training import data as training_data
from tests.support import relative_error
from tests.training.support import train

SEA = torch.arange(30).view(6, 5) >= 10  # the first two rows are land


def on_land(samples, value=torch.nan):
    return samples.where(SEA, value)


def masked_array(samples):
    return np.ma.masked_equal(on_land(samples, -999).numpy(), -999)


FORMS = {
    "NaN": lambda x, y: {"x": x, "y": on_land(y), "mask": SEA},
    "fill value": lambda x, y: {"x": x.numpy(), "y": on_land(y, 1e30).numpy(), "mask": SEA.numpy()},
    "masked array": lambda x, y: {"x": x, "y": masked_array(y)},
    "masked items": lambda x, y: {"x": [*zip(x, masked_array(y), strict=True)], "y": None},
    "items' own": lambda x, y: {
        "x": [{"x": a, "y": b, "mask": SEA} for a, b in zip(x, y, strict=True)],
        "y": None,
    },
    "rows": lambda x, y: {"x": TensorDataset(x, on_land(y)), "y": None, "mask": SEA.expand_as(y)},
}


@pytest.mark.parametrize("held_bytes", [0, 2**20])
@pytest.mark.parametrize("form", FORMS)
def test_a_mask_in_any_form_trains_as_if_its_points_were_cut_off(data, monkeypatch, form, held_bytes):
    monkeypatch.setattr(training_data, "HELD_BYTES", held_bytes)
    x, y = data
    model = pf.Surrogate(nn.Conv2d(2, 1, 1), pf.Normalize(50, 10), pf.Normalize())
    expected = train(copy.deepcopy(model), x[:, :, 2:], y[:, :, 2:], learning_rate=0.05, epochs=2)
    assert (
        relative_error(train(model, **FORMS[form](x, y), learning_rate=0.05, epochs=2)(x), expected(x)) < 1e-4
    )


@pytest.mark.usefixtures("_streamed")
@pytest.mark.parametrize("is_streamed", [False, True])
def test_statistics_per_point_agree_with_numpys_where_the_mask_varies(data, is_streamed):
    x, y = data
    mask, model = (
        SEA & (torch.rand_like(y) < 0.7),
        pf.Surrogate(nn.Conv2d(2, 1, 1), None, pf.Normalize(per_point=True)),
    )
    values = np.ma.array(y.double().numpy(), mask=~mask.numpy())
    if is_streamed:
        train(model, TensorDataset(x, y), None, mask=mask, epochs=1)
    else:
        model.fit_transforms(x.numpy(), values)
    np.testing.assert_allclose(model.outputs[0].mean, values.mean(0).filled(values.mean()), 1e-5)
    np.testing.assert_allclose(model.outputs[0].std, values.std(0).filled(values.std()), 1e-4)


@pytest.mark.usefixtures("_streamed")
@pytest.mark.parametrize("is_streamed", [False, True])
def test_x_may_be_missing_in_training_and_after_loading_and_trained_samples_are_refused(
    data, tmp_path, is_streamed
):
    x, y = map(on_land, data)
    model = pf.Surrogate(pf.FNO(2, 1, (2, 2), width=4, layers=1), [pf.Log(), pf.Normalize()], pf.Normalize())
    given = (TensorDataset(x, on_land(y, -999)), None) if is_streamed else (x, on_land(y, -999))
    train(model, *given, mask=SEA, validation=(x[:3], 2 * y[:3]), epochs=1).save(tmp_path / "model")
    loaded = pf.Surrogate.load(tmp_path / "model")
    assert torch.equal(loaded(masked_array(x)), model(x))
    assert relative_error(model(x), model(on_land(x, x[:, :, 2:].mean((2, 3), keepdim=True)))) < 1e-5
    for truth in y, on_land(y, -999):
        with pytest.raises(ValueError, match="sample 0 is one that the model was"):
            pf.ConformalPredictor(loaded, method="standard").calibrate(x, truth, mask=SEA)


def test_the_residual_counts_only_where_it_reads_no_point_outside_the_mask(data):
    def physics(x, u):
        return (u * x[:, :1]).diff(dim=2)

    x, y = data
    model = pf.Surrogate(nn.Conv2d(2, 1, 1), pf.Normalize(50, 10), pf.Normalize())
    model.model.register_forward_hook(lambda *call: outputs.append(call[-1]) or call[-1].retain_grad())
    outputs, options = [], {"mask": SEA, "epochs": 1, "batch_size": 23, "loss": nn.L1Loss()}
    for given in None, physics:
        train(copy.deepcopy(model), on_land(x), on_land(y), physics=given, **options)
    by_physics = outputs[1].grad - outputs[0].grad
    assert torch.equal(by_physics.abs().sum((0, 1)) > 0, SEA)


def test_a_built_in_equation_trains_on_a_masked_domain():
    physics, x = pf.Diffusion(pf.Channel(0), 1.0), torch.rand(5, 1, 6, 5) + 1
    surrogate = train(nn.Conv2d(1, 1, 1), on_land(x), on_land(physics.solve(x)), physics=physics, mask=SEA)
    assert surrogate(on_land(x)).isfinite().all()


@pytest.mark.parametrize(("side", "message"), [(0, "its x inside the mask"), (1, "its y")])
def test_a_nan_inside_the_mask_is_refused(data, side, message):
    data[side][7, 0, 3, 3] = torch.nan
    with pytest.raises(ValueError, match=f"sample 7 has a NaN .*{message}"):
        train(nn.Conv2d(2, 1, 1), *data, mask=SEA)


def test_a_mask_for_each_training_sample_does_not_serve_the_validation_samples(data):
    x, y = data
    options = {"mask": SEA.expand_as(y), "epochs": 1}
    with pytest.raises(ValueError, match="validation samples need their own"):
        train(nn.Conv2d(2, 1, 1), x, y, validation=data, **options)
    surrogate = train(nn.Conv2d(2, 1, 1), x, y, validation={"x": x, "y": y, "mask": ~SEA}, **options)
    expected = pf.training.relative_l2(surrogate(x)[:, :, :2], y[:, :, :2]).mean().item()
    assert surrogate.history.validation_losses == [pytest.approx(expected)]
