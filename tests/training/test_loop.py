import copy

import pytest
import torch
from torch import nn

import picp_fast as pf
from picp_fast.training import relative_l2
from tests.support import relative_error
from tests.training.support import with_dropout


def train(model, x, y, **options):
    return pf.train(model, x, y, **{"epochs": 3, "batch_size": 5, "progress": False} | options)


def weights(module):
    return nn.utils.parameters_to_vector(module.parameters())


def test_relative_l2_is_per_sample():
    truth = torch.tensor([[[3.0], [4.0]], [[0.0], [10.0]]])
    assert relative_l2(truth + torch.tensor([[1.0], [0.0]]), truth).tolist() == pytest.approx([0.2, 0.1])


def test_agrees_with_a_plain_loop_on_torchs_own_schedule(data):
    x, y = (samples.double() for samples in data)
    ours = nn.Conv2d(2, 1, 1).double()
    plain, losses, reported = copy.deepcopy(ours), [], []
    optimizer = torch.optim.Adam(plain.parameters(), 1e-3, weight_decay=1e-5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    std, mean = torch.std_mean(x[:20], (0, 2, 3), keepdim=True, correction=0)
    for _ in range(200):
        prediction = plain((x[:20] - mean) / std) * y[:20].std(correction=0) + y[:20].mean()
        loss = ((prediction - y[:20]).flatten(1).norm(dim=1) / y[:20].flatten(1).norm(dim=1)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    pf.train(ours, x[:20], y[:20], progress=False, on_epoch=lambda _, loss: reported.append(loss))
    assert relative_error(weights(ours), weights(plain)) < 1e-10
    assert reported == pytest.approx(losses, rel=1e-10)


def test_learns_in_physical_units(data):
    surrogate = train(nn.Conv2d(2, 1, 1), *data, epochs=40, learning_rate=0.05)
    assert not surrogate.training
    assert relative_error(surrogate(data[0]), data[1]) < 1e-3


def test_each_epoch_shows_every_sample_once_in_a_new_order():
    model, seen = nn.Conv1d(1, 1, 1), []
    model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].flatten().tolist()))
    samples = torch.arange(1.0, 24).view(23, 1, 1)
    train(pf.Surrogate(model), samples, samples, epochs=2)
    assert sorted(seen[:23]) == sorted(seen[23:]) == samples.flatten().tolist()
    assert seen[:23] != seen[23:]


def test_bool_column_major_inputs_train_as_floats_do(data):
    x, y = data[0] > 50, data[1]
    model = with_dropout()
    expected = train(copy.deepcopy(model), x.float(), y)
    assert torch.equal(train(model, x.mT.contiguous().mT, y.double())(x), expected(x.float()))


def test_the_seed_alone_decides_and_the_callers_generator_is_untouched(data):
    model = with_dropout()
    state = torch.get_rng_state()
    first = weights(train(copy.deepcopy(model), *data, seed=1))
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(99)
    with torch.no_grad():
        again = train(copy.deepcopy(model), *data, seed=1, on_epoch=lambda *_: torch.rand(3))
    assert torch.equal(weights(again), first)
    assert not torch.equal(weights(train(copy.deepcopy(model), *data, seed=1 + 2**32)), first)


def test_progress_goes_to_standard_error_only_when_asked(data, capsys):
    train(with_dropout(), *data)
    assert capsys.readouterr() == ("", "")
    train(with_dropout(), *data, progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "epoch 3/3" in err


@pytest.mark.parametrize(
    ("side", "value", "message"),
    [
        (0, torch.nan, "sample 7 has a NaN or an infinity in its x"),
        (1, torch.inf, "sample 7 has a NaN or an infinity in its y"),
        (0, -1.0, "sample 7 has a NaN or an infinity in its x after Log: a logarithm needs positive values"),
        (1, 0.0, "sample 7 of y has norm 0"),
    ],
)
def test_a_bad_sample_is_named(data, side, value, message):
    data[side][7] = value
    with pytest.raises(ValueError, match=message):
        train(pf.Surrogate(with_dropout(), [pf.Log(), pf.Normalize()]), *data)


def test_a_loss_that_overflows_is_an_error(data):
    with pytest.raises(FloatingPointError, match=r"diverged in epoch 1: the loss is .* learning rate"):
        train(with_dropout(), *data, learning_rate=1e30)


def test_a_last_step_that_ruins_the_weights_is_an_error_and_is_not_saved(data, tmp_path):
    model = with_dropout()
    model[0].bias.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(FloatingPointError, match="a weight is not finite"):
        train(model, *data, epochs=1, batch_size=23, checkpoint=tmp_path / "state")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"epochs": 0}, ValueError, "epochs must be an integer of at least 1"),
        ({"batch_size": 2.5}, ValueError, "batch_size must be an integer"),
        ({"seed": -1}, ValueError, "seed must be an integer of at least 0"),
        ({"learning_rate": torch.nan}, ValueError, "positive learning_rate"),
        ({"weight_decay": -1}, ValueError, "weight_decay of at least 0"),
        ({"model": torch.sin}, TypeError, "parameters to train"),
        ({"x": torch.ones(23, 2, 6, 5).tolist()}, TypeError, "tensors or NumPy arrays, got list"),
        ({"x": torch.ones(23, 2, 6, 5) * 1j}, TypeError, "x to be a real tensor"),
        ({"patience": 3}, ValueError, "patience needs validation"),
        ({"loss": "mse"}, TypeError, "loss to be a function"),
        ({"loss": lambda p, y: (p - y).sum().item()}, TypeError, "loss must return a tensor"),
        ({"loss": lambda p, y: (p - y).detach()}, TypeError, "loss gives no gradient"),
        ({"physics": lambda x, u: u / 0}, ValueError, "residual is not finite"),
        ({"physics": lambda x, u: u.sum()}, TypeError, "a residual for each sample"),
        ({"physics": lambda x, u: u, "physics_weight": -1}, ValueError, "physics_weight of at least 0"),
        ({"mask": torch.ones(6, 5)}, TypeError, "mask must be a bool"),
        ({"mask": torch.zeros(6, 5, dtype=torch.bool)}, ValueError, "sample 0 has no point in its mask"),
        ({"x": torch.ones(23, 2)}, ValueError, r"x shaped \(batch, channels, \*grid\)"),
        ({"x": torch.ones(22, 2, 6, 5)}, ValueError, "same, nonzero number of samples"),
        ({"y": torch.ones(23, 6, 5)}, ValueError, r"\(5, 1, 6, 5\)"),
        ({"y": torch.ones(23, 1, 1, 5)}, ValueError, r"the truth \(5, 1, 1, 5\)"),
    ],
)
def test_bad_arguments_are_named(data, change, error, message):
    with pytest.raises(error, match=message):
        train(**{"model": with_dropout(), "x": data[0], "y": data[1]} | change)


@pytest.mark.gpu
def test_on_cuda_no_step_waits_for_the_device_and_the_generator_is_untouched(data):
    model, calls = pf.FNO(2, 1, modes=(2, 2), width=4, layers=2, dropout=0.1), []

    def forbid_waiting_within_the_second_epoch(*_):
        calls.append(None)
        torch.cuda.set_sync_debug_mode("error" if 6 <= len(calls) < 10 else "default")

    model.register_forward_pre_hook(forbid_waiting_within_the_second_epoch)
    state = torch.cuda.get_rng_state()
    try:
        surrogate = train(model, *data, device="cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert surrogate(data[0].cuda()).isfinite().all()
    assert torch.equal(torch.cuda.get_rng_state(), state)
