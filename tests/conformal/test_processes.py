"""One, two and three real processes, against a plain call in this one."""

import math
import os
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset, default_collate

import picp_fast as pf
from picp_fast._utils import group
from picp_fast.conformal import levels
from picp_fast.conformal.engine import checkpoint
from tests.conformal.processes import in_group
from tests.conformal.support import GUARANTEES

SAMPLES = 101
SHARDS = {1: [], 2: [93], 3: [0, 40]}  # uneven, and empty


class Boundary:
    def __call__(self, x, u):
        return x

    def prescribed(self, x, u):
        return torch.arange(40) < 5


class Method:
    tunes = True

    def fit(self, tuning):
        size = tuning.error.abs().cumsum(0)[-1] + 1
        return lambda evidence: size


class Guarantee:
    def quantile(self, scores, alphas, tuning, mask):
        return (scores[0].amax(1) + scores[-1].amax(1) + tuning[0].amax(1))[None]


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return [values + torch.rand(()) + os.getpid() for values in super().__getitem__(index)]


def data():
    x, noise, uniform = torch.randn(3, SAMPLES, 2, 40, generator=torch.Generator().manual_seed(0))
    return x, x + (0.2 + x.abs()) * noise * torch.linspace(0.1, 3, 40), uniform < 1.5


def predictors(model=torch.zeros_like):
    solve = pf.Auto(solve=lambda x, residual: residual / 2)
    yield from (
        pf.ConformalPredictor(model, Boundary(), [0.1, 0.3], solve, g, correct=True) for g in GUARANTEES
    )
    yield pf.ConformalPredictor(model, method=Method(), guarantee=Guarantee())
    yield pf.WeightedPredictor(model, Boundary(), method="picp", ratio=lambda x: x[:, 0, 0].abs())
    yield pf.AdaptivePredictor(model, method="standard")


def forms(rank, size):
    """Ways to give the same samples to a group."""
    x, y, _ = data()
    dataset, own = TensorDataset(x, y), torch.arange(SAMPLES).tensor_split(SHARDS[size])[rank]
    sampler = DistributedSampler(dataset, size, rank)
    strided = torch.tensor([*sampler]).split(9)
    return {
        "data set": lambda: dataset,
        "same tensors": lambda: (x, y),
        "own tensors": lambda: (x[own], y[own]),
        "own data set": lambda: Subset(dataset, own.tolist()),
        "own stream": lambda: ((x[part], y[part]) for part in own.split(7)),
        "sampler": lambda: DataLoader(dataset, 7, sampler=sampler),
        "sampler, own collation": lambda: DataLoader(
            dataset, 7, sampler=sampler, collate_fn=lambda b: default_collate(b)
        ),
        "index": lambda: ({"x": x[part], "y": y[part], "index": part} for part in strided),
    }


def outcome(predictor, samples, **options):
    calibration = predictor.calibrate(samples(), **options).calibration
    metrics = predictor.evaluate(samples(), distributed=options.get("distributed", False))
    numbers = (
        calibration.q,
        predictor.predict(data()[0][:2]).upper,
        metrics.field_coverage,
        metrics.field_width,
    )
    return [calibration.fields, calibration.tuning_fields, *(values.tolist() for values in numbers)]


def outcomes(rank, size, **options):
    (x, y, mask), result = data(), {}
    own = torch.arange(SAMPLES).tensor_split(SHARDS[size])[rank]
    for guarantee in GUARANTEES:
        for name, columns in {
            "plain": {},
            "masked": {"mask": mask},
            "weighted": {"weights": x[:, 0, 0] ** 2},
        }.items():
            calibrator = pf.Calibrator([0.1, 0.3], guarantee, **options)
            calibrator.update(y[own], **{key: values[own] for key, values in columns.items()})
            result[str(guarantee), name] = calibrator.quantile(
                weight=1 if name == "weighted" else None
            ).tolist()
        padded = [*DistributedSampler(x, size, rank)]
        result[str(guarantee), "padded"] = (
            pf.Calibrator(0.1, guarantee, **options).update(y[padded], indices=padded).quantile().tolist()
        )
    for number, predictor in enumerate(predictors()):
        masked = {"x": x[own], "y": y[own], "mask": mask[own]}
        result[number] = outcome(predictor, lambda masked=masked: masked, **options)
    for name, samples in forms(rank, size).items():
        for method in "picp", "standard":
            result[name, method] = outcome(
                pf.ConformalPredictor(torch.zeros_like, Boundary(), method=method), samples, **options
            )
    return result


def in_a_group(rank, size):
    seen, levels._FINE = [], levels._FINE[:2]  # each level takes as long again
    predictor = pf.ConformalPredictor(lambda x: seen.append(len(x)) or 0 * x, method="standard")
    predictor.calibrate(forms(rank, size)["sampler"](), distributed=True)
    count = sum(seen)
    noisy = predictor.calibrate(Noisy(*data()[:2]), distributed=True).calibration
    assert noisy.fields == SAMPLES
    return outcomes(rank, size, distributed=True, memory_limit=[0, 2**29, 5000][rank]), count


