"""What `Bridge.smoothed` returns."""

import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..._inputs.calendar import Calendar
from ..._inputs.failures import Verdict
from ..._inputs.snapshots import Cloud, Snapshot
from ..._inputs.times import durations, locate, time_faults
from ..._jax.eager import is_eager
from ..._jax.module import Result
from ..._jax.programs import program
from ..._jax.series import Series
from ..._numerics.compensated import Compensated, compensated
from ..._numerics.logs import log_mass
from ..._numerics.padding import resized
from ..._numerics.sampling import draw_many
from ..._references.laws import Trip
from ..arguments import Reader, path_count
from ..paths import advance_through
from ..rasters import places
from ..readouts import undefined_points
from .fitting import Side, best_components
from .mixture import Mixture, Points


class SmoothedBridge(Result):
    """A Brownian bridge in closed form, which holds for any start. `Bridge.smoothed` makes one.

    Between two snapshots the law of the end, given the start, is a mixture of Gaussians. Its methods work
    under `jit` and `vmap`.

    >>> x, y = np.random.default_rng(0).normal(size=(2, 2000, 1))
    >>> bridge = sb.solve([sb.Cloud(x), sb.Cloud(2 * y + 5)], sb.Brownian(0.5))
    >>> mean, covariance = bridge.smoothed(jax.random.key(0)).moments([0.0, 4.0])  # no start was near 4
    >>> np.asarray(mean, float).round().tolist()
    [[5.0], [12.0]]
    """

    mixtures: Series = eqx.field(repr=False)
    first: Snapshot = eqx.field(repr=False)
    clock: Compensated = eqx.field(repr=False)
    calendar: Calendar | None = eqx.field(static=True, repr=False)

    @property
    def components(self) -> tuple[int, ...]:
        """How many Gaussians were chosen, for each pair of successive snapshots."""
        return tuple(len(each.targets) for each in self.mixtures)

    def drift(self, t: Any, points: Any) -> Float[Array, "k d"]:
        """As `Bridge.drift`. It is finite at the last snapshot too."""
        value, verdict = _drift(self.mixtures, self.clock, self._reader().time(t), self._points(points))
        return verdict.enforce(value)

    def moments(self, points: Any, i: int = 0) -> tuple[Float[Array, "k d"], Float[Array, "k d d"]]:
        """The mean and the covariance at snapshot `i + 1` of paths that are at `points` at snapshot `i`."""
        if not -len(self.mixtures) <= operator.index(i) < len(self.mixtures):
            raise IndexError(
                f"i = {i} is out of range: there are {len(self.mixtures)} pairs of successive snapshots."
            )
        value, verdict = _moments(self.mixtures[i], self._points(points))
        return verdict.enforce(value)

    def sample(
        self, key: PRNGKeyArray, num: Any, times: Any = None, *, start: Any = None
    ) -> Float[Array, "num times d"]:
        """As `Bridge.sample`. Without a `start`, paths begin on the first snapshot's own points."""
        reader = self._reader()
        moments = self.clock if times is None else reader.path_times(times)
        start = None if start is None else reader.starting_points(start).unlabelled()
        num = path_count(num, start)
        value, verdict = _sample(self.mixtures, self.clock, self.first.unlabelled(), key, num, moments, start)
        return verdict.enforce(value)

    def _reader(self) -> Reader:
        return Reader((self.first,), None, self.clock.rounded.dtype, self.calendar)

    def _points(self, points: Any) -> Cloud:
        return self._reader().cloud(points)


def smoothed(bridge: Any, key: PRNGKeyArray) -> SmoothedBridge:
    if not is_eager((bridge, key)):
        raise TypeError("smoothed chooses its size from the values, and so cannot run under jit or vmap.")
    if not bridge.converged:
        raise ValueError("smoothed needs a bridge that converged.")
    rng = np.random.default_rng(np.asarray(jax.random.bits(key, (2,), jnp.uint32)))
    mixtures = [_mixture(bridge, i, rng) for i in range(len(bridge.intervals))]
    return SmoothedBridge(Series.of(mixtures), bridge.snapshots[0], bridge.clock, bridge.calendar)


def _mixture(bridge: Any, i: int, rng: np.random.Generator) -> Mixture:
    dtype = bridge.cost.dtype
    (x, a), (y, b) = map(places, bridge._ends(i))
    duration = durations(bridge.clock)[i]
    temperature = bridge.intervals[i].law.epsilon * duration
    origin, target = a @ x, b @ y
    unit = float(np.sqrt((a @ (x - origin) ** 2 + b @ (y - target) ** 2).mean() / 2 + temperature))
    sides = Side((x - origin) / unit, a), Side((y - target) / unit, b)

    def origins_of(members: np.ndarray) -> np.ndarray:
        return np.asarray(bridge._step_means(members.astype(dtype), i, forward=True), float)

    found = best_components(*sides, origins_of, temperature / unit**2, rng)
    directions, roots, _ = np.linalg.svd(np.asarray(found.roots(), float))
    parts = (
        found.log_weights(float(temperature) / unit**2),
        unit * found.sources,
        unit * found.targets,
        roots**2,
        directions,
    )
    log_weights, sources, targets, stretches, directions = (jnp.asarray(each, dtype) for each in parts)
    shift = jnp.asarray(target - origin, dtype)
    return Mixture(
        log_weights,
        sources,
        targets,
        stretches,
        directions,
        compensated(origin, dtype),
        shift,
        temperature,
        duration,
    )


@program()
def _drift(mixtures: Series, clock: Compensated, t: Compensated, points: Cloud) -> tuple[Points, Verdict]:
    place = locate(clock, t)
    value = mixtures.apply(lambda mixture: mixture.drift(place.moment, points), place.interval)
    return value, Verdict.of([*time_faults(place), undefined_points(points)])


@program()
def _moments(mixture: Mixture, points: Cloud) -> tuple[tuple[Array, Array], Verdict]:
    return mixture.moments(points), Verdict.of([undefined_points(points)])


@program()
def _sample(
    mixtures: Series,
    clock: Compensated,
    first: Snapshot,
    key: PRNGKeyArray,
    num: int,
    times: Compensated,
    start: Cloud | None,
) -> tuple[Array, Verdict]:
    first_key, ends_key, path_key = jax.random.split(key, 3)
    if start is None:
        start = Cloud(
            first.sites().points()[draw_many(first_key, log_mass(first.probabilities()), num).chosen]
        )
    start = jax.tree.map(lambda leaf: resized(leaf, num, axis=0), start)
    assert start is not None

    def cross(points: Cloud, item: tuple[Mixture, PRNGKeyArray]) -> tuple[Cloud, Points]:
        ends = item[0].ends(item[1], points)
        return Cloud(ends), ends

    keys = mixtures.split(jax.random.split(ends_key, len(mixtures)))
    knots = jnp.concatenate([start.points[None], mixtures.zip(keys).scan(cross, start).whole()])
    nowhere = jnp.zeros((len(mixtures), num), jnp.int32)
    trips = mixtures.split(Trip(nowhere, nowhere, knots[:-1], knots[1:], route=None))
    place = jax.vmap(locate, (None, 0))(clock, times)
    between, _ = advance_through(path_key, mixtures.zip(trips), knots[0], place)
    paths = jnp.where(place.at_snapshot[:, None, None], knots[place.nearest], between)
    return paths.swapaxes(0, 1), Verdict.of([*time_faults(place, "times"), undefined_points(start)])
