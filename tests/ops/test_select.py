import math

import numpy as np
import pytest
import torch

import picp_fast as pf
from picp_fast.ops import dispatch, select
from picp_fast.ops.select import reference
from tests.ops.support import DTYPES, VALUES


def assert_selects(x, ranks, dim, device):
    on_device = x.to(device, copy=True)
    actual = pf.ops.kth_value(on_device, ranks, dim)
    with pf.backend("reference"):
        expected = pf.ops.kth_value(x, ranks, dim)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(on_device.cpu(), x, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dim", [None, 0, 1, -1])
def test_the_reference_agrees_with_numpy(dim):
    x = torch.randn(5, 6, 7)
    with pf.backend("reference"):
        actual = pf.ops.kth_value(x, [4, 1], dim)
    expected = [np.partition(x.numpy(), k - 1, dim).take(k - 1, dim) for k in (4, 1)]
    assert np.array_equal(actual.numpy(), expected)


@pytest.mark.sampled
@DTYPES
@pytest.mark.parametrize("kind", VALUES)
def test_every_kind_of_values_in_every_kernel(kind, dtype, device):
    x = VALUES[kind](20_011, dtype)  # long enough to be sampled
    assert_selects(x, [1, 18_010, len(x)], None, device)
    assert_selects(x[:1001], [500], None, device)
    assert_selects(x[: 50 * 19].view(50, 19), [1, 46], 0, device)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_axes_and_strides(seed, device):
    random = np.random.default_rng(seed)
    shape = [int(random.choice(sizes)) for sizes in ([1, 2, 3], [1, 7, 16, 33], [1, 2, 5, 17])]
    x = torch.randn(shape, dtype=[torch.float32, torch.float64][seed % 2])
    x = x.permute(random.permutation(x.ndim).tolist())
    for dim in [None, *range(x.ndim)]:
        length = x.numel() if dim is None else x.shape[dim]
        assert_selects(x, random.integers(1, length + 1, size=2).tolist(), dim, device)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((400_003,), 0),  # two levels of sampling, and threads that share a row
        ((9, 16_500), 1),  # threads that take whole rows
        ((2, 2049, 3), 1),  # columns too long to stay columns
        ((2048, 5), 0),  # and the longest that do
        ((3, 8, 600), 1),  # several panels, and threads that meet within a slab
        ((0, 5), 1),
        ((0, 20_000), 1),
        ((5, 0), 0),
    ],
)
def test_each_way_to_split_the_work(shape, dim, device):
    assert_selects(torch.randn(shape), [shape[dim] * 9 // 10], dim, device)


@DTYPES
@pytest.mark.parametrize("margin", [0.0, 1000.0], ids=["bracket misses", "too many kept"])
def test_a_misleading_sample_costs_no_exactness(margin, dtype, device, monkeypatch):
    monkeypatch.setattr(select, "_MARGIN", margin)
    assert_selects(torch.randn(140_001, dtype=dtype), [30_000, 126_000], None, device)


@DTYPES
@pytest.mark.parametrize("shape", [(40, 9), (4, 300), (4, 20_001)])
def test_a_nan_reaches_its_own_slice_only(shape, dtype, device):
    x = torch.randn(shape, dtype=dtype)
    x[0, -1], x[1, 0], x[2] = math.nan, -math.nan, math.nan
    out = pf.ops.kth_value(x.to(device), 2, dim=1)
    assert out.isnan().tolist() == [True] * 3 + [False] * (len(x) - 3)
    assert_selects(x, [2], 1, device)


def test_strided_and_lazily_negated_input(device):
    x = torch.tensor([0.0, -1, 1, -2, 2], device=device)
    assert pf.ops.kth_value(x[::2], 2) == 1
    assert pf.ops.kth_value(torch._neg_view(x[::2]), 1) == -2


@pytest.mark.parametrize("order", [1, -1], ids=["ascending", "descending"])
def test_more_values_than_a_float_can_count(order):
    x = torch.arange(-(2**23), 2**23 + 1, dtype=torch.float32) * order
    assert pf.ops.kth_value(x, [1, 2**24 - 1, 2**24, 2**24 + 1]).tolist() == [
        -(2**23),
        *(2**23 - 2, 2**23 - 1, 2**23),
    ]


def test_more_values_than_32_bits_can_index():
    """Zeros that are never written take no memory."""
    x = torch.from_numpy(np.zeros(2**31 + 2**21, np.float32))
    x[-500:], x[:3] = torch.arange(1, 501), -1
    assert pf.ops.kth_value(x, [3, len(x) - 493]).tolist() == [-1, 7]
    assert pf.ops.kth_value(x.view(-1, 2**21), 2**21 - 1, 1)[-2:].tolist() == [0, 499]
    assert pf.ops.kth_value(x.view(-1, 1024, 2048), 1024, 1)[-1, -2:].tolist() == [499, 500]


def test_denormals_stay_apart_when_torch_flushes_them():
    x = (torch.randperm(20_000, dtype=torch.int32) + 1).view(torch.float32)
    torch.set_flush_denormal(True)
    try:
        pooled, columns = pf.ops.kth_value(x, 777), pf.ops.kth_value(x.view(100, 200), 7, 0)
    finally:
        torch.set_flush_denormal(False)
    assert pooled.view(torch.int32) == 777
    assert torch.equal(columns.view(torch.int32), x.view(torch.int32).view(100, 200).sort(0).values[6])


def test_the_kernels_run_and_do_not_sort(device, monkeypatch):
    monkeypatch.delattr(reference, "select")
    assert pf.ops.kth_value(torch.tensor([3.0, 1, 2], device=device), 3) == 3


def test_shapes_of_the_result():
    x = torch.randn(3, 4, 5)
    assert pf.ops.kth_value(x, 2).shape == ()
    assert pf.ops.kth_value(x, [2]).shape == (1,)
    assert pf.ops.kth_value(x, np.int64(2), dim=-2).shape == (3, 5)
    assert pf.ops.kth_value(x, np.array([1, 2]), dim=0).shape == (2, 4, 5)
    assert pf.ops.kth_value(torch.tensor(7.0), 1) == 7


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bfloat16])
def test_all_ranks_at_once_and_other_dtypes(dtype):
    x = torch.randperm(100).to(dtype)
    assert torch.equal(pf.ops.kth_value(x, range(1, 101)), torch.arange(100).to(dtype))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(5), 6), ValueError, "k=6 is out of range: expected 1 <= k <= 5"),
        ((torch.ones(5), [1, 0]), ValueError, "k=0 is out of range"),
        ((torch.ones(0), 1), ValueError, "k=1 is out of range"),
        ((torch.ones(5), []), ValueError, "k is empty"),
        ((torch.ones(5), 2.0), TypeError, "k must be an integer"),
        ((torch.ones(5), 1, 1), IndexError, "dim=1 is out of range"),
        ((torch.ones(5, dtype=torch.complex64), 1), TypeError, "real numbers"),
        (([1.0, 2.0], 1), TypeError, "must be a tensor"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        pf.ops.kth_value(*arguments)


def test_derivatives():
    x = torch.randn(2, 6, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: pf.ops.kth_value(x, [2, 5], 1), x, check_forward_ad=True)
    tied = torch.tensor([1.0, 2, 2, 3], requires_grad=True)
    assert torch.autograd.grad(pf.ops.kth_value(tied, 2), tied)[0].tolist() == [0, 0.5, 0.5, 0]


def test_it_compiles_into_one_graph(device):
    def quantiles(x):
        return pf.ops.kth_value(x, x.numel() // 2) + pf.ops.kth_value(x, [1, 3], 0) + pf.ops.kth_value(x.T, 2)

    compiled = torch.compile(quantiles, fullgraph=True, backend="aot_eager")
    for shape in [(5, 8), (7, 9)]:
        x = torch.randn(shape, device=device)
        assert torch.equal(compiled(x), quantiles(x))
    x = torch.randn(2, 5, 3, device=device, requires_grad=True)
    torch.library.opcheck(torch.ops.picp_fast.select, (x, [2, 4], dispatch.choose(x)))


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dim"), [((3_000_000,), 0), ((200, 999), 0)])
def test_a_cuda_graph_replays_on_new_values(shape, dim):
    x = torch.randn(shape, device="cuda")
    pf.ops.kth_value(x, [7, 181], dim)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = pf.ops.kth_value(x, [7, 181], dim)
    for refill in (x.normal_, x.zero_, x.exponential_):
        refill()
        graph.replay()
        assert torch.equal(out, x.sort(dim).values[[6, 180]])


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_more_values_than_32_bits_can_count():
    x = torch.zeros(2**31 + 1000, device="cuda")
    x[-500:] = torch.arange(1, 501)
    assert pf.ops.kth_value(x, [2**31 + 500, 2**31 + 507]).tolist() == [0, 7]
