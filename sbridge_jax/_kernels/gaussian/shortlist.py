"""A sparse model of a plan, made by one full pass, on which many sweeps then run.

In many dimensions a few terms hold nearly all of each row. The model lists those, and replaces the rest by
the matrix of rank one with the same row and column sums. It is therefore exact at the potential where it was
made. Elsewhere it errs only in how the unlisted mass responds, which is small and mostly averages out.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._jax.batching import batch_max
from ..._numerics.arrays import Flag, Vector, dot
from ..._numerics.logs import scaled_mass, unit_mass
from ..._numerics.reductions import bincount
from ..scaled import Scaled, absorbed
from ..sweeper import Absorbed, Rows
from .strips import Strips, log_ratio_of

_MOST_UNLISTED = 0.2  # of the mass. With more, a round of the model gains less than full sweeps would


class Shortlist(NamedTuple):
    model: Absorbed
    useful: Flag  # for every member of a batch
    log_ratio: Vector  # of each column's marginal to its mass, where the model was made

    @staticmethod
    def of(strips: Strips, g: Vector, rows: Rows, b: Vector) -> "Shortlist":
        eps = jnp.finfo(b.dtype).eps
        log_sums, arrivals, (columns, shares) = strips.listed_sweep(g, b, rows)
        departures = scaled_mass(rows.mass, rows.prox(log_sums).log_share)
        unit = unit_mass(b)

        def by_column(entries: Float[Array, "n k"]) -> Vector:
            return bincount(columns.ravel(), entries.ravel(), len(b))

        # The floors keep every row and column within reach of the others.
        row_rest = jnp.maximum(1 - shares.sum(axis=1), eps)
        column_rest = jnp.maximum(
            arrivals - by_column(departures[:, None] * shares), eps * jnp.maximum(arrivals, b)
        )
        unlisted = dot(departures, row_rest)

        def row_sums(weights: Vector) -> Vector:
            factors = weights / unit
            return (shares * factors[columns]).sum(axis=1) + row_rest * (
                dot(column_rest, factors) / column_rest.sum()
            )

        def column_sums(weights: Vector) -> Vector:
            sums = by_column(weights[:, None] * shares) + column_rest * (
                dot(weights, row_rest) / unit_mass(unlisted)
            )
            return jnp.where(b > 0, sums / unit, 1)

        def column_squares(roots: Vector) -> Vector:
            return by_column((roots[:, None] * shares / unit[columns]) ** 2)

        matrix = Scaled(row_sums, column_sums, column_squares, own=None)
        return Shortlist(
            model=absorbed(matrix, -log_sums, g, rows, b, resolving=False),
            useful=~batch_max(unlisted > _MOST_UNLISTED * departures.sum()),
            log_ratio=log_ratio_of(arrivals, b),
        )
