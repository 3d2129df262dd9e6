"""Sweeps on a matrix into which potentials have been absorbed, however it is stored."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.arrays import Vector
from .._numerics.logs import headroom, scaled_mass
from .sweeper import Absorbed, Rows, Sums

_SPAN = 0.85  # of the headroom. The rest is for the sum of many terms, and for uneven masses
_MOST_LOG = 10  # of an absorbed entry: more than the rounding of the largest potential that can be absorbed


class Scaled(NamedTuple):
    """The matrix M_ij = exp(row_i) K_ij exp(column_j), less the diagonal if that is given as `own`."""

    row_sums: Callable[[Vector], Vector]  # M @ w
    column_sums: Callable[[Vector], Vector]  # w @ M
    column_squares: Callable[[Vector], Vector]  # w² @ M²
    own: Vector | None  # in a sum with those who stay, each of many small moves would be rounded away

    @staticmethod
    def exp(logs: Array) -> Array:
        """Only rows with no mass can exceed 1, but for the rounding of the scalings."""
        return jnp.exp(jnp.minimum(logs, _MOST_LOG))


def absorbed(matrix: Scaled, row: Vector, column: Vector, rows: Rows, b: Vector, resolving: bool) -> Absorbed:
    own = matrix.own
    tiny = jnp.finfo(b.dtype).tiny
    span = _SPAN * headroom(b.dtype)

    def with_own(sums: Vector, weights: Vector) -> Vector:
        return jnp.maximum(sums if own is None else sums + own * weights, tiny)

    def sweep(g: Vector) -> Sums:
        weights = scaled_mass(b, g)
        row_sums = with_own(matrix.row_sums(weights), weights)
        weights = scaled_mass(rows.mass, rows.prox(jnp.log(row_sums) - row).log_share) / row_sums
        column_sums = with_own(matrix.column_sums(weights), weights)
        if not resolving:
            return Sums.of_only_form(jnp.log(row_sums), g + jnp.log(column_sums))
        # As a sum of two logarithms that cancel, a share near 1 would lose a digit.
        inside = g.clip(0, span)
        return Sums.of_only_form(jnp.log(row_sums), jnp.log(scaled_mass(column_sums, inside)) + (g - inside))

    def squares(f: Vector, g: Vector) -> Vector:
        roots = scaled_mass(jnp.sqrt(rows.mass), f)
        sums = matrix.column_squares(roots)
        return (sums if own is None else sums + (own * roots) ** 2) * scaled_mass(b, 2 * g)

    return Absorbed(row, column, span, (sweep,), squares)
