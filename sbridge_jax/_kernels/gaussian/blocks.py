"""Points in compact blocks, and a bound on what a block can add to a Gaussian sum."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._jax import control
from ..._numerics.logs import LOG_ZERO, log_mass, unit_mass

Order = Int[Array, " _"]
PerPoint = Float[Array, "blocks length"]

LEAF = 8  # points in the smallest cluster: a coarse sweep is then 64 times cheaper


def tree_order(points: Float[Array, "n d"]) -> Order:
    """The order of a k-d tree, in which every aligned run of LEAF · 2^k points is compact."""
    points = lax.stop_gradient(points)
    size = len(points)
    levels = ((size - 1) // LEAF).bit_length()
    places = jnp.arange(size, dtype=jnp.int32)

    def halve(level: Array, order: Order) -> Order:
        node = places // (LEAF << (levels - level)).astype(jnp.int32)
        here = points[order]
        blank = jnp.full((-(-size // (2 * LEAF)), points.shape[1]), jnp.inf, points.dtype)
        extents = (-blank).at[node].max(here) - blank.at[node].min(here)
        widest = jnp.take_along_axis(here, extents.argmax(axis=1)[node][:, None], axis=1)[:, 0]
        return lax.sort((node, widest, order), num_keys=2)[2]

    return control.fori_loop(0, levels, halve, places)


def in_blocks(values: Array, order: Order, length: int, count: int = 0, filler: str = "edge") -> Array:
    """`values` in `order`, as at least `count` blocks. The last is filled out as `jnp.pad` would."""
    count = max(count, -(-len(order) // length))
    spare = [(0, count * length - len(order))] + [(0, 0)] * (values.ndim - 1)
    return jnp.pad(values[order], spare, mode=filler).reshape(count, length, *values.shape[1:])


def from_blocks(blocks: Array, order: Order) -> Array:
    """Undo `in_blocks`."""
    values = blocks.reshape(-1)[: len(order)]
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)


def centroids(points: Float[Array, "blocks length d"], mass: PerPoint) -> tuple[Array, Array]:
    """Each block's centre of mass, and its variance summed over the axes."""
    total = mass.sum(axis=1, keepdims=True)
    shares = jnp.where(total > 0, mass / unit_mass(total), 1 / mass.shape[1])[..., None]
    centres = (shares * points).sum(axis=1)
    return centres, (shares * (points - centres[:, None]) ** 2).sum(axis=(1, 2))


class Envelope(NamedTuple):
    """Bounds on the terms exp(potential_j - |x - y_j|²/2) of each block, for any x.

    A plane lies over the block's potentials, and a box around its points. A plane rather than a constant
    keeps the upper bound tight where mass moves far. The lower bound is Jensen's.
    """

    centres: Float[Array, "d blocks"]
    low: Float[Array, "d blocks"]  # corners of the box, relative to the centre
    high: Float[Array, "d blocks"]
    slopes: Float[Array, "d blocks"]
    ceiling: Float[Array, " blocks"]  # the plane at the centre, plus the log of all the mass
    floor: Float[Array, " blocks"]  # of the log of the block's weighted sum, at its centre

    @staticmethod
    def of(
        points: Float[Array, "blocks length d"],
        potential: PerPoint,
        mass: PerPoint,
        counted: Bool[Array, "blocks length"],
    ) -> "Envelope":
        """The upper bound holds for the `counted` points, which must include all that have mass."""
        points, potential, mass = lax.stop_gradient((points, potential, mass))
        centres, variance = centroids(points, mass)
        total = mass.sum(axis=1)
        shares = mass / unit_mass(total)[:, None]
        mean = (shares * jnp.where(mass > 0, potential, 0)).sum(axis=1)
        offsets = jnp.where(counted[..., None], points - centres[:, None], 0)
        rise = jnp.where(mass > 0, potential - mean[:, None], 0)[..., None]
        slopes = jnp.nan_to_num((offsets * rise).sum(axis=1) / (offsets**2).sum(axis=1), posinf=0, neginf=0)
        above = jnp.where(counted, potential - (offsets * slopes[:, None]).sum(axis=2), LOG_ZERO)
        ceiling = above.max(axis=1) + jnp.log(total.sum())
        floor = log_mass(total) + mean - variance / 2
        return Envelope(centres.T, offsets.min(axis=1).T, offsets.max(axis=1).T, slopes.T, ceiling, floor)

    def log_shares(self, x: Float[Array, "rows d"]) -> Float[Array, " blocks"]:
        """For each block, a bound on the share of any row's sum that it would hold with all of the mass."""
        upper, lower = self.ceiling[None], self.floor[None]
        for k, column in enumerate(lax.stop_gradient(x).T):
            gap = column[:, None] - self.centres[k, None]
            slope = self.slopes[k, None]
            best = jnp.clip(gap + slope, self.low[k, None], self.high[k, None])
            upper = upper + slope * best - (gap - best) ** 2 / 2
            lower = lower - gap**2 / 2
        return (upper - lower.max(axis=1, keepdims=True)).max(axis=0)
