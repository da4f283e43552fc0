"""Calibration samples that are not new would make a band too narrow."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import picp_fast as pf
from picp_fast.conformal import FieldError


def data(samples, channels=1):
    x = torch.randn(samples, channels, 16)
    return x, x.roll(1, 2) + 0.1 * torch.randn_like(x)


def trained(x, y, model=None):
    return pf.train(model or nn.Conv1d(1, 1, 1), x, y, epochs=1, progress=False)


def standard(model=torch.zeros_like):
    return pf.ConformalPredictor(model, method="standard")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda surrogate: surrogate,
        lambda surrogate: surrogate.model,
        copy.deepcopy,
        lambda surrogate: lambda x: surrogate(x),
        lambda surrogate: surrogate.forward,
        lambda surrogate: pf.Ensemble([torch.sin, surrogate]),
    ],
    ids=["surrogate", "its module", "copy", "function", "method", "ensemble"],
)
def test_a_training_sample_is_refused_by_name_through_any_wrapper(wrap):
    (x, y), (new_x, new_y) = data(20), data(30)
    predictor = standard(wrap(trained(x, y))).calibrate(new_x, new_y)
    new_x[17], new_y[17] = x[4], y[4]
    with pytest.raises(FieldError, match="sample 17 is one that the model was trained on"):
        predictor.calibrate(new_x, new_y.double())
    with pytest.warns(UserWarning, match="trained on some of these samples"):
        predictor.evaluate(new_x, new_y)


def test_a_model_remembers_all_its_training_sets_in_its_file(tmp_path):
    first, second = data(10), data(10)
    surrogate = trained(*first, pf.FNO(1, 1, (2,), width=2, layers=1))
    pf.train(surrogate, TensorDataset(*second), epochs=1, progress=False).save(tmp_path / "model")
    for samples in first, second:
        with pytest.raises(FieldError, match="trained on"):
            standard(pf.Surrogate.load(tmp_path / "model")).calibrate(*samples)


def test_a_trajectory_is_refused_if_one_of_its_steps_was_trained_on():
    states = torch.randn(30, 4, 16)
    rollout = pf.Rollout(trained(states[21:24, 1:2], states[21:24, 2:3]), steps=3)
    assert standard(rollout).calibrate(states[:20, :1], states[:20, 1:]).calibration.fields == 20
    with pytest.raises(FieldError, match=r"sample 21 .* a time step that it was trained on"):
        standard(rollout).calibrate(states[:, :1], states[:, 1:])


def test_training_samples_may_tune_but_calibration_samples_may_not():
    (x, y), (new_x, new_y) = data(20), data(30)
    predictor = pf.ConformalPredictor(trained(x, y))
    assert predictor.calibrate(new_x, new_y, tuning=(x, y)).calibration.tuning_fields == 20
    with pytest.raises(FieldError, match="sample 25 is also among the tuning samples"):
        predictor.calibrate(new_x, new_y, tuning=(new_x[25:], new_y[25:]))


def test_identical_samples_are_refused_by_name_unless_they_are_said_to_be_real():
    x, y = data(50)
    x[40:], y[40:] = 0, 0  # as in a file whose last rows were never written
    with pytest.raises(FieldError, match="sample 41 is identical to sample 40"):
        standard().calibrate(x, y)
    calibration = standard().calibrate(x, y, allow_identical=True).calibration
    assert calibration.q == pf.conformal_quantile(y.abs(), 0.1)
    assert standard().calibrate(x[:, :, :1], y[:, :, :1]).calibration.fields == 50  # single numbers may tie
    assert standard().calibrate(torch.randn_like(x), y).calibration.fields == 50


@pytest.mark.parametrize("method", ["standard", "auto"])
def test_a_repeated_index_counts_once(method):
    x, y = data(100)
    sampler = RandomSampler(x, replacement=True, num_samples=2000)
    draws = torch.cat([torch.randperm(100), torch.randint(100, (60,))]).split(16)
    expected = pf.ConformalPredictor(torch.zeros_like, method=method).calibrate(x, y)
    for samples in (
        DataLoader(TensorDataset(x, y), 16, sampler=sampler),
        [{"x": x[part], "y": y[part], "index": part} for part in draws],
    ):
        actual = pf.ConformalPredictor(torch.zeros_like, method=method).calibrate(samples)
        assert actual.calibration.fields == expected.calibration.fields
        assert torch.equal(actual.calibration.q, expected.calibration.q)
        assert actual.evaluate(samples) == expected.evaluate(x, y)


def test_a_data_set_that_draws_its_items_anew_is_tuned_on_matching_predictions():
    class Drawn:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            x = torch.randn(1, 16)
            return x, x + 1e-3 * torch.randn_like(x)

    class Twice:
        tunes = True

        def fit(self, tuning):
            largest.extend(tuning.gather(lambda evidence: evidence.error).abs().max() for _ in "ab")
            return lambda evidence: torch.ones(())

    largest = []
    pf.ConformalPredictor(torch.clone, method=Twice()).calibrate(Drawn())
    assert max(largest) < 0.01
