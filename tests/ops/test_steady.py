"""The residual with all its walls, and multigrid: each backend against the composition in plain torch."""

import random

import pytest
import torch

import picp_fast as pf
from tests.ops.support import VIEWS
from tests.physics.support import KINDS, LAYOUTS, random_walls
from tests.support import assert_matches_reference, in_float64, relative_error

K = pf.Channel(0)


def random_problem(seed, longest, batch=2):
    """Diffusion or elasticity with any walls, and its x and u. The spacing is about one."""
    draw, elastic = random.Random(seed), seed % 3 == 0
    d = draw.randint(1 + elastic, 3)
    layout = "node" if elastic else draw.choice(LAYOUTS)
    grid = [draw.randint(1 if layout == "cell" else 2, longest[d - 1]) for _ in range(d)]
    x, u = torch.randn(batch, 2, *grid).exp(), torch.randn(batch, d if elastic else 1, *grid)
    walls = random_walls(draw.choices(KINDS, k=d), u.shape, varying=draw.random() < 0.5)
    extent = [points * draw.uniform(0.6, 1.6) for points in grid]
    if not elastic:
        source, mean = draw.choice([0.5, pf.Channel(1)]), draw.choice(["harmonic", "arithmetic"])
        return pf.Diffusion(K, source, walls, layout=layout, extent=extent, face_mean=mean), x, u
    if not isinstance(walls["x+"], pf.Periodic):
        walls["x+"] = draw.choice([pf.Dirichlet, pf.Neumann, lambda _: walls["x+"]])((1.0, K, 0.0)[:d])
    load = draw.choice([0.0, (0.0, pf.Channel(1), 2.0)[:d], torch.randn(u.shape[1:])])
    return pf.Elasticity(K, load, walls, extent=extent), x, u


@pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(n, marks=pytest.mark.not_interpreted) for n in range(3, 40))]
)
def test_residual_and_its_derivatives_by_u(device, seed):
    physics, x, u = random_problem(seed, (40, 19, 6))

    def gradient(u):
        return torch.autograd.grad(physics(x.to(u), u).square().sum(), u, create_graph=True)[0]

    assert_matches_reference(lambda u: physics(x.to(u), u), [u], device)
    assert_matches_reference(gradient, [u], device)


@pytest.mark.parametrize("kinds", [["periodic", "dirichlet"], ["robin", "neumann"]])
def test_gradients_by_the_source_and_in_batches(device, kinds):
    (f, u), walls = torch.randn(2, 2, 1, 4, 5), random_walls(kinds, (2, 1, 4, 5), varying=True)

    def residual(f, u):
        return pf.Diffusion(2.0, f, walls, layout="node", extent=4)(None, u)

    assert_matches_reference(residual, [f, u], device)
    f, u, cotangents = f.to(device), u.to(device).requires_grad_(), torch.randn(2, *u.shape, device=device)
    (batched,) = torch.autograd.grad(residual(f, u), u, cotangents, is_grads_batched=True)
    assert relative_error(batched[1], torch.autograd.grad(residual(f, u), u, cotangents[1])[0]) < 1e-6


def test_a_coefficient_that_changes_before_the_backward_pass_is_refused():
    x, u = torch.ones(1, 1, 4), torch.ones(1, 1, 4, requires_grad=True)
    residual = pf.Diffusion(K)(x, u)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        residual.sum().backward()


@pytest.mark.not_interpreted
@pytest.mark.parametrize("seed", range(40))
def test_cycles_and_solutions(device, seed):
    physics, x, u = random_problem(seed, (300, 37, 11))
    wide = u.to(device, [torch.float32, torch.float64][seed % 2])
    with pf.backend("reference"):
        expected = [physics.estimate_error(x, u, cycles) for cycles in (1, 3)], physics.check(x, u)
    for cycles, estimate in zip((1, 3), expected[0], strict=True):
        assert relative_error(physics.estimate_error(x.to(device), wide, cycles), estimate) < 1e-3
    assert physics.check(x.to(device), wide) == pytest.approx(expected[1], rel=1e-3)


@pytest.mark.parametrize(("seed", "batch"), [(1, 5), (3, 5), (5, 1), (9, 1), (12, 1)])
def test_any_thread_count(set_threads, seed, batch):
    physics, x, u = random_problem(seed, (200_000, 500, 80) if batch == 1 else (300, 60, 20), batch)
    results = []
    for threads in 1, 3, 3:
        set_threads(threads)
        results.append(torch.cat([physics(x, u), physics.estimate_error(x, u, 2)]))
    assert torch.equal(results[1], results[2])
    assert max(map(relative_error, results[1], results[0])) < 1e-5
    assert relative_error(results[0][:batch], in_float64(physics, x, u)) < 1e-5


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strides(view):
    x, u, value = torch.rand(3, 3, 2, 9, 11) + 0.5

    def results(view):
        physics = pf.Elasticity(K, view(value), pf.Robin(view(value[:, :1]), view(value)), extent=9)
        return torch.cat([physics(view(x), view(u)), physics.estimate_error(view(x), view(u))])

    assert relative_error(results(view), results(torch.clone)) < 1e-4


@pytest.mark.parametrize("place", [(0, 0, 0), (2, 3, 18), (1, 3, 0), (2, 0, 18)])
def test_a_bad_stiffness_is_named(device, place):
    x, u = torch.ones(2, 1, 3, 4, 19, device=device), torch.ones(2, 3, 3, 4, 19, device=device)
    x[1, 0][place] = 0
    for call in pf.Elasticity(K), pf.Elasticity(K).estimate_error:
        with pytest.raises(ValueError, match=rf"stiffness must be positive.*sample 1.*{place}"):
            call(x, u)
