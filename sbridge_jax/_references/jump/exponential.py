"""The transition probabilities of a jump process, each to its own relative accuracy.

A general matrix exponential is accurate only beside its largest entry, and a bridge may need the smallest.
So the chain is *uniformised*: each state is given jumps to itself until all jump equally often. With B the
matrix of all jumps, exp(Q) is Σ Bᵏ/k! with its rows normalised, and every term is positive. Where few move,
seven terms suffice. Otherwise they give the matrix of a short time, which is squared.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._jax import control
from ..._jax.batching import batch_max
from ..._numerics.arrays import Count, Flag, Scalar, dot
from ..._numerics.logs import LOG_ZERO, log_mass
from ..._numerics.tiles import map_tiles

Square = Float[Array, "n n"]

_MOST_IN_LOGS = 256  # states; each squaring takes their cube in exponentials
_ROUNDINGS = 64  # what the terms left out may add to any entry, in units of machine epsilon


def fastest(dtype: Any) -> float:
    """The most jumps that may be expected."""
    return 2.0 ** (18 if dtype == jnp.float32 else 30)


class _Powers(NamedTuple):
    first: Square
    second: Square
    third: Square

    @staticmethod
    def of(matrix: Square) -> "_Powers":
        second = dot(matrix, matrix)
        return _Powers(matrix, second, dot(second, matrix))

    def series(self) -> tuple[Square, Flag]:
        """To the sixth power, and whether the rest is negligible in every entry."""
        first, second, third = self
        last = dot(third, first / 24 + second / 120 + third / 720)
        total = jnp.eye(len(first), dtype=first.dtype) + first + second / 2 + third / 6 + last
        # The rest is at most `last` times B³/210, which is again a sum of these terms.
        share, third_share = (
            lax.stop_gradient(part / jnp.where(total > 0, total, 1)).max() for part in (last, third / 6)
        )
        return total, share * (third_share / 35 + share) <= _ROUNDINGS * jnp.finfo(first.dtype).eps


def _normalised(matrix: Square) -> Square:
    """Otherwise the rounding of the diagonal would double with each squaring."""
    return matrix / matrix.sum(axis=1, keepdims=True)


def _square(matrix: Square) -> Square:
    return _normalised(dot(matrix, matrix))


def _square_in_logs(matrix: Square) -> Square:
    squared = map_tiles(
        lambda rows: jax.nn.logsumexp(rows[:, :, None] + matrix[None], 1), matrix, matrix.size
    )
    return jnp.maximum(jax.nn.log_softmax(squared, axis=1), LOG_ZERO)


def _squarings(states: int, pace: Any, dtype: Any, maths: Any = jnp) -> Any:
    """Enough that hardly any path jumps seven times within the short time."""
    info = jnp.finfo(dtype)
    # A longer path is too unlikely for the dtype, unless that is taken in logarithms.
    hops = states if states <= _MOST_IN_LOGS else maths.minimum(states, 2 * pace - math.log(info.tiny) / 3)
    parts = (hops + pace) * (hops / (720 * _ROUNDINGS * float(info.eps))) ** (1 / 6)
    return maths.ceil(maths.log2(parts))


def _squared(square: Callable[[Square], Square], matrix: Square, count: Count) -> Square:
    @jax.checkpoint
    def step(matrix: Square, index: Count) -> tuple[Square, None]:
        return control.cond(index < count, square, lambda same: same, matrix), None

    most = int(_squarings(len(matrix), fastest(matrix.dtype), matrix.dtype, np))
    return control.scan(step, matrix, jnp.arange(most, dtype=jnp.int32))[0]


@jax.jit
def log_transitions(jumps: Square) -> tuple[Square, Bool[Array, "n n"]]:
    """The log of exp(Q), where Q has `jumps` off its diagonal, and where that is only an upper bound."""
    leaving = jumps.sum(axis=1)
    pace = lax.stop_gradient(leaving.max())
    uniform = jumps + jnp.diag(pace - leaving)
    # Past one jump the series never suffices, and might overflow.
    powers = _Powers.of(uniform / jnp.maximum(pace, 1))
    total, suffices = powers.series()
    least = _least(jumps.dtype)
    # A zero must mean that there is no path, and not that one has underflowed.
    in_range = (total > least).all() | ((jumps == 0) | (jumps > least ** (1 / 6))).all()
    suffices &= (pace <= 1) & in_range

    def directly() -> tuple[Square, Array]:
        matrix = _normalised(total)
        return jnp.where(matrix > 0, log_mass(matrix), -jnp.inf), jnp.zeros_like(jumps, bool)

    by_squaring = jax.checkpoint(lambda: _by_squaring(powers, pace))
    return control.cond(batch_max(~suffices), by_squaring, directly)


def _by_squaring(powers: _Powers, pace: Scalar) -> tuple[Square, Bool[Array, "n n"]]:
    states, dtype = len(powers.first), pace.dtype
    count = batch_max(_squarings(states, pace, dtype).astype(jnp.int32))
    brief = jnp.maximum(pace, 1) * jnp.exp2(-count.astype(dtype))
    first = _normalised(_Powers(*(part * brief**k for k, part in enumerate(powers, 1))).series()[0])
    matrix = _squared(_square, first, count)
    least = _least(dtype)
    lost = matrix < least

    def in_logs() -> Square:
        return _squared(_square_in_logs, log_mass(first), count)

    def bounded() -> Square:
        joined = _closure(lax.stop_gradient((matrix > 0) | (powers.first > 0)), dtype)
        return jnp.where(joined, math.log(least), LOG_ZERO).astype(dtype)

    exact = states <= _MOST_IN_LOGS
    small = control.cond(batch_max(lost.any()), in_logs if exact else bounded, lambda: jnp.zeros_like(matrix))
    allowed = small > LOG_ZERO / 2
    logs = jnp.where(lost, jnp.where(allowed, small, -jnp.inf), log_mass(matrix))
    return logs, lost & allowed & (not exact)


def _least(dtype: Any) -> float:
    """The least probability that has lost no digit to underflow, over a million short times."""
    return float(jnp.finfo(dtype).tiny / jnp.finfo(dtype).eps) * 2.0**20


def _closure(joined: Bool[Array, "n n"], dtype: Any) -> Bool[Array, "n n"]:
    """The pairs that any chain of these joins."""

    def widen(state: tuple[Array, Flag]) -> tuple[Array, Flag]:
        old = state[0].astype(dtype)
        new = dot(old, old) > 0
        return new, (new & ~state[0]).any()

    return control.while_loop(lambda state: state[1], widen, (joined, jnp.array(True)))[0]
