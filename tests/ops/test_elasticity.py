"""The elasticity kernels against the float64 reference."""

from functools import partial

import pytest
import torch

import picp_fast as pf
from picp_fast.ops import elasticity
from tests.ops.support import VIEWS, Calls
from tests.physics.support import random_walls
from tests.support import assert_matches_reference, in_float64, relative_error


def operands(batch, grid, nodal=True):
    u, load = torch.randn(2, batch, len(grid), *grid)
    return u, torch.randn(batch, 1, *(n - (not nodal) for n in grid)).exp(), load


def residual(u, modulus, load=None):
    return elasticity.residual(u, modulus, load, [0.6, 0.4, 1.0, 0.7, 1.3][: u.ndim])


@pytest.mark.sampled
@pytest.mark.parametrize("nodal", [True, False])
@pytest.mark.parametrize(
    "grid",
    [
        (2, 2),  # one element
        (10, 17),  # more layers than a Triton column holds, and a last vector with no element
        (3, 32),  # whole vectors
        (9, 3, 19),
    ],
    ids=str,
)
def test_residual_and_gradients(device, grid, nodal):
    assert_matches_reference(residual, operands(2 if len(grid) == 2 else 1, grid, nodal), device)


@pytest.mark.parametrize("nodal", [True, False])
@pytest.mark.parametrize("grid", [(131, 100), (13, 14, 35), (2, 2, 2000), (1000, 2, 2)], ids=str)
def test_threads_that_start_within_a_field(set_threads, grid, nodal):
    fields = operands(2, grid, nodal)
    for name in pf.ops.instruction_sets():
        with pf.ops.instruction_set(name):
            set_threads(1)
            alone = residual(*fields)
            set_threads(3)
            assert torch.equal(residual(*fields), alone)
            assert relative_error(alone, in_float64(residual, *fields)) < 1e-6


def test_walls_and_second_derivatives(device):
    u, modulus, _ = operands(2, (3, 4))
    boundary = random_walls(["dirichlet", "robin"], u.shape, varying=True)
    physics = pf.Elasticity(pf.Channel(0), (1.0, pf.Channel(0)), boundary, extent=3)

    def gradients(x, u):
        return torch.cat(torch.autograd.grad(physics(x, u).square().sum(), [x, u], create_graph=True), dim=1)

    assert_matches_reference(gradients, [modulus, u], device)


def test_the_kernel_runs_forward_and_backward(device):
    u = torch.randn(1, 2, 3, 3, device=device, requires_grad=True)
    with Calls() as calls:
        pf.Elasticity()(None, u).sum().backward()
    assert calls.names.count("picp_fast::elasticity_residual") == 2


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strides(device, view):
    fields = operands(2, (3, 4))
    assert (
        relative_error(residual(*(view(t.to(device)) for t in fields)), in_float64(residual, *fields)) < 1e-6
    )


def test_shared_fields_half_precision_and_an_empty_batch(device):
    physics = pf.Elasticity(2.0, (0.0, -1.0), pf.Neumann((1.0, 2.0)))
    u = torch.randn(2, 2, 3, 4).to(device).half()
    with torch.autocast(device.type, torch.bfloat16):
        assert relative_error(physics(None, u), in_float64(partial(physics, None), u)) < 1e-6
    assert physics(None, u[:0]).shape == (0, 2, 3, 4)


def test_a_nan_stays_beside_its_node(device):
    u, modulus, _ = operands(2, (4, 5))
    u[0, :, -1, -1] = torch.nan
    assert torch.equal(
        residual(u.to(device), modulus.to(device)).isnan().cpu(), in_float64(residual, u, modulus).isnan()
    )


def test_compiles_to_one_graph(device):
    torch.compiler.reset()
    u, x, _ = (t.to(device).requires_grad_() for t in operands(2, (3, 4)))
    physics = pf.Elasticity(pf.Channel(0), (0.0, 1.0), random_walls(["dirichlet", "neumann"], u.shape, False))
    compiled = torch.compile(physics.__call__, fullgraph=True, backend="aot_eager")
    actual, expected = (torch.autograd.grad(f(x, u).square().sum(), [x, u]) for f in (compiled, physics))
    assert max(map(relative_error, actual, expected)) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("grid", [(85, 130), (33, 20, 47)], ids=str)
def test_many_programs(grid):
    assert_matches_reference(residual, operands(3, grid), "cuda")


@pytest.mark.gpu
def test_cuda_graph_replays_and_marks_a_bad_stiffness():
    physics, (u, x, _) = pf.Elasticity(pf.Channel(0), (0, 1)), (t.cuda() for t in operands(2, (8, 8)))
    physics(x, u)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = physics(x, u)
    u.normal_()
    graph.replay()
    assert torch.equal(captured, physics(x, u))
    x[1, 0, 3, 4] = -1
    graph.replay()
    assert captured[1, :, 3, 4].isnan().all()


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_offsets_past_32_bits():
    u, modulus, _ = (t.cuda() for t in operands(1, (64, 64, 64)))
    many = residual(u.expand(2740, -1, -1, -1, -1), modulus.expand(2740, -1, -1, -1, -1))
    assert torch.equal(many[-1:], residual(u, modulus))


def test_many_threads_cut_a_field_into_strips(set_threads):
    fields = operands(1, (9, 45, 300))
    set_threads(1)
    alone = residual(*fields)
    set_threads(16)
    assert torch.equal(residual(*fields), alone)
    assert relative_error(alone, in_float64(residual, *fields)) < 1e-6
