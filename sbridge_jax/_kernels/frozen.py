"""The plan of a kernel that is held as a matrix, in the form that derivatives need.

The plan is a_i b_j (K_ij exp(f_i + g_j)) ^ power. The power is 1 and has all of the derivative in the
temperature, of which the *frozen* K has none. The logarithm that it multiplies is small wherever there is
mass, though its three terms may be huge. Differentiated apart, they would leave nothing but rounding.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._jax import control
from .._jax.batching import batch_max, pooled
from .._numerics.arrays import Scalar, Vector, dot
from .._numerics.logs import headroom, log_mass, scaled_mass
from .base import Kernel, capped_ratio
from .dense import Dense, LogMatrix, matrix_operator, raised, scalings
from .sweeper import PlanOperator

_ROWS_AT_ONCE = 8  # for each member of a batch that has left the range of the matrix that it shares
_LEAST_SUM = 1.8  # headrooms below 1. A smaller sum may have lost terms to underflow


class Frozen(eqx.Module):
    kernel: Kernel
    power: Scalar
    shared: bool = eqx.field(static=True, default=False)  # by a batch. It changes only speed and memory

    def _exponent(self, log_kernel: LogMatrix, f: Vector, g: Vector) -> LogMatrix:
        total = log_kernel + (f[:, None] + g[None])
        return raised(total, self.power) if isinstance(self.kernel, Dense) else self.power * total

    def log_matrix(self, f: Vector, g: Vector) -> Float[Array, "n m"]:
        """Of the plan over the masses."""
        return self._exponent(self.kernel.log_matrix(), f, g)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector, in_runs: bool = True) -> PlanOperator:
        """As `LogOperator.plan_operator`. Sums `in_runs` are slower, and keep more digits."""
        if not self.shared:
            return matrix_operator(self.log_matrix(f, g), jnp.zeros_like(f), jnp.zeros_like(g), a, b, in_runs)
        log_kernel = self.kernel.log_matrix()
        fixed = lax.stop_gradient(log_kernel)
        # One matrix, scaled to suit the batch's mean plan.
        mean_g, mean_b = pooled(lax.stop_gradient((g, b)), fixed)
        row, column = scalings(fixed.T, mean_g + log_mass(mean_b), jnp.ones_like(f, bool))
        matrix = jnp.exp(self._exponent(log_kernel, row, column))
        rows, row_ratios = self._one_way(_Side(f, row, a), _Side(g, column, b), log_kernel, matrix)
        columns, column_ratios = self._one_way(_Side(g, column, b), _Side(f, row, a), log_kernel.T, matrix.T)
        return PlanOperator.of(rows, columns, (row_ratios, column_ratios))

    def _one_way(
        self, here: "_Side", there: "_Side", log_kernel: LogMatrix, matrix: LogMatrix
    ) -> tuple[Callable[[Vector], Vector], Vector]:
        exponent = self.power * (there.potential - there.absorbed)
        top = lax.stop_gradient(exponent + log_mass(there.mass)).max()
        weights = scaled_mass(there.mass, exponent - top)
        sums = dot(matrix, weights)
        # A massless site has a derivative too, which the cap on its weight must not change.
        limit = _LEAST_SUM * headroom(sums.dtype)
        outside = batch_max(
            lax.stop_gradient((sums < jnp.exp(-limit)).any() | (exponent - top > limit).any())
        )
        sums = jnp.where(outside, 1, sums)
        ratios = capped_ratio(self.power * (here.potential - here.absorbed) + top + jnp.log(sums), here.mass)

        def by_rows(values: Vector) -> Vector:
            @jax.checkpoint
            def one(row: tuple[Vector, Scalar, Scalar]) -> Scalar:
                logs, potential, mass = (part[None] for part in row)
                exponent = self._exponent(logs, potential, there.potential)
                zeros = jnp.zeros_like(potential), jnp.zeros_like(there.mass)
                return matrix_operator(exponent, *zeros, mass, there.mass, False).rows(values)[0]

            return lax.map(one, (log_kernel, here.potential, here.mass), batch_size=_ROWS_AT_ONCE)

        def apply(values: Vector) -> Vector:
            return control.cond(
                outside, by_rows, lambda values: ratios * (dot(matrix, weights * values) / sums), values
            )

        return apply, apply(jnp.ones_like(there.mass))


class _Side(NamedTuple):
    potential: Vector
    absorbed: Vector  # into the shared matrix
    mass: Vector


def shared_log_apply(kernel: Kernel, potential: Vector, mass: Vector) -> Vector:
    """`kernel.log_apply` for a batch that shares the kernel, with no matrix for each member."""

    def by_rows() -> Vector:
        def one(row: Vector) -> Scalar:
            return Dense(row[None]).log_apply(potential, mass)[0]

        return lax.map(one, log_kernel, batch_size=_ROWS_AT_ONCE)

    log_kernel = kernel.log_matrix()
    mean_potential, mean_mass = pooled((potential, mass), log_kernel)
    row, column = scalings(
        log_kernel.T, mean_potential + log_mass(mean_mass), jnp.ones(len(log_kernel), bool)
    )
    log_weight = potential - column + log_mass(mass)
    top = log_weight.max()
    log_sums = jnp.log(dot(jnp.exp(log_kernel + (row[:, None] + column[None])), jnp.exp(log_weight - top)))
    outside = batch_max((log_sums < -_LEAST_SUM * headroom(mass.dtype)).any())
    return control.cond(outside, by_rows, lambda: log_sums + top - row)
