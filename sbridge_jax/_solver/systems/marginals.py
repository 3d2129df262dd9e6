"""What a snapshot asks of the plan's marginal: to match it, to stay near it, or to match it with a leak.

Each is a term of the dual, and Sinkhorn's update for it is that term's proximal step.
"""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from ..._kernels.base import Summary
from ..._kernels.sweeper import Answer, Rows, map_sites
from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.logs import LOG_ZERO, floored_tilt, headroom, log_mass, tilted, unit_mass
from ..._numerics.reductions import largest, total

# Ratios are near 1 at a solution. The bound keeps the derivatives of a failed solve finite.
LEAST_RATIO = 1e-3


class Target(NamedTuple):
    """At some potential, the marginal must be `mass · (1 - leaked)`."""

    mass: Vector
    log_tilt: Vector | float = 0.0  # log(this mass / the snapshot's)
    leaked: Vector | float = 0.0
    reached: Any = True  # the sites that have an allowed move

    def untilted(self, potential: Vector, power: Scalar) -> Vector:
        """The potential that goes with this mass in place of the snapshot's. Both are over `power`."""
        return potential if isinstance(self.log_tilt, float) else potential - self.log_tilt / power

    def floored(self, given: Vector) -> "Target":
        """With no site's share of the `given` mass lost to underflow. See `floored_tilt`."""
        if isinstance(self.log_tilt, float):
            return self
        log_tilt = floored_tilt(given, jnp.asarray(self.log_tilt))
        return self._replace(mass=tilted(given, log_tilt), log_tilt=log_tilt)

    def ratio(self, moved: Vector) -> Vector:
        """What must be 1, given the marginal over `mass`."""
        return jnp.maximum(jnp.where(self.reached, moved, 0) + self.leaked, LEAST_RATIO)


class Residual(NamedTuple):
    """How far one marginal is from its target."""

    target: Target
    log_ratio: Vector  # zero at the solution
    gradient: Vector  # the excess mass
    step: Vector  # the change of the potential that would remove it


class Marginal(Rows):
    """One snapshot's term of the dual."""

    closed: eqx.AbstractClassVar[bool]  # all of the mass moves, so that a constant changes no plan
    softness: eqx.AbstractVar[Scalar | None]  # epsilon over the penalty, if there is one

    @abc.abstractmethod
    def tempered(self, scale: Scalar) -> "Marginal":
        """The same term at `scale` times its epsilon."""

    @abc.abstractmethod
    def target(self, potential: Vector) -> Target: ...

    @abc.abstractmethod
    def residual(self, potential: Vector, log_share: Vector) -> Residual:
        """At a potential under which the marginal is `mass · exp(log_share)`."""

    @abc.abstractmethod
    def dual(self, potential: Vector) -> Scalar: ...


class Matched(Marginal):
    """The marginal is the mass."""

    mass: Vector
    closed: ClassVar[bool] = True
    softness: ClassVar[None] = None

    def tempered(self, scale: Scalar) -> "Matched":
        return self

    def prox(self, log_sums: Vector) -> Answer:
        return Answer(-log_sums, jnp.zeros_like(log_sums), jnp.zeros((), log_sums.dtype))

    def target(self, potential: Vector) -> Target:
        return Target(self.mass)

    def residual(self, potential: Vector, log_share: Vector) -> Residual:
        return Residual(Target(self.mass), log_share, excess(self.mass, log_share), -log_share)

    def dual(self, potential: Vector) -> Scalar:
        return total(self.mass * potential)


class KLPenalty(Marginal):
    """The marginal is proportional to mass · exp(-softness · (potential + offset)).

    Paths keep a total of 1, so that constants still change nothing, and a large penalty converges as fast
    as an infinite one. The true total follows in closed form.
    """

    mass: Vector
    softness: Scalar
    offset: Vector  # what the kernel has taken out of the potential
    closed: ClassVar[bool] = True

    def tempered(self, scale: Scalar) -> "KLPenalty":
        return KLPenalty(self.mass, self.softness * scale, self.offset / scale)

    def prox(self, log_sums: Vector) -> Answer:
        potential = -(log_sums + self.softness * self.offset) / (1 + self.softness)
        log_share = self.softness / (1 + self.softness) * (log_sums - self.offset)
        log_total = jax.nn.logsumexp(log_share + log_mass(self.mass))
        # Mere rounding stays out of the potential, where a huge softness would magnify it.
        log_total *= jnp.abs(log_total) > _TOTAL_ROUNDING * jnp.finfo(log_total.dtype).eps
        return Answer(potential - log_total, log_share - log_total, log_total)

    def target(self, potential: Vector) -> Target:
        exponents = -self.softness * (potential + self.offset)
        exponents -= largest(exponents + log_mass(self.mass))
        log_tilt = exponents - jnp.log(total(tilted(self.mass, exponents)))
        return Target(tilted(self.mass, log_tilt), log_tilt)

    def residual(self, potential: Vector, log_share: Vector) -> Residual:
        target = self.target(potential)
        log_ratio = log_share - target.log_tilt
        gradient = tilted(self.mass, log_share) - target.mass
        return Residual(target, log_ratio, gradient, -log_ratio / (1 + self.softness))

    def dual(self, potential: Vector) -> Scalar:
        """-log Σ mass · exp(-softness · (potential + offset)) / softness."""
        whole = potential + self.offset
        log_masses = log_mass(self.mass)
        pivot = lax.stop_gradient(whole[jnp.argmax(log_masses - self.softness * whole)])
        exponents = self.softness * (pivot - whole)
        rough = lax.stop_gradient(jax.nn.logsumexp(exponents + log_masses))
        # Near a hard snapshot the logarithm is tiny, and is divided by a number as tiny: leave it to log1p.
        shift = jnp.where(jnp.abs(rough) > _TINY_LOG, rough, 0)
        cap = headroom(whole.dtype) * jnp.where(self.mass > 0, _WHOLE_RANGE, 1)
        log_total = shift + jnp.log1p(dot(self.mass, jnp.expm1(jnp.minimum(exponents - shift, cap))))
        return pivot - log_total / self.softness


