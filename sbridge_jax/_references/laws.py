"""What joins two successive snapshots: a plan for the two ends, and the law of a path between them."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._inputs.failures import Fault, Status
from .._inputs.snapshots import Cloud, Grid, Snapshot
from .._inputs.times import Moment
from .._jax.module import Module, replaced
from .._kernels.base import Kernel, Summary, power_of
from .._kernels.frozen import Frozen
from .._kernels.sweeper import PlanOperator
from .._numerics.arrays import Scalar, Vector
from .._numerics.logs import log_mass, tilted
from .._numerics.padding import both_resized, resized
from .._numerics.sampling import Draw
from .._solver.systems.marginals import Marginal
from .._solver.systems.pair import Pair

NO_TIMES = (
    "This reference has no times between snapshots, only plans. sb.Jump has them, and so has sb.Brownian "
    "unless cells are Known."
)
NO_GRID = "The snapshots share no grid, so between them marginal needs one: marginal(t, grid=sb.Grid(...))."

# A Gaussian of this deviation, in cells, sums over a grid to its integral within 1e-4.
RESOLVED_SPREAD = 0.7


class Ends(NamedTuple):
    """The plan a_i b_j exp(f_i + g_j) K_ij between the two ends of an interval."""

    f: Vector
    g: Vector
    a: Vector
    b: Vector

    def resized(self, rows: int, columns: int) -> "Ends":
        masses = resized(self.a, rows, mass=True), resized(self.b, columns, mass=True)
        return Ends(*both_resized(self, rows, columns), *masses)


class Interval(NamedTuple):
    """The solved bridge between two successive snapshots."""

    law: Any  # a `Transition`, a `PathLaw` or both. Each has a `kernel`
    ends: Ends
    steady: Any = None  # a `Steady`, if the law has a frozen kernel
    log_growth: Any = None  # under `Growth`, the log of `ends.a` over the earlier snapshot

    @property
    def shape(self) -> tuple[int, int]:
        return self.ends.a.shape[-1], self.ends.b.shape[-1]

    @property
    def resizable(self) -> bool:
        return isinstance(self.law, Transition) and self.law.resizable

    def resized(self, rows: int, columns: int) -> "Interval":
        """Cut or padded, also if it is a stack. It must be `resizable`, or have that shape."""
        if self.shape == (rows, columns):
            return self
        steady = self.steady and self.steady.resized(rows, columns)
        log_growth = None if self.log_growth is None else resized(self.log_growth, rows)
        return Interval(self.law.resized(rows, columns), self.ends.resized(rows, columns), steady, log_growth)

    def ends_at(self, moment: Moment) -> Ends:
        """The ends, weighted as the population is at this moment, when only part of its growth has come."""
        if self.log_growth is None:
            return self.ends
        grown = tilted(self.ends.a, -moment.remaining * self.log_growth)
        return self.ends._replace(a=grown / grown.sum())

    def log_matrix(self) -> tuple[Float[Array, "n m"], Ends]:
        """The log kernel and its ends, in the form whose derivative in the temperature is most accurate."""
        if self.steady is None:
            return self.law.kernel.log_matrix(), self.ends
        frozen, f, g = self.steady.parts(self.law)
        return frozen.log_matrix(f, g), self.ends._replace(f=jnp.zeros_like(f), g=jnp.zeros_like(g))

    def plan_operator(self) -> PlanOperator:
        if self.steady is None:
            return self.law.kernel.plan_operator(*self.ends)
        frozen, f, g = self.steady.parts(self.law)
        return frozen.plan_operator(f, g, self.ends.a, self.ends.b)


class Steady(Module):
    """The potentials that go with a transition's `frozen` kernel."""

    f: Vector
    g: Vector
    anchors: tuple[Vector, Vector]
    shared: bool = eqx.field(static=True)

    @staticmethod
    def of(pair: Pair, f: Vector, g: Vector) -> Any:
        return None if pair.frozen is None else Steady(f, g, pair.frozen.anchors, pair.frozen.shared)

    def resized(self, rows: int, columns: int) -> "Steady":
        f, g = both_resized((self.f, self.g), rows, columns)
        return replaced(self, f=f, g=g, anchors=both_resized(self.anchors, rows, columns))

    def parts(self, law: Any) -> tuple[Frozen, Vector, Vector]:
        return Frozen(law.frozen, law.power, self.anchors, self.shared), self.f, self.g


