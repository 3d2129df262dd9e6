"""Nodes of the tree taken as single points: for a coarse start, and to precondition the sweeps.

Near the solution a plain step leaves the error J e, where J is a trip to the rows and back under the plan.
An error that is smooth over a length L, in units of the noise, keeps all but 1/L² of itself. Newton's step
is the plain one plus J (1 - J)⁻¹ of it, and that second term is smooth enough for clusters to carry.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array, Float

from ..._jax import control
from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.logs import log_mass, unit_mass
from .entries import Points, log_gaussian, with_columns
from .tree import LEAF, Order, from_blocks, in_blocks

MOST_SMOOTHED = 1024  # clusters. Their system is factorised in the time of one sweep of 20,000 points
_BALANCING = 10  # sweeps between the clusters, to undo what averaging has done to their potential

# Too long a step costs more than too short a one. These took the fewest sweeps on mixtures of Gaussians.
_BLUR = 48  # times a cluster's variance, added to the noise's: each is then linked to tens of others
_RIDGE = 0.05  # a weaker link is too sensitive to the merging of its ends to be trusted
_WIDE = 3  # nor is a cluster whose variance is more than the blurred noise's over this


class Clusters(NamedTuple):
    points: Points
    order: Order
    shares: Float[Array, "clusters length"]  # of each point in its cluster's mass
    offsets: Float[Array, "clusters length d"]  # from its centre
    centres: Float[Array, "clusters d"]
    mass: Vector

    @staticmethod
    def of(points: Points, order: Order, mass: Vector, most: int) -> "Clusters":
        length = max(LEAF, 1 << ((len(order) - 1) // most).bit_length()) if len(order) > most else 1
        members = in_blocks(points, order, length)
        masses = in_blocks(mass, order, length, filler="constant")
        total = masses.sum(axis=1, keepdims=True)
        shares = jnp.where(total > 0, masses / unit_mass(total), 1 / length)
        centres = (shares[..., None] * members).sum(axis=1)
        return Clusters(points, order, shares, members - centres[:, None], centres, total[:, 0])

    @property
    def variances(self) -> Vector:
        """Along an axis."""
        return (self.shares * (self.offsets**2).mean(axis=2)).sum(axis=1)

    def sums(self, values: Vector) -> Vector:
        return in_blocks(values, self.order, self.shares.shape[1], filler="constant").sum(axis=1)

    def means(self, values: Vector) -> Vector:
        return (self.shares * in_blocks(values, self.order, self.shares.shape[1])).sum(axis=1)


def smooth_step(
    rows: Clusters, columns: Clusters, g: Vector, retained: Scalar | float
) -> Callable[[Vector], Vector]:
    """From a plain step near the potential `g`, to the rest of Newton's. Soft marginals leave only the share
    `retained` of J."""
    # At this epsilon scale mass spreads so many times faster. Outliers hardly move a geometric mean.
    scale = jnp.exp(sum(dot(side.mass, jnp.log1p(_BLUR * side.variances)) for side in (rows, columns)) / 2)
    doubt = (_WIDE * columns.variances / scale) ** 2
    log_kernel = log_gaussian(rows.centres, columns.centres) / scale

    def balance(_: Array, g: Vector) -> Vector:
        f = -jax.nn.logsumexp(log_kernel + (g + log_mass(columns.mass))[None], axis=1)
        return -jax.nn.logsumexp(log_kernel + (f + log_mass(rows.mass))[:, None], axis=0)

    g = control.fori_loop(0, _BALANCING, balance, columns.means(g) / scale)
    onward = jax.nn.softmax(log_kernel + (g + log_mass(columns.mass))[None], axis=1)
    plan = rows.mass[:, None] * onward
    arrivals = plan.sum(axis=0)
    roots = jnp.sqrt(unit_mass(arrivals))
    half = jnp.sqrt(rows.mass)[:, None] * onward / roots[None]
    identity = jnp.eye(len(roots), dtype=roots.dtype)
    spreading = retained * (identity - dot(half.T, half))
    factor = cho_factor((1 - retained) * identity + (spreading + jnp.diag(_RIDGE + doubt)) / scale)
    back = plan.T / unit_mass(arrivals)[:, None]
    origins = dot(back, rows.centres)

    def rest(step: Vector) -> Vector:
        step = columns.means(step)
        newton = cho_solve(factor, roots * (step - dot(arrivals, step))) / roots
        on_rows = retained * dot(onward, newton)
        # On the way back, a point off its cluster's centre leans toward the rows on that side.
        moments = dot(back, on_rows[:, None] * with_columns(rows.centres, 1))
        means = moments[:, -1:]
        slopes = (moments[:, :-1] - means * origins) / (scale * (1 + doubt[:, None]))
        lean = jnp.where(columns.shares > 0, (columns.offsets * slopes[:, None]).sum(axis=2), 0)
        return jnp.nan_to_num(from_blocks(means + lean, columns.order), posinf=0, neginf=0)

    return rest
