import copy

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import picp_fast as pf
from picp_fast._utils.files import tensors_of
from picp_fast.training import relative_l2
from tests.conformal.processes import in_group
from tests.training.support import stop_after, train

OPTIONS = {"epochs": 30, "learning_rate": 0.03, "patience": 3}


def model(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    layers = nn.Sequential(norm(2), nn.Conv2d(2, 1, 1))
    nn.init.zeros_(layers[1].weight)
    return layers


def halfway(x, y):
    """Samples that the model fits best when it has learned half of the training data."""
    return x[:7].flip(2), (y[:7].flip(2) + y.mean()) / 2


def test_it_stops_early_and_returns_the_weights_of_the_best_epoch(data):
    network, weights, (x, y) = model(), [], halfway(*data)
    keep = lambda *_: weights.append(copy.deepcopy(network.state_dict()))  # noqa: E731
    surrogate = train(network, *data, validation=(x.numpy(), y.numpy()), on_epoch=keep, **OPTIONS)
    history = surrogate.history
    assert 1 < history.best_epoch == len(weights) - 3
    torch.testing.assert_close(network.state_dict(), weights[history.best_epoch - 1], rtol=0, atol=0)
    assert relative_l2(surrogate(x), y).mean().item() == pytest.approx(min(history.validation_losses))


def test_it_changes_neither_the_steps_nor_the_statistics(data):
    plain, validated = (train(model(), *data, validation=given) for given in (None, halfway(*data)))
    assert plain.history.losses == validated.history.losses


@pytest.mark.usefixtures("_streamed")
def test_a_run_resumes_to_the_same_bits_before_and_after_its_best_epoch(data, tmp_path):
    options = OPTIONS | {"x": TensorDataset(*data), "y": None, "validation": TensorDataset(*halfway(*data))}
    expected = train(model(), **options)
    options["checkpoint"] = tmp_path / "state"
    for epoch in expected.history.best_epoch, expected.history.best_epoch + 1:
        with pytest.raises(KeyboardInterrupt):
            train(model(), on_epoch=stop_after(epoch), **options)
    for on_epoch in None, pytest.fail:
        resumed = train(model(), on_epoch=on_epoch, **options)
        torch.testing.assert_close(tensors_of(resumed), tensors_of(expected), rtol=0, atol=0)
        assert resumed.history == expected.history


def test_validation_samples_cannot_calibrate(data, tmp_path):
    x, y = data
    train(model(), x[:3], y[:3], validation=(x[3:], y[3:]), epochs=1).save(tmp_path / "model")
    with pytest.raises(ValueError, match="sample 0 is one that the model was"):
        pf.ConformalPredictor(pf.Surrogate.load(tmp_path / "model", model()), method="standard").calibrate(
            x[3:], y[3:]
        )


def test_a_bad_validation_sample_is_named_as_one(data):
    x, y = halfway(*data)
    x[4] = -1
    with pytest.raises(ValueError, match=r"(?s)sample 4 .* after Log.*validation samples"):
        train(pf.Surrogate(model(), pf.Log()), *data, validation=(x, y), on_epoch=pytest.fail)


def _runs(rank, size, x, y, path):
    """On masked samples of two sizes, with physics; and a run with buffers that resumes."""
    x = x.clone()
    x[-1, :, 0, 0] = torch.nan  # which only one process reads in the first pass
    items = [
        {"x": a[:, : 4 + i % 2], "y": b[:, : 4 + i % 2]} for i, (a, b) in enumerate(zip(x, y, strict=True))
    ]
    items[-1]["mask"] = ~items[-1]["x"][0].isnan()
    options = OPTIONS | {"validation": halfway(x, y), "distributed": size > 1, "epochs": 8, "patience": 2}
    physics = lambda x, u: 1e3 * u - x[:, :1] + x[:, 1:] / 2  # noqa: E731
    mixed = train(model(nn.Identity).double(), items, None, physics=physics, **options)
    whole = train(model(), x[:-2], y[:-2], **options)
    with pytest.raises(KeyboardInterrupt):
        train(model(), x[:-2], y[:-2], checkpoint=path, on_epoch=stop_after(3), **options)
    return [tensors_of(s) for s in (mixed, whole, train(model(), x[:-2], y[:-2], checkpoint=path, **options))]


def test_two_processes_train_as_one_does_and_resume_to_the_same_bits(data, tmp_path):
    alone = _runs(0, 1, *data, tmp_path / "alone")
    first, second = in_group(2, tmp_path / "group", _runs, *data, tmp_path / "state")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first[1], first[2], rtol=0, atol=0)
    torch.testing.assert_close(first[0], alone[0], rtol=1e-8, atol=1e-10)
