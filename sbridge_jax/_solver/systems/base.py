"""The equations of a bridge: one potential for each snapshot, such that the plan meets each `Marginal`.

A `System` is what derivatives need of them. Its `Iteration` is what the loop needs, and has no derivative.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._jax.module import Module
from ..._kernels.base import Summary
from ..._numerics.arrays import Count, Flag, Scalar, Vector
from ..._numerics.logs import log_mass
from ..implicit.conjugate_gradient import ConjugateGradient, Effort
from .marginals import Marginal

Potentials = tuple[Vector, ...]


class Sweep(NamedTuple):
    """What one sweep finds at a trial value of the unknown."""

    potentials: Potentials  # less the stage's anchors
    step: Vector  # the move of the plain iteration
    long_step: Vector  # that, lengthened by the preconditioner
    gradient: Vector  # of the convex function that the solution minimises
    slope: Scalar  # of that function along `long_step`
    weight: Vector  # the larger of the mass and the marginal
    error: Scalar  # the largest L1 error in a marginal of the potentials' plan
    noise: Scalar  # what rounding may add to that error
    step_noise: Vector  # and to `step`
    errors: Callable[[], Float[Array, " snapshots"]]  # each snapshot's error just before it is matched
    settled: Flag  # no entry of `step` exceeds `SHORT_STEP`
    in_range: Flag  # if not, absorb again and repeat the sweep
    infeasible: Flag
    exact: Flag  # as in `Sums`
    next_form: Count
    linearised_at: Potentials  # the argument of `Stage.jacobian_diagonal`


# A step this short leaves even a tiny mass, which no L1 error sees, right to a thousandth.
SHORT_STEP = 1e-3


class Stage(NamedTuple):
    """Sweeps at one epsilon scale, near one value of the unknown."""

    forms: tuple[Callable, ...]  # ways to apply the kernels, the cheapest first
    sweep: Callable[
        [Callable, Vector, Callable], Sweep
    ]  # from a form, a correction, and what to add to a step
    jacobian_diagonal: Callable[[Potentials], Vector] | None  # how much of each entry a plain step leaves
    exchange: Scalar | float  # with no diagonal, about the least that 1 minus it can be
    anchors: Potentials  # what has been absorbed, if the iteration is `anchored`
    first_form: int = 0
    model_starts_exact: Flag | None = None  # as in `Absorbed`
    needs_check: bool = False  # likewise


class CoarseLevel(NamedTuple):
    """A smaller problem, and the way back from its potentials."""

    iteration: "Iteration"
    cluster_variance: Scalar  # the epsilon scale below which merging the sites shows
    prolong: Callable[[Potentials, Scalar], Potentials]  # at an epsilon scale


class Iteration(Module):
    """A system as a fixed point in one vector, the unknown."""

    @abc.abstractmethod
    def zero_potentials(self) -> Potentials:
        """First one for each snapshot, then any that tie hidden coordinates together."""

    @abc.abstractmethod
    def unknown(self, potentials: Potentials) -> Vector: ...

    @abc.abstractmethod
    def centred(self, unknown: Vector, scale: Scalar) -> Vector:
        """The unknown, less any constant that changes no plan. Left in, that would cost digits."""

    @abc.abstractmethod
    def absorb(self, unknown: Vector, scale: Scalar, resolving: bool) -> Stage:
        """As `Sweeper.absorb`."""

    @abc.abstractmethod
    def coarsened(self) -> CoarseLevel | None:
        """A smaller problem, if it pays to solve one first."""

    @property
    @abc.abstractmethod
    def snapshots(self) -> int: ...

    @property
    @abc.abstractmethod
    def terms(self) -> float:
        """About how many terms a sweep adds up."""

    @property
    @abc.abstractmethod
    def covers_any_range(self) -> bool:
        """Whether a sweep straight after absorbing is in range, however large the potentials."""

    @property
    @abc.abstractmethod
    def anchored(self) -> bool:
        """Whether it holds each potential as an anchor and a small part, to twice the working precision."""


class Linearised(NamedTuple):
    """The system near its solution, where the log of each ratio must stay zero.

    The Jacobian of those logarithms in the potentials is self-adjoint under the marginals, and singular
    along constants that sum to zero, which change no plan.
    """

    ratios: Potentials
    marginals: Potentials
    solve: Callable[[Potentials, ConjugateGradient], tuple[Potentials, Effort]]  # where there is mass


class System(Module):
    """The equations, as differentiable functions of the potentials.

    Its methods take the potentials divided by `power`, less any anchors. These change little with the
    temperature, since the large part of their change, which only cancels the kernel's, is in that factor.
    """

    power: eqx.AbstractVar[Scalar]  # see `power_of`
    marginals: eqx.AbstractVar[tuple[Marginal, ...]]
    summary: eqx.AbstractVar[Summary]

    @abc.abstractmethod
    def anchored_at(self, anchors: Potentials) -> "System":
        """The system whose potentials are measured from these constants. They are zero unless it is a
        system whose iteration is `anchored`."""

    @abc.abstractmethod
    def whole(self, potentials: Potentials) -> Potentials: ...

    @abc.abstractmethod
    def iteration(self, batched: Any) -> Iteration:
        """Under `vmap`, `batched` is this system with a flag for each leaf. Otherwise it is None."""

    @abc.abstractmethod
    def ratios(self, potentials: Potentials) -> Potentials:
        """Each marginal divided by its target. It has a limit, and a derivative, where that is zero."""

    @abc.abstractmethod
    def jacobian(self, potentials: Potentials) -> Callable[[Potentials], Potentials]:
        """The derivative of the ratios' logarithms in the potentials."""

    @abc.abstractmethod
    def linearise(self, potentials: Potentials) -> Linearised:
        """Prepare to invert the Jacobian. Not differentiable."""

    @abc.abstractmethod
    def complete(self, potentials: Potentials) -> Potentials:
        """The potentials with their exact values where there is next to no mass. Not differentiable."""

    @abc.abstractmethod
    def value(self, potentials: Potentials) -> Scalar:
        """The optimal value, if the potentials are the solution."""

    @abc.abstractmethod
    def keeps_total(self, tangent: Any) -> bool:
        """Whether `total` is certain not to change along this tangent of the system, at a solution."""

    @abc.abstractmethod
    def total(self, potentials: Potentials) -> Scalar:
        """The mass of the plan. `value` less this is stationary at the solution."""


# A site whose log share is rounded by more than 1 is lost, unless its mass is below exp(-12) of that slip.
_LOST_MARGIN = 12


def rounding_error(mass: Vector, potential: Vector) -> Vector:
    """What rounding a potential may add to the L1 error of its marginal, at each site."""
    slip = jnp.finfo(mass.dtype).eps / 2 * jnp.abs(potential)
    return jnp.where((slip > 1) & (slip + log_mass(mass) > -_LOST_MARGIN), 1, mass * slip)
