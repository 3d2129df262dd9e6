"""A Gaussian kernel too large to hold. Memory is linear in the number of points, also in derivatives."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._inputs.sites import Sites
from ..._jax.alike import map_alike
from ..._jax.batching import pooled
from ..._jax.eager import namespace, on_host
from ..._jax.module import replaced
from ..._numerics.arrays import Scalar, Vector
from ..._numerics.logs import LOG_ZERO
from ..._numerics.sampling import Draw
from ..base import Variants
from ..dense import Scaling
from ..sweeper import PlanOperator, Sweeper
from . import fused
from .base import Gaussian
from .clusters import Clusters
from .derivatives import Side, log_apply, plan_product
from .rejection import draw_columns
from .streaming import Recomputed, Streaming
from .summation import Summation
from .tree import Order, tree_order

_MOST_SHARED = 2**28  # entries of a kernel that a batch holds in common


class Streamed(Gaussian, Recomputed):
    """Recomputed at each use, with the points in an order that keeps neighbours together."""

    x: Sites
    y: Sites
    orders: tuple[Order, Order]
    may_fuse: bool = eqx.field(static=True, default=True)

    @staticmethod
    def between(x: Sites, y: Sites) -> "Streamed":
        rows, columns = map_alike(tree_order, [x.points(), y.points()])
        return Streamed(x, y, (rows, columns))

    def resized(self, rows: int, columns: int) -> "Streamed":
        orders = _reordered(self.orders[0], rows), _reordered(self.orders[1], columns)
        return replaced(self, x=self.x.resized(rows), y=self.y.resized(columns), orders=orders)

    def summation(self) -> Summation:
        return Summation.of(self.x.points(), self.y.points(), self.orders, self.may_fuse)

    def clusters(self, a: Vector, b: Vector, most: int) -> tuple[Clusters, Clusters]:
        x, y = self.x.points(), self.y.points()
        a, b = pooled((a, b), (x, y))
        return Clusters.of(x, self.orders[0], a, most), Clusters.of(y, self.orders[1], b, most)

    def log_entries(self, columns: Int[Array, "n k"]) -> Float[Array, "n k"]:
        return -((self.x.points()[:, None] - self.y.points()[columns]) ** 2).sum(axis=2) / 2

    def transpose(self) -> "Streamed":
        return Streamed(self.y, self.x, (self.orders[1], self.orders[0]), self.may_fuse)

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        columns = Side(self.y.points(), self.orders[1], potential)
        return log_apply(self.x.points(), self.orders[0], columns, mass, self.may_fuse)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        return self.raised_plan(jnp.ones_like(f[0]), f, g, a, b)

    def raised_plan(self, power: Scalar, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        """As `Frozen.plan_operator`."""
        start, end = Side(self.x.points(), self.orders[0], f), Side(self.y.points(), self.orders[1], g)

        def rows(weights: Vector) -> Vector:
            return plan_product(start, end, (b * weights)[:, None], power, self.may_fuse)[:, 0]

        def columns(weights: Vector) -> Vector:
            return plan_product(end, start, (a * weights)[:, None], power, self.may_fuse)[:, 0]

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
        if not (self.may_fuse and fused.serves(self.x.points().dtype)):
            return Variants.only(self)
        return Variants(jnp.int32(0), (self, replaced(self, may_fuse=False)), needs_check=True)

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
