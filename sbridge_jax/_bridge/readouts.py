"""The compiled bodies of `Bridge`'s methods. Each returns its value and a verdict on it."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._alike import apply_to_one
from .._arrays import Scalar, Split, choose, dot, log_mass
from .._failures import Fault, Status, Verdict
from .._kernels.base import Vector
from .._kernels.dense import plan_matrix
from .._references.base import NO_TIMES, Leg, Moment
from .._snapshots import Cloud, Grid
from .times import Place, locate, outside_fault

if TYPE_CHECKING:
    from .bridge import Bridge
else:
    Bridge = Any

NO_GRID = "The snapshots share no grid, so between them marginal needs one: marginal(t, grid=sb.Grid(...))."


@jax.jit
def plan(leg: Leg) -> Float[Array, "n m"]:
    return plan_matrix(leg.link.kernel.log_matrix(), *leg.ends)


@jax.jit
def log_plan(leg: Leg) -> Float[Array, "n m"]:
    f, g, a, b = leg.ends
    value = leg.link.kernel.log_matrix() + (f[:, None] + g[None]) + (log_mass(a)[:, None] + log_mass(b)[None])
    return jnp.where((a[:, None] > 0) & (b[None] > 0), value, -jnp.inf)


@jax.jit
def push(leg: Leg, weights: Float[Array, "n k"]) -> Float[Array, "m k"]:
    return leg.ends.b[:, None] * jax.vmap(leg.link.kernel.tilt(*leg.ends).columns, 1, 1)(weights)


@jax.jit
def pull(leg: Leg, weights: Float[Array, "m k"]) -> Float[Array, "n k"]:
    return leg.ends.a[:, None] * jax.vmap(leg.link.kernel.tilt(*leg.ends).rows, 1, 1)(weights)


def _gauge(leg: Leg) -> Scalar:
    """The constant that gives the backward factor's potential a mean of zero at the end."""
    return dot(leg.ends.b, leg.ends.g + leg.link.offsets[1] / leg.link.epsilon)


@jax.jit
def log_factors(leg: Leg) -> tuple[Vector, Vector]:
    link, (f, g, a, b) = leg
    start = f + link.offsets[0] / link.epsilon + link.log_normaliser() + _gauge(leg)
    end = g + link.offsets[1] / link.epsilon - _gauge(leg)
    return jnp.where(a > 0, start + log_mass(a), -jnp.inf), jnp.where(b > 0, end + log_mass(b), -jnp.inf)


@jax.jit
def cross_entropy(bridge: Bridge) -> tuple[Scalar, Verdict]:
    """The part of `kl` that depends on the reference. It needs no cell volumes."""
    total, faults = bridge.cost / bridge.legs[0].link.epsilon, []
    for (link, ends), end in zip(bridge.legs, bridge.snapshots[1:], strict=True):
        log_totals, found = link.log_totals(end)
        total, faults = total + (ends.a * log_totals).sum(), faults + found
    return total, Verdict.of(faults)


@jax.jit
def kl(bridge: Bridge) -> tuple[Scalar, Verdict]:
    log_volumes = [bridge.legs[0].link.log_volumes(end) for end in bridge.snapshots[1:]]
    total, verdict = cross_entropy(bridge)
    for (_, (*_, b)), log_volume in zip(bridge.legs, log_volumes, strict=True):
        total += dot(b, jnp.where(b > 0, log_mass(b) - log_volume, 0))
    flat = jnp.isinf(jnp.concatenate(log_volumes)).any()
    message = "kl needs cell volumes, and a grid with an axis of one cell has none."
    return total, Verdict.of([Fault(flat, Status.resolution, message)]).followed_by(verdict)


def point_faults(place: Place, points: Cloud) -> list[Fault]:
    finite = jnp.isfinite(points.points).all()
    return [outside_fault(place), Fault(~finite, Status.invalid_points, "points holds NaN or inf.")]


def inside(place: Place, at_limit: Array) -> Moment:
    """The place's moment, or a harmless one if that is at a limit where the result is not used."""
    return choose(at_limit, jax.tree.map(lambda part: jnp.full_like(part, 0.5), place.moment), place.moment)