@pytest.fixture(scope="module")
def alone():
    expected = outcomes(0, 1)
    for name, method in [key for key in expected if isinstance(key, tuple) and key[0] in forms(0, 1)]:
        expected[name, method] = expected["data set", method]
    return expected


@pytest.mark.parametrize("size", [1, 2, 3])
def test_any_sharding_gives_the_bits_of_one_process(size, alone, tmp_path):
    results, seen = zip(*in_group(size, tmp_path / "group", in_a_group), strict=True)
    for result in results:
        assert [name for name in alone if result[name] != alone[name]] == []
    assert sum(seen) == SAMPLES
    assert min(seen) >= 28  # four batches of the loader are dealt at a time


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def failures(rank, size):
    (x, y, _), seen, group._POLL_SECONDS = data(), [], 0
    standard = pf.ConformalPredictor(torch.zeros_like, method="standard")
    bad = y.clone()
    bad[40, 0, 0] = math.nan  # the second hand, which is rank 1's

    def endless():
        while rank != 1 or len(seen) < 3:
            seen.append(1)
            yield x[rank : rank + 1], y[:1]
        raise FileNotFoundError(2, "No such file", "part-3.h5")

    def in_block():
        with pf.Calibrator(0.1, distributed=True) as calibrator:
            calibrator.update(y * (1 / (rank - 1)))
            calibrator.quantile()

    ddp = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2))
    return [
        error_of(standard.calibrate, x, bad, distributed=True),
        error_of(standard.calibrate, endless(), distributed=True),
        error_of(pf.Calibrator(0.1, distributed=True).update(bad if rank == 1 else y).quantile),
        error_of(in_block),
        error_of(pf.Calibrator(0.1 + rank / 10, distributed=True).update(y).quantile),
        error_of(
            pf.ConformalPredictor(nn.Linear(40, 40).apply(lambda m: m.bias.data.fill_(rank))).calibrate,
            x,
            y,
            distributed=True,
        ),
        error_of(standard.calibrate, iter([(x, y)]), distributed=True),
        error_of(
            pf.ConformalPredictor(torch.zeros_like, method="standard", guarantee="pointwise").calibrate,
            x[..., rank:],
            y[..., rank:],
            distributed=True,
        ),
        error_of(standard.calibrate, [], distributed=True),
        error_of(pf.ConformalPredictor(ddp, method="standard").calibrate, x[:20], y[:20], distributed=True),
        error_of(standard.calibrate(x, y, distributed=True).evaluate, x, bad, distributed=True),
    ]


def test_an_error_on_one_rank_ends_all_with_its_message_and_the_group_lives_on(tmp_path):
    for rank, errors in enumerate(in_group(3, tmp_path / "group", failures)):
        where = "" if rank == 1 else "rank 1: "
        assert errors == [
            f"FieldError: {where}sample 40 has a NaN or an infinity in its y",
            f"FileNotFoundError: [Errno 2] {where}No such file: 'part-3.h5'",
            f"FieldError: {where}sample 40 has a NaN score",
            f"ZeroDivisionError: {where}division by zero",
            "ValueError: all processes need the same alpha, but ranks 0 and 1 differ",
            "ValueError: all processes need the same model, but ranks 0 and 1 differ",
            "ValueError: several processes were given the same batches, which would count twice: give each "
            'its own part, number the samples by "index", or pass a data set',
            "ValueError: the processes have samples of shape (2, 38) and (2, 39): this calibration holds "
            "for one grid only",
            "ValueError: the data hold no samples: expected at least one (an iterator can be read only once)",
            None,
            f"FieldError: {where}sample 40 has a NaN or an infinity in its y",
        ]


def resumable(rank, size, folder, fatal_call):
    checkpoint._PATIENCE, calls = 0, []

    def model(x):
        calls.append(len(x))
        if rank == 0 and len(calls) == fatal_call:
            os.kill(os.getpid(), signal.SIGKILL)
        return 0 * x

    predictor, results = next(predictors(model)), []
    if error_of(
        lambda: results.append(
            predictor.calibrate(*data()[:2], batch_size=4, checkpoint=folder, distributed=True)
        )
    ):
        os._exit(0)  # its peer has died
    return predictor.calibration.q.tolist(), predictor.summary(), sum(calls)


@pytest.mark.parametrize(
    ("size", "fatal_call"), [(1, 5), (1, 15), (2, 12)], ids=["tuning", "scores", "group"]
)
def test_a_killed_run_resumes_with_the_same_result(size, fatal_call, tmp_path):
    folder, expected = tmp_path / "checkpoint", next(predictors()).calibrate(*data()[:2])
    assert in_group(size, tmp_path / "killed", resumable, folder, fatal_call) == [None] * size
    quantiles, summaries, seen = zip(
        *in_group(size, tmp_path / "resumed", resumable, folder, None), strict=True
    )
    assert quantiles == (expected.calibration.q.tolist(),) * size
    assert summaries == (expected.summary(),) * size
    assert sum(seen) <= SAMPLES - 4 * (fatal_call - 4)  # each stage checks a batch, and one may be short
    assert not folder.exists()
