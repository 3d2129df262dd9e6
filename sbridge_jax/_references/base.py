"""What a reference process provides."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._inputs.conversion import is_finite, repair
from .._inputs.failures import Fault, Status
from .._inputs.snapshots import Snapshot
from .._jax.eager import seen
from .._jax.module import Module
from .._numerics.arrays import Scalar, Vector, dot
from .._numerics.compensated import Compensated
from .._solver.systems.base import Potentials, System
from .laws import Interval

Shape = tuple[int, int]

_FAR = 30  # standard deviations
MOST_LOST = 0.05  # of the noise's spread. Rounding the points by this changes a plan by under 1%

ROUNDED_AWAY = (
    "The coordinates are too far from the origin for float32, and jit, vmap or grad has already rounded "
    "them to it. Subtract a common centre first, or build each sb.Cloud or sb.Grid outside the "
    "transformation and pass that in, or use float64."
)


class Segment(Module):
    """Successive snapshots, and all that a reference needs to join them."""

    snapshots: tuple[Snapshot, ...]
    departures: Vector  # the time at which each interval begins
    durations: Vector
    penalties: tuple[Scalar | None, ...]  # none, or if any snapshot is soft one for each
    sizes: Any = eqx.field(static=True)  # see `Reference.choose_sizes`
    shared: bool = eqx.field(static=True)  # see `Problem`

    def pairs(self) -> list["Segment"]:
        """Each two successive snapshots, without their penalties."""

        def pair(k: int) -> Segment:
            times = self.departures[k : k + 1], self.durations[k : k + 1]
            sizes = self.sizes and self.sizes[k : k + 1]
            return Segment(self.snapshots[k : k + 2], *times, (), sizes, self.shared)

        return [pair(k) for k in range(len(self.snapshots) - 1)]


class Unbalanced(NamedTuple):
    """What an open population adds for each interval, whose plan is the law of those who make the journey."""

    totals: tuple[Scalar, ...]  # how many do
    log_totals: tuple[Scalar, ...]  # also where that underflows
    deaths: tuple[Array, ...] = ()
    births: tuple[Array, ...] = ()
    divergences: tuple[Scalar, ...] = ()  # from the reference, for each member at the start
    sizes: tuple[Scalar, ...] = ()  # how many those are


class Solved(NamedTuple):
    """A segment's part of the bridge."""

    intervals: tuple[Interval, ...]
    cost: Scalar
    unbalanced: Unbalanced | None
    hidden: Any  # the law of the hidden states, if there are any


class Posed(NamedTuple):
    """A segment as equations, and the way back from their solution."""

    system: System
    temperature: Scalar  # what the log kernel is inversely proportional to
    faults: list[Fault]
    read: Callable[
        [Any, Potentials, Scalar], Solved
    ]  # from the anchored system, its potentials and its value


class Reference(Module):
    """The process that the population would follow if nothing steered it."""

    @abc.abstractmethod
    def is_pairwise(self, soft: bool) -> bool:
        """Whether each two successive snapshots are a problem of their own, given whether any is `soft`."""

    def padded(self, shape: Shape, padded: Shape) -> "Reference | None":
        """The reference between two snapshots whose sizes grow from `shape` to `padded`, if they may.

        Unless it `has_sizes`, the transitions that it poses must then be `resizable`.
        """
        return None

    @abc.abstractmethod
    def pose(self, segment: Segment) -> Posed: ...

    def learned(self) -> Any:
        """The parameters that a fit varies by default."""
        return self.epsilon  # pyright: ignore[reportAttributeAccessIssue]

    def positive(self) -> tuple[Any, ...]:
        """The parameters that must stay positive."""
        return (self.learned(),)

    @property
    def dearer_when_fast(self) -> bool:
        """Whether a fit should keep away from large rates, at which each solve takes far longer."""
        return False

    def typical(self) -> "Reference":
        """A copy whose parameters are of the size by which a fit should vary them."""
        return self

    @abc.abstractmethod
    def checked(self) -> tuple["Reference", list[Fault]]:
        """The faults in the parameters, and a copy in which placeholders stand for the faulty ones."""

    @property
    def keeps_sites(self) -> bool:
        """Whether the snapshots must have the same sites, in one order."""
        return False

    @property
    def has_sizes(self) -> bool:
        return False

    def choose_sizes(self, snapshots: Sequence[Snapshot], durations: Vector, spare: Any = None) -> Any:
        """If it `has_sizes`, the static sizes that depend on values: if Markov, one for each interval.

        A caller that will ask again with other values passes its last answer as `spare`, or True. The
        answer then changes seldom, at the price of being larger than it must.
        """
        return None


def unknown_sizes(name: str) -> ValueError:
    return ValueError(
        f"{name} chooses its resolution from the values, which are unknown under jit, vmap or grad. Compute "
        "sb.resolution(marginals, reference, times) outside, and pass it as `resolution`."
    )


def moments(snapshot: Snapshot, mass: Vector) -> tuple[Compensated, Float[Array, " d"]]:
    """The mean, to twice the working precision, and the variance along each axis."""
    snapshot = lax.stop_gradient(snapshot)
    rough = dot(mass, snapshot.sites().points())
    nearby = snapshot.sites(Compensated(rough, jnp.zeros_like(rough))).points()
    nearby = jnp.where(mass[:, None] > 0, nearby, 0)
    rest = dot(mass, nearby)
    square = dot(mass, nearby**2)
    return Compensated(rough, rest), jnp.maximum(square - rest**2, 0)


def is_far(spread: tuple[Compensated, Float[Array, " d"]]) -> Bool[Array, " d"]:
    """Given `moments`, the axes along which centring would save digits."""
    mean, variance = spread
    return jnp.abs(mean.rounded) > _FAR * jnp.sqrt(variance)


def rounded_away(parts: Sequence[tuple[Snapshot, tuple]], noise: Scalar) -> Fault:
    """Whether a transformation has cost any of these snapshots, with these `moments`, digits that matter."""
    lost = [
        jnp.where(
            is_far(spread), Compensated(spread[0].rounded, snapshot.corner().remainder).uncertainty(), 0
        )
        for snapshot, spread in parts
    ]
    return Fault((jnp.stack(lost) > MOST_LOST * noise).any(), Status.precision, ROUNDED_AWAY)


def checked_positive(value: Scalar, name: str) -> tuple[Scalar, Fault]:
    given = seen(value)
    valid = is_finite(given) & (given > 0)
    fault = Fault(~valid, Status.invalid_reference, f"{name} must be positive and finite.")
    return repair(value, valid, 1), fault
