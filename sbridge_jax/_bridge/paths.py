"""Exact paths under a Markov reference: first their sites at the snapshots, then each time in order."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._inputs.failures import Fault, Status, Verdict
from .._inputs.snapshots import Cloud, as_series
from .._inputs.times import Moment, Place, locate, time_faults
from .._jax import control
from .._jax.programs import program
from .._jax.series import Series
from .._numerics.arrays import choose
from .._numerics.compensated import Compensated
from .._numerics.logs import log_mass
from .._numerics.sampling import Draw, draw_many
from .._references.drift.transition import DriftTransition
from .._references.laws import NO_TIMES, Interval, MarkovLaw, Trip
from .readouts import point_faults
from .timeline import Timeline, is_light
from .weights import with_weights


def unused_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """One that is far from the few into which `sample_paths` splits this one."""
    return jax.random.fold_in(key, 2**20)


@program(is_light)
def sample_paths(
    timeline: Timeline, key: PRNGKeyArray, num: int, times: Compensated, start: Any, weighted: bool
) -> tuple[Any, Verdict]:
    """`start` is None, or for each path the index of a site or a point of a `Cloud`."""
    snapshots, intervals, clock = timeline
    first_key, path_key, route_key = jax.random.split(key, 3)
    first, log_probability = draw_many(first_key, log_mass(intervals[0].ends.a), num)

    unseen, faults = None, []
    if isinstance(start, Cloud):
        unseen = intervals[0].law.route_from(first_key, intervals[0].ends, start)
        faults = point_faults(timeline, None, start)
    elif start is not None:
        first = start
        message = "start is a site that the first snapshot leaves empty."
        faults = [Fault(~(intervals[0].ends.a[start] > 0).all(), Status.invalid_points, message)]
    if start is not None:
        log_probability = jnp.zeros_like(log_probability)

    def cross(rows: Array, item: tuple[Interval, tuple]) -> tuple[Array, tuple[Draw, Any]]:
        (transition, ends, *_), (key, index) = item
        columns, route = transition.route(key, ends, rows)
        if unseen is not None:
            columns, route = choose(index == 0, unseen, (columns, route))
        return columns.chosen, (columns, route)

    turns = jax.random.split(route_key, len(intervals)), jnp.arange(len(intervals))
    crossings = intervals.zip(intervals.split(turns)).scan(cross, first)
    arrivals = crossings.map_stacks(lambda stack: stack[0]).whole()
    indices = jnp.concatenate([first[None], arrivals.chosen])
    log_probability += arrivals.log_probability.sum(axis=0)

    place = jax.vmap(locate, (None, 0))(clock, times)
    law = intervals[0].law
    ahead = times.minus(clock.at(-1))
    future = place.outside & (ahead > 0) & isinstance(law, DriftTransition)
    faults += time_faults(place._replace(outside=place.outside & ~future), "times")
    in_space = all(law.view(snapshot).dimension for snapshot in snapshots)
    knots = indices
    if in_space:
        series = as_series(snapshots)
        knots = series.zip(series.split(indices)).map(lambda item: item[0].sites().points()[item[1]]).whole()
    if isinstance(start, Cloud):
        knots = knots.at[0].set(start.points)
    paths = knots[place.nearest]
    if isinstance(law, MarkovLaw):
        trips = intervals.split(Trip(indices[:-1], indices[1:], knots[:-1], knots[1:], route=None))
        trips = trips.map_stacks(lambda trip, crossing: trip._replace(route=crossing[1]), crossings.stacks)
        between, on_the_way = advance_through(path_key, timeline.laws.zip(trips), knots[0], place)
        log_probability += on_the_way
        # Through the data exactly, and not only to rounding.
        paths = jnp.where(place.at_snapshot.reshape(-1, *(1,) * (paths.ndim - 1)), paths, between)
    else:
        faults.append(Fault(~place.at_snapshot.all(), Status.invalid_times, NO_TIMES))
    if isinstance(law, DriftTransition):
        forecast, found = intervals[-1].law.forecast(
            unused_key(key), indices[-1], jnp.where(future, ahead, 0)
        )
        paths = jnp.where(future[:, None, None], forecast, paths)
        faults += found
    if not in_space and all(snapshot.dimension for snapshot in snapshots):
        paths = snapshots[0].sites().points()[paths]
    return with_weights(paths.swapaxes(0, 1), log_probability, weighted), Verdict.of(faults)


def advance_through(key: PRNGKeyArray, journeys: Series, start: Array, place: Place) -> tuple[Array, Array]:
    """Where the paths are at each place, in the order of time, and the log probability of their choices.

    `journeys` holds each interval's law and trip.
    """
    one = jnp.ones_like(place.moment.passed[0])
    departure = Moment(0 * one, one)

    def advance(last: tuple, now: tuple) -> tuple[tuple, tuple]:
        state, last_interval, before = last
        key, interval, moment = now
        before = choose(interval == last_interval, before, departure)
        state, position, log_probability = journeys.apply(
            lambda item: item[0].advance(key, item[1], state, before, moment), interval
        )
        return (state, interval, moment), (position, log_probability)

    order = jnp.lexsort((place.moment.passed, place.interval))
    moments = jax.tree.map(lambda part: part[order], (place.interval, place.moment))
    outset = jnp.zeros_like(start), jnp.int32(-1), departure
    _, (positions, terms) = control.scan(advance, outset, (jax.random.split(key, len(order)), *moments))
    return positions[jnp.argsort(order)], terms.sum(axis=0).astype(one.dtype)
