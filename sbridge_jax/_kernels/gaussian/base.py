"""What every form of the kernel exp(-|x - y|²/2) shares."""

import abc

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..._inputs.sites import Sites
from ..._jax.module import replaced
from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.reductions import largest, total
from ..._numerics.sampling import Draw, draw_from_rows
from ..base import Kernel, Summary
from ..exact import Entries
from .entries import FEW_AXES, Points, entries, log_gaussian


class Gaussian(Kernel):
    """The kernel between two sets of sites."""

    x: eqx.AbstractVar[Sites]
    y: eqx.AbstractVar[Sites]

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.size, self.y.size

    @abc.abstractmethod
    def transpose(self) -> "Gaussian": ...

    def log_matrix(self) -> Float[Array, "n m"]:
        return log_gaussian(self.x.points(), self.y.points())

    def entries(self) -> Entries:
        return entries(self.x.points(), self.y.points())

    def tempered[Same: Kernel](self: Same, scale: Scalar) -> Same:
        def shrunk(sites: Sites) -> Sites:
            return sites.map(lambda coordinates: coordinates / jnp.sqrt(scale))

        return eqx.tree_at(lambda kernel: (kernel.x, kernel.y), self, replace_fn=shrunk)

    def resized(self, rows: int, columns: int) -> "Gaussian":
        return replaced(self, x=self.x.resized(rows), y=self.y.resized(columns))

    def summary(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Summary:
        return _summary(self.x.points(), self.y.points(), a, b)

    def reaches(self, mass: Float[Array, " m"]) -> Bool[Array, " n"]:
        return jnp.ones(self.x.size, bool)

    def draw(self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]) -> Draw:
        x, y = self.x.points(), self.y.points()
        return draw_from_rows(key, lambda some: log_gaussian(x[some], y), rows, log_weight)


def _summary(x: Float[Array, "n d"], y: Float[Array, "m d"], a: Vector, b: Vector) -> Summary:
    x_mean, x_covariance, x_farthest = spread_of(x, a)
    y_mean, y_covariance, y_farthest = spread_of(y, b)
    gap = x_mean - y_mean
    squares = jnp.outer(gap, gap) + x_covariance + y_covariance
    mean = -(np.eye(len(gap), dtype=gap.dtype) * squares).sum() / 2
    return Summary(
        mean=mean,
        variance=(x_covariance * y_covariance).sum(),
        largest=x_farthest + y_farthest,
        forbids=jnp.array(False),
        rounding=jnp.sqrt(jnp.abs(lax.stop_gradient(mean))),
    )


def spread_of(points: Points, mass: Vector) -> tuple[Array, Array, Scalar]:
    """The mean, the covariance, and the largest square norm of a point with mass."""
    weighted = mass[:, None] * points
    mean = total(weighted)
    # In few dimensions sums fuse with their neighbours, and so do their derivatives. A product would not.
    few = points.shape[1] <= FEW_AXES
    products = total(weighted[:, :, None] * points[:, None]) if few else dot(weighted.T, points)
    farthest = largest(jnp.where(mass > 0, (points**2).sum(axis=1), 0))
    return mean, products - jnp.outer(mean, mean), farthest
