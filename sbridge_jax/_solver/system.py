"""The equations that the loop solves."""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import Flag, Scalar, dot, log_mass
from .._kernels.base import Summary, Vector
from .krylov import Effort, Krylov

Potentials = tuple[Vector, ...]

COOLING = 4.0  # from one stage to the next


class Sweep(NamedTuple):
    """What one sweep finds at a trial value of the unknown."""

    step: Vector  # the move of the plain iteration
    gradient: Vector  # of the convex function that the solution minimises
    weight: Vector  # the larger of the mass and the marginal
    returns: Callable[[], Vector] | None  # how much of each entry of the unknown a plain step leaves
    longest: Scalar  # the largest entry of `step`
    potentials: Potentials  # one for each snapshot
    error: Scalar  # the largest L1 error in a marginal of those potentials' plan
    noise: Scalar  # what rounding the potentials may add to that error
    errors: Float[Array, " snapshots"]  # each snapshot's error just before it is matched
    in_range: Flag  # if not, absorb again and repeat the sweep
    infeasible: Flag


class Prepared(NamedTuple):
    """A system ready to iterate."""

    spread: Scalar  # the typical size of the log kernel, which sets the first heat
    absorb: Callable[[Vector, Scalar], Callable[[Vector], Sweep]]  # (unknown, heat) -> correction -> sweep


class Linearised(NamedTuple):
    """The system near its solution, where each snapshot's log(marginal / mass) must stay zero.

    The Jacobian of those logarithms in the potentials is self-adjoint under the marginals, and singular
    along constants that sum to zero, which change no plan.
    """

    ratios: Potentials  # marginal / mass
    marginals: Potentials
    solve: Callable[[Potentials, Krylov], tuple[Potentials, Effort]]  # the Jacobian, where there is mass


class Sketch(NamedTuple):
    """A smaller system, and the way back from its potentials."""

    system: "System"
    heat: Scalar  # at which it stands for the whole
    refine: Callable[[Potentials], Potentials]


class System(eqx.Module):
    """One potential for each snapshot, such that the plan has the snapshots as its marginals."""

    @property
    @abc.abstractmethod
    def masses(self) -> tuple[Any, ...]:
        """One vector for each snapshot. In a tangent, None where it does not change."""

    @abc.abstractmethod
    def unknown(self, potentials: Potentials) -> Vector:
        """The part of the potentials on which the loop iterates."""

    @abc.abstractmethod
    def prepare(self) -> Prepared: ...

    @abc.abstractmethod
    def ratios(self, potentials: Potentials) -> Potentials:
        """Each marginal divided by its mass. It has a limit, and a derivative, where the mass is zero."""

    @abc.abstractmethod
    def jacobian(self, potentials: Potentials) -> Callable[[Potentials], Potentials]:
        """The derivative of the ratios' logarithms in the potentials. It is differentiable itself."""

    @abc.abstractmethod
    def linearise(self, potentials: Potentials) -> Linearised:
        """Prepare to invert the Jacobian. Not differentiable."""

    @abc.abstractmethod
    def complete(self, potentials: Potentials) -> Potentials:
        """The potentials with their exact values where there is next to no mass, as derivatives need."""

    def recentred(self, unknown: Vector, heat: Scalar) -> Vector:
        """The unknown, less any constant that a stage has let grow."""
        return unknown

    def blank(self) -> Potentials:
        """Potentials of zero: first one for each snapshot, then any that tie hidden coordinates together."""
        return tuple(jnp.zeros_like(mass) for mass in self.masses)

    def value(self, potentials: Potentials) -> Scalar:
        """The optimal value, if the potentials are the solution."""
        return jnp.stack([dot(mass, part) for mass, part in zip(self.masses, potentials, strict=False)]).sum()

    def total(self, potentials: Potentials) -> Scalar:
        """The mass of the plan. `value` less this is stationary at the solution."""
        return dot(self.masses[0], self.ratios(potentials)[0])

    def expansion(self) -> tuple[Scalar, Flag] | None:
        """The optimal value from a series, and whether that beats the potentials' own accuracy."""
        return None

    def shared(self, batched: "System") -> "System":
        """The form to iterate on under `vmap`, given which leaves are batched."""
        return self

    def sketch(self, hottest: Scalar) -> Sketch | None:
        """A smaller system at a heat of at most `hottest`, if it pays to solve one first."""
        return None

    @property
    def brief(self) -> bool:
        """Whether a sweep is so short that an accelerator should do several between tests."""
        return False

    @property
    def covers_any_range(self) -> bool:
        """Whether a sweep straight after absorbing is always in range."""
        return True

    @property
    def working_size(self) -> int:
        """The numbers that one problem holds while it iterates."""
        return sum(mass.shape[-1] for mass in self.masses)


def rung(heat: Scalar) -> Scalar:
    """The least power of `COOLING` that is at least `heat`, and at least 1."""
    stages = jnp.nan_to_num(jnp.ceil(jnp.log(heat) / math.log(COOLING))).clip(0, 40)
    return jnp.ldexp(jnp.ones_like(heat), 2 * stages.astype(jnp.int32))


def flat_value(summary: Summary) -> tuple[Scalar, Flag]:
    """`System.expansion`. When the kernel is nearly flat the potentials are lost in the rounding of log 1."""
    flat = ~summary.forbids & (summary.largest < 3 * float(jnp.finfo(summary.mean.dtype).eps) ** (1 / 3))
    return -summary.mean - summary.variance / 2, flat


def excess(mass: Vector, step: Vector) -> Vector:
    """How far a marginal exceeds `mass`, given the `step` in its potential that would match it."""
    return jnp.where(mass > 0, mass * jnp.expm1(jnp.minimum(-step, 1 - log_mass(mass)).clip(max=88)), 0)


def rounding_error(mass: Vector, potential: Vector) -> Vector:
    """What rounding a potential may add to the L1 error of its marginal, at each point."""
    slip = jnp.finfo(mass.dtype).eps / 2 * jnp.abs(potential)
    return jnp.where((slip > 1) & (slip > -log_mass(mass) - 12), 1, mass * slip)
