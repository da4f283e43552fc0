"""Darcy flow across the unit square, through rock of log-normal permeability."""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import spsolve

from picp_fast.physics import Channel, Diffusion, Dirichlet, Neumann
from picp_fast.scenarios.random_fields import matern
from picp_fast.scenarios.scenario import Array, Randoms, Samples, Scenario, stacked

_CORRELATION_LENGTH = 0.2
_WIDEST_BAND = 256  # the band takes 8 n³ bytes, so finer grids go to the sparse solver


def _draw(randoms: Randoms, resolution: int) -> Samples:
    # Rounded before the solve, so that the pressure belongs to the permeability that is stored.
    x = stacked([[np.exp(matern(random, resolution, _CORRELATION_LENGTH))] for random in randoms])
    return x, stacked([[_pressure(k)] for k in x[:, 0].double().numpy()])


def _pressure(k: Array) -> Array:
    """Solves the finite volumes of `DARCY.physics`, multiplied through by h²."""
    n = len(k)
    diagonal, to_next_row, to_next_column, inflow = np.zeros((4, n, n))
    to_next_row[:-1] = 2 / (1 / k[:-1] + 1 / k[1:])
    to_next_column[:, :-1] = 2 / (1 / k[:, :-1] + 1 / k[:, 1:])
    diagonal += to_next_row + np.roll(to_next_row, 1, 0) + to_next_column + np.roll(to_next_column, 1, 1)
    diagonal[[0, -1]] += 2 * k[[0, -1]]
    inflow[0] = 2 * k[0]

    offsets, diagonals = np.array([0, 1, n]), np.reshape([diagonal, -to_next_column, -to_next_row], (3, -1))
    if n > _WIDEST_BAND:
        lower = sparse.dia_array((diagonals, -offsets), shape=(n * n, n * n)).tocsc()
        matrix = lower + sparse.tril(lower, -1).T
        return spsolve(matrix, inflow.ravel(), permc_spec="MMD_AT_PLUS_A").reshape(n, n)
    band = np.zeros((n + 1, n * n), order="F")
    band[offsets] = diagonals
    pressure = linalg.solveh_banded(band, inflow.ravel(), lower=True, overwrite_ab=True, check_finite=False)
    return pressure.reshape(n, n)


DARCY = Scenario(
    name="darcy",
    physics=Diffusion(
        coefficient=Channel(0),
        boundary={"x-": Dirichlet(1.0), "x+": Dirichlet(0.0), "y-": Neumann(0.0), "y+": Neumann(0.0)},
    ),
    dimensions=2,
    resolution=64,
    input_names=("permeability",),
    output_names=("pressure",),
    log_inputs=(0,),
    draw=_draw,
)
