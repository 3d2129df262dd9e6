"""The result of a solve."""

import abc
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._inputs.conversion import as_float, as_instants
from .._inputs.failures import Status, Verdict, blank_if
from .._inputs.snapshots import Cloud, Grid, Snapshot
from .._inputs.times import locate
from .._jax.alike import Tree
from .._jax.eager import as_arguments, as_results, is_eager, namespace, on_host
from .._jax.module import Result, remembered
from .._jax.series import Series
from .._numerics.arrays import Scalar
from .._numerics.compensated import Compensated
from .._numerics.padding import resized, size_class
from .._references.base import Unbalanced
from .._references.laws import NO_GRID, Interval, SpatialLaw, path_law
from .._solver.systems.base import Potentials
from . import readouts
from .outside import announce_outside
from .timeline import Timeline, between, first_rows, on_sites

MAX_PLAN = 2**29
_LARGEST_CUT = (
    2**23
)  # entries. Copying a larger plan out of its padding would double the memory that it needs


class Start(NamedTuple):
    """What a solved segment leaves for a warm start."""

    potentials: Potentials
    temperature: Scalar  # what they are inversely proportional to

    def resized(self, sizes: tuple[int, ...]) -> "Start":
        return Start(tuple(map(resized, self.potentials, sizes)), self.temperature)


