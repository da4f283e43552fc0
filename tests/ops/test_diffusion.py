"""The diffusion kernels against the float64 reference, through `pf.Diffusion`."""

import random

import pytest
import torch

import picp_fast as pf
from picp_fast.ops import deferred
from picp_fast.physics.boundaries import FACES
from tests.ops.support import VIEWS, Calls
from tests.physics.support import random_walls
from tests.support import assert_matches_reference, in_float64, relative_error

GRIDS = [
    (2,),  # only walls
    (16,),  # exactly one vector
    (2085,),  # three strips on the CPU
    (3, 17),  # a tail of one point
    (19, 64),  # inner vectors, and more planes than a Triton column holds
    (3, 1028),  # strips with rows above and below
    (2, 2, 2),
    (11, 3, 12),
    (5, 3, 37),
]


def random_physics(dimensions, seed, **options):
    draw = random.Random(seed)
    kinds = [pf.Dirichlet, pf.Dirichlet, pf.Neumann]
    defaults = {
        "coefficient": pf.Channel(0),
        "source": pf.Channel(1),
        "boundary": {face: draw.choice(kinds)(draw.uniform(-2, 2)) for face in FACES[: 2 * dimensions]},
        "layout": draw.choice(["cell", "node", "node-open"]),
        "face_mean": draw.choice(["harmonic", "arithmetic"]),
    }
    return pf.Diffusion(**defaults | options)


def random_fields(batch, grid):
    """x holds a coefficient and a source."""
    k, f, u = torch.randn(3, batch, 1, *grid)
    return torch.cat([k.exp(), f], dim=1), u


def about_unit_spacing(grid):
    """At this extent the source, each axis and each wall weigh alike, so that none can hide in the norm."""
    return [points * (0.7 + 0.2 * axis) for axis, points in enumerate(grid)]


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["cell", "node", "node-open"])
@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_residual_and_gradients(device, grid, layout):
    physics = random_physics(len(grid), f"{grid}{layout}", layout=layout, extent=about_unit_spacing(grid))
    assert_matches_reference(physics, random_fields(2, grid), device)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(device, seed):
    draw = random.Random(seed)
    grid = [draw.choice([1, 1, 2, 3, 4, 5, 8, 13, 33]) for _ in range(draw.randint(1, 3))]
    options = {"layout": "cell", "boundary": pf.Dirichlet(0.5)} if 1 in grid else {}
    physics = random_physics(len(grid), seed, extent=about_unit_spacing(grid), **options)
    assert_matches_reference(physics, random_fields(draw.randint(1, 3), grid), device)


@pytest.mark.parametrize("grid", [(4, 20), (3, 4, 5)], ids=str)
def test_edges_and_corners_where_pinned_walls_meet(device, grid):
    boundary = {face: pf.Dirichlet(i - 2) for i, face in enumerate(FACES[: 2 * len(grid)])}
    physics = random_physics(len(grid), 0, boundary=boundary, layout="node", extent=about_unit_spacing(grid))
    assert_matches_reference(physics, random_fields(2, grid), device)


@pytest.mark.parametrize(
    ("layout", "kinds"),
    [
        ("cell", ["dirichlet", "robin"]),
        ("node", ["periodic", "dirichlet"]),
        ("node-open", ["neumann", "periodic"]),
    ],
)
def test_walls_that_are_added_to_the_kernel(device, layout, kinds):
    x, u = random_fields(2, (4, 5))
    physics = random_physics(
        2, 0, boundary=random_walls(kinds, u.shape, varying=True), layout=layout, extent=4
    )
    assert_matches_reference(physics, [x, u], device)


@pytest.mark.parametrize("grid", [(70_001,), (263, 270), (41, 43, 45), (7, 10, 1100)], ids=str)
def test_threads_that_start_within_a_field(set_threads, grid):
    set_threads(3)
    physics, fields = random_physics(len(grid), 1, extent=about_unit_spacing(grid)), random_fields(1, grid)
    for name in pf.ops.instruction_sets():
        with pf.ops.instruction_set(name):
            assert_matches_reference(physics, fields, "cpu")
            assert torch.equal(physics(*fields), physics(*fields))


@pytest.mark.parametrize("width", [64, 65], ids=["streamed", "unaligned"])
def test_batches_that_outgrow_the_cache(width):
    physics, (x, u) = random_physics(2, 1), random_fields(1, (64, width))

    def residual_and_gradients(copies):
        leaves = [t.repeat(copies, 1, 1, 1).requires_grad_() for t in (x, u)]
        residual = physics(*leaves)
        return torch.cat([residual, *torch.autograd.grad(residual, leaves, leaves[1].detach())], dim=1)

    for name in pf.ops.instruction_sets():
        with pf.ops.instruction_set(name):
            assert (residual_and_gradients(1024) == residual_and_gradients(1)).all()


@pytest.mark.parametrize("grid", [(37,), (6, 20), (3, 5, 8)], ids=str)
def test_score(device, grid):
    physics = random_physics(len(grid), 2, extent=about_unit_spacing(grid))
    x, u = random_fields(3, grid)
    truth = torch.randn_like(u)
    expected = (truth - u).abs() / (1 + 0.3 * in_float64(physics, x, u).abs())
    x, u, truth = x.to(device), u.to(device), truth.to(device)
    with Calls() as calls:
        score = physics.score(x, u, truth, 0.3)
    assert relative_error(score, expected) < 1e-5
    assert [name for name in calls.names if name != "aten::slice.Tensor"] == ["picp_fast::diffusion_score"]
    assert_matches_reference(lambda *fields: physics.score(*fields, 0.3), [x, u, truth], device)


