import copy

import pytest
import torch
from torch import nn

import picp_fast as pf
from picp_fast._utils.files import tensors_of
from tests.training.support import one_value_changed, stop_after, train


def fno(**changes):
    return pf.FNO(2, 1, **{"modes": (2, 2), "width": 4, "layers": 2, "dropout": 0.2} | changes)


def convolutions(dropout=0.2, activation=nn.Tanh):
    layers = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), activation(), nn.Dropout(dropout), nn.Conv2d(4, 1, 1)
    layers[0].bias.requires_grad_(False)  # Adam holds nothing for it
    return nn.Sequential(*layers)


def with_complex_weights():
    return pytest.importorskip("neuralop.models").FNO((2, 2), 2, 1, hidden_channels=4, n_layers=1)


@pytest.mark.parametrize(
    ("make", "where"),
    [
        (fno, "cpu"),
        (convolutions, "cpu"),
        (with_complex_weights, "cpu"),
        pytest.param(fno, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_resumed_run_has_the_bits_of_an_uninterrupted_one(tmp_path, data, make, where):
    model, epochs = make(), []
    expected = tensors_of(train(copy.deepcopy(model), *data, device=where))
    options = {"checkpoint": tmp_path / "state", "device": where}
    with pytest.raises(KeyboardInterrupt):
        train(model, *data, on_epoch=stop_after(2), **options)
    for _ in ("resumes", "has nothing left to do"):
        resumed = train(make(), *data, on_epoch=lambda epoch, _: epochs.append(epoch), **options)
        torch.testing.assert_close(tensors_of(resumed), expected, rtol=0, atol=0)
        assert epochs == [3, 4]


def test_a_trained_model_does_not_resume_the_run_of_another(tmp_path, data):
    for name in "ab":
        train(fno(), *data).save(tmp_path / name)
    options = {"checkpoint": tmp_path / "state"}
    with pytest.raises(KeyboardInterrupt):
        train(pf.Surrogate.load(tmp_path / "a"), *data, on_epoch=stop_after(2), **options)
    with pytest.raises(ValueError, match="it started from other weights"):
        train(pf.Surrogate.load(tmp_path / "b"), *data, **options)
    resumed, expected = (train(pf.Surrogate.load(tmp_path / "a"), *data, **given) for given in (options, {}))
    torch.testing.assert_close(tensors_of(resumed), tensors_of(expected), rtol=0, atol=0)


def test_nor_does_one_whose_weights_came_by_load_state_dict(tmp_path, data):
    def loaded(weights, model=None):
        (model := model or fno()).load_state_dict(weights)
        return model

    options, first = {"checkpoint": tmp_path / "state", "epochs": 1}, fno()
    a, b = copy.deepcopy(first.state_dict()), fno().state_dict()
    expected = tensors_of(train(first, *data, **options))
    torch.testing.assert_close(tensors_of(train(loaded(a), *data, **options)), expected, rtol=0, atol=0)
    for model in loaded(b), loaded(b, first):
        with pytest.raises(ValueError, match="it started from other weights"):
            train(model, *data, **options)


def test_the_interrupted_surrogate_itself_resumes(tmp_path, data):
    surrogate = pf.Surrogate(fno(), pf.Normalize(per_point=True), pf.Normalize())
    expected = train(copy.deepcopy(surrogate), *data)
    with pytest.raises(KeyboardInterrupt):
        train(surrogate, *data, checkpoint=tmp_path / "state", on_epoch=stop_after(1))
    assert torch.equal(train(surrogate, *data, checkpoint=tmp_path / "state")(data[0]), expected(data[0]))


def test_only_the_last_epoch_is_saved_within_the_interval(tmp_path, data):
    path, saved = tmp_path / "state", []
    train(
        fno(), *data, checkpoint=path, checkpoint_seconds=1e9, on_epoch=lambda *_: saved.append(path.exists())
    )
    assert saved == [False, False, False, True]


@pytest.mark.parametrize(
    ("first", "change", "message"),
    [
        (fno, lambda x, y: {"epochs": 5}, "epochs was 4 and is now 5"),
        (fno, lambda x, y: {"batch_size": 4}, "batch_size was 5 and is now 4"),
        (fno, lambda x, y: {"learning_rate": 0.01}, "learning_rate was 0.001 and is now 0.01"),
        (fno, lambda x, y: {"weight_decay": 0}, "weight_decay was 1e-05 and is now 0.0"),
        (fno, lambda x, y: {"seed": 1}, "seed was 0 and is now 1"),
        (fno, lambda x, y: {"x": one_value_changed(x)}, "run: data x was"),
        (fno, lambda x, y: {"y": one_value_changed(y)}, "run: data y was"),
        (fno, lambda x, y: {"mask": y > y.min()}, "run: data y was"),
        (fno, lambda x, y: {"validation": (x, y)}, "run: validation x was absent"),
        (fno, lambda x, y: {"model": fno(dropout=0.1)}, "model.dropout was 0.2 and is now 0.1"),
        (fno, lambda x, y: {"model": convolutions()}, r"model was pf.FNO and is now Sequential.* more"),
        (fno, lambda x, y: {"model": pf.Surrogate(fno(), pf.Log(), pf.Normalize())}, r"inputs was .* \[Log"),
        (fno, lambda x, y: {"model": pf.Surrogate(fno(), pf.Normalize(), pf.Normalize(0, 1))}, "outputs was"),
        (convolutions, lambda x, y: {"model": convolutions(dropout=0.5)}, r"model.3 was Dropout\(p=0.2"),
        (convolutions, lambda x, y: {"model": convolutions(activation=nn.ReLU)}, r"model.2 was Tanh"),
        (convolutions, lambda x, y: {"model": convolutions().requires_grad_()}, "frozen was"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(tmp_path, data, first, change, message):
    path = tmp_path / "state"
    train(first(), *data, checkpoint=path)
    content = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        train(**{"model": first(), "x": data[0], "y": data[1], "checkpoint": path} | change(*data))
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", ["loss", "physics"])
def test_a_function_of_the_users_is_told_by_what_it_gives(tmp_path, data, name):
    def run(power):
        options = {name: lambda a, b: (a[:, :1] - b).abs() ** power, "checkpoint": tmp_path / "state"}
        return tensors_of(train(fno(), *data, epochs=1, **options))

    torch.testing.assert_close(run(2), run(2), rtol=0, atol=0)
    with pytest.raises(ValueError, match=f"run: {name} was .* on a probe"):
        run(1)


def test_a_difference_that_only_the_weights_shapes_show_is_refused(tmp_path, data):
    class Mixer(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(width))

        def forward(self, x):
            return x[:, :1] * self.weight.sum()

    train(Mixer(2), *data, checkpoint=tmp_path / "state")
    with pytest.raises(ValueError, match=r"model.weight was \(2,\) and is now \(3,\)"):
        train(Mixer(3), *data, checkpoint=tmp_path / "state")


def test_a_file_of_another_kind_is_refused_and_kept(tmp_path, data):
    (tmp_path / "notes").write_text("a week of notes")
    with pytest.raises(ValueError, match="not a picp_fast checkpoint"):
        train(fno(), *data, checkpoint=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "a week of notes"
