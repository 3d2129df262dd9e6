"""The result of a solve under an inertial reference."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._inputs.alignment import with_coordinates
from .._inputs.failures import Fault, Status, Verdict
from .._inputs.labels import labels_of, realigned
from .._inputs.snapshots import Cloud, Snapshot
from .._inputs.times import locate, time_faults
from .._jax.alike import scan_alike
from .._jax.programs import program
from .._kernels.gaussian.entries import Points
from .._kernels.hidden.base import States
from .._numerics.arrays import Scalar, dot, einsum
from .._numerics.compensated import Compensated
from .._numerics.logs import log_mass
from .._numerics.padding import resized
from .._numerics.sampling import draw_from_rows, draw_many
from .._references.inertial import splines
from .._references.inertial.base import Hidden
from . import lineages
from .base import Bridge
from .readouts import inside, point_faults
from .timeline import Timeline, readout
from .weights import with_weights

_NO_FACTORS = "An inertial bridge's factors depend on the velocity. Use phase_density or control."


class Action(NamedTuple):
    """Two forms of one quantity: `control` = `symmetric` + `entropy_change`."""

    control: Scalar  # E∫|a|² dt
    symmetric: Scalar  # E∫(|â|² + (ε²/4)|∇ᵥ log μ|²) dt, with â = a - (ε/2)∇ᵥ log μ
    entropy_change: Scalar  # ε∫μ log μ at the last snapshot, less the same at the first


class InertialBridge(Bridge):
    """The `Bridge` of `Inertial` or `ThreePoint`, which also knows velocities.

    >>> clouds = [sb.Cloud([0.0]), sb.Cloud([1.0]), sb.Cloud([0.0])]
    >>> bridge = sb.solve(clouds, sb.ThreePoint(0.1), times=[0, 1, 2])
    >>> round(float(bridge.splines(jax.random.key(0), 1, [0.5])[0, 0, 0]), 4)
    0.6875
    """

    hidden: Hidden = eqx.field(repr=False)

    def velocity_moments(self, t: Any) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
        """The mean and the covariance of the velocity at time `t`."""
        return self._settle(*_velocity_moments(self._timeline(), self._reader().time(t)))

    def mean_velocity(self, t: Any, points: Any) -> Points:
        """The mean velocity of the particles at `points`. At a snapshot, of those at the nearest site."""
        return self._at_points(_mean_velocity, t, points)

    def drift(self, t: Any, points: Any) -> Points:
        """`mean_velocity`. Paths are smooth, so the forward and backward drifts are equal."""
        return self.mean_velocity(t, points)

    backward_drift = drift

    def phase_density(self, t: Any, points: Any, velocities: Any) -> Float[Array, " k"]:
        """The density μ(t, x, v) at `points` and `velocities`, both of shape `(k, d)`."""
        return self._settle(
            *_phase_density(self._timeline(), self._reader().time(t), *self._states(points, velocities))
        )

    def control(self, t: Any, points: Any, velocities: Any) -> Points:
        """The acceleration a(t, x, v) = ε∇ᵥ log φ that steers the particles: dV = a dt + √ε dW."""
        return self._settle(
            *_control(self._timeline(), self._reader().time(t), *self._states(points, velocities))
        )

    @property
    def action(self) -> Action:
        """The control's energy, and its time-symmetric form. It needs cells no wider than √(εh³/12)."""
        return self._settle(*_action(self._closed("action")._timeline()))[0]

    @property
    def kl(self) -> Scalar:
        """KL(bridge | reference started from the first snapshot, with a flat law for the velocity)."""
        return self._settle(*_action(self._closed("kl")._timeline()))[1]

    def sample(
        self, key: PRNGKeyArray, num: Any, times: Any = None, *, start: Any = None, weighted: bool = False
    ) -> Any:
        """The positions of `sample_states`."""
        return _positions(self.sample_states(key, num, times, start=start, weighted=weighted), weighted)

    def splines(
        self, key: PRNGKeyArray, num: Any, times: Any = None, *, start: Any = None, weighted: bool = False
    ) -> Any:
        """Paths without their noise: the natural cubic splines through sampled points."""
        return _positions(
            self.sample_states(key, num, times, noise=False, start=start, weighted=weighted), weighted
        )

    def sample_states(
        self,
        key: PRNGKeyArray,
        num: Any,
        times: Any = None,
        *,
        noise: bool = True,
        start: Any = None,
        weighted: bool = False,
    ) -> Any:
        """Exact paths and their velocities, each of shape `(num, len(times), d)`. See `Bridge.sample`."""
        hidden, snapshots, rows = self._single().hidden, self._timeline().snapshots, None
        if start is not None:
            points = self._reader().starting_points(start).unlabelled()
            hidden, snapshots = self._through(points, 0), (points, *snapshots[1:])
            rows = np.arange(len(points.mass), dtype=np.int32)
        return self._drawn(
            _sample, _Paths(hidden, snapshots, self.clock), key, num, times, rows, noise, weighted
        )

    def _through(self, points: Any, k: int) -> Hidden:
        hidden, verdict = _through(self.hidden, points, k)
        return hidden._replace(factors=self._settle(hidden.factors, verdict))

    def _means(self, columns: Any, of: int, given: int, points: Cloud | None) -> Any:
        if points is None and abs(of - given) == 1:
            return super()._means(columns, of, given, None)
        hidden = self.hidden if points is None else self._through(points, given)
        count = (self.snapshots[given] if points is None else points).mass.size
        return resized(lineages.hidden_means(hidden, columns, of, given), count, axis=0)

    def transport_cost(self, i: int = 0) -> Scalar:
        raise ValueError("An inertial action belongs to the whole path, not to one plan. Use cost or action.")

    def log_factors(self, i: int = 0) -> Any:
        raise ValueError(_NO_FACTORS)

    def log_factors_at(self, t: Any, points: Any) -> Any:
        raise ValueError(_NO_FACTORS)

    def _timeline(self) -> Timeline:
        intervals = self.intervals.map_stacks(
            lambda stack: stack._replace(law=stack.law.sharing(self.hidden))
        )
        return super()._timeline()._replace(intervals=intervals)

    def _cross_entropy(self) -> Scalar:
        raise ValueError("NoDrift needs a Markov reference. For an inertial one use Holdout or Flows.")

    def _states(self, points: Any, velocities: Any) -> tuple[Cloud, Points]:
        reader, given = self._reader(), Cloud(velocities)
        cloud = reader.points(points)
        given = with_coordinates(given, reader.coordinates, "velocities", "the snapshots")
        rows = [axes and axes[:1] for axes in map(labels_of, (velocities, points))]
        speeds = realigned(given.points, rows[0], rows[1], "velocities", "points").astype(self.cost.dtype)
        if speeds.shape != cloud.points.shape:
            raise ValueError(
                f"velocities has shape {speeds.shape}, but points has shape {cloud.points.shape}."
            )
        return cloud, speeds


