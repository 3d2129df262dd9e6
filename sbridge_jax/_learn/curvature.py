"""What the second derivative at an optimum says of the parameters."""

from typing import NamedTuple

import numpy as np


class Curvature(NamedTuple):
    errors: np.ndarray  # standard errors, NaN if the sample size is unknown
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
        return Curvature(np.sqrt(np.diag(covariance) / size), flat, -covariance @ gradient)

    @property
    def far(self) -> np.ndarray:
        """Where the optimum is still noticeably far, both absolutely and for its standard error."""
        return np.abs(self.newton) > np.fmax(0.02, self.errors / 10)
