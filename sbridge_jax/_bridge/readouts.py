"""The compiled bodies of `Bridge`'s methods. Each returns its value and a verdict on it."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._inputs.failures import Fault, Status, Verdict
from .._inputs.limits import TooLarge
from .._inputs.snapshots import Cloud, Grid, Snapshot
from .._inputs.times import Moment, Place, locate, time_faults
from .._jax.programs import program
from .._kernels.base import LogOperator
from .._kernels.dense import Dense, plan_matrix, raised
from .._kernels.evaluated import Evaluated
from .._kernels.gaussian.base import Gaussian
from .._kernels.gaussian.separable import Separable
from .._kernels.gaussian.streamed import Streamed
from .._kernels.gaussian.streaming import Recomputed
from .._kernels.sparse import Sparse
from .._numerics.arrays import Scalar, Vector, choose, dot
from .._numerics.compensated import Compensated
from .._numerics.logs import log_mass, tilted
from .._references.base import moments, rounded_away
from .._references.laws import NO_TIMES, Interval, PathLaw
from .timeline import Timeline, is_light, readout

# Between snapshots a path's noise is narrower, and a value at one point averages no error away.
_SHARPER = 0.2


@program(is_light)
def plan(interval: Interval, total: Scalar) -> Float[Array, "n m"]:
    log_kernel, ends = interval.log_matrix()
    return plan_matrix(log_kernel, *ends, total)


@program(is_light)
def log_plan(interval: Interval, log_total: Scalar) -> Float[Array, "n m"]:
    log_kernel, (f, g, a, b) = interval.log_matrix()
    value = log_kernel + (f[:, None] + g[None]) + (log_mass(a)[:, None] + log_mass(b)[None]) + log_total
    return jnp.where((a[:, None] > 0) & (b[None] > 0), value, -jnp.inf)


@readout
def largest_entries(
    interval: Interval, total: Scalar, count: int, max_entries: int
) -> tuple[Int[Array, "n k"], Float[Array, "n k"]]:
    """For each row of the plan, the columns of its `count` largest entries, and those entries."""
    kernel, (f, g, a, b) = interval.law.kernel, interval.ends
    if isinstance(kernel, Separable):
        kernel = Streamed.between(kernel.x, kernel.y)
    if not isinstance(kernel, Recomputed | Sparse):
        if len(a) * len(b) > max_entries:
            raise TooLarge(
                f"Under this reference the whole plan is needed, and it is past max_entries = {max_entries}."
            )
        entries, columns = lax.top_k(plan(interval, total), count)
        return columns, entries
    columns, log_entries = kernel.largest_terms(g, b, count)
    # As a share of its row, an entry is at most 1, whatever rounding has done to far padding.
    shares = tilted(b[columns].ravel(), (log_entries + (f[:, None] + g[columns])).ravel())
    return columns, (total * a)[:, None] * shares.reshape(columns.shape)


@program()
def coordinates(
    columns: Int[Array, "n k"], entries: Float[Array, "n k"], total: Scalar, width: int
) -> tuple[Vector, Int[Array, "_ 2"], Scalar]:
    """`largest_entries` as a sparse matrix's values and indices, and what they leave of the `total`."""
    rows = jnp.broadcast_to(jnp.arange(len(columns), dtype=columns.dtype)[:, None], columns.shape)
    indices = jnp.stack([rows, jnp.where(entries > 0, columns, width)], axis=2).reshape(-1, 2)
    return entries.ravel(), indices, jnp.maximum(total - entries.sum(), 0)


@readout
def push(interval: Interval, weights: Float[Array, "n k"]) -> Float[Array, "m k"]:
    return interval.ends.b[:, None] * jax.vmap(interval.plan_operator().columns, 1, 1)(weights)


@readout
def pull(interval: Interval, weights: Float[Array, "m k"]) -> Float[Array, "n k"]:
    return interval.ends.a[:, None] * jax.vmap(interval.plan_operator().rows, 1, 1)(weights)