def _positions(states: Any, weighted: bool) -> Any:
    return (states[0][0], states[1]) if weighted else states[0]


@readout
def _velocity_moments(timeline: Timeline, t: Compensated) -> tuple[tuple[Array, Array], Verdict]:
    place = locate(timeline.clock, t)
    course, (mean, square) = timeline.laws.apply(
        lambda law: (law.course.at(place.moment)[1], law.velocity_sums(place.moment)), place.interval
    )
    return (course + mean, square - jnp.outer(mean, mean)), Verdict.of(time_faults(place))


@readout
def _mean_velocity(timeline: Timeline, t: Compensated, points: Cloud) -> tuple[Points, Verdict]:
    place = locate(timeline.clock, t)
    value = timeline.intervals.apply(
        lambda interval: interval.law.drift(interval.ends, place.moment, points, False), place.interval
    )
    return value, Verdict.of(point_faults(timeline, place, points))


def _velocity_fault(velocities: Points) -> Fault:
    return Fault(~jnp.isfinite(velocities).all(), Status.invalid_points, "velocities holds NaN or inf.")


@readout
def _phase_density(
    timeline: Timeline, t: Compensated, points: Cloud, velocities: Points
) -> tuple[Array, Verdict]:
    place = locate(timeline.clock, t)

    def both(law: Any) -> tuple[Array, Array]:
        between = law.log_phase_density(inside(place, place.at_snapshot), points, velocities)
        return jnp.exp(between), jnp.exp(law.log_velocity_law(place.moment, points, velocities))

    between, given_site = timeline.laws.apply(both, place.interval)
    observed = timeline.observed_density(place, points)
    message = "A Cloud has no density: t must lie strictly between the snapshots' times."
    singular = Fault(place.at_snapshot & jnp.isnan(observed).any(), Status.invalid_times, message)
    faults = [*point_faults(timeline, place, points), _velocity_fault(velocities), singular]
    return jnp.where(place.at_snapshot, jnp.nan_to_num(observed) * given_site, between), Verdict.of(faults)


@readout
def _control(timeline: Timeline, t: Compensated, points: Cloud, velocities: Points) -> tuple[Points, Verdict]:
    place = locate(timeline.clock, t)
    last = place.moment.remaining == 0
    value = timeline.laws.apply(
        lambda law: law.control(inside(place, last), points, velocities), place.interval
    )
    singular = Fault(
        last, Status.invalid_times, "The control is singular at the last snapshot: t must not be its time."
    )
    return value, Verdict.of([*point_faults(timeline, place, points), _velocity_fault(velocities), singular])


