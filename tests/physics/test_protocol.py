from dataclasses import dataclass

import numpy as np
import pytest

import picp_fast as pf
from picp_fast import physics


@pytest.fixture(autouse=True)
def _registry_restored():
    before = dict(physics.STORABLE)
    yield
    physics.STORABLE.clear()
    physics.STORABLE.update(before)


def test_the_arguments_are_those_that_released_files_hold():
    expected = {
        pf.Diffusion(): "coefficient source boundary layout extent face_mean",
        pf.Elasticity(): "stiffness load boundary poisson plane extent",
        pf.Burgers(0.1, 0.1): "viscosity time_step initial forcing extent boundary layout",
        pf.Vorticity(0.1, 0.1): "viscosity time_step initial forcing extent",
        pf.Channel(0): "index scale offset",
        pf.Robin(1.0): "transfer value",
        pf.Periodic(): "",
    }
    for value, names in expected.items():
        assert list(physics.arguments(value)) == names.split()
        assert repr(physics.STORABLE[type(value).__name__](**physics.arguments(value))) == repr(value)


def test_a_users_class_joins_the_registry_and_a_subclass_does_not():
    @physics.storable
    @dataclass(frozen=True)
    class Decay:
        rate: float

        def __call__(self, x, u):
            return self.rate * x - u

    assert physics.arguments(Decay(2.0)) == {"rate": 2.0}
    assert physics.equations()["decay"] is Decay
    assert "channel" not in physics.equations()
    assert physics.arguments(type("Decay", (Decay,), {})(2.0)) is None


def test_the_registry_refuses_a_mutable_class_and_a_name_that_is_taken():
    with pytest.raises(TypeError, match="frozen dataclass"):
        physics.storable(dataclass(type("Mutable", (), {})))
    with pytest.raises(ValueError, match="already has a storable Diffusion"):
        physics.storable(dataclass(frozen=True)(type("Diffusion", (), {})))


def test_equations_know_their_points_and_their_periodic_axes():
    pipe = {"x-": pf.Periodic(), "x+": pf.Periodic(), "y-": pf.Dirichlet(), "y+": pf.Neumann()}
    for equation, first_axis, periodic, variables in [
        (pf.Diffusion(boundary=pipe, extent=(2, 1)), [0.25, 0.75, 1.25, 1.75], (True, False), None),
        (pf.Elasticity(extent=3), [0, 1, 2, 3], False, None),
        (pf.Burgers(0.1, 0.1, extent=4), [0.5, 1.5, 2.5, 3.5], True, 1),
        (pf.Vorticity(0.1, 0.1, extent=4), [0, 1, 2, 3], True, 1),
    ]:
        np.testing.assert_allclose(equation.positions((4, 5))[0], first_axis)
        assert (equation.periodic, getattr(equation, "variables", None)) == (periodic, variables)
