"""The forms that the arguments of `pf.Diffusion` can take, and the errors for those that they cannot."""

import pickle

import numpy as np
import pytest
import torch

import picp_fast as pf
from tests.support import relative_error

X = torch.rand(2, 3, 4, 5, generator=torch.Generator().manual_seed(1)) + 0.5
U = torch.ones(2, 1, 4, 5).cumsum(3)


@pytest.mark.parametrize("name", ["coefficient", "source"])
@pytest.mark.parametrize(
    ("field", "values"),
    [
        (3, torch.tensor(3.0)),
        (np.float32(3), torch.tensor(3.0)),
        (torch.tensor(3), torch.tensor(3.0)),
        (X[0, 0].double(), X[0, 0]),
        (X[:1, :1], X[0, 0]),
        (X[:, 1], X[:, 1:2]),
        (pf.Channel(-1), X[:, 2:]),
        (pf.Channel(1, scale=2, offset=3), 2 * X[:, 1:2] + 3),
        (lambda x: x[:, :1].exp(), X[:, :1].exp()),
    ],
)
def test_field_arguments(name, field, values):
    expected = pf.Diffusion(**{name: values.expand(U.shape).clone()})(None, U)
    assert relative_error(pf.Diffusion(**{name: field})(X, U), expected) < 1e-6


@pytest.mark.parametrize(
    ("field", "values"),
    [
        (X[0, 1, :, -1], X[:1, 1:2]),
        (X[:, 1:2, :, -1], X[:, 1:2]),
        (X[:, 1:2, :, -1:], X[:, 1:2]),
        (X[0, 1], X[:1, 1:2]),
        (X[:, 1:2, 0, 0], X[:, 1:2, :1, :1]),
        (pf.Channel(1), X[:, 1:2]),
        (lambda x: x[:, 1:2, :, -1], X[:, 1:2]),
    ],
)
def test_wall_arguments(field, values):
    boundary = dict.fromkeys(["x-", "x+", "y-"], pf.Neumann()) | {"y+": pf.Neumann(field)}
    expected = torch.zeros_like(U)
    expected[..., -1] = 5 * values[..., -1]  # g / h
    assert relative_error(pf.Diffusion(boundary=boundary)(X, 0 * U), expected) < 1e-6


def test_a_boolean_column_major_input_as_in_the_darcy_files(device):
    mask, u = (torch.rand(3, 1, 16, 16) < 0.5).mT, torch.rand(3, 1, 16, 16).mT
    physics = pf.Diffusion(pf.Channel(0, scale=17, offset=1), 50.0, layout="node-open")
    with pf.backend("reference"):
        expected = pf.Diffusion(torch.where(mask, 18, 1), 50.0, layout="node-open")(None, u.double())
    assert relative_error(physics(mask.to(device), u.to(device)), expected) < 1e-5


def test_one_equation_serves_many_grids_and_survives_pickling():
    physics = pf.Diffusion(boundary=pf.Dirichlet(1))
    for points in 4, 8, 4:
        physics = pickle.loads(pickle.dumps(physics))
        assert physics(None, torch.zeros(1, 1, points))[0, 0, 0] == 2 * points**2


