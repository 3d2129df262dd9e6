"""The kernel exp(-|x - y|²/2), in the form that suits its sites."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import _hardware
from .._arrays import map_tiles
from .._batching import pooled
from .._sites import Lattice, Scatter, Sites
from .base import Absorbed, Coarse, Kernel, Means, Tilted, Vector
from .blocks import binned
from .dense import Dense
from .separable import Separable
from .squares import Gaussian, log_gaussian
from .streamed import Streamed

_WORTH_COARSENING = 1500  # points


def gaussian(x: Sites, y: Sites) -> Gaussian:
    """The fastest form of the kernel between two sets of sites."""
    kernel = whole_gaussian(x, y)
    too_large = isinstance(kernel, Pointwise) and x.size * y.size > _hardware.sizes().dense
    return Streamed.between(x, y) if too_large else kernel


def whole_gaussian(x: Sites, y: Sites) -> "Pointwise | Separable":
    """A form that needs no preparation, for a kernel that is applied once."""
    if isinstance(x, Lattice) and isinstance(y, Lattice) and len(x.axes) > 1:
        return Separable(x, y)
    return Pointwise(x, y)


class Pointwise(Gaussian):
    """Computed entry by entry, and held as a matrix while the loop runs."""

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        y = self.y.points()
        return map_tiles(
            lambda x: Dense(log_gaussian(x, y)).log_apply(potential, mass), self.x.points(), len(y)
        )

    def log_sum(self, log_weight: Float[Array, " m"]) -> Float[Array, " n"]:
        """`log_apply` with a mass of 1 everywhere."""
        return self.log_apply(log_weight, jnp.ones_like(log_weight))

    @property
    def working_size(self) -> int:
        """About how many numbers an apply holds."""
        return self.x.size * self.y.size

    def transpose(self) -> "Pointwise":
        return Pointwise(self.y, self.x)

    def absorb(self, g: Float[Array, " m"], a: Float[Array, " n"], b: Float[Array, " m"]) -> Absorbed:
        return Dense(self.transpose().log_matrix().T).absorb(g, a, b)

    def held(self) -> Dense:
        return Dense(self.log_matrix())

    def shared(self) -> Kernel:
        if isinstance(self.x, Lattice) and isinstance(self.y, Lattice):
            return Separable(self.x, self.y)
        return self.held().shared()

    def coarsened(self, a: Vector, b: Vector) -> Coarse | None:
        points = self.x.points(), self.y.points()
        if min(self.shape) < _WORTH_COARSENING or points[0].shape[1] > 3:
            return None
        (x, a, x_variance), (y, b, y_variance) = map(binned, points, (a, b), pooled((a, b), points))
        return Coarse(
            Pointwise(Scatter(x), Scatter(y)), a, b, Pointwise(self.y, Scatter(x)), x_variance + y_variance
        )

    @property
    def brief(self) -> bool:
        return self.x.size * self.y.size <= _hardware.BRIEF

    def tilt(self, f: Vector, g: Vector, a: Vector, b: Vector) -> Tilted:
        return self.held().tilt(f, g, a, b)

    def means(self, f: Vector, g: Vector, a: Vector, b: Vector) -> Means:
        return self.held().means(f, g, a, b)
