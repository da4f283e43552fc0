import errno
import math
import os
from fractions import Fraction

import numpy as np
import pytest
import torch

import picp_fast as pf
from picp_fast.conformal.engine import store
from picp_fast.conformal.engine.quantile import Pool, quantile
from tests.conformal.support import by_definition, each_guarantee
from tests.ops.support import VALUES

ALPHAS = [0.1, 0.45]
held_and_spilled = pytest.mark.parametrize("limit", [2**29, 2000, 0], ids=["held", "spills", "spilled"])


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(store, "_SMALLEST_BLOCK", 2000)
    monkeypatch.setattr(store, "_WORTH_SKIPPING", 50)


def streamed(calibrator, scores, **columns):
    """In a random order, and in batches of random sizes, empty ones among them."""
    for rows in torch.randperm(len(scores)).tensor_split(torch.randint(len(scores), (6,)).sort().values):
        calibrator.update(scores[rows], **{name: values[rows] for name, values in columns.items()})
    return calibrator


@each_guarantee
@held_and_spilled
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
def test_any_order_and_batching_give_the_answer_of_sorting(guarantee, limit, dtype):
    for make in VALUES.values():
        scores = make(29 * 37, dtype).view(29, 37)
        q = streamed(pf.Calibrator(ALPHAS, guarantee, limit), scores).quantile()
        assert q.dtype == dtype
        assert q.tolist() == [by_definition(scores.tolist(), alpha, guarantee) for alpha in ALPHAS]
        assert not q[q == 0].signbit().any()


@each_guarantee
@held_and_spilled
@pytest.mark.parametrize("weighted", [False, True], ids=["masks", "masks and weights"])
@pytest.mark.filterwarnings("ignore:the quantile is infinite")
def test_masks_and_weights_in_exact_arithmetic(guarantee, limit, weighted):
    for spread, share in (5, 0.3), (500, 0.6), (500, 0.95):
        scores = torch.randint(-spread, spread, (23, 31)).float()
        mask = (torch.rand(23, 31) < share).index_fill_(1, torch.tensor(0), True)
        scores[~mask] = math.nan
        weights = torch.rand(23).index_fill_(0, torch.tensor(3), 0) if weighted else None
        columns, new = ({"weights": weights}, {"weight": 0.75}) if weighted else ({}, {})
        q = streamed(pf.Calibrator(ALPHAS, guarantee, limit), scores, mask=mask, **columns).quantile(**new)
        weights = weights.tolist() if weighted else None
        assert q.tolist() == [by_definition(scores.tolist(), a, guarantee, weights, **new) for a in ALPHAS]


@each_guarantee
def test_spilled_scores_on_every_backend(guarantee, device):
    scores = torch.randn(12, 3, 4, device=device)
    q = streamed(pf.Calibrator(0.2, guarantee, 0), scores).quantile()
    assert q.device == scores.device
    assert (
        q.flatten().tolist() == np.ravel(by_definition(scores.flatten(1).tolist(), 0.2, guarantee)).tolist()
    )


@held_and_spilled
@pytest.mark.parametrize("guarantee", ["marginal", "simultaneous", pf.Fraction(0.7)], ids=str)
def test_grids_and_types_may_differ(guarantee, limit):
    parts = [
        torch.rand(9, 5),
        torch.rand(4, 3, 7).double(),
        torch.rand(8).half(),
        [torch.rand(4), torch.rand(9)],
    ]
    calibrator = pf.Calibrator(0.2, guarantee, limit)
    for part in parts:
        calibrator.update(part)
    samples = [sample.flatten().tolist() for part in parts for sample in part]
    assert calibrator.quantile().item() == by_definition(samples, 0.2, guarantee)


@each_guarantee
@held_and_spilled
def test_a_repeated_index_counts_once(guarantee, limit):
    scores, indices = torch.randn(30, 40), torch.cat([torch.arange(30), torch.randint(5, (25,))])
    q = streamed(pf.Calibrator(0.1, guarantee, limit), scores[indices], indices=indices).quantile()
    assert torch.equal(q, pf.conformal_quantile(scores, 0.1, guarantee))


@held_and_spilled
def test_it_copies_the_scores_and_goes_on_after_a_quantile_or_an_error(limit):
    scores = torch.rand(40, 20)
    buffer = torch.empty(10, 20)
    calibrator = pf.Calibrator(0.1, memory_limit=limit)
    for seen in range(10, 50, 10):
        calibrator.update(buffer.copy_(scores[seen - 10 : seen]))
        buffer[7, 3] = math.nan
        with pytest.raises(pf.conformal.FieldError, match=f"sample {seen + 7} has a NaN score") as caught:
            calibrator.update(buffer)
        assert caught.value.index == seen + 7
        assert calibrator.quantile() == pf.conformal_quantile(scores[:seen], 0.1)


