"""A plan of which some cells are known. The reference places only those who are left."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._inputs.conversion import as_parameters, repair
from .._inputs.failures import Fault, Status
from .._inputs.limits import TooLarge
from .._inputs.snapshots import Snapshot
from .._inputs.times import Moment
from .._jax.eager import seen
from .._jax.module import replaced
from .._kernels.dense import Dense
from .._kernels.hidden.products import FEW_TERMS, log_product
from .._numerics.arrays import Scalar, Vector, dot
from .._numerics.logs import LOG_ZERO, log_mass
from .._solver.systems.base import Potentials
from .._solver.systems.marginals import Matched
from .._solver.systems.pair import Pair
from .base import Posed, Segment, Solved
from .jump.chains import Jumping
from .jump.transitions import JumpTransition
from .labelled import ParameterLabels, WithLabels, noted
from .laws import Advanced, Ends, Interval, MarkovLaw, SpatialLaw, Transition, Trip
from .markov import Markov, OverMotion, stranded

Table = Float[Array, "n m"]

_MOST_CELLS = 2**26  # a solve holds about ten such matrices
_ROUNDINGS = 16  # of a region's mass. What is left after its known cells may be this much, and mean nobody

_TOO_MANY = (
    "The known cells hold more than the snapshots do, in some row or column. They must be in the units of "
    "the first snapshot, to whose total the second is scaled."
)


class Known(OverMotion, WithLabels):
    """`motion`, given that some cells of the plan are known. It decides only where everyone else goes.

    The same cells hold between each two successive snapshots. A fit varies the parameters of `motion`.

    Args:
        motion: any reference but an inertial or open one. Only a `Jump` keeps its times between snapshots.
        cells: a matrix of known moves, in the units of the first snapshot. NaN or a mask marks the unknown.
        stayers: likewise its diagonal alone, or one number for all of it. With 0, the snapshots count movers
            alone: those who left each region, and those who arrived.

    >>> towns = sb.Jump.gravity([[0, 1, 2], [1, 0, 1], [2, 1, 0]], rate=0.1)
    >>> bridge = sb.solve([[50, 30, 20], [45, 33, 22]], sb.Known(towns, stayers=[40, 25, np.nan]))
    >>> (100 * np.asarray(bridge.plan(), float)).diagonal().round(1).tolist()[:2]
    [40.0, 25.0]
    """

    motion: Markov
    cells: Table | None
    stayers: Float[Array, "..."] | None
    labels: ParameterLabels = eqx.field(static=True, repr=False)

    def __init__(self, motion: Any, cells: Any = None, *, stayers: Any = None) -> None:
        if not isinstance(motion, Markov):
            raise TypeError(f"motion must be a process such as sb.Jump, not {type(motion).__name__}.")
        if cells is None and stayers is None:
            raise ValueError("Known needs cells or stayers.")
        self.motion = motion
        self.cells = None if cells is None else as_parameters(cells, "cells", masked=np.nan)
        self.stayers = None if stayers is None else as_parameters(stayers, "stayers", masked=np.nan)
        self.labels = noted(cells=cells, stayers=stayers)

    def roles(self) -> dict[str, str]:
        return {"cells": "ij", "stayers": "i"}

    @property
    def keeps_sites(self) -> bool:
        return self.stayers is not None or self.motion.keeps_sites

    def learned(self) -> Any:
        return self.motion.learned()

    def positive(self) -> tuple[Any, ...]:
        return self.motion.positive()

    def is_pairwise(self, soft: bool) -> bool:
        if soft:
            raise ValueError("Known cells need snapshots that are matched exactly, not Soft ones.")
        return True

    def checked(self) -> tuple["Known", list[Fault]]:
        motion, faults = self.motion.checked()
        parts: dict[str, Any] = {"motion": motion}
        for name in "cells", "stayers":
            if (value := getattr(self, name)) is not None:
                given = seen(value)
                valid = ~((given < 0) | (given == np.inf))
                parts[name] = repair(value, valid, 0)
                message = f"{name} must be finite and not negative, or NaN where unknown."
                faults.append(Fault(~valid.all(), Status.invalid_reference, message))
        return replaced(self, **parts), faults

    def _table(self, start: Snapshot, end: Snapshot) -> Table:
        """With NaN where a cell is unknown."""
        shape = start.mass.size, end.mass.size
        if shape[0] * shape[1] > _MOST_CELLS:
            raise TooLarge(f"Known holds the whole plan, and takes up to {_MOST_CELLS} cells, not {shape}.")
        table = jnp.full(shape, jnp.nan, start.mass.dtype) if self.cells is None else self.cells
        if table.shape != shape:
            raise ValueError(f"cells has shape {table.shape}, but the snapshots have sizes {shape}.")
        if self.stayers is None:
            return table
        if shape[0] != shape[1] or self.stayers.shape not in [(), start.mass.shape]:
            raise ValueError(f"stayers has shape {self.stayers.shape}, but the snapshots have sizes {shape}.")
        stayers = self.stayers.reshape(-1, 1)
        return jnp.where(jnp.eye(shape[0], dtype=bool) & ~jnp.isnan(stayers), stayers, table)

    def pose(self, segment: Segment) -> Posed:
        start, end = segment.snapshots
        table = self._table(start, end)
        known = ~jnp.isnan(table)
        shares = jnp.where(known, table, 0) / start.mass.sum()
        a, b = start.probabilities(), end.probabilities()
        free_rows, too_many_leave = _free(a, shares.sum(axis=1))
        free_columns, too_many_arrive = _free(b, shares.sum(axis=0))
        leaving, arriving = a * free_rows, b * free_columns
        # If all are known, the loop is given a problem that it has solved already.
        any_left = (leaving.sum() > 0) & (arriving.sum() > 0)
        share_left = jnp.where(any_left, leaving.sum(), 0)
        masses = [jnp.where(any_left, each, 1) for each in (leaving, arriving)]
        masses = [each / each.sum() for each in masses]

        if isinstance(self.motion, Jumping):
            motion, faults = self.motion.by_matrix(segment)
        else:
            motion, faults = self.motion.connect(segment, closed=True)
        logs = motion.kernel.log_matrix()
        kernel = Dense(jnp.where(any_left, jnp.where(known, -jnp.inf, logs), 0))
        rest = KnownTransition(kernel, motion, known, None)  # pyright: ignore[reportCallIssue]
        system = rest.pair((Matched(masses[0]), Matched(masses[1])), kernel.summary(*masses), shared=False)

        def read(system: Pair, potentials: Potentials, optimum: Scalar) -> Solved:
            f, g = system.whole(potentials)
            # Each is the log of the plan over the snapshots.
            rows = log_mass(free_rows)
            columns = log_mass(free_columns) - log_mass(arriving.sum())
            given = log_mass(shares) - (log_mass(a)[:, None] + log_mass(b)[None])
            placed = kernel.log_kernel + (f + rows)[:, None] + (g + columns)[None]
            free = any_left & (free_rows[:, None] > 0) & (free_columns[None] > 0)
            possible = jnp.where(known, shares > 0, free)
            whole = Dense(jnp.where(possible, jnp.where(known, given, placed), -jnp.inf))

            divergence = optimum + _mean(masses[0], rows) + _mean(masses[1], columns)
            divergence = share_left * jnp.where(any_left, divergence, 0)
            # A known move that the motion forbids is taken to have no action.
            divergence += _mean(shares, jnp.where(shares > 0, given, 0)) - _mean(shares, logs)
            cost = dot(a, motion.offsets[0]) + dot(b, motion.offsets[1]) + motion.epsilon * divergence
            if isinstance(motion, JumpTransition):
                law: Any = KnownJumps(whole, motion, known)  # pyright: ignore[reportCallIssue]
            else:
                law = replaced(rest, kernel=whole, others=Ends(f, g, *masses))
            ends = Ends(jnp.zeros_like(a), jnp.zeros_like(b), a, b)
            return Solved((Interval(law, ends),), cost, unbalanced=None, hidden=None)

        faults += [
            Fault(too_many_leave | too_many_arrive, Status.infeasible, _TOO_MANY),
            stranded(kernel, *masses),
        ]
        if isinstance(motion, JumpTransition):
            forbidden = ((shares > 0) & ~(logs > LOG_ZERO)).any()
            faults.append(
                Fault(forbidden, Status.infeasible, "A known cell is a move that no jumps can make.")
            )
        return Posed(system, motion.temperature, faults, read)


def _free(mass: Vector, known: Vector) -> tuple[Vector, Array]:
    """The share of each mass that is not known, and whether any is less than nothing."""
    slack = _ROUNDINGS * jnp.finfo(mass.dtype).eps
    share = 1 - known / jnp.where(known > 0, jnp.maximum(mass, known / 2), 1)
    return jnp.where(share > slack, share, 0), (share < -slack).any()


def _mean(mass: Array, logs: Array) -> Scalar:
    return (mass * jnp.where(logs > LOG_ZERO / 2, logs, 0)).sum()


class WithKnownCells(Transition):
    """Its kernel is the plan over the snapshots, and so has no part of the motion's action."""

    motion: eqx.AbstractVar[Any]
    known: eqx.AbstractVar[Bool[Array, "n m"]]

    @property
    def frozen(self) -> None:
        return None

    @property
    def offsets(self) -> tuple[Vector, Vector]:
        return self.motion.offsets

    @property
    def epsilon(self) -> Scalar:
        return self.motion.epsilon

    @property
    def temperature(self) -> Scalar:
        return lax.stop_gradient(self.motion.temperature)

    def log_normaliser(self) -> Scalar:
        return self.motion.log_normaliser()

    def log_totals(self, end: Snapshot) -> tuple[Any, list[Fault]]:
        return self.motion.log_totals(end)

    def view(self, snapshot: Snapshot) -> Snapshot:
        return self.motion.view(snapshot)


