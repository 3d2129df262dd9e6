"""The kernel exp(-|x - y|²/2): between points, and axis by axis between lattices."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arrays import Scalar, dot, inverse_cdf, log_mass, map_tiles
from .._batching import batch_max
from .._sites import Lattice, Sites
from .base import LEAST_RATIO, Absorbed, Kernel, Means, Summary, Tilted, Vector, unabsorbed
from .dense import Dense
from .logsum import with_mass
from .passes import gaussian_pass, linearised_pass, quick_pass

# The most entries of a kernel that is held in memory. Larger ones are streamed in tiles.
MAX_DENSE = 2**28


def gaussian(x: Sites, y: Sites) -> "Pointwise | Separable":
    """The fastest form of the kernel between two sets of sites."""
    if isinstance(x, Lattice) and isinstance(y, Lattice) and len(x.axes) > 1:
        return Separable(x, y)
    return Pointwise(x, y)


class Pointwise(Kernel):
    """The Gaussian kernel computed entry by entry."""

    x: Sites
    y: Sites

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.size, self.y.size

    @property
    def _fits(self) -> bool:
        return self.x.size * self.y.size <= MAX_DENSE

    def log_matrix(self) -> Float[Array, "n m"]:
        return log_gaussian(self.x.points(), self.y.points())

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

    def heated(self, heat: Scalar) -> "Pointwise":
        return jax.tree.map(lambda coordinates: coordinates / jnp.sqrt(heat), self)

    def summary(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Summary:
        return _summary(self.x.points(), self.y.points(), a, b)

    def absorb(self, g: Float[Array, " m"], a: Float[Array, " n"], b: Float[Array, " m"]) -> Absorbed:
        if self._fits:
            return Dense(self.transpose().log_matrix().T).absorb(g, a, b)
        return unabsorbed(self.log_apply, self.transpose().log_apply, a, b)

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

    def held(self) -> Kernel:
        return Dense(self.log_matrix()) if self._fits else self

    def shared(self) -> Kernel:
        if isinstance(self.x, Lattice) and isinstance(self.y, Lattice):
            return Separable(self.x, self.y)
        return Dense(self.log_matrix(), plain=True) if self._fits else self

    def tilt(self, f: Vector, g: Vector, a: Vector, b: Vector) -> Tilted:
        return self.held().tilt(f, g, a, b) if self._fits else super().tilt(f, g, a, b)

    def means(self, f: Vector, g: Vector, a: Vector, b: Vector) -> Means:
        return self.held().means(f, g, a, b) if self._fits else super().means(f, g, a, b)


class Separable(Kernel):
    """The Gaussian kernel between lattices, as one pass per axis."""

    x: Lattice
    y: Lattice

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.size, self.y.size

    def log_matrix(self) -> Float[Array, "n m"]:
        return log_gaussian(self.x.points(), self.y.points())

    def _stages(
        self, log_weight: Float[Array, " m"], along: Callable = gaussian_pass
    ) -> list[Float[Array, "..."]]:
        """The log weights on the columns' lattice, and after the pass along each axis in turn."""
        stages = [log_weight.reshape(self.y.shape)]
        for k, (x, y) in enumerate(zip(self.x.axes, self.y.axes, strict=True)):
            front = jnp.moveaxis(stages[-1], k, 0)
            passed = along(front.reshape(len(y), -1), x, y)
            stages.append(jnp.moveaxis(passed.reshape(len(x), *front.shape[1:]), 0, k))
        return stages

    def _quick_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        return self._stages(potential + log_mass(mass), quick_pass)[-1].ravel()

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        return with_mass(Partial(Separable.log_sum, self), potential, mass)

    def log_sum(self, log_weight: Float[Array, " m"]) -> Float[Array, " n"]:
        return self._stages(log_weight)[-1].ravel()

    @property
    def working_size(self) -> int:
        return max(self.shape) * max(*self.x.shape, *self.y.shape) // 4

    def transpose(self) -> "Separable":
        return Separable(self.y, self.x)

    def heated(self, heat: Scalar) -> "Separable":
        return jax.tree.map(lambda coordinates: coordinates / jnp.sqrt(heat), self)

    def summary(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Summary:
        return _summary(self.x.points(), self.y.points(), a, b)

    def absorb(self, g: Float[Array, " m"], a: Float[Array, " n"], b: Float[Array, " m"]) -> Absorbed:
        return unabsorbed(self._quick_apply, self.transpose()._quick_apply, a, b)

    def means(self, f: Vector, g: Vector, a: Vector, b: Vector) -> Means:
        (left, of_rows), (right, of_columns) = self._row_means(f, g, b), self.transpose()._row_means(g, f, a)
        return Means(of_rows, of_columns, (left, right))

    def _row_means(self, f: Vector, g: Vector, b: Vector) -> tuple[Vector, Callable[[Vector], Vector]]:
        passes = []

        def record(values: Array, x: Array, y: Array) -> Array:
            passed, linear = linearised_pass(values, x, y)
            passes.append(linear)
            return passed

        def mean(values: Vector) -> Vector:
            in_turn, size = iter(passes), jnp.maximum(jnp.abs(values).max(), 1e-30)
            return size * self._stages(values / size, lambda lines, *_: next(in_turn)(lines))[-1].ravel()

        log_ratio = f + self._stages(g + log_mass(b), record)[-1].ravel()
        return jnp.exp(log_ratio).clip(LEAST_RATIO, 1 / LEAST_RATIO), mean

    def draw(
        self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]
    ) -> Int[Array, " num"]:
        stages = self._stages(log_weight)

        def draw_tile(tile: tuple[Array, Array]) -> Array:
            # Undo the passes, last first: each turns one coordinate of a row into that of a column.
            index = list(jnp.unravel_index(tile[0], self.x.shape))
            for k in reversed(range(len(index))):
                line = jnp.moveaxis(stages[k], k, -1)[(*index[:k], *index[k + 1 :])]
                gaps = self.x.axes[k][index[k]][:, None] - self.y.axes[k][None]
                index[k] = inverse_cdf(jnp.atleast_2d(line) - gaps**2 / 2, tile[1][:, k])
            return jnp.ravel_multi_index(tuple(index), self.y.shape, mode="clip")

        uniform = jax.random.uniform(key, (len(rows), len(self.x.axes)), log_weight.dtype)
        return map_tiles(draw_tile, (rows, uniform), max(self.y.shape))


