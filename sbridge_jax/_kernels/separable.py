"""The Gaussian kernel between lattices, which is never formed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arrays import inverse_cdf, log_mass, map_tiles
from .._sites import Lattice
from .base import LEAST_RATIO, Absorbed, Coarse, Means, Vector, unabsorbed
from .logsum import with_mass
from .passes import gaussian_pass, linearised_pass, quick_pass
from .squares import Gaussian

_MERGED = 4  # cells along each axis, in a coarse cell
_WORTH_COARSENING = 2**14  # cells


class Separable(Gaussian):
    """One pass for each axis."""

    x: Lattice
    y: Lattice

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

    def coarsened(self, a: Vector, b: Vector) -> Coarse | None:
        if min(self.shape) < _WORTH_COARSENING:
            return None
        (x, a, x_variance), (y, b, y_variance) = _merged(self.x, a), _merged(self.y, b)
        return Coarse(Separable(x, y), a, b, Separable(self.y, x), (x_variance + y_variance).max())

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


def _merged(lattice: Lattice, mass: Vector) -> tuple[Lattice, Vector, Vector]:
    """The coarse lattice, its masses, and for each axis the variance within a coarse cell."""
    axes, variances, mass = [], [], mass.reshape(lattice.shape)
    for k, axis in enumerate(lattice.axes):
        spare = -len(axis) % _MERGED
        groups = jnp.pad(axis, (0, spare), mode="edge").reshape(-1, _MERGED)
        mass = jnp.pad(mass, [(0, spare * (j == k)) for j in range(mass.ndim)])
        mass = mass.reshape(*mass.shape[:k], -1, _MERGED, *mass.shape[k + 1 :]).sum(axis=k + 1)
        axes, variances = [*axes, groups.mean(axis=1)], [*variances, groups.var(axis=1).mean()]
    return Lattice(tuple(axes)), mass.ravel(), jnp.stack(variances)
