"""The result of a solve."""

import abc
import functools
import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._inputs.calendar import Calendar
from .._inputs.failures import Status, Verdict, blank_if
from .._inputs.snapshots import Cloud, Grid, Snapshot
from .._inputs.times import locate
from .._jax.eager import as_arguments, as_results, constant, is_eager, namespace, on_host
from .._jax.module import Result, remembered
from .._jax.series import Series
from .._numerics.arrays import Scalar
from .._numerics.compensated import Compensated
from .._numerics.padding import resized, size_class
from .._references.base import Unbalanced
from .._references.diffusion.brownian import BrownianTransition
from .._references.laws import NO_GRID, Interval, SpatialLaw, path_law
from . import fates, lineages, matching, rasters, readouts
from .arguments import Reader, path_count
from .outside import announce_outside
from .paths import unused_key
from .restart import Source
from .smoothed.bridge import SmoothedBridge, smoothed
from .timeline import Timeline, between, first_rows, on_sites

MAX_PLAN = 2**29
_LARGEST_CUT = (
    2**23
)  # entries. Copying a larger plan out of its padding would double the memory that it needs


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
    source: Source | None = eqx.field(repr=False)
    calendar: Calendar | None = eqx.field(static=True, repr=False)
    throw: bool = eqx.field(static=True, repr=False)

    @property
    def converged(self) -> Bool[Array, "..."]:
        """Whether the input was valid and the error is within the tolerance."""
        return self.status == Status.converged

    @property
    def times(self) -> Float[Array, "..."]:
        """The snapshots' times. Dates and durations are counted in their `unit`, from the first."""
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
        if self.unbalanced is not None or self.intervals.stacks[0].log_growth is not None:
            raise ValueError(f"{name} needs a closed population: no Soft snapshot, births, deaths or growth.")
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
        there = self._ends(i)[1 - side]
        weights = self._reader().per_site(w, i % len(self.intervals) + side, "w", lookup=False, masked=0.0)
        interval = self._interval(i, weights.columns)
        columns = resized(weights.columns.astype(self.cost.dtype), interval.shape[side], axis=0)
        return on_sites(there, self._counted(readout(interval, columns), i), weights.trailing)

    def expect(self, values: Any, of: int = -1, given: int = 0, *, at: Any = None) -> Any:
        """For each site of snapshot `given`, the mean of `values` over its descendants or ancestors in `of`.

        Labelled values give a labelled result. Names or categories give the probability of each: *fates*.
        In an open population the mean is over the lines that reach `of`, and NaN if there are none.

        Args:
            values: for each site of snapshot `of`. Trailing axes carry over.
            of, given: any two snapshots.
            at: points of shape `(k, d)`, to take in place of the sites of `given`. They need not have been
                in the solve. This needs a diffusion or an inertial reference.

        >>> cells = [sb.Cloud([-1.0, 0.0, 1.0]), sb.Cloud([-2.0, 2.0]), sb.Cloud([-3.0, 3.0])]
        >>> sb.solve(cells, sb.Brownian(0.5)).expect(["left", "right"]).round(2)
           left  right
        0   1.0    0.0
        1   0.5    0.5
        2   0.0    1.0
        """
        return fates.expect(self, values, of, given, at)

    def carry(self, mass: Any, i: int = 0, j: int = -1) -> Any:
        """Where this part of snapshot `i` is at snapshot `j`, before or after. It keeps its total.

        Each site's `mass` is shared out as that site's descendants or ancestors are. Trailing axes carry
        over, and a labelled mass gives a labelled result.

        >>> cells = [sb.Cloud([-1.0, 0.0, 1.0]), sb.Cloud([-2.0, 2.0]), sb.Cloud([-3.0, 3.0])]
        >>> np.asarray(sb.solve(cells, sb.Brownian(0.5)).carry([10, 10, 0], 0, 2), float).round(1).tolist()
        [15.0, 5.0]
        """
        return fates.carry(self, mass, i, j)

    def table(self, i: int = 0, j: int = 1, by: Any = None, *, max_entries: int = MAX_PLAN) -> Any:
        """A DataFrame of how many go from each site of snapshot `i` to each of `j`, in the first one's units.

        In an open population it counts those who are in both.

        Args:
            i, j: any two snapshots.
            by: a group for each site, and then no plan is formed. A Series or a dict with the labels of
                both snapshots, a pair with one for each, or the name of a level of the labels.
            max_entries: a larger table is refused.

        >>> bridge = sb.solve([[60, 30, 10], [50, 30, 20]], sb.Jump(np.ones((3, 3)), rate=0.01))
        >>> bridge.table(by=["south", "south", "north"]).round()
               north  south
        north   10.0    0.0
        south   10.0   80.0
        """
        return fates.table(self, i, j, by, max_entries)

    def _means(self, columns: Any, of: int, given: int, points: Cloud | None) -> Any:
        """For each site of `given`, or for `points` in their place, the sum of `columns` over its lines."""
        forward = of > given
        for k in range(of - 1, given - 1, -1) if forward else range(of + 1, given + 1):
            i, far = (k, k + 1) if forward else (k - 1, k - 1)
            if (
                far != of
                and (share := lineages.passed_on(self._timeline(), self.unbalanced, far, forward)) is not None
            ):
                columns = on_host(columns) * share[:, None]
            if k == given and points is not None:
                return self._means_at(columns, i, points, forward)
            columns = self._step_means(columns, i, forward)
        return columns

    def _step_means(self, columns: Any, i: int, forward: bool) -> Any:
        interval = self._interval(i, columns)
        means = lineages.step_means(
            interval, resized(columns, interval.shape[forward], axis=0), forward=forward
        )
        return resized(means, self._ends(i)[not forward].mass.size, axis=0)

    def _means_at(self, columns: Any, i: int, points: Cloud, forward: bool) -> Any:
        count = len(points.mass)
        timeline = self._padded_timeline(columns, points)
        if is_eager((timeline, columns, points)):
            points = jax.tree.map(lambda leaf: resized(leaf, size_class(count), axis=0), points)
        columns = resized(columns, timeline.intervals[i].shape[forward], axis=0)
        found = lineages.means_at(timeline, columns, points, i=i, forward=forward)
        return resized(self._settle(*found), count, axis=0)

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
        times = self._reader().times(t)
        if not times.rounded.size:
            raise ValueError("t is empty. Give at least one time.")
        if grid is not None:
            cells = self._reader().grid(grid)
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

    def densities(self, times: Any = None, grid: Any = None) -> Any:
        """The density in each cell at each time, as an `xarray.DataArray`. Over states, the share of each.

        Args:
            times: by default 21, evenly spaced.
            grid: as for `marginal`. By default the snapshots' own, or a box around them.

        >>> sb.solve(sb.datasets.two_suburbs(), sb.Brownian(0.8)).densities([0, 0.5, 1]).dims
        ('time', 'x')
        """
        return rasters.as_data_array(self, times, grid)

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
    def sample(
        self, key: PRNGKeyArray, num: Any, times: Any = None, *, start: Any = None, weighted: bool = False
    ) -> Any:
        """Exact paths, of shape `(num, len(times), d)`. `times` defaults to the snapshots' own.

        On a grid, paths pass through cell centres at the snapshots' times. Over labelled states the
        result holds their indices, with shape `(num, len(times))`.

        `start` is one point of the first snapshot's time for all the paths, or one for each. Under a
        diffusion or inertia it need not have been in the solve. Over states it holds their labels or indices.
        Under `BirthDeath` or `Growth` the paths are the lines that reach the last snapshot. Under `Drift`,
        times past the last snapshot give a forecast.

        With `weighted=True` the result is `(paths, weights)`. The weights, of shape `(num,)`, are all 1, and
        their derivative is that of each path's probability, so the mean of `weights * f(paths)` has an
        unbiased gradient. Without them, a derivative that would change the plan raises.
        """

    def matching_batch(
        self, key: PRNGKeyArray, num: Any, target: str = "forward"
    ) -> tuple[Float[Array, " num"], Float[Array, "num d"], Float[Array, "num d"]]:
        """Random times, points and targets, whose regression is the drift: a batch for bridge matching.

        It needs `Brownian` with no potential or walls. The batch is data, and has no derivative. Its times
        are even, but for 1% of each interval at an end where the targets would have infinite variance.

        Args:
            key, num: as for `sample`.
            target: "forward" for `drift`, "backward" for `backward_drift`, or "flow" for their mean, which
                is the velocity that carries the same densities with no noise.

        >>> bridge = sb.solve([sb.Cloud([0.0]), sb.Cloud([3.0])], sb.Brownian(0.1))
        >>> t, x, target = bridge.matching_batch(jax.random.key(0), 5)
        >>> np.allclose(target, (3 - x) / (1 - t[:, None]), atol=1e-3)
        True
        """
        if target not in matching.TARGETS:
            raise ValueError(f"target must be one of {list(matching.TARGETS)}, not {target!r}.")
        bridge = jax.tree.map(constant, self._free("matching_batch"))
        knots = bridge.sample(key, num)
        epsilon = bridge.intervals[0].law.epsilon
        return matching.matching_batch(unused_key(key), knots, bridge.clock, epsilon, target)

    def smoothed(self, key: PRNGKeyArray) -> SmoothedBridge:
        """A bridge in closed form that generalises: to new starts, and to ends that are not data points.

        The potential of each later snapshot becomes a mixture of Gaussians. Their number and shape are those
        that score best on a fifth of the points, which `key` holds out. It needs `Brownian` with no potential
        or walls and a closed population, and cannot run under `jit`. See `SmoothedBridge`.
        """
        return smoothed(self._free("smoothed")._closed("smoothed"), key)

    def _free(self, name: str) -> Any:
        if not isinstance(self._law, BrownianTransition):
            raise ValueError(f"{name} needs a bridge under sb.Brownian, with no potential or walls.")
        return self._single()

    def _drawn(
        self,
        sampler: Callable,
        source: Any,
        key: PRNGKeyArray,
        num: Any,
        times: Any,
        start: Any,
        *options: Any,
    ) -> Any:
        num = path_count(num, start)
        moments = self.clock if times is None else self._reader().path_times(times)
        count = size_class(num) if is_eager((source, key, moments, start)) else num
        start = jax.tree.map(lambda leaf: resized(leaf, count, axis=0), start)
        return first_rows(self._settle(*sampler(source, key, count, moments, start, *options)), num)

    @abc.abstractmethod
    def _cross_entropy(self) -> Scalar:
        """The part of `kl` that depends on the reference."""

    @property
    def _law(self) -> Any:
        """A stack of laws, which tells their kind."""
        return self.intervals.stacks[0].law

    def _timeline(self) -> Timeline:
        return Timeline(
            tuple(each.unlabelled() for each in self._single().snapshots), self.intervals, self.clock
        )

    def _padded_timeline(self, *others: Any) -> Timeline:
        """For a readout whose result does not depend on the sizes of the snapshots."""
        return self._in_classes() if self._timeline().pads(*others) else self._timeline()

    @remembered
    def _in_classes(self) -> Timeline:
        return self._timeline().in_classes()

    def _at_points(self, readout: Callable, t: Any, points: Any, **options: bool) -> Any:
        time, cloud = self._reader().time(t), self._reader().points(points)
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

    def _reader(self) -> Reader:
        return Reader(self._single().snapshots, self._law, self.cost.dtype, self.calendar)

    def _settle[Tree](self, value: Tree, verdict: Verdict) -> Tree:
        return self._vouch(verdict.enforce(value)) if self.throw else blank_if(verdict.failed, value)

    def _vouch[Tree](self, value: Tree) -> Tree:
        """Make `value` wait for the check on the solve, which compiled code would otherwise drop."""
        return blank_if(~self.converged, value) if self.throw and isinstance(self.status, Tracer) else value
