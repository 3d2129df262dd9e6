"""Drawing indices from log weights."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .logs import LOG_ZERO
from .tiles import map_tiles


def inverse_cdf(log_weights: Float[Array, "num m"], uniform: Float[Array, " num"]) -> Array:
    """Draw one index from each row of unnormalised log weights."""
    weights = jnp.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    cumulative = jnp.cumsum(weights, axis=1)
    # A parallel cumulative sum need not be monotone, so entries of no weight are excluded outright.
    total = jnp.where(weights > 0, cumulative, 0).max(axis=1, keepdims=True)
    return jnp.argmax((cumulative >= uniform[:, None] * total) & (weights > 0), axis=1)


def draw_many(key: PRNGKeyArray, log_weight: Float[Array, " n"], num: int) -> Array:
    """Draw in two stages: a single float32 number cannot pick among millions of cells evenly."""
    side = math.isqrt(len(log_weight) - 1) + 1
    table = jnp.pad(log_weight, (0, side**2 - len(log_weight)), constant_values=LOG_ZERO).reshape(side, side)
    totals = jax.nn.logsumexp(table, axis=1)

    def draw(uniform: Array) -> Array:
        rows = inverse_cdf(jnp.broadcast_to(totals, (len(uniform), side)), uniform[:, 0])
        return rows * side + inverse_cdf(table[rows], uniform[:, 1])

    return map_tiles(draw, jax.random.uniform(key, (num, 2), log_weight.dtype), side)