class KnownTransition(WithKnownCells):
    kernel: Dense
    motion: Transition
    known: Bool[Array, "n m"]
    others: Ends | None  # of those whom the motion places, once they are solved

    def doubts(self, ends: Ends) -> list[Fault]:
        return [] if self.others is None else self.motion.doubts(self.others)


class KnownJumps(WithKnownCells, MarkovLaw):
    """Given its ends, a path is still one of the motion's."""

    kernel: Dense
    motion: JumpTransition
    known: Bool[Array, "n m"]

    def in_space(self) -> SpatialLaw:
        return self.motion.in_space()

    def doubts(self, ends: Ends) -> list[Fault]:
        return replaced(self.motion, kernel=self.kernel, guessed=self.motion.guessed & ~self.known).doubts(
            ends
        )

    def occupation(
        self, ends: Ends, moment: Moment, snapshots: Sequence[Snapshot]
    ) -> tuple[Array, list[Fault]]:
        before, after = (jnp.maximum(self.motion.over(part).log_kernel, LOG_ZERO) for part in moment)
        plan, moves = self.kernel.log_kernel, self.motion.kernel.log_kernel
        # The plan is no longer the motion's kernel times a factor at each end, so each start is summed apart.
        tilt = jnp.where(plan > LOG_ZERO, plan - jnp.maximum(moves, LOG_ZERO), LOG_ZERO)
        order = jnp.arange(len(plan), dtype=jnp.int32) if len(plan) ** 3 > FEW_TERMS else None
        given_start = jnp.exp(jnp.minimum(before + log_product(tilt, after, ends.b, order), 1))
        return dot(ends.a, given_start).reshape(snapshots[0].mass.shape), []

    def advance(self, key: PRNGKeyArray, trip: Trip, state: Array, before: Moment, now: Moment) -> Advanced:
        return self.motion.advance(key, trip, state, before, now)
