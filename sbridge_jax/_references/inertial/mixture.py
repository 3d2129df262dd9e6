"""Positions and velocities at one time, as a mixture of Gaussians with independent axes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._inputs.sites import Lattice, cell_edges
from ..._kernels.dense import Dense
from ..._kernels.gaussian.entries import FEW_AXES
from ..._numerics.cells import gaussian_masses, numbers_per_gaussian
from ..._numerics.logs import headroom, log_mass, reach
from ..._numerics.tiles import map_tiles, sum_tiles

PerAxis = Float[Array, "components d"]


class Mixture(NamedTuple):
    mass: Float[Array, " components"]  # may be zero, and have a derivative
    log_share: Float[Array, " components"]  # a component's weight is mass · exp(log_share)
    position: PerAxis
    variance: PerAxis
    velocity: PerAxis
    covariance: PerAxis  # of position and velocity

    def _log_terms(self) -> Callable[[Float[Array, "k d"]], Float[Array, "k components"]]:
        """A map from points to the log of each component's density there, over its mass."""
        peaks = self.log_share - jnp.log(2 * math.pi * self.variance).sum(axis=1) / 2
        centres, scales = self.position.T, (2 * self.variance.T) ** -0.5

        def at(points: Array) -> Array:
            if len(centres) > FEW_AXES:
                return peaks[None] - (((points[:, :, None] - centres[None]) * scales[None]) ** 2).sum(axis=1)
            axes = zip(points.T, centres, scales, strict=True)
            return peaks[None] - sum(
                ((x[:, None] - centre[None]) * scale[None]) ** 2 for x, centre, scale in axes
            )

        return at

    def log_density(self, points: Float[Array, "k d"]) -> Float[Array, " k"]:
        log_terms = self._log_terms()

        def at(tile: Array) -> Array:
            return Dense(log_terms(tile)).log_apply(jnp.zeros_like(self.mass), self.mass)

        return map_tiles(at, points, self.position.size)

    def mean_velocity(self, points: Float[Array, "k d"]) -> Float[Array, "k d"]:
        log_terms = self._replace(log_share=self.log_share + log_mass(self.mass))._log_terms()
        centres, velocities, slopes = self.position.T, self.velocity.T, (self.covariance / self.variance).T

        def at(tile: Array) -> Array:
            logs = log_terms(tile)
            terms = jnp.exp(logs - lax.stop_gradient(logs).max(axis=1, keepdims=True))
            own = velocities[None] + slopes[None] * (tile[:, :, None] - centres[None])
            return (terms[:, None] * own).sum(axis=2) / terms.sum(axis=1, keepdims=True)

        return map_tiles(at, points, self.position.size)

    def cell_masses(self, cells: Lattice) -> Float[Array, "..."]:
        # A lone cell takes its whole axis.
        edges = [cell_edges(axis, reach(axis.dtype) ** 2) for axis in cells.axes]
        cap = jnp.where(self.mass > 0, 1 - log_mass(self.mass), headroom(self.mass.dtype) / 2)
        weights = self.mass * jnp.exp(jnp.minimum(self.log_share, jnp.minimum(cap, 2 * headroom(cap.dtype))))

        def add(tile: tuple[Array, Array]) -> Array:
            index, weight = tile
            return gaussian_masses(weight, self.position[index], jnp.sqrt(self.variance[index]), edges)

        return sum_tiles(add, (jnp.arange(len(weights)), weights), numbers_per_gaussian(edges))
