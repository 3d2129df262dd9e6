"""Exact draws from rows of a Gaussian kernel in a few dimensions, at about the root of a row's length each.

This is adaptive rejection sampling. A block of columns is proposed in proportion to a bound on its sum, and
accepted with the sum's share of that bound. The sum then replaces the bound, so no block is refused twice.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..._jax import control
from ..._jax.batching import batch_max
from ..._numerics.arrays import Count, Vector, dot
from ..._numerics.logs import LOG_ZERO, exp_below, log_mass
from ..._numerics.sampling import inverse_cdf
from ..._numerics.tiles import map_tiles
from .entries import Points
from .envelope import Envelope
from .tree import GROUP, Blocks

_TABLES = 2  # of bounds, that a draw is counted as holding. Fewer draws at once wait less for the slowest


class _Search(NamedTuple):
    turn: Count
    bounds: Float[Array, "draws groups blocks"]
    totals: Float[Array, "draws groups"]
    block: Int[Array, " draws"]
    accepted: Bool[Array, " draws"]


def _log_totals(logs: Array) -> Array:
    """`logsumexp` along the last axis, for finite logs. JAX's took nearly half of the time of a draw."""
    top = logs.max(axis=-1, keepdims=True)
    terms = exp_below(logs, top)
    return top[..., 0] + jnp.log(dot(terms, jnp.ones_like(logs, shape=logs.shape[-1])))


def draw_columns(
    key: PRNGKeyArray, x: Points, columns: Blocks, potential: Vector, mass: Vector
) -> Int[Array, " _"]:
    """For each point x, a column j with probability proportional to K(x, y_j) mass_j exp(potential_j)."""
    masses = columns.masses(mass)
    envelope = Envelope.of(columns.points, potential[columns.sites], masses)
    log_shares = log_mass(masses.sum(axis=1) / masses.sum())
    log_weights = potential[columns.sites] + log_mass(masses)

    def draw(tile: tuple[Points, Array]) -> Int[Array, " _"]:
        x, numbers = tile
        every = jnp.arange(len(x))

        def uniforms(turn: Count) -> Float[Array, "3 draws"]:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, turn), numbers)
            return jax.vmap(lambda key: jax.random.uniform(key, (3,), x.dtype), out_axes=1)(keys)

        def log_terms(block: Int[Array, " draws"]) -> Float[Array, "draws length"]:
            y = columns.points[block]
            return log_weights[block] - sum((x[:, k, None] - y[:, k]) ** 2 for k in range(x.shape[1])) / 2

        def propose(search: _Search) -> _Search:
            first, second, third = uniforms(search.turn)
            group = inverse_cdf(search.totals, first).chosen
            in_group = search.bounds[every, group]
            within = inverse_cdf(in_group, second).chosen
            block = group * GROUP + within
            exact = _log_totals(log_terms(block))
            refused = jnp.log(third) > exact - in_group[every, within]
            in_group = jnp.where(jnp.arange(GROUP)[None] == within[:, None], exact[:, None], in_group)
            return _Search(
                turn=search.turn + 1,
                bounds=search.bounds.at[every, group].set(in_group),
                totals=search.totals.at[every, group].set(_log_totals(in_group)),
                block=jnp.where(search.accepted, search.block, block),
                accepted=search.accepted | ~refused,
            )

        bounds = jnp.maximum(envelope.ceilings(x) + log_shares[None], LOG_ZERO).reshape(len(x), -1, GROUP)
        start = _Search(jnp.int32(1), bounds, _log_totals(bounds), 0 * numbers, numbers < 0)
        block = control.while_loop(lambda search: batch_max(~search.accepted.all()), propose, start).block
        return columns.sites[block, inverse_cdf(log_terms(block), uniforms(jnp.int32(0))[0]).chosen]

    return map_tiles(draw, (x, jnp.arange(len(x), dtype=jnp.int32)), _TABLES * len(masses))
