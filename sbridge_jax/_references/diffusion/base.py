"""What the diffusions share."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..._inputs.failures import Fault, Status
from ..._inputs.snapshots import Cloud, Grid, Snapshot
from ..._inputs.times import Moment
from ..._numerics.arrays import Scalar, Vector
from ..._numerics.logs import log_mass
from ..._numerics.sampling import Draw, inverse_cdf
from ..._numerics.tiles import map_tiles
from ..laws import RESOLVED_SPREAD, Advanced, Ends, MarkovLaw, SpatialLaw, Trip


class Diffusion(SpatialLaw, MarkovLaw):
    """A transition whose paths are continuous, with the noise √ε dW."""

    @abc.abstractmethod
    def log_factor(self, ends: Ends, moment: Moment, points: Cloud, forward: bool) -> Float[Array, " k"]:
        """The log of the factor that evolves forward from the start, or backward from the end."""

    def log_factor_across(self, ends: Ends, points: Cloud, forward: bool) -> Float[Array, " k"]:
        """`log_factor` at the far end of the interval."""
        return self.log_factor(
            ends, Moment(*jnp.array([1, 0] if forward else [0, 1], ends.g.dtype)), points, forward
        )

    def log_totals(self, end: Snapshot) -> tuple[Scalar, list[Fault]]:
        if not isinstance(end, Grid):
            return self.log_normaliser(), []
        message = (
            "kl needs a grid that resolves the noise, but √(epsilon · duration) is under a cell. "
            "Use a finer grid or a larger epsilon, or use `cost`."
        )
        coarse = self.finest_spread() < RESOLVED_SPREAD * jnp.concatenate(end.widths()).max()
        return self.log_normaliser(), [Fault(coarse, Status.resolution, message)]

    def route_from(self, key: PRNGKeyArray, ends: Ends, points: Cloud) -> tuple[Draw, Any]:
        """As `route`, from any points. The chance of each end is the slope of the factor in its potential."""

        def log_factor(g: Vector, point: Cloud) -> Scalar:
            lone = jax.tree.map(lambda leaf: leaf[None], point)
            return self.log_factor_across(ends._replace(g=g), lone, forward=False)[0]

        def draw(tile: tuple[Cloud, Vector]) -> Draw:
            return inverse_cdf(log_mass(jax.vmap(jax.grad(log_factor), (None, 0))(ends.g, tile[0])), tile[1])

        uniform = jax.random.uniform(key, points.mass.shape, ends.g.dtype)
        return map_tiles(draw, (points, uniform), len(ends.g)), None

    def drift(self, ends: Ends, moment: Moment, points: Cloud, backward: bool) -> Float[Array, "k d"]:
        def total(coordinates: Float[Array, "k d"]) -> Scalar:
            moved = eqx.tree_at(lambda cloud: cloud.points, points, coordinates)
            return self.log_factor(ends, moment, moved, forward=backward).sum()

        return (-self.epsilon if backward else self.epsilon) * jax.grad(total)(points.points)


def brownian_step(
    key: PRNGKeyArray, trip: Trip, state: Array, before: Moment, now: Moment, temperature: Scalar
) -> Advanced:
    """The state is a standard Brownian path that is zero at both ends of a unit of time."""
    state = pinned_step(key, state, before, now)
    line = now.remaining * trip.start + now.passed * trip.end
    return Advanced(state, line + jnp.sqrt(temperature) * state)


def pinned_step(key: PRNGKeyArray, state: Array, before: Moment, now: Moment) -> Array:
    """Advance standard Brownian paths that are zero at both ends of a unit of time."""
    kept = now.remaining / jnp.where(before.remaining > 0, before.remaining, 1)
    variance = (now.passed - before.passed) * kept
    spread = jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)
    return jnp.where(before.passed > 0, kept, 0) * state + spread * jax.random.normal(
        key, state.shape, state.dtype
    )