def _mean_log(kernel: LogOperator, g: Vector, b: Vector, with_potential: bool) -> tuple[Vector, Vector]:
    """Each row's log sum, and the plan's mean along it of log K, or of log K + g."""

    # The mean is a slope of the log sum, so no matrix is formed that was not held already.
    def log_sums(power: Scalar) -> Vector:
        if isinstance(kernel, Gaussian | Sparse | Evaluated):
            steeper = kernel.tempered(1 / power)
        else:
            steeper = Dense(raised(kernel.log_matrix(), power))
        return steeper.log_apply(power * g if with_potential else g, b)

    one = jnp.ones_like(g[0])
    return jax.jvp(log_sums, (one,), (one,))


@readout
def mean_action(interval: Interval) -> Scalar:
    transition = interval.law
    _, g, a, b = interval.ends
    rows, columns = transition.offsets
    _, mean = _mean_log(transition.kernel, g, b, with_potential=False)
    return dot(a, rows - transition.epsilon * mean) + dot(b, columns)


@readout
def entropy(interval: Interval) -> Scalar:
    _, g, a, b = interval.ends
    total, mean = _mean_log(interval.law.kernel, g, b, with_potential=True)
    return -dot(a, mean - total + log_mass(a) * (a > 0)) - dot(b, log_mass(b) * (b > 0))


def _gauge(interval: Interval) -> Scalar:
    """The constant that gives the backward factor's potential a mean of zero at the end."""
    return dot(interval.ends.b, interval.ends.g + interval.law.offsets[1] / interval.law.epsilon)


@program(is_light)
def log_factors(interval: Interval, log_total: Scalar) -> tuple[Vector, Vector]:
    transition, (f, g, a, b), *_ = interval
    start = f + transition.offsets[0] / transition.epsilon + transition.log_normaliser() + _gauge(interval)
    end = g + transition.offsets[1] / transition.epsilon - _gauge(interval)
    return jnp.where(a > 0, start + log_mass(a) + log_total, -jnp.inf), jnp.where(
        b > 0, end + log_mass(b), -jnp.inf
    )


@program(is_light)
def cross_entropy(timeline: Timeline, cost: Scalar) -> tuple[Scalar, Verdict]:
    """The part of `kl` that depends on the reference. It needs no cell volumes."""
    total = cost / timeline.intervals[0].law.epsilon
    faults = []
    for (transition, ends, *_), end in zip(timeline.unpadded(), timeline.snapshots[1:], strict=True):
        log_totals, found = transition.log_totals(end)
        total = total + (ends.a * log_totals).sum()
        faults = faults + found
    return total, Verdict.of(faults)


@program(is_light)
def kl(timeline: Timeline, cost: Scalar) -> tuple[Scalar, Verdict]:
    log_volumes = [timeline.intervals[0].law.view(end).log_volumes() for end in timeline.snapshots[1:]]
    total, verdict = cross_entropy(timeline, cost)
    for (_, (*_, b), *_), log_volume in zip(timeline.unpadded(), log_volumes, strict=True):
        total += dot(b, jnp.where(b > 0, log_mass(b) - log_volume, 0))
    flat = jnp.isinf(jnp.concatenate(log_volumes)).any()
    message = "kl needs cell volumes, and a grid with an axis of one cell has none."
    return total, Verdict.of([Fault(flat, Status.resolution, message)]).followed_by(verdict)


def undefined_points(points: Cloud) -> Fault:
    return Fault(~jnp.isfinite(points.points).all(), Status.invalid_points, "points holds NaN or inf.")


def point_faults(timeline: Timeline, place: Place | None, points: Cloud) -> list[Fault]:
    return [
        *([] if place is None else time_faults(place)),
        undefined_points(points),
        _coarse(timeline, points),
    ]


def _coarse(timeline: Timeline, given: Snapshot) -> Fault:
    noise = timeline.laws.map(lambda law: law.finest_spread()).whole().min()
    mass = timeline.intervals[0].ends.a
    spread = moments(timeline.snapshots[0].resized(len(mass)), mass)
    return rounded_away([(given, spread)], _SHARPER * noise)


def inside(place: Place, at_limit: Array) -> Moment:
    """The place's moment, or a harmless one if that is at a limit where the result is not used."""
    return choose(at_limit, jax.tree.map(lambda part: jnp.full_like(part, 0.5), place.moment), place.moment)


