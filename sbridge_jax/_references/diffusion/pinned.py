"""The position of a standard Brownian path whose two ends are drawn from a plan."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._inputs.sites import Sites
from ..._kernels.gaussian.entries import log_gaussian
from ..._kernels.gaussian.once import log_apply
from ..laws import Ends
from .cells import Blend, Pairs


class Pinned(Pairs):
    """A mixture of Gaussians, one for each pair of ends, with variance `passed * remaining` on each axis."""

    x: Sites
    y: Sites
    ends: Ends
    passed: Float[Array, " d"]
    remaining: Float[Array, " d"]

    def log_sum(self, z: Sites, from_start: bool) -> Float[Array, " k"]:
        """The log of the scale that has spread to `z` from one end, up to a constant."""
        f, g, a, b = self.ends
        source, potential, mass, time = (
            (self.x, f, a, self.passed) if from_start else (self.y, g, b, self.remaining)
        )
        return log_apply(z.scaled(time**-0.5), source.scaled(time**-0.5), potential, mass)

    def log_density(self, z: Sites) -> Float[Array, " k"]:
        normaliser = jnp.log(2 * math.pi * self.passed * self.remaining).sum() / 2
        return self.log_sum(z, True) + self.log_sum(z, False) - normaliser

    def blend(self) -> Blend:
        return Blend(*map(jnp.diag, (self.remaining, self.passed, self.passed * self.remaining)))

    def halfway(self) -> "Pinned":
        half = jnp.full_like(self.passed, 0.5)
        return Pinned(self.x, self.y, self.ends, half, half)

    def log_kernel(self, x: Float[Array, "rows d"]) -> Float[Array, "rows m"]:
        return log_gaussian(x, self.y.points())