@eqx.filter_jit
def density(bridge: Bridge, t: Split, points: Cloud, log: bool) -> tuple[Float[Array, " k"], Verdict]:
    place = locate(bridge.clock, t)
    moment = inside(place, place.at_snapshot)
    between = apply_to_one(lambda leg: leg.link.log_density(leg.ends, moment, points), bridge.legs, place.leg)
    observed = apply_to_one(lambda snapshot: snapshot.density(points), bridge.snapshots, place.nearest)
    message = "A Cloud has no density: t must lie strictly between the snapshots' times."
    singular = Fault(place.at_snapshot & jnp.isnan(observed).any(), Status.invalid_times, message)
    if log:
        observed = jnp.where(observed > 0, log_mass(observed), -jnp.inf)
    else:
        between = jnp.exp(between)
    return jnp.where(place.at_snapshot, observed, between), Verdict.of(
        [*point_faults(place, points), singular]
    )


@eqx.filter_jit
def drift(bridge: Bridge, t: Split, points: Cloud, backward: bool) -> tuple[Float[Array, "k d"], Verdict]:
    place = locate(bridge.clock, t, backward)
    singular = (place.moment.passed if backward else place.moment.remaining) == 0
    moment = inside(place, singular)
    value = apply_to_one(
        lambda leg: leg.link.drift(leg.ends, moment, points, backward), bridge.legs, place.leg
    )
    message = (
        f"This drift is singular at the {'first' if backward else 'last'} snapshot: t must not be its time."
    )
    return value, Verdict.of([*point_faults(place, points), Fault(singular, Status.invalid_times, message)])


@jax.jit
def log_factors_at(bridge: Bridge, t: Split, points: Cloud) -> tuple[tuple[Vector, Vector], Verdict]:
    place = locate(bridge.clock, t)
    moment = inside(place, place.at_snapshot)

    def both(leg: Leg) -> tuple[Vector, Vector]:
        forward, backward = (leg.link.log_factor(leg.ends, moment, points, way) for way in (True, False))
        return forward + _gauge(leg), backward - _gauge(leg)

    message = "t must lie strictly between the snapshots' times. At a snapshot, use log_factors(i)."
    faults = [*point_faults(place, points), Fault(place.at_snapshot, Status.invalid_times, message)]
    return apply_to_one(both, bridge.legs, place.leg), Verdict.of(faults)


@jax.jit
def marginal(bridge: Bridge, t: Split, grid: Grid) -> tuple[Float[Array, "..."], Verdict]:
    place, (grid, faults) = locate(bridge.clock, t), grid.checked_positions("grid")

    def on_leg(leg: Leg) -> tuple[Array, Verdict]:
        value, found = leg.link.marginal(leg.ends, place.moment, grid)
        return value, Verdict.of([outside_fault(place), *faults, *found])

    return apply_to_one(on_leg, bridge.legs, place.leg)


@jax.jit
def marginal_in_place(bridge: Bridge, t: Split) -> tuple[Float[Array, "..."], Verdict]:
    """The marginal on the support of snapshots that all have one shape."""
    place, first = locate(bridge.clock, t), bridge.snapshots[0]
    masses = jnp.stack([bridge.legs[0].ends.a, *(leg.ends.b for leg in bridge.legs)])
    observed = masses[place.nearest].reshape(first.mass.shape)
    if bridge.legs[0].link.on_states:
        moment = inside(place, place.at_snapshot)
        between = apply_to_one(lambda leg: leg.link.occupation(leg.ends, moment), bridge.legs, place.leg)
        value = jnp.where(place.at_snapshot, observed, between.reshape(observed.shape))
        return value, Verdict.of([outside_fault(place)])
    grids = [snapshot for snapshot in bridge.snapshots if isinstance(snapshot, Grid)]
    if not bridge.legs[0].link.has_times or len(grids) < len(bridge.snapshots):
        message = NO_GRID if bridge.legs[0].link.has_times else NO_TIMES
        return observed, Verdict.of(
            [outside_fault(place), Fault(~place.at_snapshot, Status.invalid_times, message)]
        )
    between, verdict = marginal(bridge, t, first)
    shared = jnp.stack([grids[0].matches(other) for other in grids[1:]]).all()
    verdict = verdict.then([Fault(~shared & ~place.at_snapshot, Status.invalid_points, NO_GRID)])
    return jnp.where(place.at_snapshot, observed, between), verdict
