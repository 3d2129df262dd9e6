"""The Gaussian kernel between sites that are few enough to hold it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._inputs.sites import Lattice, Scatter, Sites
from ..._jax import hardware
from ..._jax.batching import pooled
from ..._numerics.arrays import Scalar, Vector
from ..._numerics.logs import unit_mass
from ..._numerics.reductions import bincount, largest, total
from ..._numerics.tiles import map_tiles
from ..base import Variants
from ..dense import Absorbing, Dense, Scaling
from ..sweeper import CoarseProblem, PlanOperator, Sweeper
from .base import Gaussian, spread_of
from .entries import log_gaussian, with_columns
from .separable import Separable
from .tree import LEAF

_MOST_BINNED_AXES = 3  # with more, cells of a few points each are as wide as the cloud
_BINNED_REACH = 3  # standard deviations. Points beyond join the outermost cells


class Pointwise(Gaussian):
    """Computed entry by entry, and held as a matrix while the loop runs."""

    x: Sites
    y: Sites

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        y = self.y.points()
        return map_tiles(
            lambda x: Dense(log_gaussian(x, y)).log_apply(potential, mass), self.x.points(), len(y)
        )

    def log_sum(self, log_weight: Float[Array, " m"]) -> Float[Array, " n"]:
        """`log_apply` with a mass of 1 everywhere."""
        return self.log_apply(log_weight, jnp.ones_like(log_weight))

    @property
    def working_size(self) -> int:
        """About how many numbers an apply holds."""
        return self.x.size * self.y.size

    def transpose(self) -> "Pointwise":
        return Pointwise(self.y, self.x)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        return Dense(self.log_matrix()).plan_operator(f, g, a, b)

    def variants(self) -> Variants:
        return Variants.only(Dense(self.log_matrix()))

    def sweeper(self, shared: bool) -> Sweeper:
        if shared and isinstance(self.x, Lattice) and isinstance(self.y, Lattice):
            return Separable(self.x, self.y).sweeper(shared)
        if shared:
            return Scaling(self)
        many = min(self.shape) >= hardware.sizes().coarsened
        return Absorbing(self, _binned if many and self.x.points().shape[1] <= _MOST_BINNED_AXES else None)


def _binned(kernel: Pointwise, a: Vector, b: Vector) -> CoarseProblem:
    """Points merged in the cells of a lattice, which is far quicker than a tree in few dimensions."""
    x, y = kernel.x.points(), kernel.y.points()
    row_weights, column_weights = pooled((a, b), (x, y))
    row_centres, merge_rows, row_variance = _bins(x, row_weights)
    column_centres, merge_columns, column_variance = _bins(y, column_weights)
    return CoarseProblem(
        sweeper=Absorbing(Pointwise(row_centres, column_centres), None),
        prolongation=Pointwise(kernel.y, row_centres),
        merge_rows=merge_rows,
        merge_columns=merge_columns,
        cluster_variance=row_variance + column_variance,
    )


def _bins(points: Float[Array, "n d"], weights: Vector) -> tuple[Scatter, Callable, Scalar]:
    """The cells' centres of mass, the sum over each cell, and the mean variance in one along an axis."""
    size, dimension = points.shape
    side = round((size / LEAF) ** (1 / dimension))
    occupied = weights[:, None] > 0
    mean, covariance, _ = spread_of(points, weights)
    points = jnp.where(occupied, points - mean[None], 0)
    radius = _BINNED_REACH * jnp.sqrt(jnp.abs(jnp.stack([covariance[k, k] for k in range(dimension)])))
    below, above = jnp.minimum(largest(-points), radius), jnp.minimum(largest(points), radius)
    places = jnp.nan_to_num(side * (points + below[None]) / (above + below)[None]).clip(0, side - 1)
    cells = jnp.ravel_multi_index(tuple(places.astype(jnp.int32).T), (side,) * dimension, mode="clip")

    def merge(values: Vector) -> Vector:
        return bincount(cells, values, side**dimension)

    moments = jax.vmap(merge, 1, 1)(weights[:, None] * with_columns(points, 1))
    centres = moments[:, :-1] / unit_mass(moments[:, -1:])
    variance = total(weights * ((points - centres[cells]) ** 2).mean(axis=1))
    return Scatter(centres + mean[None]), merge, variance