class PathLaw(Module):
    """Where a path is between its ends."""

    @abc.abstractmethod
    def view(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot as the process sees it. To one that jumps, sites are states with no positions."""

    @abc.abstractmethod
    def in_space(self) -> "SpatialLaw":
        """This law, or an error that says why it has no densities or drifts."""

    @abc.abstractmethod
    def occupation(
        self, ends: Ends, moment: Moment, snapshots: Sequence[Snapshot]
    ) -> tuple[Array, list[Fault]]:
        """The probability of each of the snapshots' own sites. They all have one shape."""

    @abc.abstractmethod
    def doubts(self, ends: Ends) -> list[Fault]:
        """What may be wrong with a solved plan, where the kernel is exact only for likely moves."""


def path_law(law: Any) -> PathLaw:
    if not isinstance(law, PathLaw):
        raise ValueError(NO_TIMES)
    return law


class SpatialLaw(PathLaw):
    """A path that moves continuously through space."""

    @abc.abstractmethod
    def finest_spread(self) -> Scalar:
        """Of the noise over the whole interval, along an axis."""

    @abc.abstractmethod
    def log_density(self, ends: Ends, moment: Moment, points: Cloud) -> Float[Array, " k"]: ...

    @abc.abstractmethod
    def drift(self, ends: Ends, moment: Moment, points: Cloud, backward: bool) -> Float[Array, "k d"]: ...

    @abc.abstractmethod
    def marginal(self, ends: Ends, moment: Moment, grid: Grid) -> tuple[Float[Array, "..."], list[Fault]]: ...

    def view(self, snapshot: Snapshot) -> Snapshot:
        return snapshot

    def in_space(self) -> "SpatialLaw":
        return self

    def occupation(
        self, ends: Ends, moment: Moment, snapshots: Sequence[Snapshot]
    ) -> tuple[Array, list[Fault]]:
        grids = [snapshot for snapshot in snapshots if isinstance(snapshot, Grid)]
        if len(grids) < len(snapshots):
            return jnp.zeros_like(snapshots[0].mass), [Fault(jnp.array(True), Status.invalid_times, NO_GRID)]
        masses, faults = self.marginal(ends, moment, grids[0])
        shared = jnp.stack([grids[0].matches(other) for other in grids[1:]]).all()
        return masses, [*faults, Fault(~shared, Status.invalid_points, NO_GRID)]


class Transition(Module):
    """A Markov process from one snapshot to the next.

    The action of a move is `offsets[0][i] + offsets[1][j] - epsilon * log kernel[i, j]`. The offsets
    change no plan, so they take all that they can, and the potentials stay small.
    """

    kernel: eqx.AbstractVar[Kernel]
    # If the kernel is exactly this one to the `power`, and its form allows: see `Frozen`.
    frozen: eqx.AbstractVar[Kernel | None]
    offsets: eqx.AbstractVar[tuple[Vector, Vector]]
    epsilon: eqx.AbstractVar[Scalar]
    temperature: eqx.AbstractVar[Scalar]  # what the log kernel is inversely proportional to

    @property
    def resizable(self) -> bool:
        return False

    def resized(self, rows: int, columns: int) -> "Transition":
        """If it is `resizable`, the same between snapshots that have been cut or padded."""
        raise NotImplementedError

    @property
    def power(self) -> Scalar:
        return power_of(self.temperature)

    def pair(self, marginals: tuple[Marginal, Marginal], summary: Summary, shared: bool) -> Pair:
        anchors = jnp.zeros_like(self.offsets[0]), jnp.zeros_like(self.offsets[1])
        frozen = None if self.frozen is None else Frozen(self.frozen, self.power, anchors, shared)
        return Pair(kernel=self.kernel, frozen=frozen, power=self.power, marginals=marginals, summary=summary)

    @abc.abstractmethod
    def log_normaliser(self) -> Scalar:
        """What to subtract from -action / epsilon to get the log kernel of the Schrödinger system."""

    @abc.abstractmethod
    def log_totals(self, end: Snapshot) -> tuple[Vector | Scalar, list[Fault]]:
        """For each start, the log of the integral of exp(-action / epsilon) over the end."""

    @abc.abstractmethod
    def view(self, snapshot: Snapshot) -> Snapshot:
        """As `PathLaw.view`. The kernel is a density under its volumes."""

    @abc.abstractmethod
    def doubts(self, ends: Ends) -> list[Fault]:
        """As `PathLaw.doubts`."""

    def route(self, key: PRNGKeyArray, ends: Ends, rows: Int[Array, " num"]) -> tuple[Draw, Any]:
        """Draw where paths from `rows` arrive, and whatever else `MarkovLaw.advance` needs of them."""
        return self.kernel.draw(key, rows, ends.g + log_mass(ends.b)), None


class Trip(NamedTuple):
    """The ends of sampled paths over one interval."""

    rows: Int[Array, " num"]
    columns: Int[Array, " num"]
    start: Array  # points, or again the indices if the process lives on states
    end: Array
    route: Any  # see `Transition.route`


class Advanced(NamedTuple):
    """Sampled paths at a new time."""

    state: Array  # shaped like `Trip.start`
    position: Array
    log_probability: Array | float = 0.0  # of any discrete choice on the way


class MarkovLaw(PathLaw, Transition):
    """A transition whose paths can be drawn one time after another."""

    @abc.abstractmethod
    def advance(self, key: PRNGKeyArray, trip: Trip, state: Array, before: Moment, now: Moment) -> Advanced:
        """Move the paths on from their last `state`. An interval starts afresh."""
