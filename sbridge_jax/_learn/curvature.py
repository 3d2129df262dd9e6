"""What the second derivative at an optimum says of the parameters."""

from typing import NamedTuple

import numpy as np


class Curvature(NamedTuple):
    covariance: np.ndarray  # that one observation would leave
    size: float  # the number of observations, or NaN
    flat: np.ndarray  # the loss hardly depends on this coordinate, once the others are free
    newton: np.ndarray  # the move to the optimum, in the directions that are not flat

    @staticmethod
    def of(
        hessian: np.ndarray, gradient: np.ndarray, scales: np.ndarray, size: float, eps: float
    ) -> "Curvature":
        """`scales` says how large a change of each coordinate must matter."""
        diagonal = np.diag(hessian)
        matters = diagonal * scales**2 > eps**0.6
        # As correlations the entries have no units, so an eigenvalue can be compared with rounding.
        inverse_roots = matters / np.sqrt(np.where(matters, diagonal, 1))
        values, vectors = np.linalg.eigh((hessian + hessian.T) / 2 * np.outer(inverse_roots, inverse_roots))
        firm = values > eps**0.5
        directions = vectors[:, firm] * inverse_roots[:, None]
        covariance = directions / values[firm] @ directions.T
        flat = (vectors[:, ~firm] ** 2).sum(axis=1) > 1e-3
        return Curvature(covariance, size, flat, -covariance @ gradient)

    @property
    def spreads(self) -> np.ndarray:
        return np.sqrt(np.diag(self.covariance))

    @property
    def errors(self) -> np.ndarray:
        return self.spreads / np.sqrt(self.size)

    def unpinned(self, logarithmic: np.ndarray) -> np.ndarray:
        """Where the loss is flat or still falling, or a 95% interval would span a factor of 50."""
        far = np.abs(self.newton) > np.where(logarithmic, np.fmax(0.02, self.errors / 10), self.spreads / 100)
        return self.flat | far | (logarithmic & (self.errors > 1))
