"""The named operations on a kernel that is recomputed in strips of rows.

Under a Gaussian, a strip leaves out the blocks of columns whose terms add up to less than one rounding
error of any row's sum. This is the portable pass. Nothing here is differentiable.
"""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._jax import control, hardware
from ..._jax.batching import batch_max
from ..._jax.module import Module
from ..._numerics.arrays import Count, Scalar, Vector, dot
from ..._numerics.logs import LOG_ZERO, exp_below, log_mass, scaled_mass, unit_mass
from ..._numerics.reductions import sums
from ..sweeper import Rows, map_sites
from .dealing import Columns, ColumnSums, Found, Layout, strip_height
from .entries import FEW_AXES, Points, by_differences, by_product, cancels, widened
from .envelope import Envelope, matter
from .tree import MOST_AXES, Order

BLOCK = 128  # columns that are kept or left out together
_FEWEST_BLOCKS = 8  # in a strip
_WIDTHS = 9  # the most that a strip chooses among. Each is compiled
_LISTED = 64  # terms of each row, in a shortlist
_BUCKETS = 1024  # of columns, whose best terms compete for it. Two large ones meet once in so many


class Formula(Module):
    """Log entries other than the Gaussian's, from two sets of points. -inf forbids a pair."""

    @abc.abstractmethod
    def __call__(self, x: Float[Array, "n _"], y: Float[Array, "m _"]) -> Float[Array, "n m"]: ...

    @abc.abstractmethod
    def transpose(self) -> "Formula": ...

    @abc.abstractmethod
    def times(self, factor: Scalar | float) -> "Formula": ...


class _Strip(NamedTuple):
    """Some rows, and the columns that matter to them."""

    logits: Float[Array, "rows columns"]  # log K_ij b_j exp(g_j)
    rows: Any  # whatever the operation needs to know of them
    values: Array  # and of the columns

    def terms(self) -> tuple[Float[Array, "rows columns"], Vector, Vector]:
        """Each row's weighted terms with 1 as the largest, their total, and the log of the true sum."""
        top = self.logits.max(axis=1)
        terms = exp_below(self.logits, top[:, None])
        total = jnp.maximum(dot(terms, jnp.ones_like(top, shape=terms.shape[1])), jnp.finfo(top.dtype).eps)
        return terms, total, top + jnp.log(total)


class LogSums(NamedTuple):
    logs: Float[Array, "*rows"]  # log Σ_j K_ij b_j exp(g_j)
    means: Float[Array, "*rows k"]  # P @ values


def _log_sums(strip: _Strip) -> tuple[LogSums, None]:
    terms, total, log_sums = strip.terms()
    return LogSums(log_sums, dot(terms, strip.values) / total[:, None]), None


def _sweep(strip: _Strip) -> tuple[Vector, ColumnSums]:
    terms, total, log_sums = strip.terms()
    return log_sums, _arrivals(strip.rows, terms, total, log_sums)


def _arrivals(rows: Rows, terms: Array, total: Vector, log_sums: Vector) -> ColumnSums:
    answer = rows.prox(log_sums)
    return ColumnSums(dot(scaled_mass(rows.mass, answer.log_share) / total, terms), answer.log_total)


