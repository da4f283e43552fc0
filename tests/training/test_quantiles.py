import pytest
import torch
from torch import nn

import picp_fast as pf
from picp_fast.training import pinball

LEVELS = (0.05, 0.5, 0.95)


def test_the_pinball_loss_of_a_case_worked_by_hand():
    prediction, truth = torch.tensor([[[3.0], [1], [0]]]), torch.tensor([[[2.0]]])
    assert pinball(prediction, truth, LEVELS).item() == pytest.approx((0.95 + 0.5 + 1.9) / 3 / 2)


@pytest.mark.parametrize("channels_last", [False, True])
def test_training_finds_the_quantiles_in_physical_units_and_cqr_calibrates_them(channels_last):
    x = torch.rand(200, 1, 64)
    size = (0.1 + x) * torch.tensor([[1.0], [3.0]])
    y = 50 + size * torch.randn_like(size)
    if channels_last:
        transforms = [[pf.Normalize(), pf.ChannelsLast()] for _ in range(2)]
        model, options = pf.Surrogate(nn.Linear(1, 6), *transforms, quantiles=LEVELS), {}
    else:
        model, options = nn.Conv1d(1, 6, 1), {"quantiles": LEVELS}
    surrogate = pf.train(
        model, x[:100], y[:100], epochs=30, learning_rate=0.1, weight_decay=0, progress=False, **options
    )
    for part, z in zip(surrogate(x).chunk(3, 1), (-1.645, 0, 1.645), strict=True):
        assert ((part - 50) / size - z).abs().mean() < 0.1

    x, y = x[100:], y[100:]
    metrics = pf.ConformalPredictor(surrogate, method="cqr").calibrate(x, y).evaluate(x, y)
    assert metrics.coverage == pytest.approx(0.91, abs=0.01)
    assert "sigma" in pf.ConformalPredictor(surrogate).calibrate(x, y).calibration.scale.weights


def test_quantiles_are_saved_and_belong_to_the_checkpoint(tmp_path):
    x, options = torch.rand(4, 1, 8), {"epochs": 1, "progress": False, "checkpoint": tmp_path / "checkpoint"}
    surrogate = pf.train(pf.FNO(1, 3, (2,), width=2), x, x, quantiles=LEVELS, **options)
    surrogate.save(tmp_path / "model")
    loaded = pf.Surrogate.load(tmp_path / "model")
    assert loaded.quantiles == LEVELS
    assert torch.equal(loaded(x), surrogate(x))
    with pytest.raises(ValueError, match="quantiles was"):
        pf.train(pf.FNO(1, 3, (2,), width=2), x, x, quantiles=(0.1, 0.5, 0.9), **options)


@pytest.mark.parametrize(
    ("model", "quantiles", "message"),
    [
        (nn.Conv1d(1, 3, 1), (0.95, 0.5, 0.05), "three rising quantiles"),
        (nn.Conv1d(1, 1, 1), LEVELS, "three output channels"),
        (pf.Surrogate(nn.Conv1d(1, 3, 1)), LEVELS, "carries its own"),
    ],
)
def test_misuse(model, quantiles, message):
    with pytest.raises(ValueError, match=message):
        pf.train(model, torch.rand(4, 1, 8), torch.rand(4, 1, 8), quantiles=quantiles, progress=False)
