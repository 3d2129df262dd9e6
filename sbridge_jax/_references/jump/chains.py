"""Chains that jump between regions, or between the nodes of a network, in continuous time."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._inputs.conversion import as_float, as_parameter, as_parameters, is_finite, repair
from ..._inputs.failures import Fault, Status
from ..._inputs.labels import culprit, labels_of, realigned, with_labels
from ..._inputs.limits import TooLarge
from ..._jax.eager import as_array, namespace, seen
from ..._jax.module import replaced
from ..._kernels.dense import Dense
from ..._kernels.uniformised import Uniformised
from ..._numerics.arrays import Scalar, Vector
from ..base import Segment
from ..labelled import ParameterLabels, WithLabels, noted
from ..markov import Markov
from ..sparse_costs import Pattern, is_sparse, stored_entries
from .exponential import Square, fastest, log_transitions
from .logarithm import rates_of
from .transitions import TOO_MANY_JUMPS, GraphTransition, JumpLaw, JumpTransition, unit_fields

Rate = Float[Array, "..."]  # one number, or one for each state

MAX_STATES = 4096
MAX_JUMPS = 100

_FEW_STATES = 256  # a chain of so few is quick as a matrix, however many jumps it makes

_NO_CHAIN = (
    "No chain in continuous time gives these counts: too few stay. Put the stayers on the diagonal or give "
    "`sizes`, or for plans alone use sb.Gibbs(-np.log(counts))."
)


class Jumping(Markov, WithLabels):
    """A continuous-time chain on the states of the snapshots."""

    rate: eqx.AbstractVar[Rate]
    max_states: eqx.AbstractVar[int]
    symmetric: ClassVar[bool] = False

    @abc.abstractmethod
    def matrix(self) -> Square:
        """The rate of each jump, per time, with zeros on the diagonal."""

    @property
    @abc.abstractmethod
    def _states(self) -> int: ...

    @property
    def keeps_sites(self) -> bool:
        return True

    @property
    def dearer_when_fast(self) -> bool:
        return self._states > _FEW_STATES

    def by_matrix(self, pair: Segment) -> tuple[JumpLaw, list[Fault]]:
        """`connect`, with every transition probability held."""
        states = self._states
        _check_states(pair, states)
        if states > self.max_states:
            raise TooLarge(
                f"The chain has {states} states, more than max_states = {self.max_states}. Its time grows "
                "as their cube. Give sparse rates, merge states, use sb.LogLinear, or raise the limit."
            )
        jumps = self.matrix() * pair.durations[0]
        slow = jumps.sum(axis=1).max() <= fastest(jumps.dtype)
        message = (
            "The chain jumps too often between snapshots for this precision. Use float64, or lower rates."
        )
        jumps = repair(jumps, slow, 0)
        log_kernel, guessed = log_transitions(jumps)
        transition = JumpTransition(Dense(log_kernel), jumps, guessed, **unit_fields(states, jumps.dtype))  # pyright: ignore[reportArgumentType]
        return transition, [Fault(~slow, Status.precision, message)]

    def _checked_rate(self) -> tuple[Rate, Fault]:
        given = seen(self.rate)
        # Nobody need leave a region, but a chain in which nobody moves is a mistake.
        valid = (is_finite(given) & (given >= 0)).all() & (given > 0).any()
        message = "rate must be positive and finite." + " Some of its entries may be zero." * given.ndim
        return repair(self.rate, valid, 1), Fault(~valid, Status.invalid_reference, message)


def _check_states(pair: Segment, states: int) -> None:
    start, end = pair.snapshots
    if {start.mass.size, end.mass.size} != {states}:
        raise ValueError(
            f"The chain has {states} states, but the snapshots have {start.mass.size} and {end.mass.size}."
        )


def _leaving_rate(rate: Any, states: int) -> Rate:
    rate = as_parameters(rate, "rate")
    if rate.shape not in [(), (states,)]:
        raise ValueError(f"rate must be a number or one for each of {states} states, not shape {rate.shape}.")
    return rate


def _entries(matrix: Any, name: str) -> tuple[Pattern | None, Any]:
    """Where a sparse matrix's entries are, and their values; or nothing, and the whole matrix."""
    if not is_sparse(matrix):
        return None, _square(matrix, name)
    pattern, values = stored_entries(matrix, name, absent=0.0)
    if pattern.shape[0] != pattern.shape[1]:
        raise ValueError(f"{name} must be a square matrix, but has shape {pattern.shape}.")
    return pattern, as_array(values)


