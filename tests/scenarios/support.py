import numpy as np


class UnitNoise:
    """Gives each unit vector in turn, so that the fields are the columns of the sampler's linear map."""

    drawn, size = 0, 1

    def standard_normal(self, shape):
        noise = np.zeros(shape)
        noise.flat[self.drawn] = 1
        self.drawn, self.size = self.drawn + 1, noise.size
        return noise


def covariance(sampler, *arguments):
    """Exact, between every pair of points of the fields that `sampler(noise, *arguments)` draws."""
    noise, columns = UnitNoise(), []
    while noise.drawn < noise.size:
        columns.append(sampler(noise, *arguments).ravel())
    return np.transpose(columns) @ columns