_TOTAL_ROUNDING = 8  # in units of machine epsilon
_TINY_LOG = 0.1  # below this, log1p keeps digits that log would lose
_WHOLE_RANGE = 2.4  # headrooms, which is just short of overflow


class Leak(Marginal):
    """Each site's sum has one more term, rate · exp(log_weight): mass that vanishes there, or appears."""

    mass: Vector
    rate: Scalar | Vector  # may be zero, and have a derivative
    log_weight: Vector
    reached: Vector  # positive where the sum has any term of its own
    closed: ClassVar[bool] = False
    softness: ClassVar[None] = None

    def tempered(self, scale: Scalar) -> "Leak":
        return Leak(self.mass, self.rate, self.log_weight / scale, self.reached)

    def _with_leak(self, log_sums: Vector, potential: Vector | int) -> Vector:
        leak = potential + self.log_weight + log_mass(self.rate)
        total = jnp.logaddexp(jnp.where(self.reached > 0, log_sums, LOG_ZERO), leak)
        return jnp.where(total > LOG_ZERO / 2, total, 0)

    def prox(self, log_sums: Vector) -> Answer:
        potential = -self._with_leak(log_sums, 0)
        return Answer(potential, jnp.minimum(potential + log_sums, 0), jnp.zeros((), potential.dtype))

    def target(self, potential: Vector) -> Target:
        unit = unit_mass(self.rate)
        exponent = jnp.minimum(potential + self.log_weight + jnp.log(unit), headroom(unit.dtype))
        return Target(self.mass, leaked=self.rate / unit * jnp.exp(exponent), reached=self.reached > 0)

    def residual(self, potential: Vector, log_share: Vector) -> Residual:
        log_ratio = self._with_leak(log_share, potential)
        return Residual(self.target(potential), log_ratio, excess(self.mass, log_ratio), -log_ratio)

    def dual(self, potential: Vector) -> Scalar:
        return dot(self.mass, potential - self.target(potential).leaked)


def excess(mass: Vector, log_ratio: Vector) -> Vector:
    """How far a marginal of mass · exp(log_ratio) exceeds the mass. No marginal is much more than 1."""
    overflow = math.floor(math.log(jnp.finfo(mass.dtype).max))
    return jnp.minimum(mass * jnp.expm1(jnp.minimum(jnp.where(mass > 0, log_ratio, 0), overflow)), math.e)


def merged(marginal: Marginal, merge: Callable[[Vector], Vector]) -> Marginal:
    """On clusters of sites, given the sum over each: masses add up, and all else is averaged."""
    mass = merge(marginal.mass)
    averaged = map_sites(lambda leaf: merge(marginal.mass * leaf) / unit_mass(mass), marginal)
    return eqx.tree_at(lambda each: each.mass, averaged, mass)


def stiffness(marginal: Marginal) -> Scalar | float:
    """How fast a site's log ratio grows with its own potential."""
    return 1.0 if marginal.softness is None else 1 + marginal.softness


def without_constant(marginal: Marginal, potential: Vector) -> Vector:
    """The potential with a mean of zero, if that changes no plan. Mass that is given up does not count."""
    return potential - total(marginal.target(potential).mass * potential) if marginal.closed else potential


def by_series_if_flat(optimum: Scalar, summary: Summary, marginals: Sequence[Marginal]) -> Scalar:
    """The optimal value. When log K is tiny the potentials are lost in the rounding of log 1, and its
    cumulants do better: they are used where the first term left out is smaller than that rounding."""
    eps = float(jnp.finfo(optimum.dtype).eps)
    series = -summary.mean - summary.variance / 2
    flat = ~summary.forbids & (summary.largest < 3 * eps ** (1 / 3))
    for marginal in marginals:
        if isinstance(marginal, KLPenalty):
            # Here the series is only of first order.
            series += dot(marginal.mass, marginal.offset)
            largest_offset = jnp.where(marginal.mass > 0, jnp.abs(marginal.offset), 0).max()
            flat &= summary.largest + largest_offset < 3 * eps**0.5
    return jnp.where(flat, series, optimum)