def _in_order(matrix: Any, name: str) -> Any:
    """A labelled matrix with its columns in the order of its rows, so that staying is on the diagonal."""
    axes: Any = labels_of(matrix)
    if axes is None or len(axes) != 2:
        return matrix
    rows = axes[0], axes[0]
    return with_labels(
        realigned(as_float(matrix, name), axes, rows, f"the columns of {name}", "its rows"), rows
    )


def _beside(vector: Any, matrix: Any, name: str, other: str) -> Any:
    """A value for each state, in the order of the matrix's rows if both are labelled."""
    given, axes = labels_of(vector), labels_of(matrix)
    if given is None or axes is None or len(given) != 1:
        return vector
    return with_labels(realigned(as_float(vector, name), given, axes[:1], name, other), axes[:1])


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
        rates: a square matrix, whose diagonal is ignored. A zero forbids that jump, but not a way round. It
            may be a sparse one of SciPy or JAX, and then time and memory are linear in its entries.
        rate: a factor on all of them, or one on each row.
        max_states: the most states, unless the rates are sparse. Time grows as their cube.
        max_jumps: the most jumps between two snapshots, under sparse rates. A plan that needs more fails.

    >>> bridge = sb.solve([[1, 0], [0, 1]], sb.Jump([[0, 1], [1, 0]]))
    >>> np.asarray(bridge.marginal(0.5), float).round(3).tolist()
    [0.5, 0.5]
    """

    rates: Float[Array, "..."]
    rate: Rate
    max_states: int = eqx.field(static=True)
    max_jumps: int = eqx.field(static=True)
    _pattern: Pattern | None = eqx.field(repr=False)  # if the rates are sparse, where they are
    labels: ParameterLabels = eqx.field(static=True, repr=False)

    def __init__(
        self, rates: Any, rate: Any = 1.0, *, max_states: int = MAX_STATES, max_jumps: int = MAX_JUMPS
    ) -> None:
        if max_jumps < 1:
            raise ValueError(f"max_jumps must be at least 1, not {max_jumps}.")
        rates = _in_order(rates, "rates")
        rate = _beside(rate, rates, "rate", "rates")
        self.labels = noted(rates=rates, rate=rate)
        self._pattern, self.rates = _entries(rates, "rates")
        self.rate = _leaving_rate(rate, self._states)
        self.max_states = max_states
        self.max_jumps = max_jumps

    @staticmethod
    def graph(
        adjacency: Any, rate: Any = 1.0, *, max_states: int = MAX_STATES, max_jumps: int = MAX_JUMPS
    ) -> "Jump":
        """A random walk that leaves each node at `rate`, along its edges in proportion to their weights.

        `adjacency` may be sparse, and `rate` may have an entry for each node.

        >>> np.asarray(sb.Jump.graph([[0, 1, 0], [1, 0, 1], [0, 1, 0]], rate=2).matrix()).tolist()
        [[0.0, 2.0, 0.0], [1.0, 0.0, 1.0], [0.0, 2.0, 0.0]]
        """
        if not is_sparse(adjacency):
            adjacency = _in_order(adjacency, "adjacency")
            _square(adjacency, "adjacency")
        chain = Jump(adjacency, rate, max_states=max_states, max_jumps=max_jumps)
        weights = chain._between(chain.rates)
        if chain._pattern is None:
            degrees = jnp.abs(weights).sum(axis=1, keepdims=True)
        else:
            # Under `jit` the compiler would otherwise work out the degrees itself, and slowly.
            rows = lax.optimization_barrier(chain._pattern.rows)
            degrees = jax.ops.segment_sum(jnp.abs(weights), rows, chain._states)[rows]
        return replaced(chain, rates=weights / jnp.where(degrees > 0, degrees, 1))

    @staticmethod
    def gravity(
        distances: Any, sizes: Any = None, *, rate: Any = 1.0, power: Any = 2.0, max_states: int = MAX_STATES
    ) -> "Gravity":
        """People leave each region at `rate`, for another in proportion to its size / distance ** `power`.

        `rate` may have an entry for each region. A fit varies `rate` and `power` by default.

        >>> towns = sb.Jump.gravity([[0, 1, 2], [1, 0, 1], [2, 1, 0]], sizes=[1, 1, 4], rate=0.5)
        >>> np.asarray(towns.matrix()[0], float).round(3).tolist()
        [0.0, 0.25, 0.25]
        """
        distances = _in_order(distances, "distances")
        sizes, rate = (
            _beside(sizes, distances, "sizes", "distances"),
            _beside(rate, distances, "rate", "distances"),
        )
        labels = noted(distances=distances, sizes=sizes, rate=rate)
        if sizes is None and (axes := labels_of(distances)):
            labels += ((("sizes", None), axes[:1]),)
        distances = _square(distances, "distances", masked=np.inf)
        sizes = (
            as_array(np.ones(len(distances), distances.dtype))
            if sizes is None
            else as_array(as_float(sizes, "sizes", masked=0.0))
        )
        if sizes.shape != distances.shape[:1]:
            raise ValueError(f"sizes has shape {sizes.shape}, but there are {len(distances)} regions.")
        rate = _leaving_rate(rate, len(distances))
        return Gravity(
            rate=rate,
            max_states=max_states,
            distances=distances,
            sizes=sizes,
            power=as_parameter(power, "power"),
            labels=labels,
        )

    @staticmethod
    def from_flows(
        counts: Any, duration: Any = 1.0, *, sizes: Any = None, max_states: int = MAX_STATES
    ) -> "Jump":
        """The chain that reproduces earlier flows, stayers on the diagonal, observed over `duration`.

        A move that nobody made stays possible through other states. For a table of movers alone, give the
        populations at its start as `sizes`. Under `jit` or `vmap`, counts that no chain gives fail the solve.

        >>> bridge = sb.solve([[50, 50], [55, 45]], sb.Jump.from_flows([[90, 10], [20, 80]]))
        >>> (100 * np.asarray(bridge.plan(), float)).round(1).tolist()
        [[45.0, 5.0], [10.0, 40.0]]
        """
        counts = _in_order(counts, "counts")
        sizes = _beside(sizes, counts, "sizes", "counts")
        axes = labels_of(counts)
        labels = noted(rates=counts) or noted(sizes=sizes)
        counts = _square(counts, "counts")
        duration = as_parameter(duration, "duration")
        if len(counts) > max_states:
            raise TooLarge(f"counts has {len(counts)} states, more than max_states = {max_states}.")
        if sizes is not None:
            counts = _with_stayers(counts, as_array(as_float(sizes, "sizes", masked=0.0)))
        given, span = seen((counts, duration))
        valid = (is_finite(given) & (given >= 0)).all() & (span > 0) & is_finite(span)
        if namespace(valid) is np and not valid:
            raise ValueError(
                "counts must be finite and non-negative, no more may leave than `sizes` has, and duration "
                "must be positive." + culprit(given, ~(given >= 0) | np.isinf(given), axes)
            )
        rates, reproduces = rates_of(counts)
        if namespace(reproduces := seen(reproduces)) is np and not reproduces:
            raise ValueError(_NO_CHAIN)
        chain = Jump(jnp.where(valid & reproduces, rates / duration, jnp.nan), max_states=max_states)
        return replaced(chain, labels=labels)

    @property
    def _states(self) -> int:
        return (self._pattern or self.rates).shape[-1]

    def _between(self, rates: Any) -> Any:
        """With none from a state to itself."""
        if self._pattern is None:
            return _off_diagonal(rates)
        stays = seen(self._pattern.rows) == seen(self._pattern.columns)
        return namespace(rates, stays).where(stays, 0, rates)

    def _stored_rates(self, pattern: Pattern) -> Vector:
        return jnp.broadcast_to(self.rate, self._states)[pattern.rows] * self._between(self.rates)

    def matrix(self) -> Square:
        if (pattern := self._pattern) is None:
            return self.rate.reshape(-1, 1) * self._between(self.rates)
        rates = self._stored_rates(pattern)
        return jnp.zeros(pattern.shape, rates.dtype).at[pattern.rows, pattern.columns].add(rates)

    def connect(self, pair: Segment, closed: bool) -> tuple[JumpLaw, list[Fault]]:
        if (pattern := self._pattern) is None or self._states <= min(_FEW_STATES, self.max_states):
            return self.by_matrix(pair)
        _check_states(pair, self._states)
        jumps = self._stored_rates(pattern) * pair.durations[0]
        kernel = Uniformised.of(pattern.rows, pattern.columns, jumps, self._states, self.max_jumps)
        fixed, (a, b) = lax.stop_gradient((kernel, [each.probabilities() for each in pair.snapshots]))
        short = fixed.pace >= self.max_jumps
        if closed:
            short |= fixed.is_cut_short(a, b) | fixed.transpose().is_cut_short(b, a)
        transition = GraphTransition(kernel, **unit_fields(self._states, jumps.dtype))
        return transition, [Fault(short, Status.resolution, TOO_MANY_JUMPS)]

    def roles(self) -> dict[str, str]:
        return {"rates": "ij", "rate": "i"}

    def learned(self) -> Any:
        return self.rate

    def positive(self) -> tuple[Any, ...]:
        return self.rates, self.rate

    def checked(self) -> tuple["Jump", list[Fault]]:
        rate, fault = self._checked_rate()
        given = self._between(seen(self.rates))
        valid = (given >= 0) & is_finite(given)
        rates = repair(self.rates, valid, 1)
        message = (
            "rates, or a graph's weights, must be finite and non-negative off the diagonal. Those of "
            "from_flows are not if its counts were invalid, or if too few stay."
        )
        faults = [fault, Fault(~valid.all(), Status.invalid_reference, message)]
        return replaced(self, rates=rates, rate=rate), faults


def _with_stayers(movers: Square, sizes: Array) -> Square:
    if sizes.shape != movers.shape[:1]:
        raise ValueError(f"sizes has shape {sizes.shape}, but there are {len(movers)} regions.")
    movers = _off_diagonal(movers)
    return movers + jnp.diag(sizes - movers.sum(axis=1))


class Gravity(Jumping):
    """The result of `Jump.gravity`."""

    rate: Rate
    max_states: int = eqx.field(static=True)
    distances: Square
    sizes: Vector
    power: Scalar
    labels: ParameterLabels = eqx.field(static=True, repr=False)

    @property
    def _states(self) -> int:
        return len(self.distances)

    def matrix(self) -> Square:
        joined = (_off_diagonal(self.distances, jnp.inf) < jnp.inf) & (self.sizes > 0)[None]
        log_sizes = jnp.log(jnp.where(self.sizes > 0, self.sizes, 1))
        logits = log_sizes[None] - self.power * jnp.log(jnp.where(joined, self.distances, 1))
        return self.rate.reshape(-1, 1) * joined * jax.nn.softmax(jnp.where(joined, logits, -1e30), axis=1)

    def connect(self, pair: Segment, closed: bool) -> tuple[JumpLaw, list[Fault]]:
        return self.by_matrix(pair)

    def roles(self) -> dict[str, str]:
        return {"distances": "ij", "sizes": "i", "rate": "i"}

    def learned(self) -> Any:
        return self.rate, self.power

    def positive(self) -> tuple[Any, ...]:
        return self.distances, self.sizes, self.rate

    def checked(self) -> tuple["Gravity", list[Fault]]:
        rate, fault = self._checked_rate()
        distances, sizes, power = seen((self.distances, self.sizes, self.power))
        rules = {
            "distances": (_off_diagonal(distances, 1.0) > 0, "distances between regions must be positive."),
            "sizes": ((sizes >= 0) & is_finite(sizes), "sizes must be finite and non-negative."),
            "power": (is_finite(power), "power must be finite."),
        }
        parts = {name: repair(getattr(self, name), valid, 1) for name, (valid, _) in rules.items()}
        faults = [Fault(~valid.all(), Status.invalid_reference, message) for valid, message in rules.values()]
        return replaced(self, rate=rate, **parts), [*faults, fault]