@readout
def density(
    timeline: Timeline, t: Compensated, points: Cloud, log: bool
) -> tuple[Float[Array, " k"], Verdict]:
    place = locate(timeline.clock, t)
    moment = inside(place, place.at_snapshot)
    between = timeline.intervals.apply(
        lambda interval: interval.law.log_density(interval.ends_at(moment), moment, points), place.interval
    )
    observed = timeline.observed_density(place, points)
    message = "A Cloud has no density: t must lie strictly between the snapshots' times."
    singular = Fault(place.at_snapshot & jnp.isnan(observed).any(), Status.invalid_times, message)
    if log:
        observed = jnp.where(observed > 0, log_mass(observed), -jnp.inf)
    else:
        between = jnp.exp(between)
    return jnp.where(place.at_snapshot, observed, between), Verdict.of(
        [*point_faults(timeline, place, points), singular]
    )


@readout
def drift(
    timeline: Timeline, t: Compensated, points: Cloud, backward: bool
) -> tuple[Float[Array, "k d"], Verdict]:
    place = locate(timeline.clock, t, backward)
    singular = (place.moment.passed if backward else place.moment.remaining) == 0
    moment = inside(place, singular)
    value = timeline.intervals.apply(
        lambda interval: interval.law.drift(interval.ends_at(moment), moment, points, backward),
        place.interval,
    )
    message = (
        f"This drift is singular at the {'first' if backward else 'last'} snapshot: t must not be its time."
    )
    return value, Verdict.of(
        [*point_faults(timeline, place, points), Fault(singular, Status.invalid_times, message)]
    )


@readout
def log_factors_at(
    timeline: Timeline, t: Compensated, points: Cloud
) -> tuple[tuple[Vector, Vector], Verdict]:
    place = locate(timeline.clock, t)
    moment = inside(place, place.at_snapshot)

    def both(interval: Interval) -> tuple[Vector, Vector]:
        forward, backward = (
            interval.law.log_factor(interval.ends_at(moment), moment, points, way) for way in (True, False)
        )
        return forward + _gauge(interval), backward - _gauge(interval)

    message = "t must lie strictly between the snapshots' times. At a snapshot, use log_factors(i)."
    faults = [*point_faults(timeline, place, points), Fault(place.at_snapshot, Status.invalid_times, message)]
    return timeline.intervals.apply(both, place.interval), Verdict.of(faults)


@readout
def marginal(timeline: Timeline, t: Compensated, grid: Grid) -> tuple[Float[Array, "..."], Verdict]:
    place = locate(timeline.clock, t)
    grid, faults = grid.checked_positions("grid")
    faults.append(_coarse(timeline, grid))

    def on_interval(interval: Interval) -> tuple[Array, Verdict]:
        value, found = interval.law.marginal(interval.ends_at(place.moment), place.moment, grid)
        return value, Verdict.of([*time_faults(place), *faults, *found])

    return timeline.intervals.apply(on_interval, place.interval)


@readout
def marginal_in_place(timeline: Timeline, t: Compensated) -> tuple[Float[Array, "..."], Verdict]:
    """The marginal on the support of snapshots that all have one shape."""
    place = locate(timeline.clock, t)
    first = timeline.snapshots[0]
    a, b = timeline.intervals.apply(lambda interval: interval.ends_at(place.moment)[2:], place.interval)
    observed = jnp.where(place.nearest == place.interval, a, b).reshape(first.mass.shape)
    if not isinstance(timeline.intervals[0].law, PathLaw):
        return observed, Verdict.of(
            [*time_faults(place), Fault(~place.at_snapshot, Status.invalid_times, NO_TIMES)]
        )

    def occupation(interval: Interval) -> tuple[Array, Verdict]:
        moment = inside(place, place.at_snapshot)
        value, faults = interval.law.occupation(interval.ends_at(moment), moment, timeline.snapshots)
        faults = [fault._replace(found=fault.found & ~place.at_snapshot) for fault in faults]
        return value, Verdict.of([*time_faults(place), *faults])

    between, verdict = timeline.intervals.apply(occupation, place.interval)
    return jnp.where(place.at_snapshot, observed, between), verdict
