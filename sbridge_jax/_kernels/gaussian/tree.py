"""Points in the order of a k-d tree, and in blocks that are its nodes."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._jax import control
from ..._numerics.arrays import Count, Vector
from .entries import Points

Order = Int[Array, " _"]

LEAF = 8  # points in the smallest cluster: a coarse sweep is then 64 times cheaper
MOST_AXES = 8  # that a tree cuts. Past this, boxes overlap too much to tell any of them apart
GROUP = 32  # blocks, whose bounds against all the others fit the cache
_SHORTEST = 64  # points in a whole block
_SPARE = 0.25  # more blocks than the points would fill, for halving those that are too wide


def tree_order(points: Points) -> Order:
    """An order in which every aligned run of LEAF · 2^k points is compact.

    The points are sorted once along each axis. Each level then only parts those lists, keeping their order.
    """
    axes = lax.stop_gradient(points).T
    if len(axes) > MOST_AXES:
        axes = axes[lax.top_k(axes.var(axis=1), MOST_AXES)[1]]
    size = len(points)
    levels = ((size - 1) // LEAF).bit_length()
    places = jnp.arange(size, dtype=jnp.int32)

    def halve(level: Count, lists: Int[Array, "d n"]) -> Int[Array, "d n"]:
        half = jnp.int32(LEAF << levels) >> (level + 1)
        first = places & -(2 * half)
        last = jnp.minimum(first + 2 * half, size) - 1
        along = jnp.take_along_axis(axes, lists, axis=1)
        widest = (along[:, last] - along[:, first]).argmax(axis=0)
        is_upper = (
            jnp.zeros_like(places).at[lists[widest, places]].set(((places & half) > 0).astype(jnp.int32))
        )

        def parted(sites: Order) -> Order:
            upper = is_upper[sites]
            # Each node before this one has put half of its points in the upper part.
            before = jnp.cumsum(upper, dtype=jnp.int32) - upper - first // 2
            new = jnp.where(upper > 0, first + half + before, places - before)
            return jnp.zeros_like(sites).at[new].set(sites, unique_indices=True)

        return jax.vmap(parted)(lists)

    return control.fori_loop(
        jnp.int32(0), jnp.int32(levels), halve, jnp.argsort(axes, axis=1).astype(jnp.int32)
    )[0]


def in_blocks(values: Array, order: Order, length: int, count: int = 0, filler: str = "edge") -> Array:
    """`values` in `order`, as at least `count` blocks. The last is filled out as `jnp.pad` would."""
    count = max(count, -(-len(order) // length))
    spare = [(0, count * length - len(order))] + [(0, 0)] * (values.ndim - 1)
    return jnp.pad(values[order], spare, mode=filler).reshape(count, length, *values.shape[1:])


def from_blocks(blocks: Array, order: Order) -> Array:
    """Undo `in_blocks`."""
    values = lax.collapse(blocks, 0, 2)[: len(order)]
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)


class Blocks(NamedTuple):
    """Nodes of a tree, each filled out to one length by repeating a point. The empty ones come last."""

    sites: Int[Array, "blocks length"]
    slots: Int[Array, " n"]  # where each site is among those
    sizes: Int[Array, " blocks"]
    centres: Float[Array, "blocks d"]  # of their boxes
    radii: Float[Array, "blocks d"]
    points: Float[Array, "blocks d length"]

    @staticmethod
    def of(points: Points, order: Order, widest: float) -> "Blocks":
        """Nodes are halved, as far as there is room, until no box's radii add up to more than `widest`."""
        size = len(order)
        # The work on pairs of blocks then grows no faster than the points.
        length = max(_SHORTEST, 1 << round(math.log2(math.sqrt(size) / 2)))
        whole = -(-size // length)
        count = GROUP * math.ceil((1 + _SPARE) * whole / GROUP)
        begins = _beginnings(in_blocks(points, order, length), widest, count - whole)[: -(-size // LEAF)]
        starts = LEAF * jnp.flatnonzero(begins, size=count + 1, fill_value=len(begins)).astype(jnp.int32)
        sizes = jnp.diff(starts.clip(max=size))
        sites = order[
            jnp.minimum(
                starts[:-1, None] + jnp.arange(length)[None], (starts[:-1] + sizes - 1)[:, None]
            ).clip(max=size - 1)
        ]
        places = jnp.arange(size, dtype=jnp.int32)
        block = (jnp.cumsum(begins, dtype=jnp.int32) - 1)[places // LEAF]
        slots = (
            jnp.zeros_like(order).at[order].set(block * length + places - starts[block], unique_indices=True)
        )
        held = points[sites].swapaxes(1, 2)
        low, high = held.min(axis=2), held.max(axis=2)
        centres = (low + high) / 2
        return Blocks(sites, slots, sizes, centres, (high - low) / 2, held)

    @property
    def length(self) -> int:
        return self.sites.shape[1]

    def filled(self) -> Bool[Array, "blocks length"]:
        return jnp.arange(self.length)[None] < self.sizes[:, None]

    def masses(self, mass: Vector) -> Float[Array, "blocks length"]:
        return jnp.where(self.filled(), mass[self.sites], 0)

    def scaled(self, factor: float) -> "Blocks":
        return self._replace(
            centres=factor * self.centres, radii=factor * self.radii, points=factor * self.points
        )


def _beginnings(nodes: Float[Array, "nodes length d"], widest: float, spare: int) -> Bool[Array, " leaves"]:
    """The leaves at which a block begins: the first of each node, and the middles of its widest parts."""
    leaves = nodes.reshape(-1, LEAF, nodes.shape[2])
    places = jnp.arange(len(leaves), dtype=jnp.int32)

    def merge(level: Count, state: tuple) -> tuple:
        faces, widths = state
        half = 1 << level
        faces = jnp.maximum(faces, faces[places ^ half])
        return faces, jnp.where(places & (2 * half - 1) == half, faces.sum(axis=1) / 2, widths)

    per_node = nodes.shape[1] // LEAF
    faces = jnp.concatenate([leaves, -leaves], axis=2).max(axis=1)
    levels = jnp.int32(per_node.bit_length() - 1)
    widths = control.fori_loop(jnp.int32(0), levels, merge, (faces, jnp.zeros_like(faces[:, 0])))[1]
    widths = jnp.nan_to_num(widths)
    least = lax.top_k(widths, min(spare + 1, len(widths)))[0][-1]
    return (places % per_node == 0) | (widths > jnp.maximum(least, widest))
