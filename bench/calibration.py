"""The predictor and the calibrator without a model's cost, against plain torch and MAPIE."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

import picp_fast as pf
from bench.case import Case, Contest, Run
from bench.quantile import ORDERS

ALPHA, GAMMA = 0.1, 0.95
GUARANTEES = {name: name for name in ("marginal", "pointwise", "simultaneous")} | {
    "fraction": pf.Fraction(GAMMA)
}
SHAPES = {"200 x 64²": (200, 64, 64), "1000 x 85²": (1000, 85, 85), "100 x 64³": (100, 64, 64, 64)}


def samples(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """σ, which serves as x, the prediction and the truth."""
    sigma, prediction = torch.rand(2, shape[0], 1, *shape[1:], device=device) + 0.5
    return sigma, prediction, prediction + sigma * torch.randn_like(sigma)


def predictor_for(method: str, guarantee: str = "marginal") -> pf.ConformalPredictor:
    scale = pf.Normalized(lambda x, prediction: x) if method == "normalized" else method
    return pf.ConformalPredictor(None, alpha=ALPHA, method=scale, guarantee=GUARANTEES[guarantee])


def by_torch(values: Tensor, rank: int) -> Tensor:
    return values.topk(values.shape[-1] - rank + 1, sorted=False).values.amin(-1)


def by_numpy(values: Tensor, rank: int) -> Tensor:
    return torch.as_tensor(np.partition(values.numpy(), rank - 1)[..., rank - 1])


def plain_quantile(scores: Tensor, guarantee: str, select: Callable[[Tensor, int], Tensor]) -> Tensor:
    scores = scores.flatten(1)
    rank, points = (1 - Fraction(str(ALPHA))) * (len(scores) + 1), scores.shape[1]
    match guarantee:
        case "marginal":
            return select(scores.flatten(), math.ceil(rank * points))
        case "pointwise":
            return select(scores.T, math.ceil(rank))
        case "simultaneous":
            return select(scores.amax(1), math.ceil(rank))
    return select(select(scores, math.ceil(Fraction(str(GAMMA)) * points)), math.ceil(rank))


def peers_for(scores: Run, guarantee: str, device: torch.device) -> dict[str, Run]:
    selections = {"torch.topk": by_torch} | ({"np.partition": by_numpy} if device.type == "cpu" else {})
    return {name: lambda s=s: plain_quantile(scores(), guarantee, s) for name, s in selections.items()}


def calibrate(method: str, guarantee: str, shape: tuple[int, ...], device: torch.device) -> Contest:
    (x, prediction, y), predictor = samples(shape, device), predictor_for(method, guarantee)

    def scores() -> Tensor:
        return (y - prediction).abs_() if method == "standard" else (y - prediction).abs_().div_(x)

    return Contest(
        lambda: predictor.calibrate(x, y, prediction=prediction).calibration.q,
        peers_for(scores, guarantee, device),
        tolerance=0,
        bytes=(2 + (method != "standard")) * y.nbytes,
    )


def stream(guarantee: str, order: str, limit: int, device: torch.device) -> Contest:
    """The peers join all the batches in memory."""
    batches = ORDERS[order](torch.randn(200, 64**3, device=device).abs_()).split(8)

    def ours() -> Tensor:
        with pf.Calibrator(ALPHA, guarantee, limit) as calibrator:
            for batch in batches:
                calibrator.update(batch)
            return calibrator.quantile()

    peers = peers_for(lambda: torch.cat(batches), guarantee, device)
    return Contest(ours, peers, tolerance=0, bytes=3 * sum(batch.nbytes for batch in batches))


def use(work: str, shape: tuple[int, ...], device: torch.device) -> Contest:
    x, prediction, y = samples((20, *shape[1:]), device)
    predictor = predictor_for("normalized").calibrate(x, y, prediction=prediction)
    (x, prediction, y), q = samples(shape, device), predictor.calibration.q.item()

    def band() -> tuple[Tensor, Tensor]:
        radius = q * x
        return prediction - radius, prediction + radius

    def metrics() -> Tensor:
        lower, upper = band()
        width, miss = upper - lower, torch.maximum(lower - y, y - upper)
        error = (prediction - y).flatten(1).norm(dim=1) / y.flatten(1).norm(dim=1)
        coverage, score = (miss <= 0).float().mean(), width.mean() + 2 / ALPHA * miss.relu().mean()
        return torch.stack([coverage, width.mean(), width.std() / width.mean(), score, error.mean()])

    def ours() -> Tensor:
        m = predictor.evaluate(x, y, prediction=prediction)
        return torch.tensor([m.coverage, m.mean_width, m.width_cv, m.interval_score, m.relative_l2])

    if work == "evaluate":
        return Contest(ours, {"torch": metrics}, tolerance=1e-3, bytes=3 * y.nbytes)
    predict = partial(predictor.predict, x, prediction=prediction)
    return Contest(lambda: predict().upper, {"torch": lambda: band()[1]}, bytes=4 * y.nbytes)


def against_mapie(count: int) -> Contest:
    """Samples of one point, which is all that MAPIE knows: calibrate, then give as many bands."""
    from mapie.regression import SplitConformalRegressor
    from sklearn.linear_model import LinearRegression

    x, line = torch.rand(count, 1, dtype=torch.float64), LinearRegression().fit([[0], [1]], [2, 5])
    y = 3 * x + 2 + torch.randn_like(x)
    predictor = pf.ConformalPredictor(lambda x: 3 * x + 2, method="standard")

    def theirs() -> Tensor:
        regressor = SplitConformalRegressor(line, confidence_level=1 - ALPHA, prefit=True)
        regressor.conformalize(x.numpy(), y[:, 0].numpy())
        return torch.from_numpy(regressor.predict_interval(x.numpy())[1][:, 1])

    return Contest(lambda: predictor.calibrate(x, y, batch_size=count).predict(x).upper, {"MAPIE": theirs})


def cases(device: torch.device) -> Iterator[Case]:
    for name, shape in SHAPES.items():
        for method, guarantee in [*(("standard", g) for g in GUARANTEES), ("normalized", "marginal")]:
            prepare = partial(calibrate, method, guarantee, shape, device)
            yield Case("calibrate", f"{name}, {method}, {guarantee}", None, prepare)
    for guarantee in "marginal", "pointwise":
        for place, limit in ("in memory", 2**29), ("spilled", 2**27):
            for order in ORDERS:
                prepare = partial(stream, guarantee, order, limit, device)
                yield Case(f"Calibrator, {guarantee}, {place}", f"200 x 64³, {order}", None, prepare)
    for work in "predict", "evaluate":
        for name, shape in ({"1 x 64²": (1, 64, 64), "1 x 128³": (1, 128, 128, 128)} | SHAPES).items():
            yield Case(f"{work}, normalized", name, None, partial(use, work, shape, device))
    for count in (200, 100_000) if device.type == "cpu" and find_spec("mapie") else ():
        yield Case("calibrate and predict numbers", f"{count}", None, partial(against_mapie, count))
