"""Chains that jump between regions, or between the nodes of a network, in continuous time."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.linalg import expm, logm

from ..._inputs.conversion import as_float, as_parameter, is_finite, repair
from ..._inputs.failures import Fault, Status
from ..._inputs.limits import TooLarge
from ..._inputs.snapshots import Snapshot, States
from ..._inputs.times import Moment
from ..._jax.eager import as_array, namespace, seen
from ..._jax.module import replaced
from ..._kernels.dense import Dense, plan_matrix
from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.sampling import inverse_cdf
from ..._numerics.tiles import map_tiles
from ..base import Segment, checked_positive
from ..laws import Advanced, Ends, MarkovLaw, SpatialLaw, Trip
from ..markov import Markov
from .exponential import fastest, log_transitions

Square = Float[Array, "n n"]

MAX_STATES = 4096

_MOST_MISSED = 0.25  # of the movers, by rates that are to reproduce a table


class Jumping(Markov):
    """A continuous-time chain on the states of the snapshots."""

    max_states: eqx.AbstractVar[int]
    symmetric: ClassVar[bool] = False

    @abc.abstractmethod
    def matrix(self) -> Square:
        """The rate of each jump, per time, with zeros on the diagonal."""

    def connect(self, pair: Segment, closed: bool) -> tuple["JumpTransition", list[Fault]]:
        start, end = pair.snapshots
        duration = pair.durations[0]
        jumps = self.matrix() * duration
        if {start.mass.size, end.mass.size} != {len(jumps)}:
            raise ValueError(
                f"The chain has {len(jumps)} states, but the snapshots have {start.mass.size} and "
                f"{end.mass.size}."
            )
        if len(jumps) > self.max_states:
            raise TooLarge(
                f"The chain has {len(jumps)} states, more than max_states = {self.max_states}. Its time "
                "grows as their cube. Merge states, use sb.Gibbs, or raise the limit."
            )
        slow = jumps.sum(axis=1).max() <= fastest(jumps.dtype)
        message = (
            "The chain jumps too often between snapshots for this precision. Use float64, or lower rates."
        )
        jumps = repair(jumps, slow, 0)
        log_kernel, guessed = log_transitions(jumps)
        zeros = jnp.zeros_like(jumps[0])
        one = jnp.ones_like(duration)
        transition = JumpTransition(Dense(log_kernel), (zeros, zeros), one, one, jumps, guessed)  # pyright: ignore[reportCallIssue]
        return transition, [Fault(~slow, Status.precision, message)]


def _square(value: Any, name: str, masked: float = 0.0) -> Square:
    matrix = as_array(as_float(value, name, masked))
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} must be a square matrix, but has shape {matrix.shape}.")
    return matrix


def _off_diagonal(matrix: Any, filler: float = 0.0) -> Any:
    return namespace(matrix).where(np.eye(len(matrix), dtype=bool), filler, matrix)


class Jump(Jumping):
    """A chain that jumps from state i to state j at `rate * rates[i, j]` per unit of time.

    The snapshots are bare vectors, or grids or clouds whose sites are the states. There is no ε: the action
    of a move is minus the log of its probability. A fit varies `rate` by default.

    Args:
        rates: a square matrix, whose diagonal is ignored. A zero forbids that jump, but not a way round.
        rate: a factor on all of them.
        max_states: the most states. Time grows as their cube.

    >>> bridge = sb.solve([[1, 0], [0, 1]], sb.Jump([[0, 1], [1, 0]]))
    >>> np.asarray(bridge.marginal(0.5), float).round(3).tolist()
    [0.5, 0.5]
    """

    rates: Square
    rate: Scalar
    max_states: int = eqx.field(static=True)

    def __init__(self, rates: Any, rate: Any = 1.0, *, max_states: int = MAX_STATES) -> None:
        self.rates = _square(rates, "rates")
        self.rate = as_parameter(rate, "rate")
        self.max_states = max_states

    @staticmethod
    def graph(adjacency: Any, rate: Any = 1.0, *, max_states: int = MAX_STATES) -> "Jump":
        """A random walk that leaves each node at `rate`, along its edges in proportion to their weights.

        >>> np.asarray(sb.Jump.graph([[0, 1, 0], [1, 0, 1], [0, 1, 0]], rate=2).matrix()).tolist()
        [[0.0, 2.0, 0.0], [1.0, 0.0, 1.0], [0.0, 2.0, 0.0]]
        """
        weights = _off_diagonal(_square(adjacency, "adjacency"))
        degrees = jnp.abs(weights).sum(axis=1, keepdims=True)
        return Jump(weights / jnp.where(degrees > 0, degrees, 1), rate, max_states=max_states)

    @staticmethod
    def gravity(
        distances: Any, sizes: Any = None, *, rate: Any = 1.0, power: Any = 2.0, max_states: int = MAX_STATES
    ) -> "Gravity":
        """People leave each region at `rate`, for another in proportion to its size / distance ** `power`.

        A fit varies `rate` and `power` by default.

        >>> towns = sb.Jump.gravity([[0, 1, 2], [1, 0, 1], [2, 1, 0]], sizes=[1, 1, 4], rate=0.5)
        >>> np.asarray(towns.matrix()[0], float).round(3).tolist()
        [0.0, 0.25, 0.25]
        """
        distances = _square(distances, "distances", masked=np.inf)
        sizes = (
            as_array(np.ones(len(distances), distances.dtype))
            if sizes is None
            else as_array(as_float(sizes, "sizes", masked=0.0))
        )
        if sizes.shape != distances.shape[:1]:
            raise ValueError(f"sizes has shape {sizes.shape}, but there are {len(distances)} regions.")
        return Gravity(max_states, distances, sizes, as_parameter(rate, "rate"), as_parameter(power, "power"))

    @staticmethod
    def from_flows(counts: Any, duration: Any = 1.0, *, max_states: int = MAX_STATES) -> "Jump":
        """The chain that reproduces earlier flows, stayers on the diagonal, observed over `duration`.

        A move that nobody made stays possible through other states. The counts must be concrete values.

        >>> bridge = sb.solve([[50, 50], [55, 45]], sb.Jump.from_flows([[90, 10], [20, 80]]))
        >>> (100 * np.asarray(bridge.plan(), float)).round(1).tolist()
        [[45.0, 5.0], [10.0, 40.0]]
        """
        _square(counts, "counts")
        counts = np.asarray(as_float(counts, "counts", masked=0.0), float)
        if not (np.isfinite(counts).all() and (counts >= 0).all() and 0 < duration < np.inf):
            raise ValueError("counts must be finite and non-negative, and duration must be positive.")
        totals = counts.sum(axis=1, keepdims=True)
        shares = np.where(totals > 0, counts / np.where(totals > 0, totals, 1), np.eye(len(counts)))
        rates = np.zeros_like(shares)
        if np.linalg.slogdet(shares)[0] > 0:
            rates = np.where(np.eye(len(rates)) + (counts == 0), 0, np.real(logm(shares)).clip(0))
        missed = (totals * np.abs(expm(rates - np.diag(rates.sum(axis=1))) - shares)).sum()
        if not missed <= _MOST_MISSED * (counts.sum() - counts.trace()):
            raise ValueError(
                "No chain in continuous time gives these counts: too few stay. Put the stayers on the "
                "diagonal, or for plans alone use sb.Gibbs(-np.log(counts))."
            )
        return Jump(rates / duration, max_states=max_states)

    def matrix(self) -> Square:
        return self.rate * _off_diagonal(self.rates)

    def learned(self) -> Any:
        return self.rate

    def positive(self) -> tuple[Any, ...]:
        return self.rates, self.rate

    def checked(self) -> tuple["Jump", list[Fault]]:
        rate, fault = checked_positive(self.rate, "rate")
        given = _off_diagonal(seen(self.rates))
        valid = (given >= 0) & is_finite(given)
        rates = repair(self.rates, valid, 1)
        message = "rates, or a graph's weights, must be finite and non-negative off the diagonal."
        faults = [fault, Fault(~valid.all(), Status.invalid_reference, message)]
        return replaced(self, rates=rates, rate=rate), faults


class Gravity(Jumping):
    """The result of `Jump.gravity`."""

    max_states: int = eqx.field(static=True)
    distances: Square
    sizes: Vector
    rate: Scalar
    power: Scalar

    def matrix(self) -> Square:
        joined = (_off_diagonal(self.distances, jnp.inf) < jnp.inf) & (self.sizes > 0)[None]
        log_sizes = jnp.log(jnp.where(self.sizes > 0, self.sizes, 1))
        logits = log_sizes[None] - self.power * jnp.log(jnp.where(joined, self.distances, 1))
        return self.rate * joined * jax.nn.softmax(jnp.where(joined, logits, -1e30), axis=1)

    def learned(self) -> Any:
        return self.rate, self.power

    def positive(self) -> tuple[Any, ...]:
        return self.distances, self.sizes, self.rate

    def checked(self) -> tuple["Gravity", list[Fault]]:
        rate, fault = checked_positive(self.rate, "rate")
        distances, sizes, power = seen((self.distances, self.sizes, self.power))
        rules = {
            "distances": (_off_diagonal(distances, 1.0) > 0, "distances between regions must be positive."),
            "sizes": ((sizes >= 0) & is_finite(sizes), "sizes must be finite and non-negative."),
            "power": (is_finite(power), "power must be finite."),
        }
        parts = {name: repair(getattr(self, name), valid, 1) for name, (valid, _) in rules.items()}
        faults = [Fault(~valid.all(), Status.invalid_reference, message) for valid, message in rules.values()]
        return replaced(self, rate=rate, **parts), [*faults, fault]


class JumpTransition(MarkovLaw):
    kernel: Dense
    offsets: tuple[Vector, Vector]
    epsilon: Scalar
    temperature: Scalar
    jumps: Square  # the rates, times the duration
    guessed: Array  # where the kernel is only an upper bound

    @property
    def frozen(self) -> Dense:
        return self.kernel

    def view(self, snapshot: Snapshot) -> Snapshot:
        return States(snapshot.mass.ravel())

    def in_space(self) -> SpatialLaw:
        raise ValueError("A jump process is always in one of its states. Use marginal(t), with no grid.")

    def log_normaliser(self) -> Scalar:
        return jnp.zeros_like(self.epsilon)

    def log_totals(self, end: Snapshot) -> tuple[Scalar, list[Fault]]:
        return self.log_normaliser(), []

    def doubts(self, ends: Ends) -> list[Fault]:
        share = jnp.where(self.guessed, plan_matrix(self.kernel.log_kernel, *ends), 0).sum()
        message = "Mass must make moves so unlikely that they underflow. Use float64, or higher rates."
        return [Fault(share > jnp.finfo(share.dtype).eps ** 0.5, Status.precision, message)]

    def occupation(
        self, ends: Ends, moment: Moment, snapshots: Sequence[Snapshot]
    ) -> tuple[Array, list[Fault]]:
        before, after = (Dense(log_transitions(self.jumps * part)[0]) for part in moment)
        sides = (before.transpose(), ends.f, ends.a), (after, ends.g, ends.b)
        log_law = sum(kernel.log_apply(potential, mass) for kernel, potential, mass in sides)
        reached = before.transpose().reaches(ends.a) & after.reaches(ends.b)
        return jnp.where(reached, jnp.exp(jnp.minimum(log_law, 1)), 0).reshape(snapshots[0].mass.shape), []

    def advance(self, key: PRNGKeyArray, trip: Trip, state: Array, before: Moment, now: Moment) -> Advanced:
        state = jnp.where(before.passed == 0, trip.rows, state)
        since, until = (
            log_transitions(self.jumps * part)[0] for part in (now.passed - before.passed, now.remaining)
        )
        draws = state, trip.columns, jax.random.uniform(key, state.shape, since.dtype)
        drawn = map_tiles(lambda t: inverse_cdf(since[t[0]] + until.T[t[1]], t[2]), draws, len(since))
        return Advanced(drawn.chosen, drawn.chosen, drawn.log_probability)


def great_circle(lon: Any, lat: Any, radius: Any = 6371.0088) -> Square:
    """The distances between places given in degrees: by default on the Earth, in kilometres.

    >>> round(float(sb.great_circle(lon=[0, 90], lat=[0, 0])[0, 1]))
    10008
    """
    lon, lat = as_float(lon, "lon"), as_float(lat, "lat")
    if lon.ndim != 1 or lon.shape != lat.shape:
        raise ValueError(
            f"lon and lat must be vectors of one length, but have shapes {lon.shape} and {lat.shape}."
        )
    if isinstance(lat, np.ndarray) and not (np.abs(lat) <= 90).all():
        raise ValueError("lat must lie between -90 and 90 degrees. The order is longitude, then latitude.")
    return _great_circle(lon, lat, radius)


@jax.jit
def _great_circle(lon: Vector, lat: Vector, radius: Any) -> Square:
    across, up = (jnp.sin(jnp.radians(angle[:, None] - angle[None]) / 2) for angle in (lon, lat))
    cosines = jnp.cos(jnp.radians(lat)).clip(0)
    haversine = (up**2 + dot(cosines[:, None], cosines[None]) * across**2).clip(max=1)
    return (
        2
        * radius
        * jnp.where(haversine == 0, 0, jnp.arcsin(jnp.sqrt(jnp.where(haversine == 0, 0.5, haversine))))
    )
