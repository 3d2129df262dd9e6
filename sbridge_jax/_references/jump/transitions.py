"""A jump process from one snapshot to the next, by a matrix or by a series on a graph."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from ..._inputs.failures import Fault, Status
from ..._inputs.snapshots import Snapshot, States
from ..._inputs.times import Moment
from ..._kernels.base import Kernel
from ..._kernels.dense import Dense, plan_matrix
from ..._kernels.uniformised import Uniformised
from ..._numerics.arrays import Scalar, Vector
from ..._numerics.logs import log_mass
from ..._numerics.sampling import Draw, inverse_cdf
from ..._numerics.tiles import map_tiles
from ..laws import Advanced, Ends, MarkovLaw, SpatialLaw, Trip
from .exponential import Square, log_transitions

TOO_MANY_JUMPS = "Mass must make more jumps than max_jumps. Raise it."
_MOST_LONGEST = 16  # machine epsilons of the mass may make the most jumps that are allowed


class JumpLaw(MarkovLaw):
    """There is no ε: the action of a move is minus the log of its probability."""

    @abc.abstractmethod
    def over(self, share: Scalar) -> Kernel:
        """The transition probabilities for a share of the interval."""

    def view(self, snapshot: Snapshot) -> Snapshot:
        return States(snapshot.mass.ravel())

    def in_space(self) -> SpatialLaw:
        raise ValueError("A jump process is always in one of its states. Use marginal(t), with no grid.")

    def log_normaliser(self) -> Scalar:
        return jnp.zeros_like(self.epsilon)

    def log_totals(self, end: Snapshot) -> tuple[Scalar, list[Fault]]:
        return self.log_normaliser(), []

    def occupation(
        self, ends: Ends, moment: Moment, snapshots: Sequence[Snapshot]
    ) -> tuple[Array, list[Fault]]:
        before, after = map(self.over, moment)
        sides = (before.transpose(), ends.f, ends.a), (after, ends.g, ends.b)
        log_law = sum(kernel.log_apply(potential, mass) for kernel, potential, mass in sides)
        reached = before.transpose().reaches(ends.a) & after.reaches(ends.b)
        return jnp.where(reached, jnp.exp(jnp.minimum(log_law, 1)), 0).reshape(snapshots[0].mass.shape), []


def unit_fields(size: int, dtype: Any) -> dict[str, Any]:
    """Those of a transition whose action is minus its log kernel."""
    zeros, one = jnp.zeros(size, dtype), jnp.ones((), dtype)
    return {"offsets": (zeros, zeros), "epsilon": one, "temperature": one}


class JumpTransition(JumpLaw):
    kernel: Dense
    jumps: Square  # the rates, times the duration
    guessed: Bool[Array, "n n"]  # where the kernel is only an upper bound
    offsets: tuple[Vector, Vector]
    epsilon: Scalar
    temperature: Scalar

    @property
    def frozen(self) -> Dense:
        return self.kernel

    def over(self, share: Scalar) -> Dense:
        return Dense(log_transitions(self.jumps * share)[0])

    def doubts(self, ends: Ends) -> list[Fault]:
        share = jnp.where(self.guessed, plan_matrix(self.kernel.log_kernel, *ends), 0).sum()
        message = "Mass must make moves so unlikely that they underflow. Use float64, or higher rates."
        return [Fault(share > jnp.finfo(share.dtype).eps ** 0.5, Status.precision, message)]

    def advance(self, key: PRNGKeyArray, trip: Trip, state: Array, before: Moment, now: Moment) -> Advanced:
        state = jnp.where(before.passed == 0, trip.rows, state)
        since, until = (self.over(part).log_kernel for part in (now.passed - before.passed, now.remaining))
        draws = state, trip.columns, jax.random.uniform(key, state.shape, since.dtype)
        drawn = map_tiles(lambda t: inverse_cdf(since[t[0]] + until.T[t[1]], t[2]), draws, len(since))
        return Advanced(drawn.chosen, drawn.chosen, drawn.log_probability)


class GraphTransition(JumpLaw):
    kernel: Uniformised
    offsets: tuple[Vector, Vector]
    epsilon: Scalar
    temperature: Scalar

    @property
    def frozen(self) -> None:
        return None

    def over(self, share: Scalar) -> Uniformised:
        return self.kernel.over(share)

    def doubts(self, ends: Ends) -> list[Fault]:
        share = self.kernel.share_of_longest(ends.g, ends.a, ends.b)
        return [Fault(share > _MOST_LONGEST * jnp.finfo(share.dtype).eps, Status.resolution, TOO_MANY_JUMPS)]

    def route(self, key: PRNGKeyArray, ends: Ends, rows: Int[Array, " num"]) -> tuple[Draw, Any]:
        return self.kernel.routes(key, rows, ends.g + log_mass(ends.b))

    def advance(self, key: PRNGKeyArray, trip: Trip, state: Array, before: Moment, now: Moment) -> Advanced:
        nodes = trip.route.at(now.passed)
        # Whether a jump has come yet is a choice too, whose chance depends on the time.
        made = trip.route.times >= 0
        since, ahead = (made & (trip.route.times > each.passed) for each in (before, now))
        left = jnp.where(before.remaining > 0, before.remaining, 1)
        chances = (now.passed - before.passed) / left, now.remaining / left
        counts = (since & ~ahead).sum(axis=1), ahead.sum(axis=1)
        log_probability = sum(count * log_mass(chance) for count, chance in zip(counts, chances, strict=True))
        return Advanced(nodes, nodes, log_probability)
