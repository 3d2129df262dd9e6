"""A Gaussian kernel too large to hold. Memory is linear in the number of points, also in derivatives."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._inputs.sites import Scatter, Sites
from ..._jax import control, hardware
from ..._jax.alike import alike, map_alike
from ..._jax.batching import batch_max, pooled
from ..._jax.eager import namespace, on_host
from ..._jax.module import replaced
from ..._jax.series import stacked
from ..._numerics.arrays import Count, Scalar, Vector, dot
from ..._numerics.logs import log_mass, unit_mass
from ..._numerics.reductions import any_of
from ..base import Variants, capped_ratio, plan_by_log_apply
from ..dense import Absorbing, Scaling
from ..sweeper import Absorbed, CoarseProblem, PlanOperator, Rows, Sums, Sweeper
from .base import Gaussian
from .blocks import LEAF, Order, centroids, in_blocks, tree_order
from .entries import FEW_AXES, Points, cancels, widened
from .pointwise import Pointwise
from .strips import NARROW, Form, Strips, can_skip

_MOST_SHARED = 2**28  # entries of a kernel that a batch holds in common
# What strips leave out is at most eps of a column's mass. Beside this much more, that hardly shows.
_STARVED = 1e3


class Streamed(Gaussian):
    """Recomputed in strips of rows, with the points in the order of a k-d tree."""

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

    def strips(self, form: Form | None = None) -> Strips:
        return Strips(self.x.points(), self.y.points(), self.orders, form or self.form)

    def transpose(self) -> "Streamed":
        return Streamed(self.y, self.x, (self.orders[1], self.orders[0]), self.form)

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        return self.strips().log_apply(potential, mass)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        return plan_by_log_apply(self, f, g, a, b)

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
        on_accelerator = hardware.sizes().waits_for_host
        sweeps = (_fixed_sweeps if on_accelerator else _adaptive_sweeps)(kernel, rows, b)
        return Absorbed.nothing(rows.mass, b, sweeps, lambda f, g: _squares(kernel, f, g, rows.mass, b))

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        onward = self.kernel.strips()
        back = self.kernel.transpose().strips()
        row_ratios = capped_ratio(f + onward.log_sum(g, b)[0], a)
        column_ratios = capped_ratio(g + back.log_sum(f, a)[0], b)

        def round_trip(values: Vector, weights: Vector) -> Vector:
            return back.round_trip(f, a, b * weights * column_ratios**2, values) / unit_mass(a)

        return PlanOperator(
            rows=lambda values: row_ratios * onward.mean(g, b, values),
            columns=lambda values: column_ratios * back.mean(f, a, values),
            ratios=(row_ratios, column_ratios),
            round_trip=round_trip,
            diagonal=lambda weights: _squares(self.kernel.transpose(), g, f, b * weights, a),
        )

    def coarsened(self, a: Vector, b: Vector) -> CoarseProblem:
        x, y = self.kernel.x.points(), self.kernel.y.points()
        row_order, column_order = self.kernel.orders
        row_weights, column_weights = pooled((a, b), (x, y))
        row_centres, merge_rows, row_variance = _clusters(x, row_order, row_weights)
        column_centres, merge_columns, column_variance = _clusters(y, column_order, column_weights)
        return CoarseProblem(
            sweeper=Absorbing(Pointwise(row_centres, column_centres), None),
            prolongation=Pointwise(self.kernel.y, row_centres),
            merge_rows=merge_rows,
            merge_columns=merge_columns,
            cluster_variance=row_variance + column_variance,
        )


def _adaptive_sweeps(kernel: Streamed, rows: Rows, b: Vector) -> list[Callable]:
    """For a CPU, where exponentials are dear: one pass serves both ways, unless a column is starved."""
    eps = jnp.finfo(b.dtype).eps

    def next_form(log_ratio: Vector) -> Count:
        (starved,) = any_of((b > 0) & (log_ratio < math.log(_STARVED * eps)))
        return batch_max(starved).astype(jnp.int32)

    def one_pass(g: Vector) -> Sums:
        row_sums, marginal = kernel.strips().sweep(g, b, rows)
        # The marginal is at most this, so a starved column's step cannot overshoot.
        log_ratio = jnp.log(jnp.where(b > 0, marginal / unit_mass(b), 1).clip(min=eps))
        return Sums(row_sums, log_ratio, jnp.array(True), next_form(log_ratio))

    def two_passes(g: Vector) -> Sums:
        row_sums, column_sums, _ = _both_ways(kernel, rows, b)(Form(), g)
        return Sums(row_sums, g + column_sums, jnp.array(True), next_form(g + column_sums))

    return [one_pass, two_passes]


def _fixed_sweeps(kernel: Streamed, rows: Rows, b: Vector) -> list[Callable]:
    """For an accelerator, where branches are dear: two passes, in which every strip has one width."""
    exact_whole, whole = _whole_forms(kernel)
    narrow = [whole[0]._replace(share=NARROW)] if can_skip(kernel.y.points()) else []
    both_ways = _both_ways(kernel, rows, b)

    def sweep(index: int, form: Form, g: Vector) -> Sums:
        row_sums, column_sums, needed = both_ways(form, g)
        # A stage that has left the narrow form stays away, and so need not bound its blocks.
        cheapest = len(narrow) + exact_whole
        if form in narrow:
            cheapest = jnp.where((needed <= NARROW) & (exact_whole == 0), 0, cheapest)
        return Sums(row_sums, g + column_sums, cheapest <= index, cheapest)

    return [functools.partial(sweep, *each) for each in enumerate([*narrow, *whole])]


def _both_ways(kernel: Streamed, rows: Rows, b: Vector) -> Callable[[Form, Vector], tuple]:
    """A map to the log sums along the rows and the columns, and the share of blocks that they needed."""
    onward = (kernel, b)
    back = (kernel.transpose(), rows.mass)
    directions = stacked([onward, back]) if alike(onward, back) else None

    def sweep(form: Form, g: Vector) -> tuple[Vector, Vector, Scalar]:
        def one_way(potential: Vector, direction: tuple[Streamed, Vector]) -> tuple[Vector, tuple]:
            log_sums, needed = direction[0].strips(form).log_sum(potential, direction[1])
            return rows.prox(log_sums).potential, (log_sums, needed)

        if directions:
            (row_sums, column_sums), needed = control.scan(one_way, g, directions)[1]
            return row_sums, column_sums, needed.max()
        f, (row_sums, needed) = one_way(g, onward)
        column_sums, needed_back = kernel.transpose().strips(form).log_sum(f, rows.mass)
        return row_sums, column_sums, jnp.maximum(needed, needed_back)

    return sweep


def _squares(kernel: Streamed, f: Vector, g: Vector, a: Vector, b: Vector) -> Vector:
    """Σ_i a_i b_j (exp(f_i + g_j) K_ij)², which is a sum under the kernel at half of its epsilon."""
    squared = kernel.transpose().tempered(jnp.asarray(0.5, f.dtype))
    form = Form(share=1.0) if hardware.sizes().waits_for_host else Form()
    log_sums = squared.strips(form).log_sum(2 * f, a)[0]
    # The sum is at most 1, but rounding can break that for far padding.
    return jnp.exp(jnp.minimum(log_sums + 2 * g + log_mass(b), 1))


def _clusters(points: Points, order: Order, weights: Vector) -> tuple[Scatter, Callable, Scalar]:
    """Nodes of the tree: their centres of mass, the sum over each, and the mean variance along an axis."""
    most = math.isqrt(hardware.sizes().dense) // 2
    length = max(LEAF, 1 << ((len(order) - 1) // most).bit_length()) if len(order) > most else 1

    def merge(values: Vector) -> Vector:
        return in_blocks(values, order, length, filler="constant").sum(axis=1)

    in_clusters = in_blocks(weights, order, length, filler="constant")
    centres, variances = centroids(in_blocks(points, order, length), in_clusters)
    return Scatter(centres), merge, dot(merge(weights), variances) / points.shape[1]
