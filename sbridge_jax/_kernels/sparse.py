"""Kernels given by some of their entries. Time and memory are linear in how many."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._jax import control
from .._jax.module import replaced
from .._numerics.arrays import Count, Scalar, Vector, dot
from .._numerics.logs import LOG_ZERO, headroom, log_mass, unit_mass
from .._numerics.reductions import bincount, running_totals
from .._numerics.sampling import Draw
from .base import Kernel, Summary, Variants
from .dense import unmasked
from .exact import Entries
from .scaled import Scaled, absorbed
from .sweeper import Absorbed, PlanOperator, Rows, Sweeper

Places = Int[Array, " entries"]
Values = Float[Array, " entries"]


class Sparse(Kernel):
    """The logarithms of some entries, in any order. Every other pair is forbidden, as is one with -inf."""

    rows: Places
    columns: Places
    log_values: Values
    sizes: tuple[int, int] = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        return self.sizes

    def transpose(self) -> "Sparse":
        return Sparse(self.columns, self.rows, self.log_values, (self.sizes[1], self.sizes[0]))

    def tempered(self, scale: Scalar) -> "Sparse":
        # Written so that a forbidden pair's infinity stays out of the derivative.
        allowed = self.log_values > LOG_ZERO
        return replaced(
            self, log_values=jnp.where(allowed, jnp.where(allowed, self.log_values, 0) / scale, -jnp.inf)
        )

    def log_matrix(self) -> Float[Array, "n m"]:
        rows = jnp.where(self.log_values > LOG_ZERO, self.rows, self.sizes[0])
        blank = jnp.full(self.sizes, -jnp.inf, self.log_values.dtype)
        return blank.at[rows, self.columns].set(self.log_values, mode="drop")

    def entries(self) -> Entries:
        return Entries.of(self.log_matrix())

    def row_sums(self, values: Values) -> Vector:
        return bincount(self.rows, values, self.sizes[0])

    def row_tops(self, values: Values) -> Vector:
        """The largest of each row, or 0 if it has none that is finite. Not differentiable."""
        tops = jax.ops.segment_max(lax.stop_gradient(values), self.rows, self.sizes[0])
        return jnp.where(jnp.isfinite(tops), tops, 0)

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        unit = unit_mass(mass)
        logits = self.log_values + (potential + jnp.log(unit))[self.columns]
        top = self.row_tops(jnp.where(mass[self.columns] > 0, logits, -jnp.inf))
        # Only massless columns can exceed `top`. They add nothing, but have a derivative.
        terms = jnp.exp(jnp.minimum(logits - top[self.rows], headroom(logits.dtype)))
        total = self.row_sums(terms * (mass / unit)[self.columns])
        return top + jnp.log(jnp.maximum(total, jnp.finfo(top.dtype).eps))

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        onward, back = self._given_row(f, g, a, b), self.transpose()._given_row(g, f, b, a)
        columns = self.transpose().row_sums
        operator = PlanOperator.of(
            rows=lambda weights: self.row_sums(onward * weights[self.columns]),
            columns=lambda weights: columns(back * weights[self.rows]),
            ratios=(self.row_sums(onward), columns(back)),
        )
        return operator._replace(
            diagonal=lambda weights: self.row_sums(onward * back * weights[self.columns])
        )

    def _given_row(self, f: Vector, g: Vector, a: Vector, b: Vector) -> Values:
        """The plan over the rows' masses."""
        unit = unit_mass(b)
        logits = self.log_values + (f[self.rows] + g[self.columns]) + jnp.log(unit)[self.columns]
        return jnp.exp(jnp.minimum(logits, headroom(logits.dtype))) * (b / unit)[self.columns]

    def summary(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Summary:
        """Among the entries alone, since independent draws would hardly ever meet one."""
        allowed = self.log_values > LOG_ZERO
        finite = jnp.where(allowed, self.log_values, 0)
        values = unmasked(finite)
        occupied = allowed & (a[self.rows] > 0) & (b[self.columns] > 0)
        weights = jnp.where(occupied, a[self.rows] * b[self.columns], 0)
        weights /= unit_mass(weights.sum())
        mean = dot(weights, values)
        largest = lax.stop_gradient(jnp.where(occupied, jnp.abs(finite), 0)).max()
        return Summary(
            mean, dot(weights, (values - mean) ** 2), largest, jnp.array(True), jnp.zeros_like(mean)
        )

    def reaches(self, mass: Float[Array, " m"]) -> Bool[Array, " n"]:
        return self.row_sums(((self.log_values > LOG_ZERO) & (mass[self.columns] > 0)).astype(mass.dtype)) > 0

    def draw(self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]) -> Draw:
        logits = self.log_values + log_weight[self.columns]
        weights = jnp.exp(logits - self.row_tops(logits)[self.rows])
        # Entries of no weight go last, so that no rounding can choose one.
        owners = jnp.where(weights > 0, self.rows, self.sizes[0])
        order = jnp.argsort(owners).astype(jnp.int32)
        owners = owners[order]
        totals = running_totals(owners, lax.stop_gradient(weights)[order])
        first, end = (jnp.searchsorted(owners, rows, side).astype(jnp.int32) for side in ("left", "right"))
        target = jax.random.uniform(key, rows.shape, weights.dtype) * totals[end - 1]

        def bisect(_: Count, span: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = span
            middle = low + (high - low) // 2
            short = (totals[middle] <= target) & (middle < high)
            return jnp.where(short, middle + 1, low), jnp.where(short, high, middle)

        chosen = order[control.fori_loop(0, self.sizes[1].bit_length(), bisect, (first, end - 1))[0]]
        return Draw(self.columns[chosen], jnp.log(weights[chosen] / self.row_sums(weights)[rows]))

    def largest_terms(
        self, potential: Vector, mass: Vector, count: int
    ) -> tuple[Int[Array, "n k"], Float[Array, "n k"]]:
        """As `Recomputed.largest_terms`."""
        logits = self.log_values + jnp.where(mass > 0, potential + log_mass(mass), -jnp.inf)[self.columns]
        order = jnp.lexsort((-lax.stop_gradient(logits), self.rows))
        every_row = jnp.arange(self.sizes[0] + 1, dtype=self.rows.dtype)
        starts = jnp.searchsorted(self.rows[order], every_row)
        places = starts[:-1, None] + jnp.arange(count)[None]
        chosen = jnp.take(order, places, mode="clip")
        return self.columns[chosen], jnp.where(places < starts[1:, None], self.log_values[chosen], -jnp.inf)

    def variants(self) -> Variants:
        return Variants.only(self)

    def sweeper(self, shared: bool) -> Sweeper:
        return SparseAbsorbing(self)


class SparseAbsorbing(Sweeper):
    """As `Absorbing`, on the entries alone."""

    kernel: Sparse
    covers_any_range: ClassVar[bool] = True
    absorbs: ClassVar[bool] = True

    @property
    def terms(self) -> float:
        return float(len(self.kernel.log_values))

    def absorb(self, g: Vector, scale: Scalar, rows: Rows, b: Vector, resolving: bool) -> Absorbed:
        kernel = self.kernel.tempered(scale)
        flipped = kernel.transpose()
        log_weight = jnp.where(b > 0, g + log_mass(b), -jnp.inf)
        row = -kernel.row_tops(kernel.log_values + log_weight[kernel.columns])
        column = -flipped.row_tops(kernel.log_values + jnp.where(rows.mass > 0, row, -jnp.inf)[kernel.rows])
        values = Scaled.exp(kernel.log_values + row[kernel.rows] + column[kernel.columns])
        own = None
        if resolving and len(row) == len(column):
            stays = kernel.rows == kernel.columns
            own = kernel.row_sums(jnp.where(stays, values, 0))
            values = jnp.where(stays, 0, values)
        matrix = Scaled(
            row_sums=lambda weights: kernel.row_sums(values * weights[kernel.columns]),
            column_sums=lambda weights: flipped.row_sums(values * weights[kernel.rows]),
            column_squares=lambda roots: flipped.row_sums((values * roots[kernel.rows]) ** 2),
            own=own,
        )
        return absorbed(matrix, row, column, rows, b, resolving)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        return self.kernel.plan_operator(f, g, a, b)

    def coarsened(self, a: Vector, b: Vector) -> None:
        return None
