"""A snapshot that need not be matched, at the price of a KL penalty."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._arrays import Scalar, dot, headroom, log_mass
from .._kernels.base import Vector


class Slack(NamedTuple):
    """The marginal must be proportional to mass · exp(-give · (potential + offset)).

    Paths keep a total of 1, so that constants still change nothing. The true total follows in closed form.
    """

    give: Scalar  # epsilon over the penalty
    offset: Vector  # what the kernel has taken out of the potential

    def softmin(self, potential: Vector, mass: Vector) -> tuple[Scalar, Vector]:
        """What takes the place of the potential's mean in the dual, and log(mass / that marginal)."""
        whole = potential + self.offset
        anchor = lax.stop_gradient(whole[jnp.argmax(log_mass(mass) - self.give * whole)])
        exponents = self.give * (anchor - whole)
        rough = lax.stop_gradient(jax.nn.logsumexp(exponents + log_mass(mass)))
        # Near a hard snapshot the logarithm is tiny, and is divided by a number as tiny.
        shift = jnp.where(jnp.abs(rough) > 0.1, rough, 0)
        cap = headroom(mass.dtype) * jnp.where(mass > 0, 2.4, 1)
        log_total = shift + jnp.log1p(dot(mass, jnp.expm1(jnp.minimum(exponents - shift, cap))))
        return anchor - log_total / self.give, log_total - exponents

    def heated(self, heat: Scalar) -> "Slack":
        return Slack(self.give * heat, self.offset / heat)


def tilted(mass: Vector, log_ratio: Vector) -> Vector:
    """mass · exp(log_ratio) where that is at most 1, linear in the mass."""
    half = jnp.exp(jnp.minimum(log_ratio, jnp.where(mass > 0, 1 - log_mass(mass), headroom(mass.dtype))) / 2)
    return mass * half * half
