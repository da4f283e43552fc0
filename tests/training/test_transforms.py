import numpy as np
import pytest
import torch
from torch import nn

import picp_fast as pf
from tests.support import relative_error


def fitted(transform, samples):
    transform.fit(samples)
    return transform


@pytest.mark.parametrize("grid", [(7,), (5, 3), (3, 1, 4)])
@pytest.mark.parametrize("per_point", [False, True])
def test_normalize_agrees_with_numpy(grid, per_point):
    samples = (torch.randn(9, *grid, 3) * torch.tensor([1e-12, 1, 1e6]) + torch.tensor([0, 4, 1e6])).movedim(
        -1, 1
    )
    array, axes = samples.double().numpy(), 0 if per_point else (0, *range(2, samples.ndim))
    expected = (array - array.mean(axes, keepdims=True)) / array.std(axes, keepdims=True)
    encoded = fitted(pf.Normalize(per_point=per_point), samples).encode(samples)
    np.testing.assert_allclose(encoded, expected, atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [pf.Normalize, lambda: pf.Normalize(per_point=True), pf.Log, lambda: pf.Log([-1]), pf.ChannelsLast],
)
def test_decode_inverts_encode(make):
    samples = torch.rand(4, 3, 5, 2) + 0.1
    transform = fitted(make(), samples)
    assert not torch.equal(transform.encode(samples), samples)
    assert relative_error(transform.decode(transform.encode(samples)), samples) < 1e-6


@pytest.mark.parametrize("per_point", [False, True])
@pytest.mark.parametrize(("value", "scale"), [(0.0, 1.0), (0.1, 0.1), (-3e-15, 3e-15)])
def test_a_constant_channel_gets_its_own_size_as_scale(per_point, value, scale):
    samples = torch.full((7, 1, 5), value)
    transform = fitted(pf.Normalize(per_point=per_point), samples)
    assert transform.encode(samples).abs().max() < 1e-6
    np.testing.assert_allclose(transform.std, scale, rtol=1e-6)


def test_points_that_are_constant_up_to_rounding_get_the_channels_scale():
    samples = torch.randn(20, 1, 6)
    samples[..., 0], samples[..., -1] = 0, 1e-12 * torch.randn(20, 1)
    std = fitted(pf.Normalize(per_point=True), samples).std[0]
    np.testing.assert_allclose(std[[0, -1]], samples.std(correction=0).item(), rtol=1e-6)
    np.testing.assert_allclose(std[1:-1], samples.std(0, correction=0)[0, 1:-1], rtol=1e-6)


def test_given_statistics_are_used_and_never_refitted():
    samples = torch.full((1, 2, 2), 10.0)
    assert fitted(pf.Normalize([2, 4], [2, 1]), samples).encode(samples).tolist() == [[[4, 4], [6, 6]]]
    assert pf.Normalize(2, 4).encode(samples).unique().tolist() == [2]


def test_log_leaves_other_channels_and_their_gradients_alone():
    samples = torch.tensor([[[0.0, -1.0], [1.0, 2.0]]], requires_grad=True)
    encoded = pf.Log([1]).encode(samples)
    np.testing.assert_allclose(encoded.detach(), [[[0, -1], [0, np.log(2)]]])
    assert torch.autograd.grad(encoded.sum(), samples)[0].tolist() == [[[1, 1], [1, 0.5]]]


def test_a_value_that_is_not_positive_under_log_is_refused_even_if_the_model_saturates():
    surrogate, x = pf.Surrogate(torch.tanh, [pf.FillMissing(), pf.Log()]), torch.rand(30, 1, 8) + 1
    predictor = pf.ConformalPredictor(surrogate, method="standard").calibrate(x, x)
    for value in 0, -1:
        x[3, 0, 2] = value
        with pytest.raises(ValueError, match="sample 3 has a NaN"):
            predictor.predict(x)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: pf.Normalize(mean=1), ValueError, "both mean and std"),
        (lambda: pf.Normalize(0, [1, 0]), ValueError, "positive std"),
        (lambda: pf.Normalize().encode(torch.ones(1, 1, 4)), RuntimeError, "no statistics yet"),
        (lambda: pf.Normalize([0], [1]).encode(torch.ones(1, 3, 4)), ValueError, r"\(batch, 1, \*grid\)"),
        (lambda: pf.Normalize(0, [[1, 1]]).encode(torch.ones(1, 1, 4)), ValueError, r"\(batch, 1, 2\)"),
        (lambda: pf.Normalize(0, [[1, 1]]).encode(torch.ones(1, 1, 2, 2)), ValueError, r"\(batch, 1, 2\)"),
        (lambda: pf.Log([2]).encode(torch.ones(1, 2, 4)), ValueError, "channel 2, but the samples have 2"),
        (lambda: pf.Surrogate(nn.Identity(), [pf.ChannelsLast(), pf.Log()]), ValueError, "must come last"),
        (lambda: pf.Surrogate(nn.Identity(), [pf.Log(), pf.FillMissing()]), ValueError, "must come first"),
        (lambda: pf.Surrogate(nn.Identity(), pf.Log())({"a": torch.ones(1)}), TypeError, "take one tensor"),
        (lambda: pf.Resample(0), ValueError, "positive factor"),
        (lambda: pf.Resample([2, 2]).encode(torch.ones(1, 1, 4)), ValueError, "factors for 2 axes"),
        (lambda: pf.Surrogate(nn.Identity(), "log"), TypeError, "expected a transform"),
        (lambda: pf.Surrogate(nn.Identity(), pf.Log), TypeError, "expected a transform"),
    ],
)
def test_misuse_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()
