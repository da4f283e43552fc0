"""What only a real GPU shows. The op and model tests run there too, through the `device` fixture."""

from functools import partial

import pytest
import torch

import picp_fast as pf
from picp_fast.check import check_kernels
from picp_fast.ops import constants, plans
from tests.nn.support import gradients, lively, small_fno
from tests.ops.support import operands
from tests.support import assert_matches_reference, on_reference, relative_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("batch", "width", "grid", "modes"),
    [
        (320, 32, (64, 64), (24, 12)),
        (8, 32, (85, 85), (24, 12)),
        (2, 64, (256, 256), (32, 16)),
        (20, 64, (1024,), (16,)),
        (1, 3, (60_000,), (20,)),
        (9, 32, (32, 32, 32), (24, 24, 12)),
        (2, 20, (64, 64, 40), (16, 16, 8)),
        (2, 8, (128, 128), (126, 63)),
    ],
)
@pytest.mark.parametrize("block", [False, True])
def test_large_shapes_match_reference(batch, width, grid, modes, block):
    inputs = [t.cuda() for t in operands(batch, width, width, grid, modes, block)]
    assert_matches_reference(partial(pf.ops.spectral_conv, gelu=block), inputs, "cuda")


def test_the_users_check_passes():
    assert [result for result in check_kernels(["cuda"]) if not result.passed] == []


@pytest.mark.parametrize("modes", [(3, 2), (70, 2)], ids=["tables", "fft"])
def test_portable_path_matches_the_cpus(modes):
    model, x = small_fno(modes=modes), torch.randn(2, 2, 150, 8)
    expected = gradients(model, x)
    assert max(map(relative_error, on_reference(gradients, model.cuda(), x.cuda()), expected)) < 1e-5


def test_reference_agrees_with_the_cpus():
    """cuFFT has its own view of modes that should be real and are not."""
    x, weight = (t.double() for t in operands(2, 2, 2, (64, 128), (64, 65), block=False))
    assert (
        relative_error(pf.ops.spectral_conv(x.cuda(), weight.cuda()), pf.ops.spectral_conv(x, weight)) < 1e-13
    )


def test_tf32_only_where_torch_allows_it():
    x, weight = (t.cuda() for t in operands(2, 8, 8, (32, 32), (8, 4), block=False))
    expected = pf.ops.spectral_conv(x.double(), weight.double())
    assert relative_error(pf.ops.spectral_conv(x, weight), expected) < 1e-6
    torch.set_float32_matmul_precision("high")
    try:
        assert 1e-5 < relative_error(pf.ops.spectral_conv(x, weight), expected) < 2e-3
    finally:
        torch.set_float32_matmul_precision("highest")


def test_an_unaligned_input_gets_its_own_kernel():
    x, weight = (t.cuda() for t in operands(2, 8, 8, (32, 32), (8, 4), block=False))
    expected, shifted = pf.ops.spectral_conv(x, weight), x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    assert relative_error(pf.ops.spectral_conv(shifted, weight), expected) < 1e-6


@pytest.mark.parametrize("calls", [1, 3], ids=["recorded", "replayed"])
@torch.no_grad()
def test_kernels_follow_the_current_stream(calls):
    model, x = small_fno().cuda(), torch.randn(2, 2, 8, 8, device="cuda")
    expected, late = [model(x) for _ in range(calls)][-1], torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        y = model(late.copy_(x))
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.parametrize("modes", [(3, 2), (70, 2)], ids=["tables", "fft"])
def test_cuda_graph_outlives_the_cache_of_tables(modes):
    from picp_fast.ops.spectral.triton import tables  # here, since not every platform has Triton

    model, x = small_fno(modes=modes).cuda(), torch.randn(2, 2, 150, 8, device="cuda")
    gradients(model, x), gradients(model, x)  # so that the graph captures the replays of plans
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = gradients(model, x)
    tables._cached.cache_clear(), constants._stored.cache_clear(), plans.forget()
    litter = [torch.full((128, 2, 128), torch.nan, device="cuda") for _ in range(64)]
    x.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, gradients(model, x)))
    assert all(tensor.isnan().all() for tensor in litter)


def test_compiled_with_cuda_graphs():
    model = small_fno().cuda()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for x in torch.randn(4, 2, 2, 14, 10, device="cuda"):  # a grid whose tables do not exist yet
            assert relative_error(compiled(x), model(x)) < 1e-6


def test_gradient_scaler_step():
    model, x = small_fno(modes=(4, 4, 3)).cuda(), torch.randn(2, 2, 20, 20, 10, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(init_scale=1024)
    before = model(x).square().mean()
    with torch.autocast("cuda"):
        scaler.scale(model(x).square().mean()).backward()
    scaler.step(optimizer)
    assert model(x).square().mean() < before


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("batch", [1, 5], ids=["within a sample", "across samples"])
def test_offsets_past_2_to_the_31(batch):
    """A field that is constant along its first axis has the result and gradient of one slice."""
    if torch.cuda.mem_get_info()[1] < 70 << 30:
        pytest.skip("needs 70 GiB")
    grid = (2080 // batch, 256, 256)
    block = lively(pf.nn.fno.FourierBlock(16, (1, 4, 4), gelu=False, dropout=0)).cuda()
    first, second = torch.nn.Linear(16, 16).cuda(), torch.nn.Linear(16, 1).cuda()

    def last_slices(x):
        y = pf.ops.mlp(block(x.requires_grad_()), *first.parameters(), *second.parameters())
        dx, dskip = torch.autograd.grad(y.sum(), [x, block.skip.weight])
        return y[:, :, -1], dx[:, :, -1].clone(), dskip / x.shape[2]

    x = torch.randn(batch, 16, 1, *grid[1:], device="cuda")
    expected, actual = last_slices(x.clone()), last_slices(x.repeat(1, 1, grid[0], 1, 1))
    torch.cuda.empty_cache()
    assert max(map(relative_error, actual, expected)) < 1e-5