@jax.custom_jvp
def log_gaussian(x: Float[Array, "n d"], y: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """-|x_i - y_j|²/2."""
    if x.shape[1] <= 4:
        first, *others = ((x[:, k, None] - y[None, :, k]) ** 2 for k in range(x.shape[1]))
        return -sum(others, first) / 2
    x_squares, y_squares = (x**2).sum(axis=1), (y**2).sum(axis=1)
    # Expanding the square gives a matrix product, but cancellation costs digits.
    cancels = jnp.maximum(x_squares.max(), y_squares.max()) > float(jnp.finfo(x.dtype).eps) ** -0.5
    return lax.cond(
        batch_max(cancels),
        lambda: _by_differences(x, y),
        lambda: dot(_widen(x, -x_squares / 2, 1), _widen(y, 1, -y_squares / 2).T),
    )


def _by_differences(x: Float[Array, "n d"], y: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """Four axes at a time, added in place: memory is reserved for this even when it does not run."""
    groups = [
        jnp.pad(z, ((0, 0), (0, -z.shape[1] % 4))).reshape(len(z), -1, 4).swapaxes(0, 1) for z in (x, y)
    ]
    zeros = jnp.zeros((len(x), len(y)), x.dtype)
    return lax.scan(lambda total, group: (total + log_gaussian(*group), None), zeros, groups)[0]


@log_gaussian.defjvp
def _differentiate_gaussian(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Matrix products, so that no derivative holds an (n, m, d) array.
    (x, y), (dx, dy) = primals, tangents
    from_x = dot(_widen(dx, -(x * dx).sum(axis=1)), _widen(y, 1).T)
    # The barrier keeps reverse mode from transposing the large matrix rather than the small one.
    from_y = dot(_widen(x, 1), lax.optimization_barrier(_widen(dy, -(y * dy).sum(axis=1)).T))
    return log_gaussian(x, y), from_x + from_y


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