def _listed_sweep(strip: _Strip) -> tuple[tuple, ColumnSums]:
    terms, total, log_sums = strip.terms()
    # Each column is dealt to a bucket, and its term's last bits are replaced by its turn. A plain maximum
    # then finds each bucket's best, several times faster than a selection would.
    buckets = min(_BUCKETS, terms.shape[1])
    turns = -(-terms.shape[1] // buckets)
    mask = (1 << turns.bit_length()) - 1
    dealt = jnp.pad(terms.astype(jnp.float32), ((0, 0), (0, -terms.shape[1] % buckets))).reshape(
        len(terms), turns, buckets
    )
    marked = (dealt.view(jnp.int32) & ~mask) | np.arange(turns, dtype=np.int32)[None, :, None]
    best, bucket = lax.top_k(marked.view(jnp.float32).max(axis=1), min(_LISTED, buckets))
    places = (best.view(jnp.int32) & mask) * buckets + bucket
    shares = jnp.take_along_axis(terms, places, axis=1, mode="fill", fill_value=0) / total[:, None]
    listed = jnp.take(strip.values, places, mode="clip"), shares
    return (log_sums, listed), _arrivals(strip.rows, terms, total, log_sums)


def _likeliest(count: int, strip: _Strip) -> tuple[tuple[Array, Array], None]:
    spare = (0, 0), (0, max(0, count - strip.logits.shape[1]))
    best, places = lax.top_k(jnp.pad(strip.logits, spare, constant_values=LOG_ZERO), count)
    return (jnp.take(strip.values, places, mode="clip"), best > LOG_ZERO / 2), None


def _round_trip(strip: _Strip) -> tuple[None, ColumnSums]:
    terms, total, _ = strip.terms()
    means = dot(terms, strip.values) / total
    return None, ColumnSums(dot(strip.rows * means / total, terms), jnp.zeros_like(total[0]))


class Strips(NamedTuple):
    """With P_ij ∝ K_ij b_j exp(g_j) and each row of P summing to 1."""

    x: Float[Array, "n _"]
    y: Float[Array, "m _"]
    orders: tuple[Order, Order]
    formula: Formula | None = None

    def transpose(self) -> "Strips":
        return Strips(
            self.y,
            self.x,
            (self.orders[1], self.orders[0]),
            self.formula and self.formula.transpose(),
        )

    @property
    def can_skip(self) -> bool:
        """Whether any block of the columns may be left out."""
        return self.formula is None and self.y.shape[1] <= MOST_AXES and len(self.y) > _FEWEST_BLOCKS * BLOCK

    def log_sums(self, g: Vector, b: Vector, values: Float[Array, "m k"]) -> LogSums:
        return self._visit(_log_sums, None, g, b, values).by_row

    def sweep(self, g: Vector, b: Vector, rows: Rows) -> tuple[Vector, Vector]:
        """The log sums, and the columns' marginal once the rows have answered them."""
        log_sums, by_column = self._visit(_sweep, rows, g, b)
        return log_sums, _marginal(by_column, rows, log_sums)

    def listed_sweep(self, g: Vector, b: Vector, rows: Rows) -> tuple[Vector, Vector, tuple[Array, Array]]:
        """`sweep`, and for each row most of the columns where P is largest, with P there."""
        (log_sums, listed), by_column = self._visit(
            _listed_sweep, rows, g, b, jnp.arange(len(b), dtype=jnp.int32)
        )
        return log_sums, _marginal(by_column, rows, log_sums), listed

    def likeliest(
        self, g: Vector, b: Vector, count: int
    ) -> tuple[Int[Array, "n count"], Bool[Array, "n count"]]:
        """For each row, the columns where P is largest, and whether each is one at all."""
        return self._visit(
            functools.partial(_likeliest, count), None, g, b, jnp.arange(len(b), dtype=jnp.int32)
        ).by_row

    def round_trip(self, g: Vector, b: Vector, weights: Vector, values: Vector) -> Vector:
        """(weights · (P @ values)) @ P."""
        return self._visit(_round_trip, weights, g, b, values).by_column.values

    def _visit(
        self,
        operation: Callable[[_Strip], tuple[Any, Any]],
        on_rows: Any,
        g: Vector,
        b: Vector,
        values: Array | None = None,
    ) -> Found:
        # Padding the terms to whole turns of the buckets instead would take as long as computing them.
        unit = max(_BUCKETS // BLOCK, 1) if operation is _listed_sweep and len(b) > _BUCKETS else 1
        columns = Columns(self.y, g, b, b if values is None else values)
        layout = Layout(self.orders, strip_height(self.x, on_rows, columns), BLOCK, unit)
        run = functools.partial(_over_strips, operation, self.can_skip)
        return layout.deal(run, self.formula, self.x, on_rows, columns)


def log_ratio_of(marginal: Vector, b: Vector) -> Vector:
    """Of a `sweep`'s marginal to the mass. It errs upward, so a starved column cannot overshoot."""
    return jnp.log(jnp.where(b > 0, marginal / unit_mass(b), 1).clip(min=jnp.finfo(b.dtype).eps))


def _marginal(by_column: ColumnSums, rows: Rows, log_sums: Vector) -> Vector:
    """Each strip has answered as if it were alone, and both marginals must have one total."""
    row_marginal = scaled_mass(rows.mass, rows.prox(log_sums).log_share)
    row_total, column_total = sums(row_marginal, by_column.values)
    return by_column.values * (row_total / unit_mass(column_total))


def _widths(count: int) -> list[int]:
    """How many blocks a strip may keep."""
    if hardware.sizes().waits_for_host:
        # Its compiler tunes each product, and narrower strips than these are all launches.
        return sorted({math.ceil(count / divisor) for divisor in (9, 3, 1)})
    # About two for each factor of e, so that a strip wastes a third of its work at most.
    steps = min(_WIDTHS, 1 + math.ceil(2 * math.log(count / _FEWEST_BLOCKS)))
    return sorted({int(width) for width in np.geomspace(_FEWEST_BLOCKS, count, steps).round()})


def _over_strips(
    operation: Callable, skips: bool, formula: Formula | None, x: Array, on_rows: Any, columns: Columns
) -> Found:
    count, _, dimension = columns.points.shape
    envelope = Envelope.of(columns.points.swapaxes(1, 2), columns.potential, columns.mass)
    every_point = columns.points.reshape(-1, dimension)
    widths = _widths(count) if skips else [count]
    wide = widened(every_point)

    def at_width(width: int, x: Points, on_rows: Any, ranking: Any, columns: Columns) -> tuple[Any, Any]:
        whole = width == count
        near = (columns if whole else Columns(*(part[ranking[:width]] for part in columns))).in_line()
        log_weight = near.potential + log_mass(near.mass)

        def as_product() -> Array:
            # The weights join the last row of one factor, which saves a pass over the strip.
            return by_product(x, (wide if whole else widened(near.points)).at[-1].add(log_weight))

        def as_differences() -> Array:
            return by_differences(x, near.points) + log_weight[None]

        if formula is not None:
            logits = jnp.maximum(formula(x, near.points), LOG_ZERO) + log_weight[None]
        elif dimension > FEW_AXES:
            logits = control.cond(
                cancels(x, wide if whole else widened(near.points)), as_differences, as_product
            )
        else:
            logits = as_differences()
        by_row, by_column = operation(_Strip(logits, on_rows, near.values))

        def in_place(values: Vector) -> Array:
            blocks = values.reshape(width, -1)
            return blocks if whole else jnp.zeros_like(columns.mass).at[ranking[:width]].set(blocks)

        return by_row, map_sites(in_place, by_column)

    branches = [functools.partial(at_width, width) for width in widths]

    def add(total: ColumnSums | None, strip: tuple[Points, Any]) -> tuple[ColumnSums | None, Any]:
        ranking, needed = _ranked(envelope, strip[0]) if skips else (None, jnp.int32(count))
        narrowest = (needed > jnp.array(widths)).sum()
        by_row, by_column = control.switch(narrowest, branches, *strip, ranking, columns)
        return total and total.plus(by_column), by_row

    gathers = operation in (_sweep, _listed_sweep, _round_trip)
    nothing = ColumnSums(jnp.zeros_like(columns.mass), jnp.full_like(columns.mass[0, 0], LOG_ZERO))
    by_column, by_row = control.scan(add, nothing if gathers else None, (x, on_rows))
    return Found(by_row, by_column)


def _ranked(envelope: Envelope, x: Points) -> tuple[Int[Array, " blocks"], Count]:
    """The blocks, with those that matter to the rows `x` first, and how many do."""
    kept = batch_max(matter(envelope.log_shares(x)))
    before = jnp.cumsum(kept, dtype=jnp.int32)
    places = jnp.arange(len(kept), dtype=jnp.int32)
    ranks = jnp.where(kept, before - 1, before[-1] + places - before)
    return jnp.zeros_like(places).at[ranks].set(places), before[-1]
