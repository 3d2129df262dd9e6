"""A Gaussian kernel too large to hold. Memory is linear in the number of points, also in derivatives."""

import functools
import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._inputs.sites import Scatter, Sites
from ..._jax import hardware
from ..._jax.alike import map_alike
from ..._jax.batching import batch_max, pooled
from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.logs import unit_mass
from ..._numerics.reductions import any_of
from ..base import Variants, capped_ratio, plan_by_log_apply
from ..dense import Absorbing, Scaling
from ..sweeper import Absorbed, CoarseProblem, PlanOperator, Rows, Sums, Sweeper
from .base import Gaussian
from .blocks import LEAF, Order, centroids, in_blocks, tree_order
from .entries import FEW_AXES, Points, cancels, widened
from .pointwise import Pointwise
from .strips import Form, Strips, shares_to_keep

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
        return Streamed(x, y, tuple(map_alike(tree_order, [x.points(), y.points()])))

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
        index, ways = _ways_to_compute(self)
        return Variants(index, tuple(Streamed(self.x, self.y, self.orders, Form(1.0, way)) for way in ways))

    def sweeper(self, shared: bool) -> Sweeper:
        return Scaling(self) if shared and math.prod(self.shape) <= _MOST_SHARED else Streaming(self)


def _ways_to_compute(kernel: Streamed) -> Variants:
    """The values of `Form.by_product`."""
    x, y = kernel.x.points(), kernel.y.points()
    if x.shape[1] <= FEW_AXES:
        return Variants.only(False)
    return Variants(cancels(x, widened(y)).astype(jnp.int32), (True, False))


class Streaming(Sweeper):
    """One exponential of each strip serves both directions, unless a column is starved of mass."""

    kernel: Streamed
    covers_any_range: ClassVar[bool] = True

    @property
    def terms(self) -> float:
        return float(math.prod(self.kernel.shape))

    def absorb(self, g: Vector, scale: Scalar, rows: Rows, b: Vector) -> Absorbed:
        kernel = self.kernel.tempered(scale)
        shares = shares_to_keep(kernel.y.points())
        way, ways = _ways_to_compute(kernel)
        # The last form takes a second pass for the columns, which is exact also where one is starved.
        second_pass = len(shares) * len(ways)
        eps = jnp.finfo(b.dtype).eps
        careful = Form(shares[-1], None if shares[-1] is None else ways[-1])

        def sweep(index: int, form: Form, g: Vector) -> Sums:
            row_sums, marginal, needed = kernel.strips(form).sweep(g, b, rows)
            ratio = jnp.where(b > 0, marginal / unit_mass(b), 1)
            too_narrow = sum((needed > share for share in shares[:-1] if share), jnp.int32(0))
            cheapest = way * len(shares) + too_narrow
            next_form = jnp.where(batch_max(any_of(ratio < _STARVED * eps)[0]), second_pass, cheapest)
            if index == second_pass:
                f = rows.prox(row_sums).potential
                column_sums = kernel.transpose().strips(careful).log_sum(f, rows.mass)
                return Sums(row_sums, column_sums, jnp.array(True), next_form)
            exact = (way <= index // len(shares)) & (too_narrow <= index % len(shares))
            # The marginal is at most this, so a starved column's step cannot overshoot.
            return Sums(row_sums, jnp.log(jnp.maximum(ratio, eps)) - g, exact, next_form)

        forms = [Form(share, each) for each in ways for share in shares] + [careful]
        sweeps = [functools.partial(sweep, index, form) for index, form in enumerate(forms)]
        return Absorbed.nothing(
            rows.mass, b, sweeps, lambda f, g: kernel.strips().squares(f, g, rows.mass, b)
        )

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        onward, back = self.kernel.strips(), self.kernel.transpose().strips()
        row_ratios = capped_ratio(f + onward.log_sum(g, b), a)
        column_ratios = capped_ratio(g + back.log_sum(f, a), b)

        def round_trip(values: Vector, weights: Vector) -> Vector:
            return back.round_trip(f, a, b * weights * column_ratios**2, values) / unit_mass(a)

        return PlanOperator(
            rows=lambda values: row_ratios * onward.mean(g, b, values),
            columns=lambda values: column_ratios * back.mean(f, a, values),
            ratios=(row_ratios, column_ratios),
            round_trip=round_trip,
            diagonal=lambda weights: back.squares(g, f, b * weights, a),
        )

    def coarsened(self, a: Vector, b: Vector) -> CoarseProblem:
        x, y = self.kernel.x.points(), self.kernel.y.points()
        row_order, column_order = self.kernel.orders
        row_weights, column_weights = pooled((a, b), (x, y))
        row_centres, merge_rows, row_variance = _clusters(x, row_order, row_weights)
        column_centres, merge_columns, column_variance = _clusters(y, column_order, column_weights)
        orders = column_order, jnp.arange(row_centres.size, dtype=jnp.int32)
        return CoarseProblem(
            sweeper=Absorbing(Pointwise(row_centres, column_centres), None),
            prolongation=Streamed(self.kernel.y, row_centres, orders),
            merge_rows=merge_rows,
            merge_columns=merge_columns,
            cluster_variance=row_variance + column_variance,
        )


def _clusters(points: Points, order: Order, weights: Vector) -> tuple[Scatter, Callable, Scalar]:
    """Nodes of the tree: their centres of mass, the sum over each, and the mean variance along an axis."""
    most = math.isqrt(hardware.sizes().dense) // 2
    length = max(LEAF, 1 << ((len(order) - 1) // most).bit_length()) if len(order) > most else 1

    def merge(values: Vector) -> Vector:
        return in_blocks(values, order, length, filler="constant").sum(axis=1)

    in_clusters = in_blocks(weights, order, length, filler="constant")
    centres, variances = centroids(in_blocks(points, order, length), in_clusters)
    return Scatter(centres), merge, dot(merge(weights), variances) / points.shape[1]
