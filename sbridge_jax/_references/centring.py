"""The points at which to evaluate a user's cost, when they are far from the origin.

The cost sees one float for each coordinate. Centred points keep their digits in that, but only a cost that
ignores a common shift may be given them. Whether it does is tested, on every pair.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._inputs.failures import Fault, Status
from .._inputs.snapshots import Snapshot
from .._jax import control
from .._jax.batching import batch_max
from .._numerics.arrays import Flag, Scalar, Vector, choose, dot
from .._numerics.compensated import UNKNOWN, Compensated
from .._numerics.logs import log_mass, reach
from .._numerics.tiles import map_tiles
from .base import ROUNDED_AWAY, is_far, moments
from .costs import Points

_SAME_COST = 100  # machine epsilons
_MOST_SLIP = 0.08  # in the log kernel, as points move to the next float. A plan changes by a tenth as much

_DEPENDS_ON_ORIGIN = (
    "The points are too far from the origin for float32, and this cost changes when both are shifted, so "
    "they cannot be centred. Subtract a common centre from both snapshots and write the cost about it, "
    "write it in terms of p - q, or use float64."
)


def cost_points(
    cost: Callable[[Array, Array], Any], start: Snapshot, end: Snapshot, a: Vector, b: Vector, epsilon: Scalar
) -> tuple[Points, Points, list[Fault]]:
    """The two sets of points, centred if that helps and is allowed, and what remains wrong with them."""
    x, y = _tame(start.sites().points(), a), _tame(end.sites().points(), b)
    if x.shape[1] != y.shape[1]:
        return x, y, []
    spreads = moments(start, a), moments(end, b)
    centre = Compensated(spreads[0][0].rounded, jnp.zeros_like(x[0]))
    centred = _tame(start.sites(centre).points(), a), _tame(end.sites(centre).points(), b)
    shifted = x - centre.rounded[None], y - centre.rounded[None]
    unknown = jnp.stack([each.corner().remainder == UNKNOWN for each in (start, end)]).any()
    rounded = unknown | _differ(centred[0], shifted[0], a) | _differ(centred[1], shifted[1], b)
    far = is_far(spreads[0]) & is_far(spreads[1])
    at_risk = rounded & far.any()
    invariant, sensitive = control.cond(
        batch_max(at_risk),
        lambda *arguments: _probe(cost, *arguments),
        lambda *_: (jnp.array(False), jnp.array(False)),
        *lax.stop_gradient(((x, y), shifted, far, a, b, epsilon)),
    )
    faults = [
        Fault(at_risk & sensitive & unknown, Status.precision, ROUNDED_AWAY),
        Fault(at_risk & sensitive & ~invariant, Status.precision, _DEPENDS_ON_ORIGIN),
    ]
    return *choose(at_risk & invariant, centred, (x, y)), faults


def _differ(one: Points, other: Points, mass: Vector) -> Flag:
    return ((one != other) & (mass[:, None] > 0)).any()


def _probe(
    cost: Callable, points: tuple, shifted: tuple, far: Array, a: Vector, b: Vector, epsilon: Scalar
) -> tuple[Flag, Flag]:
    """Whether the cost ignores the shift, and whether the rounding of the points would show in a plan."""
    eps = jnp.finfo(a.dtype).eps
    ends = jnp.stack([points[1], shifted[1], points[1]])

    def one(p: Array, q: Array) -> Scalar:
        return jnp.asarray(cost(p, q), p.dtype).sum()

    def from_start(starts: Array) -> tuple[Flag, Scalar]:
        here, there, nudged = lax.stop_gradient(jax.vmap(jax.vmap(one, (None, 0)))(starts, ends))
        size = jnp.minimum(jnp.abs(here), jnp.abs(there)) + epsilon
        same = (here == there) | (jnp.abs(here - there) <= _SAME_COST * eps * size)
        likely = jnp.nan_to_num(jax.nn.softmax(jnp.where(b > 0, log_mass(b) - here / epsilon, -jnp.inf)))
        slip = jnp.nan_to_num(jnp.abs(nudged - here) / epsilon, posinf=0)
        return (same | (b == 0)).all(), dot(likely, slip)

    starts = jnp.stack([points[0], shifted[0], points[0] * (1 + eps * far)[None]], axis=1)
    same, slips = map_tiles(jax.vmap(from_start), starts, ends.size)
    return (same | (a == 0)).all(), dot(a, slips) > _MOST_SLIP


def _tame(points: Points, mass: Vector) -> Points:
    """Bring far padding within range."""
    occupied = mass[:, None] > 0
    limit = jnp.where(occupied, jnp.abs(lax.stop_gradient(points)), 0).max() * reach(points.dtype) ** 0.5
    return jnp.where(occupied, points, jnp.clip(points, -limit, limit))
