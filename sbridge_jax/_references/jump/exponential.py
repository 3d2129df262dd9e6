"""The transition probabilities of a jump process, each to its own relative accuracy.

A general matrix exponential is accurate only beside its largest entry, and a bridge may need the smallest.
Squaring the matrix of a tiny time adds only positive terms.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._jax import control
from ..._jax.batching import batch_max
from ..._numerics.arrays import dot
from ..._numerics.logs import LOG_ZERO, log_mass
from ..._numerics.tiles import map_tiles

Square = Float[Array, "n n"]

_MOST_IN_LOGS = 256  # states; each squaring takes their cube in exponentials


def _squarings(dtype: Any) -> int:
    return 20 if dtype == jnp.float32 else 32


def fastest(dtype: Any) -> float:
    """The most jumps that may be expected."""
    return 2.0 ** (_squarings(dtype) - 2)


def _square(matrix: Square, _: None) -> tuple[Square, None]:
    squared = dot(matrix, matrix)
    # Otherwise the rounding of the diagonal would double each time.
    return squared / squared.sum(axis=1, keepdims=True), None


def _square_in_logs(matrix: Square, _: None) -> tuple[Square, None]:
    squared = map_tiles(
        lambda rows: jax.nn.logsumexp(rows[:, :, None] + matrix[None], 1), matrix, matrix.size
    )
    return jnp.maximum(jax.nn.log_softmax(squared, axis=1), LOG_ZERO), None


@jax.jit
def log_transitions(jumps: Square) -> tuple[Square, Bool[Array, "n n"]]:
    """The log of exp(Q), where Q has `jumps` off its diagonal, and where that is only an upper bound."""
    count = _squarings(jumps.dtype)
    one = jnp.eye(len(jumps), dtype=jumps.dtype)
    brief = (jumps - jnp.diag(jumps.sum(axis=1))) * 2.0**-count
    first = one + brief + dot(brief, brief) / 2
    matrix = control.scan(_square, first, length=count)[0]
    least = float(jnp.finfo(jumps.dtype).tiny / jnp.finfo(jumps.dtype).eps) * 2.0**count
    lost = matrix < least

    def in_logs() -> Square:
        return control.scan(jax.checkpoint(_square_in_logs), log_mass(first), length=count)[0]

    def bounded() -> Square:
        def widen(_: Array, joined: Square) -> Square:
            return (dot(joined, joined) > 0).astype(joined.dtype)

        joined = control.fori_loop(0, len(jumps).bit_length(), widen, one + (jumps > 0))
        return jnp.where(joined > 0, math.log(least), LOG_ZERO).astype(jumps.dtype)

    exact = len(jumps) <= _MOST_IN_LOGS
    small = control.cond(batch_max(lost.any()), in_logs if exact else bounded, lambda: jnp.zeros_like(matrix))
    allowed = small > LOG_ZERO / 2
    logs = jnp.where(lost, jnp.where(allowed, small, -jnp.inf), log_mass(matrix))
    return logs, lost & allowed & (not exact)
