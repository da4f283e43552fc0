import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

from picp_fast.scenarios import SCENARIOS, flows
from picp_fast.scenarios.burgers import cole_hopf
from picp_fast.scenarios.random_fields import smooth
from tests.scenarios.support import covariance
from tests.support import relative_error

# What `check` gives at the default resolution: rounding, or else the error of the residual's own scheme.
LEVELS = dict.fromkeys(SCENARIOS, 1e-7)
LEVELS |= {"taylor-green": 1e-5, "burgers-smooth": 5e-3, "burgers-shock": 0.1, "vorticity": 5e-3}
LEVELS |= {
    "reaction-diffusion": 0.015,
    "shallow-water": 3e-3,
    "kuramoto-sivashinsky": 0.01,
    "radiation": 3e-3,
}
AMPLITUDES, PHASES = np.array([0.9, -0.4, 0.3]), np.array([0.3, 2.0, 4.0])


@pytest.mark.parametrize("name", SCENARIOS)
def test_solutions_solve_their_equation(name):
    scenario = SCENARIOS[name]
    x, y = scenario.generate(2 if scenario.dimensions == 3 else 8)
    assert x.shape[1:] == (len(scenario.input_names), *[scenario.resolution] * scenario.dimensions)
    assert scenario.physics.check(x.numpy(), y.numpy()) == scenario.physics.check(x, y) < LEVELS[name]
    assert scenario.physics.check(x, y.roll(1, 0)) > 2 * LEVELS[name] + 0.01


@pytest.mark.parametrize("resolution", [2, 5])
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_field_depends_on_its_seed_and_index_alone(name, resolution):
    generate = SCENARIOS[name].generate
    few, many, other = (
        generate(n, resolution=resolution, seed=seed) for n, seed in [(2, 0), (34, 0), (2, 1)]
    )
    assert all(torch.equal(a, b[:2]) and b.isfinite().all() for a, b in zip(few, many, strict=True))
    assert len(torch.cat([many[0], other[0]]).unique(dim=0)) == 36


def test_the_covariance_of_smooth_fields():
    points = np.indices((6, 6)).reshape(2, -1).T / 5 / [0.125, 0.5]
    expected = np.exp(-np.square(points[:, None] - points).sum(-1) / 2)
    np.testing.assert_allclose(covariance(smooth, 6, [0.125, 0.5]), expected, rtol=0, atol=1e-6)


def initial(points):
    return np.sin(np.multiply.outer(points, [1, 2, 3]) + PHASES) @ AMPLITUDES


@pytest.mark.parametrize("viscosity", [0.1, 0.5])
def test_cole_hopf_agrees_with_a_spectral_solver(viscosity):
    points, k = 2 * np.pi * np.arange(192) / 192, np.arange(97)

    def rate(_, u):
        return np.fft.irfft(-viscosity * k**2 * np.fft.rfft(u) - 0.5j * k * np.fft.rfft(u * u))

    expected = solve_ivp(rate, (0, 1), initial(points), rtol=1e-10, atol=1e-10).y[:, -1]
    np.testing.assert_allclose(cole_hopf(AMPLITUDES, PHASES, viscosity, points, 1.0), expected, atol=1e-8)


def test_cole_hopf_follows_the_characteristics_at_small_viscosity_and_never_grows():
    points = 2 * np.pi * np.arange(64) / 64
    expected = [brentq(lambda u, x: u - initial(x - 0.2 * u), -2, 2, args=x) for x in points]
    np.testing.assert_allclose(cole_hopf(AMPLITUDES, PHASES, 1e-5, points, 0.2), expected, atol=1e-4)
    peaks = [
        abs(cole_hopf(AMPLITUDES, PHASES, 1e-3, np.linspace(0, 7, 999), t)).max() for t in (0.1, 0.5, 1, 2)
    ]
    assert peaks == sorted(peaks, reverse=True)
    assert peaks[0] < abs(initial(np.linspace(0, 7, 9999))).max()


def test_the_residual_of_burgers_falls_with_the_spacing_to_that_of_the_time_step():
    scenario = SCENARIOS["burgers-smooth"]
    coarse, fine = (scenario.physics.check(*scenario.generate(8, resolution=n)) for n in (32, 64))
    assert coarse / fine > 2.5


def test_the_flow_is_converged_in_time_and_its_residual_is_second_order():
    x, y = SCENARIOS["vorticity"].generate(1, resolution=32)
    x = x.double()
    fine = flows.roll_out(x, flows._forcing(x), 1e-3, 0.125, 32, 4)
    assert relative_error(y, fine[:, 3::4]) < 1e-5
    physics = SCENARIOS["vorticity"].physics
    halved = type(physics)(1e-3, 0.25, forcing=flows._forcing)
    ratio = physics(x, fine[:, 3::4])[:, 4:].norm() / halved(x, fine[:, 1::2])[:, 8:].norm() * 2**0.5
    assert ratio > 3


@pytest.mark.parametrize("name", ["reaction-diffusion", "shallow-water", "kuramoto-sivashinsky", "radiation"])
def test_the_independent_solvers_and_the_formulas_converge_to_each_other(name):
    scenario = SCENARIOS[name]
    coarse, fine = (
        scenario.physics.check(*scenario.draw([np.random.default_rng(0)], scenario.resolution * factor))
        for factor in (1, 2)
    )
    assert coarse / fine > 3
