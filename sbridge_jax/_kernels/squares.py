"""What every form of the kernel exp(-|x - y|²/2) shares."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .. import _control
from .._arrays import Scalar, dot, inverse_cdf, map_tiles
from .._batching import batch_max
from .._sites import Sites
from .base import Kernel, Summary, Vector


class Gaussian(Kernel):
    """The kernel between two sets of sites."""

    x: Sites
    y: Sites

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.size, self.y.size

    @abc.abstractmethod
    def transpose(self) -> "Gaussian": ...

    def log_matrix(self) -> Float[Array, "n m"]:
        return log_gaussian(self.x.points(), self.y.points())

    def heated(self, heat: Scalar) -> "Gaussian":
        scaled = jax.tree.map(lambda coordinates: coordinates / jnp.sqrt(heat), (self.x, self.y))
        return eqx.tree_at(lambda kernel: (kernel.x, kernel.y), self, scaled)

    def summary(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Summary:
        return _summary(self.x.points(), self.y.points(), a, b)

    def draw(
        self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]
    ) -> Int[Array, " num"]:
        x, y = self.x.points(), self.y.points()
        uniform = jax.random.uniform(key, rows.shape, x.dtype)
        return map_tiles(
            lambda tile: inverse_cdf(log_gaussian(x[tile[0]], y) + log_weight[None], tile[1]),
            (rows, uniform),
            len(y),
        )


def widened(y: Float[Array, "m d"]) -> Float[Array, "_ m"]:
    """The part of `log_gaussian` that depends on `y` alone, for a caller with many tiles of x."""
    return lax.stop_gradient(_widen(y, 1, -(y**2).sum(axis=1) / 2).T)


@jax.custom_jvp
def log_gaussian(
    x: Float[Array, "n d"], y: Float[Array, "m d"], wide: Float[Array, "_ m"] | None = None
) -> Float[Array, "n m"]:
    """-|x_i - y_j|²/2. `wide` is `widened(y)`."""
    if x.shape[1] <= 4:
        first, *others = ((x[:, k, None] - y[None, :, k]) ** 2 for k in range(x.shape[1]))
        return -sum(others, first) / 2
    squares, wide = (x**2).sum(axis=1), widened(y) if wide is None else wide
    # Expanding the square gives a matrix product, but cancellation costs digits.
    cancels = jnp.maximum(squares.max(), -2 * wide[-1].min()) > float(jnp.finfo(x.dtype).eps) ** -0.5
    return _control.cond(
        batch_max(cancels), lambda: _by_differences(x, y), lambda: dot(_widen(x, -squares / 2, 1), wide)
    )


def _by_differences(x: Float[Array, "n d"], y: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """Four axes at a time, added in place: memory is reserved for this even when it does not run."""
    groups = [
        jnp.pad(z, ((0, 0), (0, -z.shape[1] % 4))).reshape(len(z), -1, 4).swapaxes(0, 1) for z in (x, y)
    ]
    zeros = jnp.zeros((len(x), len(y)), x.dtype)
    return _control.scan(lambda total, group: (total + log_gaussian(*group), None), zeros, groups)[0]


@log_gaussian.defjvp
def _differentiate_gaussian(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Matrix products, so that no derivative holds an (n, m, d) array.
    (x, y, _), (dx, dy, _) = primals, tangents
    from_x = dot(_widen(dx, -(x * dx).sum(axis=1)), _widen(y, 1).T)
    # The barrier keeps reverse mode from transposing the large matrix rather than the small one.
    from_y = dot(_widen(x, 1), lax.optimization_barrier(_widen(dy, -(y * dy).sum(axis=1)).T))
    return log_gaussian(*primals), from_x + from_y


def _widen(points: Float[Array, "n d"], *columns: Array | int) -> Float[Array, "n _"]:
    return jnp.column_stack([points, *(jnp.full(len(points), c, points.dtype) for c in columns)])


def _summary(x: Float[Array, "n d"], y: Float[Array, "m d"], a: Vector, b: Vector) -> Summary:
    def moments(points: Array, mass: Vector) -> tuple[Array, Array, Scalar]:
        widened = _widen(points, 1)
        products = dot(widened.T * mass[None], widened)
        mean, farthest = products[-1, :-1], jnp.where(mass > 0, (points**2).sum(axis=1), 0).max()
        return mean, products[:-1, :-1] - jnp.outer(mean, mean), farthest

    (x_mean, x_cov, x_far), (y_mean, y_cov, y_far) = moments(x, a), moments(y, b)
    mean = -(((x_mean - y_mean) ** 2).sum() + jnp.trace(x_cov + y_cov)) / 2
    blur = jnp.sqrt(jnp.abs(lax.stop_gradient(mean)))
    return Summary(mean, (x_cov * y_cov).sum(), x_far + y_far, jnp.array(False), blur)
