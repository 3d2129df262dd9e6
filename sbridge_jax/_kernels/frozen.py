"""The plan of a kernel whose entries are known one by one, in the form that derivatives need.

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

from .._inputs.sites import Scatter
from .._jax import control
from .._jax.batching import batch_max, pooled
from .._jax.module import Module
from .._jax.rules import differentiated_by
from .._numerics.arrays import Scalar, Vector, dot
from .._numerics.logs import headroom, log_mass, scaled_mass
from .._numerics.tiles import map_tiles
from .base import Kernel, capped_ratio
from .dense import Dense, matrix_operator, raised, scalings
from .exact import LogMatrix
from .gaussian.base import Gaussian
from .gaussian.pointwise import Pointwise
from .gaussian.streamed import Streamed
from .sweeper import PlanOperator

_ROWS_AT_ONCE = 8  # for each member of a batch that has left the range of the matrix that it shares
_LEAST_SUM = 1.8  # headrooms below 1. A smaller sum may have lost terms to underflow


class Frozen(Module):
    """Its methods take f and g as what the potentials add to the `anchors`."""

    kernel: Kernel
    power: Scalar
    anchors: tuple[Vector, Vector]  # constants, which hold all but a little of the potentials
    shared: bool = eqx.field(static=True, default=False)  # by a batch. It changes only speed and memory

    @property
    def held(self) -> bool:
        """Whether the plan is read from a matrix, into which the anchors cancel exactly."""
        return not isinstance(self.kernel, Streamed)

    def _raised(self, exponent: LogMatrix) -> LogMatrix:
        return raised(exponent, self.power) if isinstance(self.kernel, Dense) else self.power * exponent

    def log_matrix(self, f: Vector, g: Vector) -> Float[Array, "n m"]:
        """Of the plan over the masses."""
        return self._raised(_shifted(self.kernel, *self.anchors) + (f[:, None] + g[None]))

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector, in_runs: bool = True) -> PlanOperator:
        """As `LogOperator.plan_operator`. Sums `in_runs` are slower, and keep more digits."""
        if isinstance(self.kernel, Streamed):
            return self.kernel.raised_plan(self.power, self.anchors[0] + f, self.anchors[1] + g, a, b)
        if not self.shared:
            return matrix_operator(self.log_matrix(f, g), jnp.zeros_like(f), jnp.zeros_like(g), a, b, in_runs)
        fixed = lax.stop_gradient(self.kernel.log_matrix())
        # One matrix, scaled to suit the batch's mean plan.
        mean_g, mean_b = pooled(lax.stop_gradient((self.anchors[1] + g, b)), fixed)
        row, column = scalings(fixed.T, mean_g + log_mass(mean_b), jnp.ones_like(f, bool))
        matrix = jnp.exp(self._raised(_shifted(self.kernel, row, column)))
        start = _Side(self.anchors[0], f, row, a)
        end = _Side(self.anchors[1], g, column, b)
        rows, row_ratios = self._one_way(start, end, self.kernel, matrix)
        columns, column_ratios = self._one_way(end, start, self.kernel.transpose(), matrix.T)
        return PlanOperator.of(rows, columns, (row_ratios, column_ratios))

    def transpose(self) -> "Frozen":
        return Frozen(self.kernel.transpose(), self.power, (self.anchors[1], self.anchors[0]), self.shared)

    def row_means(
        self, f: Vector, g: Vector, a: Vector, b: Vector, values: Float[Array, "m k"]
    ) -> Float[Array, "n k"]:
        """`plan_operator().rows` of each column. Between clouds, tiles are quicker than the whole matrix."""
        kernel = self.kernel
        if self.shared or not isinstance(kernel, Pointwise):
            return jax.vmap(self.plan_operator(f, g, a, b).rows, 1, 1)(values)

        def of_tile(tile: tuple[Array, ...]) -> Array:
            x, anchor, f, a = tile
            part = Frozen(Pointwise(Scatter(x), kernel.y), self.power, (anchor, self.anchors[1]))
            return jax.vmap(part.plan_operator(f, g, a, b, in_runs=False).rows, 1, 1)(values)

        return map_tiles(of_tile, (kernel.x.points(), self.anchors[0], f, a), len(g))

    def _one_way(
        self, here: "_Side", there: "_Side", kernel: Kernel, matrix: LogMatrix
    ) -> tuple[Callable[[Vector], Vector], Vector]:
        exponent = self.power * there.unabsorbed()
        top = lax.stop_gradient(exponent + log_mass(there.mass)).max()
        weights = scaled_mass(there.mass, exponent - top)
        sums = dot(matrix, weights)
        # A massless site has a derivative too, which the cap on its weight must not change.
        limit = _LEAST_SUM * headroom(sums.dtype)
        outside = batch_max(
            lax.stop_gradient((sums < jnp.exp(-limit)).any() | (exponent - top > limit).any())
        )
        sums = jnp.where(outside, 1, sums)
        ratios = capped_ratio(self.power * here.unabsorbed() + top + jnp.log(sums), here.mass)

        def by_rows(values: Vector) -> Vector:
            def one(kernel: Kernel, anchor: Vector, potential: Vector, mass: Vector) -> Vector:
                lone = Frozen(kernel, self.power, (anchor, there.anchor))
                return lone.plan_operator(potential, there.potential, mass, there.mass, False).rows(values)

            return _row_by_row(one, kernel, here.anchor, here.potential, here.mass)

        def apply(values: Vector) -> Vector:
            return control.cond(
                outside, by_rows, lambda values: ratios * (dot(matrix, weights * values) / sums), values
            )

        return apply, apply(jnp.ones_like(there.mass))


class _Side(NamedTuple):
    anchor: Vector
    potential: Vector
    absorbed: Vector  # into the shared matrix
    mass: Vector

    def unabsorbed(self) -> Vector:
        return (self.anchor - self.absorbed) + self.potential


def _differentiate_shifted(primals: tuple, tangents: tuple) -> tuple[LogMatrix, LogMatrix]:
    return _shifted(*primals), eqx.filter_jvp(type(primals[0]).log_matrix, primals[:1], tangents[:1])[1]


@differentiated_by(_differentiate_shifted)
def _shifted(kernel: Kernel, row: Vector, column: Vector) -> LogMatrix:
    """The log matrix plus two constant vectors."""
    return kernel.entries().plus(row, column)


def _row_by_row(function: Callable[..., Vector], kernel: Kernel, *vectors: Vector) -> Vector:
    """`function(kernel, *vectors)`, a few rows at a time."""

    @jax.checkpoint
    def one(parts: tuple) -> Scalar:
        row, *entries = (part[None] for part in parts)
        lone = Pointwise(Scatter(row), kernel.y) if isinstance(kernel, Gaussian) else Dense(row)
        return function(lone, *entries)[0]

    rows = kernel.x.points() if isinstance(kernel, Gaussian) else kernel.log_matrix()
    return lax.map(one, (rows, *vectors), batch_size=_ROWS_AT_ONCE)


def shared_log_apply(kernel: Kernel, potential: Vector, mass: Vector) -> Vector:
    """`kernel.log_apply` for a batch that shares the kernel, with no matrix for each member."""

    def by_rows() -> Vector:
        return _row_by_row(lambda row: row.log_apply(potential, mass), kernel)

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
