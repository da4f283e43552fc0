import copy

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import picp_fast as pf
from picp_fast._utils.hashes import sample_hashes
from picp_fast.training import Transform
from tests.training.support import one_value_changed, stop_after, train, with_dropout


def surrogate():
    model = with_dropout()
    return pf.Surrogate(model, [pf.Log([1]), pf.Normalize()], [pf.Normalize(), pf.Normalize(per_point=True)])


def test_a_small_data_set_trains_as_its_tensors_do(data):
    model, samples = surrogate(), [{"x": x, "y": y} for x, y in zip(*data, strict=True)]
    expected = train(copy.deepcopy(model), *data)
    torch.testing.assert_close(
        train(model, samples, None).state_dict(), expected.state_dict(), rtol=0, atol=0
    )


@pytest.mark.usefixtures("_streamed")
def test_a_large_one_does_too_and_is_read_batch_by_batch(data, tmp_path):
    class Counted(TensorDataset):
        def __getitems__(self, indices):
            sizes.append(len(indices))
            return [self[index] for index in indices]

    sizes, model = [], surrogate()
    expected = train(copy.deepcopy(model), *data)
    train(model, Counted(*data), None).save(tmp_path / "model")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-6)
    assert max(sizes) == 5
    assert torch.equal(
        pf.Surrogate.load(tmp_path / "model", model.model).trained_on, sample_hashes(data[1]).unique()
    )


@pytest.mark.usefixtures("_streamed")
def test_it_resumes_to_the_same_bits_and_only_on_the_same_data(data, tmp_path):
    model, options = surrogate(), {"checkpoint": tmp_path / "state"}
    expected = train(copy.deepcopy(model), TensorDataset(*data), None)
    with pytest.raises(KeyboardInterrupt):
        train(model, TensorDataset(*data), None, on_epoch=stop_after(2), **options)
    with pytest.raises(ValueError, match="data x was"):
        train(surrogate(), TensorDataset(one_value_changed(data[0]), data[1]), None, **options)
    resumed = train(surrogate(), TensorDataset(*data), None, **options)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.usefixtures("_streamed")
@pytest.mark.parametrize(
    ("side", "value", "message"),
    [
        (0, torch.nan, "has a NaN .* in its x$"),
        (0, -1.0, "has a NaN .* in its x after Log"),
        (1, 0.0, "of y has norm 0"),
    ],
)
def test_a_bad_sample_is_named_before_the_first_step(data, side, value, message):
    data[side][17] = value
    with pytest.raises(ValueError, match=f"sample 17 {message}"):
        train(surrogate(), TensorDataset(*data), None, on_epoch=pytest.fail)


@pytest.mark.usefixtures("_streamed")
def test_a_transform_of_the_users_is_fitted_to_the_first_samples(data):
    class Scale(Transform):
        def fit(self, samples):
            self.size = samples.max()

        def encode(self, samples):
            return samples / self.size

    model = train(
        pf.Surrogate(nn.Conv2d(2, 1, 1), [Scale(), pf.Normalize()]),
        TensorDataset(*data),
        None,
        validation=TensorDataset(2 * data[0], data[1]),
    )
    assert model.inputs[0].size == data[0][:5].max()
    torch.testing.assert_close(model.inputs[1].mean, data[0].mean((0, 2, 3)) / data[0][:5].max())


@pytest.mark.parametrize("given", [torch.ones(3, 2, 6, 5), iter([]), [], [torch.ones(2, 6, 5)]])
def test_anything_else_is_named(given):
    with pytest.raises(TypeError, match=r"\(x, y\)"):
        train(surrogate(), given, None)