def test_the_kernels_run_forward_and_backward(device):
    x, u = (t.to(device) for t in random_fields(1, (4, 4)))
    with Calls() as calls:
        random_physics(2, 0)(x, u.requires_grad_()).sum().backward()
    assert {"picp_fast::diffusion_residual", "picp_fast::diffusion_gradients"} <= set(calls.names)


def test_gradient_of_the_solution_alone(device):
    physics = pf.Diffusion(coefficient=torch.rand(5, 6) + 0.1, source=3.0, layout="node-open", extent=5)
    assert_matches_reference(lambda u: physics(None, u), [torch.randn(3, 1, 5, 6)], device)


def test_gradients_of_shared_fields(device):
    def residual(k, f, u):
        return pf.Diffusion(k, f, layout="node", extent=5)(None, u)

    k, f, u = torch.rand(5, 6) + 0.1, torch.randn(()), torch.randn(3, 1, 5, 6)
    assert_matches_reference(residual, [k, f, u], device)


def test_second_derivatives(device):
    physics = random_physics(2, 3, layout="node-open", extent=5)

    def gradients(x, u):
        return torch.cat(torch.autograd.grad(physics(x, u).square().sum(), [x, u], create_graph=True), dim=1)

    assert_matches_reference(gradients, random_fields(2, (5, 6)), device)


def test_second_derivatives_when_the_coefficient_depends_on_the_solution(device):
    physics = pf.Diffusion(lambda u: 1 + u**2, extent=5)

    def gradient(u):
        with torch.autograd.graph.save_on_cpu():  # hooks, which torch.func would refuse
            return torch.autograd.grad(physics(u, u).square().sum(), u, create_graph=True)[0]

    assert_matches_reference(gradient, [torch.randn(2, 1, 5, 6)], device)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strides(device, view):
    physics, (x, u) = random_physics(2, 4), random_fields(3, (6, 8))
    assert relative_error(physics(view(x.to(device)), view(u.to(device))), in_float64(physics, x, u)) < 1e-5


def test_empty_batch(device):
    x, u = (t.to(device).requires_grad_() for t in random_fields(0, (4, 5)))
    residual = random_physics(2, 0)(x, u)
    assert residual.shape == torch.autograd.grad(residual.sum(), u)[0].shape == (0, 1, 4, 5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_never_below_float32(device, dtype):
    physics, (x, u) = random_physics(2, 5), (t.to(device, dtype) for t in random_fields(2, (3, 300)))
    with torch.autocast(device.type, dtype):
        residual = physics(x, u)
    assert residual.dtype == torch.float32
    assert relative_error(residual, in_float64(physics, x, u)) < 1e-5


@pytest.mark.parametrize("unit", [1e-24, 1e24])
def test_coefficients_whose_products_leave_float32(device, unit):
    physics, (x, u) = pf.Diffusion(pf.Channel(0)), random_fields(2, (5, 20))
    assert_matches_reference(physics, [x * unit, u], device)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize(
    ("value", "row", "column"), [(0, 0, 0), (-0.0, 2, 17), (-1, 4, 36), (torch.nan, 0, 36), (torch.inf, 4, 0)]
)
def test_a_bad_coefficient_is_named(device, value, row, column):
    physics, (x, u) = random_physics(2, 0), (t.to(device) for t in random_fields(3, (5, 37)))
    x[2, 0, row, column] = value
    message = rf"coefficient must be positive and finite, but is {value:g} in sample 2 .* \({row}, {column}\)"
    with pytest.raises(ValueError, match=message), deferred.at_once():
        physics(x, u)
    with pytest.raises(ValueError, match=message), deferred.at_once():
        physics.score(x, u, u, 1.0)


@pytest.mark.parametrize("grid", [(16,), (4, 16), (4, 4, 16)], ids=str)
def test_a_nan_stays_beside_its_point(device, grid):
    physics, (x, u) = pf.Diffusion(pf.Channel(0)), random_fields(2, grid)
    u[0].view(-1)[-1] = torch.nan
    assert torch.equal(physics(x.to(device), u.to(device)).isnan().cpu(), in_float64(physics, x, u).isnan())


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_to_one_graph(device, dynamic):
    torch.compiler.reset()
    physics = random_physics(2, 6, layout="node", extent=5)

    residual, score = (
        torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
        for function in (physics.__call__, physics.score)
    )
    for grid in (5, 6), (7, 4):
        x, u = (t.to(device) for t in random_fields(3, grid))
        assert torch.equal(score(x, u, u + 1, 0.5), physics.score(x, u, u + 1, 0.5))
        u.requires_grad_()
        compiled, eager = (torch.autograd.grad(f(x, u).square().sum(), u)[0] for f in (residual, physics))
        assert torch.equal(compiled, eager)


@pytest.mark.gpu
def test_cuda_graph_replays_and_marks_a_bad_coefficient():
    physics, (x, u) = random_physics(2, 7), (t.cuda() for t in random_fields(2, (8, 8)))
    physics(x, u)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        residual = physics(x, u)
    u.normal_()
    graph.replay()
    assert torch.equal(residual, physics(x, u))
    x[1, 0, 3, 4] = -1
    graph.replay()
    assert residual[1, 0, 3, 4].isnan()


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_offsets_past_32_bits():
    physics, (x, u) = pf.Diffusion(pf.Channel(0)), random_fields(1, (128, 128, 128))
    k, u = x[:, :1].cuda(), u.cuda()
    many = physics(k.expand(1030, -1, -1, -1, -1), u.repeat(1030, 1, 1, 1, 1))
    assert torch.equal(many[-1:], physics(k, u))
