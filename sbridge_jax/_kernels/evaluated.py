"""A kernel whose entries come from a function of two points, evaluated again at each use."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._jax.module import replaced
from .._numerics.arrays import Scalar, Vector, dot
from .._numerics.logs import LOG_ZERO
from .._numerics.sampling import Draw, draw_from_rows
from .._numerics.tiles import map_tiles
from .base import Summary, Variants, plan_by_log_apply
from .dense import Dense, unmasked
from .exact import Entries
from .gaussian.streaming import Recomputed, Streaming
from .gaussian.strips import Formula, Strips
from .gaussian.summation import Summation
from .sweeper import PlanOperator, Sweeper


class Evaluated(Recomputed):
    """Memory is linear in the number of points, also in derivatives."""

    x: Float[Array, "n _"]
    y: Float[Array, "m _"]
    formula: Formula

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.x), len(self.y)

    def _by_rows(self, function: Callable[[Dense], Any]) -> Any:
        return map_tiles(lambda x: function(Dense(self.formula(x, self.y))), self.x, len(self.y))

    def log_matrix(self) -> Float[Array, "n m"]:
        return self.formula(self.x, self.y)

    def entries(self) -> Entries:
        return Entries.of(self.log_matrix())

    def log_entries(self, columns: Int[Array, "n k"]) -> Float[Array, "n k"]:
        return jax.vmap(lambda x, y: self.formula(x[None], y)[0])(self.x, self.y[columns])

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        return self._by_rows(lambda tile: tile.log_apply(potential, mass))

    def transpose(self) -> "Evaluated":
        return Evaluated(self.y, self.x, self.formula.transpose())

    def tempered(self, scale: Scalar) -> "Evaluated":
        return replaced(self, formula=self.formula.times(1 / scale))

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        return plan_by_log_apply(self, f, g, a, b, in_mass=True)

    def summary(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Summary:
        def along(mass: Vector, tile: Dense) -> tuple[Vector, Vector, Vector, Array]:
            allowed = tile.log_kernel > LOG_ZERO
            finite = jnp.where(allowed, tile.log_kernel, 0)
            values, occupied = unmasked(finite), mass[None] > 0
            largest = lax.stop_gradient(jnp.where(occupied, jnp.abs(finite), 0)).max(axis=1)
            return dot(values, mass), dot(values**2, mass), largest, (occupied & ~allowed).any(axis=1)

        rows, squares, largest, forbids = self._by_rows(lambda tile: along(b, tile))
        columns = self.transpose()._by_rows(lambda tile: along(a, tile)[0])
        mean = dot(a, rows)
        return Summary(
            mean=mean,
            variance=dot(a, squares - rows**2) - dot(b, columns**2) + mean**2,
            largest=jnp.where(a > 0, largest, 0).max(),
            forbids=(forbids & (a > 0)).any(),
            rounding=jnp.zeros_like(mean),
        )

    def reaches(self, mass: Float[Array, " m"]) -> Bool[Array, " n"]:
        return lax.stop_gradient(self)._by_rows(lambda tile: tile.reaches(mass))

    def draw(self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]) -> Draw:
        return draw_from_rows(key, lambda some: self.formula(self.x[some], self.y), rows, log_weight)

    def variants(self) -> Variants:
        return Variants.only(self)

    def summation(self) -> Summation:
        rows, columns = (jnp.arange(size, dtype=jnp.int32) for size in self.shape)
        return Summation(Strips(self.x, self.y, (rows, columns), self.formula))

    def clusters(self, a: Vector, b: Vector, most: int) -> None:
        return None

    def sweeper(self, shared: bool) -> Sweeper:
        return Streaming(self)
