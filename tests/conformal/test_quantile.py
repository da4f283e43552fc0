import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import picp_fast as pf

GUARANTEES = ["marginal", "pointwise", "simultaneous", pf.Fraction(0.8)]


def shuffled(n):
    """The scores 1..n, so that a quantile is its own rank."""
    return torch.randperm(n) + 1.0


@pytest.mark.parametrize(
    ("n", "alpha", "rank"),
    [
        (19, 0.1, 18),
        (10, 0.1, 10),
        (9, 1 - 0.9, 9),
        (99, 0.45, 55),  # 56 in floats
        (99, np.float32(0.45), 55),
        (99, torch.tensor(0.01).item(), 99),
        (99, 1 - torch.tensor(0.99).item(), 99),
        (99, 1 - torch.tensor(0.99), 99),
        (2, 1 / 3, 2),
        (999_999, 1 - 0.999999, 999_999),
        (99, 0.0999999999, 91),  # close to 0.1, but not meant as 0.1
    ],
)
@pytest.mark.parametrize("guarantee", GUARANTEES, ids=str)
def test_ranks_with_one_point_in_a_sample(n, alpha, rank, guarantee):
    assert pf.conformal_quantile(shuffled(n), alpha, guarantee) == rank


def test_the_marginal_rank_counts_samples():
    scores = shuffled(200 * 4096).view(200, 64, 64)
    assert pf.conformal_quantile(scores, 0.1) == 740_967  # ⌈0.9 · 201 · 4096⌉


def test_each_guarantee_against_its_definition(device):
    scores = torch.randn(29, 5, 4)
    samples, r = scores.flatten(1).numpy(), 27
    expected = [
        np.sort(samples, None)[r * 20 - 1],
        np.sort(samples, 0)[r - 1].reshape(5, 4),
        np.sort(samples.max(1))[r - 1],
        np.sort(np.sort(samples, 1)[:, 16 - 1])[r - 1],
    ]
    for guarantee, q in zip(GUARANTEES, expected, strict=True):
        assert np.array_equal(pf.conformal_quantile(scores.to(device), 0.1, guarantee).cpu(), q)


def test_gamma_is_exact_too():
    assert pf.conformal_quantile(shuffled(100)[None], 0.5, pf.Fraction(0.55)) == 55  # 56 in floats


@pytest.mark.parametrize("guarantee", GUARANTEES, ids=str)
def test_too_few_samples_give_infinity_however_many_points(guarantee):
    with pytest.warns(UserWarning, match="alpha=0.05 needs at least 19 calibration samples, got 18"):
        q = pf.conformal_quantile(torch.rand(18, 500), 0.05, guarantee)
    assert (q == math.inf).all()


def test_several_levels_and_integer_scores():
    with pytest.warns(UserWarning, match="at least 19"):
        q = pf.conformal_quantile(torch.arange(1, 19), [0.5, 0.05, 0.1])
    assert q.tolist() == [10, math.inf, 18]


def test_python_floats_keep_their_precision():
    assert pf.conformal_quantile([0.3, 0.1, 0.2], 0.5).item() == 0.2


def test_a_long_descending_row():
    n = 2**24 + 1  # more than float32 can count
    rank = math.ceil(Fraction(9, 10) * (n + 1))
    assert pf.conformal_quantile(torch.arange(n - 1, -1, -1).float(), 0.1) == rank - 1


@pytest.mark.filterwarnings("ignore:the quantile is infinite")
@pytest.mark.parametrize("alpha", [0.5, 0.001])
@pytest.mark.parametrize("guarantee", GUARANTEES, ids=str)
def test_a_nan_score_names_its_sample(guarantee, alpha, device):
    scores = torch.rand(20, 30, device=device)
    scores[13, 7] = math.nan
    with pytest.raises(ValueError, match="sample 13 has a NaN score"):
        pf.conformal_quantile(scores, alpha, guarantee)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(((torch.ones(9), alpha), "strictly between 0 and 1") for alpha in (0, 1, 90, [], [0.1, -0.1])),
        *(((torch.ones(9), alpha), "alpha must be a number") for alpha in (math.nan, None)),
        *(((torch.ones(shape), 0.1), "not empty") for shape in ((), (0, 3), (3, 0))),
        ((torch.ones(9), 0.1, "fraction"), r"expected .* pf\.Fraction\(gamma\)"),
        ((torch.ones(9), 0.1, pf.Fraction), "unknown guarantee"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        pf.conformal_quantile(*arguments)


@pytest.mark.parametrize("gamma", [0, 95])
def test_bad_gamma(gamma):
    with pytest.raises(ValueError, match="gamma must be above 0 and at most 1"):
        pf.Fraction(gamma)


@pytest.mark.gpu
def test_a_cuda_graph_can_hold_the_quantile():
    scores = torch.rand(200, 4096, device="cuda")
    pf.conformal_quantile(scores, 0.1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        q = pf.conformal_quantile(scores, 0.1)
    scores.copy_(shuffled(200 * 4096).view_as(scores))
    graph.replay()
    assert q == 740_967


@pytest.mark.parametrize("n", [30, 57, 200])
@pytest.mark.parametrize("method", ["standard", "normalized"])
def test_with_one_point_in_a_sample_the_band_is_mapies(n, method):
    from mapie.conformity_scores import AbsoluteConformityScore, GammaConformityScore
    from mapie.regression import SplitConformalRegressor
    from sklearn.linear_model import LinearRegression

    x = torch.rand(n + 5, 1, dtype=torch.float64)
    y = (3 * x + 2) * (1 + 0.2 * torch.randn_like(x))
    line = LinearRegression().fit([[0], [1]], [2, 5])
    score = AbsoluteConformityScore() if method == "standard" else GammaConformityScore(sym=True)
    theirs = SplitConformalRegressor(line, confidence_level=0.9, conformity_score=score, prefit=True)
    bounds = theirs.conformalize(x[:n].numpy(), y[:n, 0].numpy()).predict_interval(x[n:].numpy())[1][..., 0]

    method = pf.Normalized(lambda x, prediction: prediction) if method == "normalized" else method
    band = pf.ConformalPredictor(lambda x: 3 * x + 2, method=method).calibrate(x[:n], y[:n]).predict(x[n:])
    np.testing.assert_allclose(torch.cat([band.lower, band.upper], 1), bounds, rtol=1e-12)
