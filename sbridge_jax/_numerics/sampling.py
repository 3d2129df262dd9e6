"""Drawing indices from log weights."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .logs import LOG_ZERO
from .tiles import map_tiles


class Draw(NamedTuple):
    """Random indices. Only their probabilities have a derivative."""

    chosen: Int[Array, "..."]
    log_probability: Float[Array, "..."]


def inverse_cdf(log_weights: Float[Array, "num m"], uniform: Float[Array, " num"]) -> Draw:
    """Draw one index from each row of unnormalised log weights."""
    weights = jnp.exp(log_weights - lax.stop_gradient(log_weights).max(axis=1, keepdims=True))
    cumulative = jnp.cumsum(lax.stop_gradient(weights), axis=1)
    # A parallel cumulative sum need not be monotone, so entries of no weight are excluded outright.
    total = jnp.where(weights > 0, cumulative, 0).max(axis=1, keepdims=True)
    index = jnp.argmax((cumulative >= uniform[:, None] * total) & (weights > 0), axis=1).astype(jnp.int32)
    weight = jnp.take_along_axis(jnp.broadcast_to(weights, (len(index), weights.shape[1])), index[:, None], 1)
    return Draw(index, jnp.log(weight[:, 0] / weights.sum(axis=1)))


def draw_many(key: PRNGKeyArray, log_weight: Float[Array, " n"], num: int) -> Draw:
    """Draw in two stages: a single float32 number cannot pick among millions of cells evenly."""
    side = math.isqrt(len(log_weight) - 1) + 1
    table = jnp.pad(log_weight, (0, side**2 - len(log_weight)), constant_values=LOG_ZERO).reshape(side, side)
    totals = jax.nn.logsumexp(table, axis=1)

    def draw(uniform: Array) -> Draw:
        row = inverse_cdf(jnp.broadcast_to(totals, (len(uniform), side)), uniform[:, 0])
        column = inverse_cdf(table[row.chosen], uniform[:, 1])
        return Draw(row.chosen * side + column.chosen, row.log_probability + column.log_probability)

    return map_tiles(draw, jax.random.uniform(key, (num, 2), log_weight.dtype), side)