@program()
def _action(timeline: Timeline) -> tuple[tuple[Action, Scalar], Verdict]:
    pairs = zip(timeline.intervals, timeline.snapshots, timeline.snapshots[1:], strict=False)
    parts, faults = zip(*(interval.law.entropies(start, end) for interval, start, end in pairs), strict=True)
    forward, backward, first, last, sites = jnp.stack(parts).T
    epsilon = timeline.intervals[0].law.epsilon
    action = Action(
        2 * epsilon * forward.sum(), epsilon * (forward + backward).sum(), epsilon * (last[-1] - first[0])
    )
    return (action, forward.sum() + first[0] - sites[0]), Verdict.of(
        [fault for found in faults for fault in found]
    )


@program()
def _through(hidden: Hidden, points: Cloud, k: int) -> tuple[Hidden, Verdict]:
    hidden, faults = hidden.through(points, k)
    undefined = Fault(~jnp.isfinite(points.points).all(), Status.invalid_points, "points holds NaN or inf.")
    return hidden, Verdict.of([undefined, *faults])


class _Paths(NamedTuple):
    """What a sample needs of a bridge."""

    hidden: Hidden
    snapshots: tuple[Snapshot, ...]
    clock: Compensated


@program()
def _sample(
    bridge: _Paths,
    key: PRNGKeyArray,
    num: int,
    times: Compensated,
    start: Array | np.ndarray | None,
    noise: bool,
    weighted: bool,
) -> tuple[Any, Verdict]:
    model = bridge.hidden.model
    frame = bridge.hidden.model.frame
    masses = frame.masses
    factors = bridge.hidden.factors
    first_key, noise_key, *keys = jax.random.split(key, len(factors) + 2)
    log_law = factors[0].start + factors[0].behind + log_mass(masses[0])[:, None]
    if start is None:
        first, log_probability = draw_many(first_key, log_law.ravel(), num)
        state = States(first // log_law.shape[1], first % log_law.shape[1], log_probability)
    else:
        rows = jnp.asarray(start)
        state = States(
            rows, *draw_from_rows(first_key, log_law.__getitem__, rows, jnp.zeros_like(log_law[0]))
        )
    intervals = list(zip(model.chain.steps, keys, (each.end for each in factors), masses[1:], strict=True))

    def advance(state: States, interval: tuple) -> States:
        step, key, message, mass = interval
        return step.draw(key, state, message, mass)

    sites, hidden, log_probabilities = zip(*scan_alike(advance, state, intervals), strict=True)
    knots = jnp.stack(
        [each.sites().points()[at] for each, at in zip(bridge.snapshots, sites, strict=True)], axis=1
    )
    centred = jnp.stack([each.points()[at] for each, at in zip(frame.sites, sites, strict=True)], axis=1)

    place = jax.vmap(locate, (None, 0))(bridge.clock, times)
    basis = jax.vmap(splines.hermite)(place.moment.passed, frame.durations[place.interval])
    slopes = splines.slopes(frame.durations)

    def curve(positions: Array, velocities: Array | None) -> Float[Array, "2 num t d"]:
        velocities = einsum("jk,nkd->njd", slopes, positions) if velocities is None else velocities
        ends = [
            part[:, at] for at in (place.interval, place.interval + 1) for part in (positions, velocities)
        ]
        return einsum("tab,bntd->antd", basis, jnp.stack(ends))

    drawn = model.knot_velocities(hidden) if noise else None
    states = curve(centred, drawn) + curve(frame.means[None], dot(slopes, frame.means)[None])
    if noise:
        # A free path, less the curve through its own knots, is a path pinned to zero at all of them.
        elapsed = bridge.clock.minus(bridge.clock.at(0))
        moments = jnp.concatenate(
            [elapsed, elapsed[place.interval] + place.moment.passed * frame.durations[place.interval]]
        )
        free = jnp.sqrt(frame.epsilon) * jnp.stack(
            splines.free_paths(noise_key, (num, knots.shape[2]), moments)
        )
        at_knots, at_times = jnp.split(free, [len(elapsed)], axis=2)
        states += at_times - curve(at_knots[0], None if drawn is None else at_knots[1])
    positions = (
        states[0]
        + frame.courses[0].origin.remainder[None, None]
        + frame.courses[0].origin.rounded[None, None]
    )
    # Through the data exactly, and not only to rounding.
    positions += lax.stop_gradient(
        jnp.where(place.at_snapshot[None, :, None], knots[:, place.nearest] - positions, 0)
    )
    paths = with_weights((positions, states[1]), log_probabilities[-1], weighted)
    return paths, Verdict.of(time_faults(place, "times"))
