import pytest
import torch
from torch import nn

import picp_fast as pf
from picp_fast.training import Transform
from tests.support import relative_error


def wrap(model):
    return pf.Surrogate(model, inputs=[pf.Log([0]), pf.Normalize()], outputs=pf.Normalize(per_point=True))


def small_fno():
    return pf.FNO(2, 1, modes=(2, 2), width=4, layers=2, padding=1, dropout=0.1)


def test_outputs_are_decoded_in_reverse_order():
    surrogate = pf.Surrogate(lambda v: v + 1, pf.Normalize(1, 2), [pf.Log(), pf.Normalize(3, 0.5)])
    x = torch.randn(2, 1, 4)
    assert relative_error(surrogate(x), torch.exp(((x - 1) / 2 + 1) * 0.5 + 3)) < 1e-6


def test_a_channels_last_model_maps_channels_first_fields():
    model, x = nn.Linear(2, 3), torch.randn(4, 2, 5, 6)
    expected = nn.functional.conv2d(x, model.weight[..., None, None], model.bias)
    assert relative_error(pf.Surrogate(model, pf.ChannelsLast(), pf.ChannelsLast())(x), expected) < 1e-6


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float64])
def test_inputs_take_the_models_dtype(dtype):
    surrogate, x = pf.Surrogate(nn.Conv1d(1, 1, 1), pf.Normalize(0.5, 0.5)), torch.rand(3, 1, 4).round()
    assert torch.equal(surrogate(x.to(dtype)), surrogate(x))


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_given_statistics_need_not_have_the_models_dtype_or_device(where):
    statistics = torch.tensor([1.0, 2.0], dtype=torch.float64)
    surrogate = pf.Surrogate(nn.Conv1d(2, 1, 1, device=where), pf.Normalize(statistics, statistics))
    out = surrogate(torch.ones(3, 2, 4, device=where))
    assert (out.dtype, out.device.type) == (torch.float32, where)


def test_state_dict_loads_into_unfitted_transforms(data):
    trained, fresh = wrap(nn.Conv2d(2, 1, 1)).fit_transforms(*data), wrap(nn.Conv2d(2, 1, 1))
    fresh.load_state_dict(trained.state_dict())
    assert torch.equal(fresh(data[0]), trained(data[0]))


def test_compiles_as_one_graph(data):
    surrogate = wrap(nn.Conv2d(2, 1, 1)).fit_transforms(*data)
    assert torch.equal(torch.compile(surrogate, fullgraph=True, backend="eager")(data[0]), surrogate(data[0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_saved_fno_comes_back_without_using_random_numbers(tmp_path, data, dtype):
    surrogate = wrap(small_fno().to(dtype)).fit_transforms(*data).eval()
    surrogate.save(tmp_path / "new folder" / "model")
    state = torch.get_rng_state()
    loaded = pf.Surrogate.load(tmp_path / "new folder" / "model")
    assert torch.equal(torch.get_rng_state(), state)
    assert loaded.model.config == surrogate.model.config
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert torch.equal(loaded(data[0]), surrogate(data[0]))


def test_another_architecture_is_passed_to_load(tmp_path, data):
    def tied():
        square = nn.Conv2d(2, 2, 1)
        return nn.Sequential(square, nn.Tanh(), square, nn.Conv2d(2, 1, 1))

    surrogate = wrap(tied()).fit_transforms(*data)
    surrogate.save(tmp_path / "model")
    assert torch.equal(pf.Surrogate.load(tmp_path / "model", tied())(data[0]), surrogate(data[0]))
    with pytest.raises(ValueError, match="pass it as `model`"):
        pf.Surrogate.load(tmp_path / "model")


def test_a_model_that_does_not_fit_the_file_is_left_as_it_was(tmp_path):
    pf.Surrogate(nn.Conv1d(2, 1, 1)).save(tmp_path / "model")
    other = nn.Conv1d(3, 1, 1)
    bias = other.bias.clone()
    with pytest.raises(ValueError, match=r"model.weight is \(1, 2, 1\) in the file and \(1, 3, 1\)"):
        pf.Surrogate.load(tmp_path / "model", other)
    assert torch.equal(other.bias, bias)


def test_a_users_transform_is_not_saved_as_if_it_were_ours(tmp_path):
    class Log(Transform):
        pass

    with pytest.raises(TypeError, match="only the built-in transforms"):
        pf.Surrogate(small_fno(), Log()).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
