"""Exact paths under a Markov reference: first their sites at the snapshots, then each time in order."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from .. import _control
from .._alike import selector
from .._arrays import Split, choose, draw_many, log_mass
from .._failures import Fault, Status, Verdict
from .._references.base import NO_TIMES, Moment, Trip
from .times import locate, outside_fault


@eqx.filter_jit
def sample(bridge: Any, key: PRNGKeyArray, num: int, times: Split) -> tuple[Array, Verdict]:
    first_key, path_key, *keys = jax.random.split(key, len(bridge.legs) + 2)
    legs, kind = lax.stop_gradient(bridge.legs), bridge.legs[0].link
    indices, routes = [draw_many(first_key, log_mass(legs[0].ends.a), num).astype(jnp.int32)], []
    for key, (link, ends) in zip(keys, legs, strict=True):
        columns, route = link.route(key, ends, indices[-1])
        indices, routes = [*indices, columns.astype(jnp.int32)], [*routes, route]

    place = jax.vmap(locate, (None, 0))(bridge.clock, times)
    faults, placed = [outside_fault(place, "times")], all(each.dimension for each in bridge.snapshots)
    knots = indices
    if placed and not kind.on_states:
        knots = [each.sites().points()[at] for each, at in zip(bridge.snapshots, indices, strict=True)]
    observed = jnp.stack(knots)[place.nearest]
    if not kind.has_times:
        faults.append(Fault(~place.at_snapshot.all(), Status.invalid_times, NO_TIMES))
        return observed.swapaxes(0, 1), Verdict.of(faults)

    trips = map(Trip, indices, indices[1:], knots, knots[1:], routes)
    on_leg = selector([(leg.link, trip) for leg, trip in zip(bridge.legs, trips, strict=True)])
    one = jnp.ones_like(bridge.cost)
    departure = Moment(0 * one, one)

    def advance(last: tuple, now: tuple) -> tuple[tuple, Array]:
        (state, last_leg, before), (key, leg, moment) = last, now
        before = choose(leg == last_leg, before, departure)
        state, position = on_leg(lambda item: item[0].advance(key, item[1], state, before, moment), leg)
        return (state, leg, moment), position

    order = jnp.lexsort((place.moment.passed, place.leg))
    moments = jax.tree.map(lambda part: part[order], (place.leg, place.moment))
    start = jnp.zeros_like(knots[0]), jnp.int32(-1), departure
    paths = _control.scan(advance, start, (jax.random.split(path_key, len(order)), *moments))[1][
        jnp.argsort(order)
    ]
    # Through the data exactly, and not only to rounding.
    exact = place.at_snapshot.reshape(-1, *(1,) * (paths.ndim - 1))
    paths = jnp.where(exact, observed, paths)
    if placed and kind.on_states:
        paths = bridge.snapshots[0].sites().points()[paths]
    return paths.swapaxes(0, 1), Verdict.of(faults)
