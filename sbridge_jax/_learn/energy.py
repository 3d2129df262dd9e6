"""The energy distance between two samples: twice their mean distance, less that within each.

It is zero only for equal laws, needs no bandwidth, and has an unbiased estimate from any number of points in
any dimension. See Székely and Rizzo, Journal of Statistical Planning and Inference 143 (2013).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels.gaussian.entries import FEW_AXES, by_differences, by_product, widened
from .._numerics.arrays import Scalar, Vector, dot
from .._numerics.logs import unit_mass


class Sample(NamedTuple):
    points: Float[Array, "*stack n d"]
    weights: Float[Array, "*stack n"]  # they add up to 1


def energy_distance(one: Sample, other: Sample, softening: float) -> Scalar:
    """Distances are rounded off below `softening`, so that slopes are smooth."""

    def mean(one: Sample, other: Sample) -> Scalar:
        x, y = one.points, other.points
        logs = by_differences(x, y) if x.shape[1] <= FEW_AXES else by_product(x, widened(y))
        return dot(one.weights, dot(jnp.sqrt(jnp.abs(2 * logs) + softening**2) - softening, other.weights))

    def within(sample: Sample) -> Scalar:
        """Between different points."""
        return mean(sample, sample) / unit_mass(_unlike(sample.weights))

    return 2 * mean(one, other) - within(one) - within(other)


def _unlike(weights: Vector) -> Scalar:
    return 1 - (weights**2).sum()