class Bridge(Result):
    """A solved bridge: a law on paths, from which plans, densities, drifts and samples can be read.

    Attributes:
        status: how the solve ended, as the integer value of a `Status`.
        error: the largest L1 distance between a snapshot and the plan's marginal, with an allowance
            for rounding.
        steps: the sweeps taken; with several pairs of snapshots, the most that one took.
        cost: the expected action, plus ε · KL(law of the observed positions | product of the snapshots).
        history: with `history=True`, each snapshot's error just before each step matched it. Its shape
            is `(max_steps, snapshots)`, and it is NaN past `steps`.
        snapshots: the snapshots that were solved for. In an open population, the shares of the plans.

    >>> start, end = sb.Cloud([0.0, 1.0, 2.0]), sb.Cloud([0.5, 1.2, 3.0], mass=[2, 3, 5])
    >>> bridge = sb.solve([start, end], sb.Brownian(0.5))
    >>> bool(bridge.converged), bridge.plan().shape
    (True, (3, 3))
    """

    status: Int[Array, ""]
    error: Scalar
    steps: Int[Array, ""]
    cost: Scalar
    history: Float[Array, "steps snapshots"] = eqx.field(repr=False)
    snapshots: tuple[Snapshot, ...] = eqx.field(repr=False)
    intervals: Series = eqx.field(repr=False)  # each padded to the size of its group
    unbalanced: Unbalanced | None = eqx.field(repr=False)
    starts: Series = eqx.field(repr=False)  # one for each segment, padded likewise
    clock: Compensated = eqx.field(repr=False)
    throw: bool = eqx.field(static=True, repr=False)

    @property
    def converged(self) -> Bool[Array, "..."]:
        """Whether the input was valid and the error is within the tolerance."""
        return self.status == Status.converged

    @property
    def times(self) -> Float[Array, "..."]:
        """The snapshots' times."""
        return self.clock.rounded

    @property
    @abc.abstractmethod
    def kl(self) -> Scalar:
        """KL(bridge | reference started from the first snapshot).

        It needs cell volumes, which a `Cloud` lacks, and for `Brownian` cells no wider than about √(εh).
        """

    def plan(self, i: int = 0, *, max_entries: int = MAX_PLAN) -> Float[Array, "n m"]:
        """The joint probabilities of snapshots `i` and `i + 1`. Grids are flattened row by row.

        In an open population it holds masses instead, as `push` and `pull` do.
        A plan of more than `max_entries` entries is refused. `push` and `pull` never need it.
        """
        interval = self._interval_within(i, max_entries)
        # The check goes on a factor, since on the matrix it would cost a copy.
        total = self._counted(np.ones((), self.cost.dtype), i)
        return between(*self._ends(i), readouts.plan(interval, total))

    def log_plan(self, i: int = 0, *, max_entries: int = MAX_PLAN) -> Float[Array, "n m"]:
        """The logarithm of `plan(i)`, also where that underflows. Impossible moves give -inf."""
        logs = readouts.log_plan(self._interval_within(i, max_entries), self._log_total(i))
        return between(*self._ends(i), self._vouch(logs))

    def sparse_plan(
        self, i: int = 0, *, per_row: int = 16, max_entries: int = MAX_PLAN
    ) -> tuple[Any, Scalar]:
        """The `per_row` largest entries of each row of `plan(i)`, and the mass that they leave out.

        The matrix is a `jax.experimental.sparse.BCOO`. Where a row has fewer entries, the rest are stored as
        zeros, at a column past the last. The whole plan is formed only if its kernel is held, or under a
        potential, walls or inertia.

        >>> bridge = sb.solve([sb.Cloud([0.0, 1.0, 9.0]), sb.Cloud([0.1, 1.2, 9.0])], sb.Brownian(0.5))
        >>> matrix, left_out = bridge.sparse_plan(per_row=1)
        >>> matrix.indices.tolist(), round(float(left_out), 2)
        ([[0, 0], [1, 1], [2, 2]], 0.17)
        """
        from jax.experimental.sparse import BCOO  # noqa: PLC0415 (slow to import)

        rows, columns = (snapshot.mass.size for snapshot in self._ends(i))
        if operator.index(per_row) < 1:
            raise ValueError(f"per_row must be at least 1, not {per_row}.")
        count = min(operator.index(per_row), columns)
        if rows * count > max_entries:
            raise ValueError(
                f"The sparse plan would have {rows} × {count} entries, more than max_entries = "
                f"{max_entries}. Lower per_row, or raise the limit."
            )
        total = self._counted(np.ones((), self.cost.dtype), i)
        chosen, entries = first_rows(
            readouts.largest_entries(self._interval(i), total, count=count, max_entries=max_entries), rows
        )
        entries, indices, left_out = readouts.coordinates(chosen, entries, total, columns)
        return BCOO((entries, indices), shape=(rows, columns), unique_indices=True), left_out

    @abc.abstractmethod
    def transport_cost(self, i: int = 0) -> Scalar:
        """The action summed over `plan(i)`: `cost` without its entropy or penalties.

        Under `Brownian` it is the mean of |x - y|² / 2h, and under `Gibbs` the mean cost. Neither this nor
        `entropy` forms a plan that is not held.
        """

    def entropy(self, i: int = 0) -> Scalar:
        """-Σ p log p, where p is `plan(i)` divided by its total."""
        return self._vouch(readouts.entropy(self._interval(i)))

    def deaths(self, i: int = 0) -> Float[Array, "..."]:
        """Under `BirthDeath`, the mass at each site of snapshot `i` that is gone by the next."""
        return self._turnover("deaths", i)

    def births(self, i: int = 0) -> Float[Array, "..."]:
        """Under `BirthDeath`, the mass at each site of snapshot `i + 1` that is new since the last."""
        return self._turnover("births", i)

    def _turnover(self, name: str, i: int) -> Array:
        self._ends(i)
        if not (masses := getattr(self.unbalanced, name, ())):
            raise ValueError(f"Only a bridge under sb.BirthDeath has {name}.")
        return self._vouch(masses[i])

    def _counted(self, shares: Any, i: int) -> Any:
        return self._vouch(shares if self.unbalanced is None else shares * self.unbalanced.totals[i])

    def _log_total(self, i: int) -> Any:
        return np.zeros((), self.cost.dtype) if self.unbalanced is None else self.unbalanced.log_totals[i]

    def _closed(self, name: str) -> Any:
        if self.unbalanced is not None:
            raise ValueError(f"{name} needs a closed population: no Soft snapshot, births or deaths.")
        return self._single()

    def _interval_within(self, i: int, max_entries: int) -> Interval:
        rows, columns = (snapshot.mass.size for snapshot in self._ends(i))
        if rows * columns > max_entries:
            gigabytes = rows * columns * self.cost.dtype.itemsize / 1e9
            raise ValueError(
                f"The plan would have {rows} × {columns} = {rows * columns:.3g} entries "
                f"({gigabytes:.3g} GB), more than max_entries = {max_entries}. "
                "Use push, pull or sample, which do not form it, or raise the limit: plan(max_entries=...)."
            )
        return self._timeline().least_interval(i) if rows * columns > _LARGEST_CUT else self._interval(i)

    def push(self, w: Any, i: int = 0) -> Float[Array, "..."]:
        """`w @ plan(i)`, without forming the plan: where the mass weighted by `w` arrives.

        `w` has the shape of snapshot `i`'s mass, and the result that of the next. Trailing axes carry over.
        """
        return self._carried(readouts.push, w, i, side=0)

    def pull(self, w: Any, i: int = 0) -> Float[Array, "..."]:
        """`plan(i) @ w`, without forming the plan. Divided by the mass, it is the mean of `w` on arrival.

        `w` has the shape of snapshot `i + 1`'s mass, and the result that of snapshot `i`'s. Trailing axes
        carry over.
        """
        return self._carried(readouts.pull, w, i, side=1)

    def _carried(self, readout: Callable, w: Any, i: int, side: int) -> Array:
        """From weights on one side of a plan to those on the other."""
        here, there = self._ends(i)[side], self._ends(i)[1 - side]
        weights = on_host(as_float(w, "w", masked=0.0)).astype(self.cost.dtype)
        shape = here.mass.shape
        if weights.shape[: len(shape)] != shape:
            raise ValueError(f"w has shape {weights.shape}, but that snapshot's mass has shape {shape}.")
        interval = self._interval(i, weights)
        columns = resized(weights.reshape(here.mass.size, -1), interval.shape[side], axis=0)
        return on_sites(there, self._counted(readout(interval, columns), i), weights.shape[len(shape) :])

    @abc.abstractmethod
    def log_factors(self, i: int = 0) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
        """The logs of the Schrödinger factors φ̂ on snapshot `i` and φ on the next: plan = φ̂(x) K(x, y) φ(y).

        K is the transition density for `Brownian`, and exp(-cost / ε) for `Gibbs`. A constant can move
        between the factors; it is fixed so that log(φ / mass) has mean zero. Empty places give -inf.
        """

    @abc.abstractmethod
    def log_factors_at(self, t: Any, points: Any) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
        """log φ̂ and log φ at `points` of shape `(k, d)`, between snapshots. Their sum is the log density."""

    def marginal(self, t: Any, grid: Any = None) -> Float[Array, "..."]:
        """The probability of each cell at time `t`. It sums to 1, less whatever is outside the grid.

        Paths may pass beyond the edge of the snapshots' own grid, unless the reference has `walls`. If over
        1% of the mass is there, a warning says how much.

        Args:
            t: any time from the first snapshot's to the last's, or an array of them, whose axes come first.
            grid: where the snapshots share none, a `Grid` (its mass is ignored) or a tuple of axes.
        """
        times = self._times(t)
        if not times.rounded.size:
            raise ValueError("t is empty. Give at least one time.")
        if grid is not None:
            cells = self._grid(grid)
            timeline = self._padded_timeline(times, cells)
            return self._over_times(lambda time: readouts.marginal(timeline, time, cells), times)
        if len({snapshot.mass.shape for snapshot in self.snapshots}) == 1:
            masses = self._over_times(functools.partial(readouts.marginal_in_place, self._timeline()), times)
            if isinstance(self._law, SpatialLaw) and isinstance(first := self.snapshots[0], Grid):
                return announce_outside(masses, first.dimension, when_traced=self.throw)
            return masses
        # The result's shape depends on the time, which must therefore be known.
        place = None if times.rounded.ndim else locate(self._single().clock, times)
        if place is None or isinstance(place.interval, Tracer) or not place.at_snapshot:
            path_law(self._law)
            raise ValueError(NO_GRID)
        snapshot = self.snapshots[int(place.nearest)]
        return self._vouch(snapshot.probabilities().reshape(snapshot.mass.shape))

    def _over_times(
        self, readout: Callable[[Compensated], tuple[Array, Verdict]], times: Compensated
    ) -> Array:
        shape = times.rounded.shape
        if not shape:
            return self._settle(*readout(times))
        flat = jax.tree.map(lambda part: on_host(part).ravel(), times)
        if is_eager((self, times)):
            # One program then serves any number of times.
            values = [on_host(self._settle(*readout(flat.at(k)))) for k in range(len(flat.rounded))]
            stack = namespace(*values).stack(values)
        else:
            stack, verdicts = lax.map(readout, flat)
            stack = (
                self._vouch(verdicts.first().enforce(stack))
                if self.throw
                else jax.vmap(self._settle)(stack, verdicts)
            )
        return as_results(stack.reshape(*shape, *stack.shape[1:]), like=self.cost)

    def density(self, t: Any, points: Any) -> Float[Array, " k"]:
        """The probability density at `points` of shape `(k, d)`. At a `Grid`'s own time, its cells'."""
        return self._at_points(readouts.density, t, points, log=False)

    def log_density(self, t: Any, points: Any) -> Float[Array, " k"]:
        """The logarithm of `density`, also where that underflows."""
        return self._at_points(readouts.density, t, points, log=True)

    @abc.abstractmethod
    def drift(self, t: Any, points: Any) -> Float[Array, "k d"]:
        """The forward drift ε∇log φ at `points` of shape `(k, d)`: dX = drift dt + √ε dW."""

    @abc.abstractmethod
    def backward_drift(self, t: Any, points: Any) -> Float[Array, "k d"]:
        """Nelson's backward drift -ε∇log φ̂: the mean velocity with which paths arrive at `points`.

        To run time backward, step X ← X - backward_drift · dt + √(ε dt) · noise.
        """

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray, num: Any, times: Any = None, *, weighted: bool = False) -> Any:
        """Exact paths, of shape `(num, len(times), d)`. `times` defaults to the snapshots' own.

        On a grid, paths pass through cell centres at the snapshots' times. Over labelled states the
        result holds their indices, with shape `(num, len(times))`.

        With `weighted=True` the result is `(paths, weights)`. The weights, of shape `(num,)`, are all 1, and
        their derivative is that of each path's probability, so the mean of `weights * f(paths)` has an
        unbiased gradient. Without them, a derivative that would change the plan raises.
        """

    def _drawn(
        self, sampler: Callable, source: Any, key: PRNGKeyArray, num: Any, times: Any, *options: Any
    ) -> Any:
        if operator.index(num) < 1:
            raise ValueError(f"num must be at least 1, not {num}.")
        moments = self.clock if times is None else as_instants(times, "times", self.cost.dtype)
        if moments.rounded.ndim != 1:
            raise ValueError(f"times must be a vector, but has shape {moments.rounded.shape}.")
        num = operator.index(num)
        count = size_class(num) if is_eager((source, key, moments)) else num
        return first_rows(self._settle(*sampler(source, key, count, moments, *options)), num)

    @abc.abstractmethod
    def _cross_entropy(self) -> Scalar:
        """The part of `kl` that depends on the reference."""

    @property
    def _law(self) -> Any:
        """A stack of laws, which tells their kind."""
        return self.intervals.stacks[0].law

    def _timeline(self) -> Timeline:
        return Timeline(self._single().snapshots, self.intervals, self.clock)

    def _padded_timeline(self, *others: Any) -> Timeline:
        """For a readout whose result does not depend on the sizes of the snapshots."""
        return self._in_classes() if self._timeline().pads(*others) else self._timeline()

    @remembered
    def _in_classes(self) -> Timeline:
        return self._timeline().in_classes()

    def _at_points(self, readout: Callable, t: Any, points: Any, **options: bool) -> Any:
        time, cloud = self._time(t), self._points(points)
        count = len(cloud.mass)
        if is_eager((self.intervals, time, cloud)):
            cloud = cloud.resized(size_class(count))
        found = readout(self._padded_timeline(time, cloud), time, cloud, **options)
        return first_rows(self._settle(*found), count)

    def _single(self) -> Any:
        if self.status.ndim:
            raise ValueError("This is a batch of bridges. Call its methods inside jax.vmap.")
        return self

    def _ends(self, i: int) -> tuple[Snapshot, Snapshot]:
        if not -len(self.intervals) <= operator.index(i) < len(self.intervals):
            raise IndexError(
                f"i = {i} is out of range: there are {len(self.intervals)} pairs of successive snapshots."
            )
        return self._single().snapshots[:-1][i], self.snapshots[1:][i]

    def _interval(self, i: int, *others: Any) -> Interval:
        """In size classes if a readout of it and the `others` should be. Its results may be padded."""
        self._ends(i)
        if self._timeline().pads(*others):
            return as_arguments(self._in_classes().intervals[i], like=self.cost)
        return self._timeline().least_interval(i)

    def _times(self, t: Any) -> Compensated:
        dtype = self.cost.dtype
        return t.astype(dtype) if isinstance(t, Compensated) else as_instants(t, "t", dtype)

    def _time(self, t: Any) -> Compensated:
        t = self._times(t)
        if t.rounded.shape != ():
            raise ValueError(
                f"t must be a scalar, but has shape {t.rounded.shape}. For several times use jax.vmap."
            )
        return t

    def _in_space(self, place: Tree, dimension: int, name: str) -> Tree:
        path_law(self._law).in_space()
        if dimension != self.snapshots[0].dimension:
            raise ValueError(
                f"{name} has dimension {dimension}, but the snapshots have {self.snapshots[0].dimension}."
            )
        dtype = self.cost.dtype
        return jax.tree.map(lambda leaf: leaf if leaf.dtype == dtype else leaf.astype(dtype), place)

    def _points(self, points: Any) -> Cloud:
        if np.ma.is_masked(points):
            raise ValueError("points has a masked entry, which has no meaning here. Leave that point out.")
        cloud = points if isinstance(points, Cloud) else Cloud(points)
        return self._in_space(cloud, cloud.dimension, "points")

    def _grid(self, grid: Any) -> Grid:
        if not isinstance(grid, Grid):
            axes = grid if isinstance(grid, tuple | list) and np.ndim(grid[0]) else (grid,)
            grid = Grid(np.ones([len(axis) for axis in axes], self.cost.dtype), *axes)
        return self._in_space(grid, grid.dimension, "grid")

    def _settle(self, value: Tree, verdict: Verdict) -> Tree:
        return self._vouch(verdict.enforce(value)) if self.throw else blank_if(verdict.failed, value)

    def _vouch(self, value: Tree) -> Tree:
        """Make `value` wait for the check on the solve, which compiled code would otherwise drop."""
        return blank_if(~self.converged, value) if self.throw and isinstance(self.status, Tracer) else value
