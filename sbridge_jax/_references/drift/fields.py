"""The field that `fit` learns by default."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._jax.module import Module
from ..._kernels.gaussian.entries import FEW_AXES
from ..._numerics.arrays import Scalar, Vector, dot
from .flow import Point


class SmoothField(Module):
    """A sum of bumps about some nodes, and a linear field. It does not change with time.

    With z = (x - centre) / scale, a bump is 1 / √(1 + |z - node|²). A potential has one column of weights,
    and also a term in the square of each entry of z.
    """

    centre: Point
    scale: Point
    nodes: Float[Array, "nodes d"]
    weights: Float[Array, "features _"]

    @property
    def is_potential(self) -> bool:
        return len(self.weights) == len(self.nodes) + 2 * len(self.centre) + 1

    def features(self, x: Point) -> Vector:
        z = (x - self.centre) / self.scale
        if len(z) > FEW_AXES:
            squares = jnp.maximum(dot(z, z) - 2 * dot(self.nodes, z) + (self.nodes**2).sum(axis=1), 0)
        else:
            squares = sum((z[k] - self.nodes[:, k]) ** 2 for k in range(len(z)))
        powers = [z, z**2] if self.is_potential else [z]
        return jnp.concatenate([lax.rsqrt(1 + jnp.asarray(squares)), *powers, jnp.ones_like(z[:1])])

    def __call__(self, t: Scalar, x: Point) -> Array:
        return dot(self.features(x), self.weights)
