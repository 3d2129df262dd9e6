"""A Gaussian kernel too large to hold. Memory is linear in the number of points, also in derivatives."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._inputs.sites import Scatter, Sites
from ..._jax import control, hardware
from ..._jax.alike import alike, map_alike
from ..._jax.batching import batch_max, pooled
from ..._jax.eager import namespace, on_host
from ..._jax.module import replaced
from ..._jax.series import stacked
from ..._numerics.arrays import Count, Flag, Scalar, Vector, dot
from ..._numerics.logs import LOG_ZERO, log_mass, unit_mass
from ..._numerics.reductions import any_of
from ..._numerics.sampling import Draw
from ..base import Variants, capped_ratio
from ..dense import Absorbing, Scaling
from ..sweeper import Absorbed, CoarseProblem, PlanOperator, Rows, Sums, Sweeper
from .base import Gaussian
from .clusters import MOST_SMOOTHED, Clusters, smooth_step
from .derivatives import Side, log_apply, plan_product
from .entries import FEW_AXES, cancels, widened
from .pointwise import Pointwise
from .rejection import draw_columns
from .strips import NARROW, Form, can_skip
from .summation import Summation
from .tree import Order, tree_order

_MOST_SHARED = 2**28  # entries of a kernel that a batch holds in common
# What strips leave out is at most eps of a column's mass. Beside this much more, that hardly shows.
_STARVED = 1e3


class Streamed(Gaussian):
    """Recomputed at each use, with the points in an order that keeps neighbours together."""

    x: Sites
    y: Sites
    orders: tuple[Order, Order]
    form: Form = eqx.field(static=True, default=Form())

    @staticmethod
    def between(x: Sites, y: Sites) -> "Streamed":
        rows, columns = map_alike(tree_order, [x.points(), y.points()])
        return Streamed(x, y, (rows, columns))

    def resized(self, rows: int, columns: int) -> "Streamed":
        orders = _reordered(self.orders[0], rows), _reordered(self.orders[1], columns)
        return replaced(self, x=self.x.resized(rows), y=self.y.resized(columns), orders=orders)

    def summation(self) -> Summation:
        return Summation.of(self.x.points(), self.y.points(), self.orders, self.form)

    def clusters(self, a: Vector, b: Vector, most: int) -> tuple[Clusters, Clusters]:
        x, y = self.x.points(), self.y.points()
        a, b = pooled((a, b), (x, y))
        return Clusters.of(x, self.orders[0], a, most), Clusters.of(y, self.orders[1], b, most)

    def transpose(self) -> "Streamed":
        return Streamed(self.y, self.x, (self.orders[1], self.orders[0]), self.form)

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        columns = Side(self.y.points(), self.orders[1], potential)
        return log_apply(self.x.points(), self.orders[0], columns, mass, self.form)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        start, end = Side(self.x.points(), self.orders[0], f), Side(self.y.points(), self.orders[1], g)

        def rows(weights: Vector) -> Vector:
            return plan_product(start, end, (b * weights)[:, None], self.form)[:, 0]

        def columns(weights: Vector) -> Vector:
            return plan_product(end, start, (a * weights)[:, None], self.form)[:, 0]

        return PlanOperator.of(rows, columns, (rows(jnp.ones_like(b)), columns(jnp.ones_like(a))))

    def draw(self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]) -> Draw:
        if (blocks := lax.stop_gradient(self).summation().blocks) is None:
            return super().draw(key, rows, log_weight)
        x, y = self.x.points()[rows], self.y.points()
        occupied = log_weight > LOG_ZERO / 2
        weights = jnp.where(occupied, log_weight, 0), occupied.astype(x.dtype)
        chosen = draw_columns(key, lax.stop_gradient(x), blocks[1], *lax.stop_gradient(weights))
        log_terms = log_weight[chosen] - ((x - y[chosen]) ** 2).sum(axis=1) / 2
        return Draw(chosen, log_terms - self.log_apply(*weights)[rows])

    def variants(self) -> Variants:
        if not hardware.sizes().waits_for_host:
            return Variants.only(self)
        index, forms = _whole_forms(self)
        return Variants(index, tuple(dataclasses.replace(self, form=form) for form in forms))

    def sweeper(self, shared: bool) -> Sweeper:
        return Scaling(self) if shared and math.prod(self.shape) <= _MOST_SHARED else Streaming(self)


def _reordered(order: Any, size: int) -> Any:
    """An order of the first `size` sites. New ones come last."""
    order = on_host(order)
    xp = namespace(order)
    if size < order.shape[-1]:
        return xp.take_along_axis(order, xp.argsort(order >= size, stable=True)[..., :size], -1)
    new = np.arange(order.shape[-1], size, dtype=order.dtype)
    return xp.concatenate([order, np.broadcast_to(new, (*order.shape[:-1], len(new)))], -1)


def _whole_forms(kernel: Streamed) -> Variants:
    """Forms that keep every block."""
    x, y = kernel.x.points(), kernel.y.points()
    by_differences = Form(share=1.0, by_product=False)
    if x.shape[1] <= FEW_AXES:
        return Variants.only(by_differences)
    return Variants(cancels(x, widened(y)).astype(jnp.int32), (Form(1.0, by_product=True), by_differences))


class Streaming(Sweeper):
    """Sweeps strip by strip, in the log domain."""

    kernel: Streamed
    covers_any_range: ClassVar[bool] = True
    absorbs: ClassVar[bool] = False

    @property
    def terms(self) -> float:
        return float(math.prod(self.kernel.shape))

    def absorb(self, g: Vector, scale: Scalar, rows: Rows, b: Vector, resolving: bool) -> Absorbed:
        kernel = self.kernel.tempered(scale)
        summation = kernel.summation()
        if hardware.sizes().waits_for_host:
            sweeps = _fixed_sweeps(kernel, summation, rows, b)
        else:
            sweeps = _adaptive_sweeps(summation, rows, b)
        absorbed = Absorbed.nothing(
            rows.mass, b, sweeps, lambda f, g: _squares(summation, f, g, rows.mass, b)
        )
        if summation.blocks is None:
            return absorbed
        smooth = functools.partial(smooth_step, *kernel.clusters(rows.mass, b, MOST_SMOOTHED), g)
        # Only two passes can tell whether the lattice pays.
        return absorbed._replace(first_form=1, smooth_step=smooth)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        summation = self.kernel.summation()
        onward, back = summation.under(g, b), summation.transpose().under(f, a)
        row_ratios = capped_ratio(f + onward.log_sums().logs, a)
        column_ratios = capped_ratio(g + back.log_sums().logs, b)

        def round_trip(values: Vector, weights: Vector) -> Vector:
            if summation.blocks:
                return row_ratios * onward.mean(weights * column_ratios * back.mean(values))
            return back.summation.strips.round_trip(f, a, b * weights * column_ratios**2, values) / unit_mass(
                a
            )

        return PlanOperator(
            rows=lambda values: row_ratios * onward.mean(values),
            columns=lambda values: column_ratios * back.mean(values),
            ratios=(row_ratios, column_ratios),
            round_trip=round_trip,
            diagonal=lambda weights: _squares(back.summation, g, f, b * weights, a),
        )

    def coarsened(self, a: Vector, b: Vector) -> CoarseProblem:
        rows, columns = self.kernel.clusters(a, b, most=math.isqrt(hardware.sizes().dense) // 2)
        return CoarseProblem(
            sweeper=Absorbing(Pointwise(Scatter(rows.centres), Scatter(columns.centres)), None),
            prolongation=Pointwise(self.kernel.y, Scatter(rows.centres)),
            merge_rows=rows.sums,
            merge_columns=columns.sums,
            cluster_variance=dot(rows.mass, rows.variances) + dot(columns.mass, columns.variances),
        )


def _adaptive_sweeps(summation: Summation, rows: Rows, b: Vector) -> list[Callable]:
    """For a CPU, where exponentials are dear: one pass serves both ways, unless a column is starved or
    the lattice pays."""
    eps = jnp.finfo(b.dtype).eps

    def next_form(log_ratio: Vector) -> Count:
        (starved,) = any_of((b > 0) & (log_ratio < math.log(_STARVED * eps)))
        return batch_max(starved).astype(jnp.int32)

    def one_pass(g: Vector) -> Sums:
        row_sums, marginal = summation.strips.sweep(g, b, rows)
        # The marginal is at most this, so a starved column's step cannot overshoot.
        log_ratio = jnp.log(jnp.where(b > 0, marginal / unit_mass(b), 1).clip(min=eps))
        return Sums(row_sums, log_ratio, jnp.array(True), next_form(log_ratio))

    def two_passes(g: Vector) -> Sums:
        row_sums, log_ratio, _, pays = _both_ways(summation, rows, b, g)
        return Sums(row_sums, log_ratio, jnp.array(True), jnp.maximum(next_form(log_ratio), pays))

    return [one_pass, two_passes]


def _fixed_sweeps(kernel: Streamed, summation: Summation, rows: Rows, b: Vector) -> list[Callable]:
    """For an accelerator, where branches are dear: two passes, in which every strip has one width."""
    exact_whole, whole = _whole_forms(kernel)
    narrow = [whole[0]._replace(share=NARROW)] if can_skip(kernel.y.points()) else []

    def sweep(index: int, form: Form, g: Vector) -> Sums:
        row_sums, log_ratio, needed, _ = _both_ways(summation.in_form(form), rows, b, g)
        # A stage that has left the narrow form stays away, and so need not bound its blocks.
        cheapest = len(narrow) + exact_whole
        if form in narrow:
            cheapest = jnp.where((needed <= NARROW) & (exact_whole == 0), 0, cheapest)
        return Sums(row_sums, log_ratio, cheapest <= index, cheapest)

    return [functools.partial(sweep, *each) for each in enumerate([*narrow, *whole])]


def _both_ways(summation: Summation, rows: Rows, b: Vector, g: Vector) -> tuple[Vector, Vector, Scalar, Flag]:
    """The `rows` and `columns` of `Sums`, the share of blocks that they needed, and `Conditional.pays`."""
    form = summation.strips.form
    summation = summation.in_form(Form())  # which has no leaves
    onward, back = (summation, b), (summation.transpose(), rows.mass)

    def one_way(potential: Vector, direction: tuple[Summation, Vector]) -> tuple[Vector, Scalar, Flag]:
        conditional = direction[0].in_form(form).under(potential, direction[1])
        logs, _, needed = conditional.log_sums()
        return logs, needed, conditional.pays

    def answered(potential: Vector, direction: tuple[Summation, Vector]) -> tuple[Vector, tuple]:
        found = one_way(potential, direction)
        return rows.prox(found[0]).potential, found

    if alike(onward, back):
        logs, needed, pays = control.scan(answered, g, stacked([onward, back]))[1]
    else:
        f, first = answered(g, onward)
        logs, needed, pays = zip(first, one_way(f, back), strict=True)
    return logs[0], g + logs[1], jnp.maximum(*needed), pays[0]


def _squares(summation: Summation, f: Vector, g: Vector, a: Vector, b: Vector) -> Vector:
    """Σ_i a_i b_j (exp(f_i + g_j) K_ij)²."""
    form = Form(share=1.0) if hardware.sizes().waits_for_host else Form()
    log_sums = summation.transpose().squared().in_form(form).under(2 * f, a).log_sums().logs
    # The sum is at most 1, but rounding can break that for far padding.
    return jnp.exp(jnp.minimum(log_sums + 2 * g + log_mass(b), 1))
