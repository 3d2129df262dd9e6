"""From costs to a kernel: each row's least cost is taken out, then each column's, and the rest is over -ε."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._inputs.conversion import repair
from .._jax.batching import pooled
from .._jax.module import replaced
from .._kernels.base import Kernel
from .._kernels.dense import Dense
from .._kernels.evaluated import Evaluated
from .._kernels.gaussian.strips import Formula
from .._kernels.sparse import Sparse
from .._numerics.arrays import Flag, Scalar, Vector, dot
from .._numerics.logs import reach
from .._numerics.tiles import map_tiles
from .costs import Costs, Points, TracedCost, pairwise_costs
from .sparse_costs import Pattern

Masses = tuple[Vector, Vector]


class Reduced(NamedTuple):
    kernel: Kernel
    offsets: tuple[Vector, Vector]
    undefined: Flag  # a cost between two masses is NaN or -inf
    underivable: Any = False  # as `pairwise_costs` finds


def from_matrix(costs: Costs, remainder: Costs | None, masses: Masses, epsilon: Scalar) -> Reduced:
    costs, undefined = _defined(costs)
    # As products, so that a batch of masses needs no matrix for each member.
    starts, ends = ((mass > 0).astype(costs.dtype) for mass in masses)
    found = dot(starts, dot(undefined.astype(costs.dtype), ends)) > 0
    fixed = lax.stop_gradient(costs)
    a, b = pooled(masses, fixed)
    rows = _least(fixed, b[None], axis=1)
    columns = _least(fixed - rows[:, None], a[:, None], axis=0)
    return Reduced(
        Dense(_logs(costs, rows[:, None], columns[None], remainder, epsilon)), (rows, columns), found
    )


def from_entries(
    pattern: Pattern, costs: Vector, remainder: Vector | None, masses: Masses, epsilon: Scalar
) -> Reduced:
    costs, undefined = _defined(costs)
    i, j = pattern.rows, pattern.columns
    found = (undefined & (masses[0][i] > 0) & (masses[1][j] > 0)).any()
    gains = Sparse(i, j, -lax.stop_gradient(costs), pattern.shape)
    a, b = pooled(masses, (i, j, gains.log_values))
    rows = -gains.row_tops(jnp.where(b[j] > 0, gains.log_values, -jnp.inf))
    columns = -gains.transpose().row_tops(jnp.where(a[i] > 0, gains.log_values + rows[i], -jnp.inf))
    return Reduced(
        replaced(gains, log_values=_logs(costs, rows[i], columns[j], remainder, epsilon)),
        (rows, columns),
        found,
    )


def held(cost: TracedCost, x: Points, y: Points, masses: Masses, epsilon: Scalar) -> Reduced:
    costs, underivable = pairwise_costs(cost, x, y)
    return from_matrix(costs, None, masses, epsilon)._replace(underivable=underivable)


def streamed(cost: TracedCost, x: Points, y: Points, masses: Masses, epsilon: Scalar) -> Reduced:
    a, b = masses

    def along_rows(tile: Points) -> tuple[Vector, Array, Array]:
        costs, underivable = pairwise_costs(cost, tile, y)
        costs, undefined = _defined(lax.stop_gradient(costs))
        return (
            _least(costs, b[None], axis=1),
            (undefined & (b[None] > 0)).any(axis=1),
            jnp.full(len(tile), underivable),
        )

    rows, undefined, underivable = map_tiles(along_rows, x, len(y))

    def along_columns(tile: Points) -> Vector:
        costs = _defined(pairwise_costs(*lax.stop_gradient((cost, x, tile)))[0])[0]
        return _least(costs - rows[:, None], a[:, None], axis=0)

    columns = map_tiles(along_columns, y, len(x))
    formula = _Costs(cost, epsilon, jnp.ones_like(epsilon), flipped=False)
    kernel = Evaluated(jnp.column_stack([x, rows]), jnp.column_stack([y, columns]), formula)
    return Reduced(kernel, (rows, columns), (undefined & (a > 0)).any(), underivable.any())


class _Costs(Formula):
    """Each point's last coordinate is its offset."""

    cost: TracedCost
    epsilon: Scalar
    factor: Scalar
    flipped: bool = eqx.field(static=True)

    def __call__(self, x: Float[Array, "n _"], y: Float[Array, "m _"]) -> Float[Array, "n m"]:
        if self.flipped:
            return self.transpose()(y, x).T
        costs = _defined(pairwise_costs(self.cost, x[:, :-1], y[:, :-1])[0])[0]
        rows, columns = lax.stop_gradient((x[:, -1, None], y[None, :, -1]))
        return _logs(costs, rows, columns, None, self.epsilon / self.factor)

    def transpose(self) -> "_Costs":
        return replaced(self, flipped=not self.flipped)

    def times(self, factor: Scalar | float) -> "_Costs":
        return replaced(self, factor=self.factor * factor)


def _defined(costs: Array) -> tuple[Array, Array]:
    """With 0 for each that is not, and where those are."""
    undefined = jnp.isnan(costs) | (costs == -jnp.inf)
    return repair(costs, ~undefined, 0), undefined


def _least(costs: Costs, mass: Array, axis: int) -> Vector:
    least = jnp.where(mass > 0, costs, jnp.inf).min(axis=axis)
    return jnp.where(least < jnp.inf, least, 0)


def _logs(costs: Array, rows: Array, columns: Array, remainder: Array | None, epsilon: Scalar) -> Array:
    allowed = costs < jnp.inf
    reduced = jnp.where(allowed, costs, 0) - rows - columns
    if remainder is not None:
        reduced += lax.stop_gradient(remainder)
    limit = lax.stop_gradient(epsilon) * reach(costs.dtype) ** 2
    return jnp.where(allowed, reduced.clip(-limit, limit) * (-1 / epsilon), -jnp.inf)