@each_guarantee
@held_and_spilled
def test_too_few_samples_give_infinity(guarantee, limit):
    calibrator = pf.Calibrator([0.05, 0.5], guarantee, limit).update(torch.rand(18, 50))
    with pytest.warns(UserWarning, match="at least 19 calibration samples, got 18"):
        infinite, finite = calibrator.quantile()
    assert infinite.isinf().all()
    assert finite.isfinite().all()


def test_a_users_guarantee_gets_all_the_scores():
    class Mean:
        def quantile(self, scores, alphas, tuning, mask):
            return (scores.sum((0, 2)) / mask.sum((0, 2)))[None]

    scores = torch.randint(100, (20, 30)).double()
    assert (
        streamed(pf.Calibrator(0.1, Mean(), 0), scores, mask=scores < 80).quantile()
        == scores[scores < 80].mean()
    )


def test_counts_pass_32_bits():
    block, repeats = torch.zeros(1, 1, 2**22), 1100
    block[..., -1000:] = torch.arange(1, 1001)
    pool = Pool(lambda rows: [block] * repeats, None, (1,), repeats, 2**22, block, room=0)
    alpha = 1 - Fraction((2**22 - 500) * repeats + 1, (repeats + 1) * 2**22)
    assert quantile(pool, [alpha]).item() == 501


def open_files_in(folder):
    links = (os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd"))  # noqa: PTH208
    return [link for link in links if link.startswith(str(folder))]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")  # noqa: PTH112
def test_only_what_does_not_fit_spills_and_it_leaves_nothing(tmp_path):
    with pf.Calibrator(0.1, memory_limit=10_000, spill_folder=tmp_path / "new") as calibrator:
        calibrator.update(torch.rand(10, 100))
        assert not open_files_in(tmp_path)
        calibrator.update(torch.rand(10, 100))
        assert len(open_files_in(tmp_path / "new")) == 1
        assert not list((tmp_path / "new").iterdir())
    assert not open_files_in(tmp_path)


@pytest.mark.parametrize("room", [100, 5000, 9000], ids=["while moving", "at a batch", "within a batch"])
def test_a_full_disk_is_named_and_damages_nothing(room, tmp_path, monkeypatch):
    def write(descriptor, data, write=os.write):
        if (offset := os.lseek(descriptor, 0, os.SEEK_CUR)) >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[: room - offset])

    scores, calibrator = torch.rand(30, 100), pf.Calibrator(0.1, memory_limit=10_000, spill_folder=tmp_path)
    calibrator.update(scores[:10])
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write)
        with pytest.raises(OSError, match=f"No space left.*{tmp_path.name}"):
            calibrator.update(scores[10:])
    assert calibrator.quantile() == pf.conformal_quantile(scores[:10], 0.1)
    assert calibrator.update(scores[10:]).quantile() == pf.conformal_quantile(scores, 0.1)


S = torch.ones(20, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pf.Calibrator(0.1).quantile(), ValueError, "no samples"),
        (lambda: pf.Calibrator(0.1, memory_limit="1GB"), ValueError, "a number of bytes"),
        (lambda: pf.Calibrator(0.1, memory_limit=-1), ValueError, "a number of bytes"),
        (lambda: pf.Calibrator(0.1, distributed=True), RuntimeError, "init_process_group"),
        (lambda: pf.Calibrator(0.1).update(S.sum()), ValueError, r"must be \(samples"),
        (lambda: pf.Calibrator(0.1).update(S * 1j), TypeError, "real numbers"),
        (lambda: pf.Calibrator(0.1, "pointwise").update(S).update(S[:, 1:]), ValueError, "one grid"),
        (lambda: pf.Calibrator(0.1).update(S, weights=[1]), ValueError, "one number a sample"),
        (lambda: pf.Calibrator(0.1).update(S, weights=-S[:, 0]), ValueError, "sample 0 has a weight"),
        (lambda: pf.Calibrator(0.1).update(S, weights=S[:, 0]).quantile(), ValueError, "go together"),
        (lambda: pf.Calibrator(0.1).update(S, weights=0 * S[:, 0]).quantile(weight=1), ValueError, "zero"),
        (
            lambda: pf.Calibrator(0.1).update(S).update(S, indices=range(20)).quantile(),
            ValueError,
            "all or none",
        ),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call()
