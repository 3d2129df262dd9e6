"""Drawing indices from log weights."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .logs import LOG_ZERO
from .tiles import map_tiles

_ROW = 288  # cells. The largest snapshot that counts as small is drawn from in one stage


class Draw(NamedTuple):
    """Random indices. Only their probabilities have a derivative."""

    chosen: Int[Array, "..."]
    log_probability: Float[Array, "..."]


def inverse_cdf(log_weights: Float[Array, "#num m"], uniform: Float[Array, " num"]) -> Draw:
    """Draw one index from each row of unnormalised log weights."""
    weights = jnp.exp(log_weights - lax.stop_gradient(log_weights).max(axis=1, keepdims=True))
    cumulative = jnp.cumsum(lax.stop_gradient(weights), axis=1)
    # A parallel cumulative sum need not be monotone, so entries of no weight are excluded outright.
    total = jnp.where(weights > 0, cumulative, 0).max(axis=1, keepdims=True)
    index = jnp.argmax((cumulative >= uniform[:, None] * total) & (weights > 0), axis=1).astype(jnp.int32)
    weight = jnp.take_along_axis(jnp.broadcast_to(weights, (len(index), weights.shape[1])), index[:, None], 1)
    return Draw(index, jnp.log(weight[:, 0] / weights.sum(axis=1)))


def draw_from_rows(
    key: PRNGKeyArray,
    log_kernel: Callable[[Array], Array],
    rows: Int[Array, " num"],
    log_weight: Float[Array, " m"],
) -> Draw:
    """A column for each of `rows`, by its entry times its weight. `log_kernel` gives any few rows."""
    uniform = jax.random.uniform(key, rows.shape, log_weight.dtype)
    return map_tiles(
        lambda tile: inverse_cdf(log_kernel(tile[0]) + log_weight[None], tile[1]),
        (rows, uniform),
        len(log_weight),
    )


def draw_many(key: PRNGKeyArray, log_weight: Float[Array, " n"], num: int) -> Draw:
    """Draw in two stages: a single float32 number cannot pick among millions of cells evenly.

    Padding the weights, or asking for more, changes no draw.
    """
    uniform = jax.random.uniform(key, (num, 2), log_weight.dtype)
    if len(log_weight) <= _ROW:
        return map_tiles(lambda tile: inverse_cdf(log_weight[None], tile[:, 1]), uniform, _ROW)
    table = jnp.pad(log_weight, (0, -len(log_weight) % _ROW), constant_values=LOG_ZERO).reshape(-1, _ROW)
    totals = jax.nn.logsumexp(table, axis=1)

    def draw(uniform: Array) -> Draw:
        row = inverse_cdf(totals[None], uniform[:, 0])
        column = inverse_cdf(table[row.chosen], uniform[:, 1])
        return Draw(row.chosen * _ROW + column.chosen, row.log_probability + column.log_probability)

    return map_tiles(draw, uniform, max(table.shape))
