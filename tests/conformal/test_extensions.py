"""A user's guarantee or method takes the path that ours take."""

from dataclasses import dataclass

import pytest
import torch

import picp_fast as pf
from tests.conformal.processes import in_group
from tests.stand_in import DEVICE


@pf.conformal.storable
@dataclass(frozen=True)
class MeanOfScores:
    def pool(self, scores, mask):
        return scores.flatten(2).nanmean(2, keepdim=True)


@pf.conformal.storable
@dataclass(frozen=True)
class ProfileScale:
    sizes: torch.Tensor

    def __call__(self, evidence):
        return self.sizes


@pf.conformal.storable
@dataclass(frozen=True)
class RowMeans:
    tunes = True

    def fit(self, tuning):
        return ProfileScale(
            tuning.gather(lambda evidence: evidence.error.abs().amax(3, keepdim=True)).amax(0)
        )


def data():
    x, noise = torch.randn(2, 120, 2, 6, 8, generator=torch.Generator().manual_seed(0))
    return x, noise * torch.arange(1, 7).view(6, 1)


def own(rank=0, size=1, **options):
    predictor = pf.ConformalPredictor(torch.zeros_like, method=RowMeans(), guarantee=MeanOfScores())
    return predictor.calibrate(*data(), distributed=size > 1, **options)


def test_they_stream_spread_over_processes_and_are_saved(tmp_path):
    predictor, (x, y) = own(memory_limit=0, batch_size=7), data()
    assert torch.equal(predictor.calibration.q, own().calibration.q)
    assert predictor.calibration.scale.sizes.shape == (2, 6, 1)
    for theirs in in_group(2, tmp_path / "group", own):
        assert torch.equal(theirs.calibration.q, predictor.calibration.q)
    predictor.save(tmp_path / "c")
    loaded = pf.ConformalPredictor.load(tmp_path / "c", torch.zeros_like)
    assert torch.equal(loaded.predict(x).upper, predictor.predict(x).upper)
    assert pf.conformal_quantile(y, 0.1, MeanOfScores()) == y.mean((1, 2, 3)).sort().values[108]


@pytest.mark.parametrize("kind", [pf.WeightedPredictor, pf.AdaptivePredictor])
def test_a_guarantee_serves_the_predictors_for_a_shift_and_the_built_in_methods(kind):
    options = {"ratio": lambda x: torch.ones(len(x))} if kind is pf.WeightedPredictor else {}
    (x, y), plain = data(), pf.ConformalPredictor(torch.zeros_like, guarantee=MeanOfScores())
    band = kind(torch.zeros_like, guarantee=MeanOfScores(), **options).calibrate(x, y).predict(x)
    assert torch.equal(band.upper, plain.calibrate(x, y).predict(x).upper)


@pytest.mark.sampled
@pytest.mark.parametrize("guarantee", ["marginal", "pointwise", "simultaneous", pf.Fraction(0.7)], ids=str)
@pytest.mark.parametrize("kind", [pf.ConformalPredictor, pf.WeightedPredictor])
def test_a_device_without_float64_gives_the_band_of_the_cpu(kind, guarantee, tmp_path):
    (x, y), mask = data(), torch.rand(120, 2, 6, 8) < 0.9
    options = {"ratio": lambda x: 1 + x[:, 0, 0, 0].abs()} if kind is pf.WeightedPredictor else {}
    code = {"physics": lambda x, u: x, "method": pf.Auto(solve=lambda x, residual: residual)} | options
    found = []
    for device in "cpu", DEVICE:
        predictor = kind(torch.zeros_like, guarantee=guarantee, correct=True, **code)
        predictor.calibrate(x, y + 5 * x, mask=mask, device=device).save(tmp_path / "c")
        loaded = kind.load(tmp_path / "c", torch.zeros_like, **code)
        diagnostics = loaded.diagnose(x, y + 5 * x, mask=mask, device=device)
        width = loaded.evaluate(x, y, mask=mask, device=device).mean_width
        found.append((loaded.predict(x.to(device)).upper.cpu(), diagnostics.relative_width, width))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_an_adaptive_band_and_a_calibrator_run_on_a_device_without_float64():
    x, y = (values.to(DEVICE) for values in data())
    predictor = pf.AdaptivePredictor(torch.zeros_like, method="standard").calibrate(x, y)
    predictor.update(predictor.predict(x), 2 * y)
    assert (predictor.working_alpha < 0.1).all()
    q = pf.Calibrator(0.1, memory_limit=0).update(y, weights=torch.ones(120)).quantile(weight=1)
    assert q.cpu() == pf.conformal_quantile(y.cpu(), 0.1)


def test_a_method_can_gather_every_third_sample_whatever_the_batches():
    def first(evidence):
        return evidence.truth.flatten(1)[:, 0]

    class Thinned(RowMeans):
        def fit(self, tuning):
            found.append((tuning.gather(first, every=3), tuning.gather(first)[::3]))
            return super().fit(tuning)

    found = []
    for batch_size in 1, 7:
        pf.ConformalPredictor(torch.zeros_like, method=Thinned()).calibrate(*data(), batch_size=batch_size)
    assert [torch.equal(*pair) for pair in found] == [True, True]
