"""What a reference process provides."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._arrays import Scalar, Split, dot, repair
from .._failures import Fault, Status
from .._kernels.base import Kernel, Vector
from .._snapshots import Cloud, Grid, Snapshot

NO_TIMES = "This reference has no times between snapshots, only plans. sb.Brownian has them."


class Ends(NamedTuple):
    """The plan a_i b_j exp(f_i + g_j) K_ij between the two ends of a link."""

    f: Vector
    g: Vector
    a: Vector
    b: Vector


class Moment(NamedTuple):
    """A time within a link, as the fractions of it that have passed and that remain."""

    passed: Scalar
    remaining: Scalar


class Passage(eqx.Module):
    """What joins two successive snapshots: a `kernel`, and the law of a path between them."""

    has_times: eqx.AbstractClassVar[bool]

    def log_density(self, ends: Ends, moment: Moment, points: Cloud) -> Float[Array, " k"]:
        raise ValueError(NO_TIMES)

    def drift(self, ends: Ends, moment: Moment, points: Cloud, backward: bool) -> Float[Array, "k d"]:
        raise ValueError(NO_TIMES)

    def marginal(self, ends: Ends, moment: Moment, grid: Grid) -> tuple[Float[Array, "..."], list[Fault]]:
        raise ValueError(NO_TIMES)


class Leg(NamedTuple):
    """The solved bridge between two successive snapshots."""

    link: Any  # a `Passage`, and under a Markov reference a `Link`
    ends: Ends


class Link(Passage):
    """A Markov process between two successive snapshots.

    The action of a move is `offsets[0][i] + offsets[1][j] - epsilon * log kernel[i, j]`. The offsets
    change no plan, so they take all that they can, and the potentials stay small.
    """

    kernel: eqx.AbstractVar[Kernel]
    offsets: eqx.AbstractVar[tuple[Vector, Vector]]
    epsilon: eqx.AbstractVar[Scalar]
    temperature: eqx.AbstractVar[Scalar]  # what the log kernel is inversely proportional to

    @abc.abstractmethod
    def log_normaliser(self) -> Scalar:
        """What to subtract from -action / epsilon to get the log kernel of the Schrödinger system."""

    @abc.abstractmethod
    def log_totals(self, end: Snapshot) -> tuple[Vector | Scalar, list[Fault]]:
        """For each start, the log of the integral of exp(-action / epsilon) over the end."""

    def log_factor(self, ends: Ends, moment: Moment, points: Cloud, forward: bool) -> Float[Array, " k"]:
        """The log of the factor that evolves forward from the start, or backward from the end."""
        raise ValueError(NO_TIMES)

    def excursions(
        self,
        key: PRNGKeyArray,
        shape: tuple[int, int],
        knots: Float[Array, " snapshots"],
        times: Float[Array, " t"],
    ) -> tuple[Float[Array, "num snapshots d"], Float[Array, "num t d"]]:
        """Free paths of the process at the snapshots' times and at `times`, for `shape = (num, d)`."""
        raise ValueError(NO_TIMES)


class Reference(eqx.Module):
    """The process that the population would follow if nothing steered it."""

    epsilon: eqx.AbstractVar[Scalar]

    def positive(self) -> tuple[Any, ...]:
        """The parameters that must stay positive."""
        return (self.epsilon,)

    @abc.abstractmethod
    def checked(self) -> tuple["Reference", list[Fault]]:
        """The faults in the parameters, and a copy in which placeholders stand for the faulty ones."""

    def sizes(self, snapshots: Sequence[Snapshot], durations: Vector, spare: Any = None) -> Any:
        """The static sizes that depend on values, if there are any.

        A caller that will ask again with other values passes its last answer as `spare`, or True. The
        answer then changes seldom, at the price of being larger than it must.
        """
        return None


class Markov(Reference):
    """A process whose whole state is observed, so that each pair of snapshots is a problem of its own."""

    symmetric: eqx.AbstractClassVar[bool]  # a move is certain to be as likely as its reverse

    @abc.abstractmethod
    def connect(self, start: Snapshot, end: Snapshot, duration: Scalar) -> tuple[Link, list[Fault]]: ...


def moments(snapshot: Snapshot, mass: Vector) -> tuple[Split, Float[Array, " d"]]:
    """The mean, to twice the working precision, and the variance along each axis."""
    snapshot = lax.stop_gradient(snapshot)
    rough = dot(mass, snapshot.sites().points())
    nearby = jnp.where(mass[:, None] > 0, snapshot.sites(Split(rough, jnp.zeros_like(rough))).points(), 0)
    rest, square = jnp.split(dot(mass, jnp.hstack([nearby, nearby**2])), 2)
    return Split(rough, rest), jnp.maximum(square - rest**2, 0)


def checked_epsilon(epsilon: Scalar) -> tuple[Scalar, Fault]:
    valid = jnp.isfinite(epsilon) & (epsilon > 0)
    fault = Fault(~valid, Status.invalid_reference, "epsilon must be positive and finite.")
    return repair(epsilon, valid, jnp.ones_like(epsilon)), fault
