"""Exact paths under a Markov reference: first their sites at the snapshots, then each time in order."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._inputs.failures import Fault, Status, Verdict
from .._inputs.times import Moment, Place, locate, time_faults
from .._jax import control, hardware
from .._jax.alike import selector
from .._numerics.arrays import choose
from .._numerics.compensated import Compensated
from .._numerics.logs import log_mass
from .._numerics.sampling import draw_many
from .._references.laws import NO_TIMES, MarkovLaw, Trip
from .readouts import Timeline
from .weights import with_weights


@hardware.placed
@eqx.filter_jit
def sample_paths(
    timeline: Timeline, key: PRNGKeyArray, num: int, times: Compensated, weighted: bool
) -> tuple[Any, Verdict]:
    snapshots, intervals, clock = timeline
    first_key, path_key, *keys = jax.random.split(key, len(intervals) + 2)
    first, log_probability = draw_many(first_key, log_mass(intervals[0].ends.a), num)
    indices = [first]
    routes = []
    for key, (transition, ends, _) in zip(keys, intervals, strict=True):
        columns, route = transition.route(key, ends, indices[-1])
        indices.append(columns.chosen)
        log_probability += columns.log_probability
        routes.append(route)

    place = jax.vmap(locate, (None, 0))(clock, times)
    faults = time_faults(place, "times")
    law = intervals[0].law
    in_space = all(law.view(snapshot).dimension for snapshot in snapshots)
    knots = indices
    if in_space:
        knots = [snapshot.sites().points()[at] for snapshot, at in zip(snapshots, indices, strict=True)]
    paths = jnp.stack(knots)[place.nearest]
    if isinstance(law, MarkovLaw):
        trips = map(Trip, indices, indices[1:], knots, knots[1:], routes)
        between, on_the_way = _advance_through(
            path_key, [(each.law, trip) for each, trip in zip(intervals, trips, strict=True)], place
        )
        log_probability += on_the_way
        # Through the data exactly, and not only to rounding.
        paths = jnp.where(place.at_snapshot.reshape(-1, *(1,) * (paths.ndim - 1)), paths, between)
    else:
        faults.append(Fault(~place.at_snapshot.all(), Status.invalid_times, NO_TIMES))
    if not in_space and all(snapshot.dimension for snapshot in snapshots):
        paths = snapshots[0].sites().points()[paths]
    return with_weights(paths.swapaxes(0, 1), log_probability, weighted), Verdict.of(faults)


def _advance_through(
    key: PRNGKeyArray, journeys: list[tuple[MarkovLaw, Trip]], place: Place
) -> tuple[Array, Array]:
    """Where the paths are at each place, in the order of time, and the log probability of their choices."""
    on_interval = selector(journeys)
    one = jnp.ones_like(place.moment.passed[0])
    departure = Moment(0 * one, one)

    def advance(last: tuple, now: tuple) -> tuple[tuple, tuple]:
        state, last_interval, before = last
        key, interval, moment = now
        before = choose(interval == last_interval, before, departure)
        state, position, log_probability = on_interval(
            lambda item: item[0].advance(key, item[1], state, before, moment), interval
        )
        return (state, interval, moment), (position, log_probability)

    order = jnp.lexsort((place.moment.passed, place.interval))
    moments = jax.tree.map(lambda part: part[order], (place.interval, place.moment))
    start = jnp.zeros_like(journeys[0][1].start), jnp.int32(-1), departure
    _, (positions, terms) = control.scan(advance, start, (jax.random.split(key, len(order)), *moments))
    return positions[jnp.argsort(order)], terms.sum(axis=0).astype(one.dtype)
