"""What a reference process provides."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arrays import Scalar, Split, dot, log_mass, repair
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


class Terms(eqx.Module):
    """What is fixed about a leg before it is compiled."""

    sizes: Any = eqx.field(static=True)  # this leg's entry of `Reference.choose_sizes`
    closed: bool = eqx.field(static=True)  # all mass is matched, so a link may move any amount into offsets


class Trip(NamedTuple):
    """The ends of sampled paths over one leg."""

    rows: Int[Array, " num"]
    columns: Int[Array, " num"]
    start: Array  # points, or again the indices if the process lives on states
    end: Array
    route: Any  # see `Link.route`


class Passage(eqx.Module):
    """What joins two successive snapshots: a `kernel`, and the law of a path between them."""

    has_times: eqx.AbstractClassVar[bool]
    on_states: ClassVar[bool] = False  # between snapshots it is still on their sites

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

    def log_volumes(self, end: Snapshot) -> Vector:
        """Of the sites, in the measure under which the kernel is a density."""
        return jnp.zeros_like(end.mass.ravel()) if self.on_states else end.log_volumes()

    def doubts(self, ends: Ends) -> list[Fault]:
        """What may be wrong with a solved plan, where the kernel is exact only for likely moves."""
        return []

    def route(self, key: PRNGKeyArray, ends: Ends, rows: Int[Array, " num"]) -> tuple[Array, Any]:
        """Draw where paths from `rows` arrive, and whatever else `advance` needs to know of them."""
        return self.kernel.draw(key, rows, ends.g + log_mass(ends.b)), None

    def advance(
        self, key: PRNGKeyArray, trip: Trip, state: Array, before: Moment, now: Moment
    ) -> tuple[Array, Array]:
        """The paths' new state, shaped like `trip.start`, and where they are. A leg starts afresh."""
        raise ValueError(NO_TIMES)


class Diffusion(Link):
    """A link whose paths are continuous, with the noise √ε dW."""

    @abc.abstractmethod
    def finest_spread(self) -> Scalar:
        """Of a free step, along an axis."""

    def log_totals(self, end: Snapshot) -> tuple[Scalar, list[Fault]]:
        if not isinstance(end, Grid):
            return self.log_normaliser(), []
        message = (
            "kl needs a grid that resolves the noise, but √(epsilon · duration) is under a cell. "
            "Use a finer grid or a larger epsilon, or use `cost`."
        )
        coarse = self.finest_spread() < 0.7 * jnp.concatenate(end.widths()).max()
        return self.log_normaliser(), [Fault(coarse, Status.resolution, message)]

    def drift(self, ends: Ends, moment: Moment, points: Cloud, backward: bool) -> Float[Array, "k d"]:
        def total(coordinates: Float[Array, "k d"]) -> Scalar:
            moved = eqx.tree_at(lambda cloud: cloud.points, points, coordinates)
            return self.log_factor(ends, moment, moved, forward=backward).sum()

        return (-self.epsilon if backward else self.epsilon) * jax.grad(total)(points.points)


def pinned_step(key: PRNGKeyArray, state: Array, before: Moment, now: Moment) -> Array:
    """Advance standard Brownian paths that are zero at both ends of a unit of time."""
    kept = now.remaining / jnp.where(before.remaining > 0, before.remaining, 1)
    variance = (now.passed - before.passed) * kept
    spread = jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)
    return jnp.where(before.passed > 0, kept, 0) * state + spread * jax.random.normal(
        key, state.shape, state.dtype
    )


class Reference(eqx.Module):
    """The process that the population would follow if nothing steered it."""

    family: eqx.AbstractClassVar[str]  # the interface through which it is solved

    def learned(self) -> Any:
        """The parameters that a fit varies by default."""
        return self.epsilon  # pyright: ignore[reportAttributeAccessIssue]

    def positive(self) -> tuple[Any, ...]:
        """The parameters that must stay positive."""
        return (self.learned(),)

    @abc.abstractmethod
    def checked(self) -> tuple["Reference", list[Fault]]:
        """The faults in the parameters, and a copy in which placeholders stand for the faulty ones."""

    @property
    def has_sizes(self) -> bool:
        return False

    def choose_sizes(self, snapshots: Sequence[Snapshot], durations: Vector, spare: Any = None) -> Any:
        """If it `has_sizes`, the static sizes that depend on values. A Markov process has one for each leg.

        A caller that will ask again with other values passes its last answer as `spare`, or True. The
        answer then changes seldom, at the price of being larger than it must.
        """
        return None


def unknown_sizes(name: str) -> ValueError:
    return ValueError(
        f"{name} chooses its resolution from the values, which are unknown under jit, vmap or grad. Compute "
        "sb.resolution(marginals, reference, times) outside, and pass it as `resolution`."
    )


class Markov(Reference):
    """A process whose whole state is observed, so that each pair of snapshots is a problem of its own."""

    family: ClassVar[str] = "markov"
    symmetric: eqx.AbstractClassVar[bool]  # a move is certain to be as likely as its reverse

    @abc.abstractmethod
    def connect(
        self, start: Snapshot, end: Snapshot, duration: Scalar, terms: Terms
    ) -> tuple[Link, list[Fault]]: ...


def moments(snapshot: Snapshot, mass: Vector) -> tuple[Split, Float[Array, " d"]]:
    """The mean, to twice the working precision, and the variance along each axis."""
    snapshot = lax.stop_gradient(snapshot)
    rough = dot(mass, snapshot.sites().points())
    nearby = jnp.where(mass[:, None] > 0, snapshot.sites(Split(rough, jnp.zeros_like(rough))).points(), 0)
    rest, square = jnp.split(dot(mass, jnp.hstack([nearby, nearby**2])), 2)
    return Split(rough, rest), jnp.maximum(square - rest**2, 0)


def checked_positive(value: Scalar, name: str) -> tuple[Scalar, Fault]:
    valid = jnp.isfinite(value) & (value > 0)
    fault = Fault(~valid, Status.invalid_reference, f"{name} must be positive and finite.")
    return repair(value, valid, jnp.ones_like(value)), fault