def test_a_wider_truth_does_not_change_the_residual_in_the_score():
    physics, truth = pf.Diffusion(pf.Channel(0)), X[:, 1:2].double()
    assert torch.equal(physics.score(X, U, truth, 2), (truth - U).abs() / (1 + 2 * physics(X, U).abs()))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: pf.Diffusion(0), ValueError, "coefficient must be positive"),
        (lambda: pf.Diffusion(torch.nan), ValueError, "coefficient must be finite"),
        (lambda: pf.Diffusion(source=np.ones(3)), TypeError, "source must be a number, a tensor"),
        (lambda: pf.Diffusion(pf.Channel), TypeError, "coefficient must be a number, a tensor"),
        (lambda: pf.Diffusion(layout="nodes"), ValueError, "cell, node, node-open"),
        (lambda: pf.Diffusion(face_mean="geometric"), ValueError, "harmonic or arithmetic"),
        (lambda: pf.Diffusion(extent=(1, 0)), ValueError, "extent must be a positive length"),
        (lambda: pf.Diffusion(extent="1"), TypeError, "extent must be a number"),
        (lambda: pf.Diffusion(boundary=0.0), TypeError, "boundary must be pf.Dirichlet"),
        (lambda: pf.Diffusion(boundary={"left": pf.Neumann()}), ValueError, "'left': expected one of x-"),
        (lambda: pf.Diffusion(boundary={"x-": 1.0}), TypeError, r"boundary\['x-'\] must be"),
        (lambda: pf.Dirichlet(np.ones(3)), TypeError, "Dirichlet value must be a number"),
        (lambda: pf.Neumann(torch.inf), ValueError, "Neumann value must be finite"),
        (lambda: pf.Robin(-1.0), ValueError, "Robin transfer must be positive"),
        (lambda: pf.Diffusion(boundary={"y+": pf.Periodic()}), ValueError, r"boundary\['y-'\] must be too"),
        (lambda: pf.Channel(0.5), TypeError, "index must be an integer"),
    ],
)
def test_bad_descriptions(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    ("options", "x", "u", "error", "message"),
    [
        ({}, X, U.long(), TypeError, "u must be a floating-point tensor, got torch.int64"),
        ({}, X, U.numpy(), TypeError, "u must be a floating-point tensor, got ndarray"),
        ({}, X, U[:, 0], ValueError, r"u must be \(batch, 1, \*grid\)"),
        ({}, X, U[..., :0], ValueError, r"u must be \(batch, 1, \*grid\)"),
        ({}, X[..., :4], U, ValueError, r"coefficient is a channel of x.*got \(2, 3, 4, 4\)"),
        ({}, X[:1], U, ValueError, "coefficient is a channel of x.*batch"),
        ({}, None, U, TypeError, "x must be a tensor"),
        ({}, X.cfloat(), U, TypeError, "coefficient must give a real tensor"),
        ({}, X.to("meta"), U, ValueError, "coefficient is on meta, but the solution is on cpu"),
        ({}, -X, U.double(), ValueError, "coefficient must be positive and finite"),
        ({"source": pf.Channel(3)}, X, U, ValueError, "source is channel 3 of x, but x has 3"),
        ({"source": torch.ones(5)}, X, U, ValueError, r"source has shape \(5,\).*expected \(4, 5\)"),
        ({"source": lambda x: x}, X, U, ValueError, r"source has shape \(2, 3, 4, 5\)"),
        ({"extent": (1, 2, 3)}, X, U, ValueError, "extent has 3 length"),
        ({"extent": 1e-30}, X, U, ValueError, "spacing"),
        ({"extent": 1e30}, X, U, ValueError, "spacing"),
        ({"boundary": {"x-": pf.Neumann()}}, X, U, ValueError, r"exactly the faces x-, x\+, y-, y\+"),
        (
            {"boundary": pf.Dirichlet(torch.ones(5))},
            X,
            U,
            ValueError,
            r"on y- has shape \(5,\).*expected \(4,\)",
        ),
        ({"boundary": pf.Neumann((1, 2))}, X, U, ValueError, "value on x- has 2 component"),
        ({"boundary": pf.Robin(pf.Channel(0, -1))}, X, U, ValueError, "transfer on x- must be positive"),
        ({"layout": "node"}, X[..., :1], U[..., :1], ValueError, "at least 2 points"),
    ],
)
def test_bad_calls(options, x, u, error, message):
    with pytest.raises(error, match=message):
        pf.Diffusion(pf.Channel(0), **options)(x, u)


@pytest.mark.parametrize(
    ("truth", "weight", "message"),
    [
        (U[:1], 1, "truth must match"),
        (U.to("meta"), 1, "truth must match"),
        (U, -1, "weight"),
        (U, torch.nan, "weight"),
    ],
)
def test_bad_scores(truth, weight, message):
    with pytest.raises(ValueError, match=message):
        pf.Diffusion().score(X, U, truth, weight)
