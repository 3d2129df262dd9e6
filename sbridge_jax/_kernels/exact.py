"""The sum log K + f + g, which is small wherever there is mass, though its three terms may be huge.

Rounded as they stand, terms of a million would leave a plan some percent off its marginals. So each is split
into a multiple of `QUANTUM` and a rest. The multiples add up exactly, and the rests are small.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._jax import hardware
from .._numerics.arrays import Vector

LogMatrix = Float[Array, "n m"]

# A larger one would reach further, and leave larger rests.
QUANTUM = 8


def exact_reach(dtype: Any) -> float:
    """Two multiples of `QUANTUM` up to this size have an exact sum: 7e7 in float32."""
    return QUANTUM / float(jnp.finfo(dtype).eps)


def split(values: Array, quantum: int) -> tuple[Array, Array]:
    """The nearest multiples of a power of two, and the rests."""
    # The bound keeps a product that made `values` from being fused with the difference, and so unrounded.
    values = lax.min(values, jnp.finfo(values.dtype).max)
    multiples = quantum * lax.round(values / quantum, lax.RoundingMethod.TO_NEAREST_EVEN)
    return multiples, values - multiples


def shifted(leading: LogMatrix, rest: LogMatrix | float, row: Vector, column: Vector) -> LogMatrix:
    """The sum of all four. Adding a multiple of `QUANTUM` that nearly cancels `leading` must be exact."""
    row, row_rest = hardware.stored(*split(row, QUANTUM))
    column, column_rest = hardware.stored(*split(column, QUANTUM))
    cancelled = leading + (row[:, None] + column[None])
    return cancelled + (rest + (row_rest[:, None] + column_rest[None]))


class Entries(NamedTuple):
    """A log kernel."""

    rounded: LogMatrix
    plus: Callable[[Vector, Vector], LogMatrix]  # a term for each row, and one for each column

    @staticmethod
    def of(matrix: LogMatrix) -> "Entries":
        return Entries(matrix, functools.partial(shifted, matrix, 0.0))
