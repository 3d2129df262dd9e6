"""A Gaussian sum between clouds in linear time, through a lattice halfway between them.

To rounding, exp(-|x - y|²/2) is a constant times Σ_z exp(-|x - z|²) exp(-|z - y|²) over a fine lattice. So
the columns *spread* their weights to the nodes z, and the rows *gather* from there. For a point at the offset
u from its block's centre c, and a node at v from its tile's centre t,

    -|c + u - t - v|² = -|t + v - c|² + (2 u·(t - c) - |u|²) + 2 u·v.

The first term has no u, the second no v, and the third neither the tile nor more than one axis at a time.
Between a block and its tiles the sum is therefore one matrix product. Every term is positive, so each sum
keeps its relative accuracy however far mass moves. Blocks that the lattice does not suit are summed directly.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._jax import control
from ..._numerics.arrays import Count, Vector, dot
from ..._numerics.logs import LOG_ZERO, exp_below, log_mass, unit_mass
from .tree import Blocks
from .windows import PATCH, Route, Tiling, Windows, capacity

_PATCHES_AT_ONCE = 8  # of columns: enough terms to hide the cost of a turn of the loop


class _Sums(NamedTuple):
    """exp(log_scale) · parts. The first part adds up weights, and each other one weighted values."""

    table: Float[Array, "*groups channels places"]  # one array, since XLA would copy two at each update

    @staticmethod
    def of(log_scale: Array, parts: Array) -> "_Sums":
        # XLA's CPU compiler does not vectorise what it fuses with a concatenation.
        channels = np.arange(1 + parts.shape[-2]).reshape(*[1] * (parts.ndim - 2), -1, 1)
        if parts.shape[-2] > 1:
            parts = jnp.concatenate([log_scale, parts], axis=-2)
        return _Sums(jnp.where(channels == 0, log_scale, parts))

    @property
    def log_scale(self) -> Float[Array, "*groups 1 places"]:
        return self.table[..., :1, :]

    @property
    def parts(self) -> Float[Array, "*groups parts places"]:
        return self.table[..., 1:, :]

    def none(self, groups: int, places: int) -> "_Sums":
        """Empty sums with the same parts, at other places."""
        empty = np.array([LOG_ZERO] + [0] * self.parts.shape[-2], self.table.dtype)
        return _Sums(jnp.broadcast_to(empty[:, None], (groups, len(empty), places)))

    def rescaled(self, log_scale: Array) -> Array:
        return self.parts * jnp.exp(self.log_scale - log_scale)

    def plus(self, other: "_Sums") -> "_Sums":
        top = jnp.maximum(self.log_scale, other.log_scale)
        return _Sums.of(top, self.rescaled(top) + other.rescaled(top))

    def over_devices(self, axes: tuple[str, ...]) -> "_Sums":
        top = lax.pmax(self.log_scale, axes)
        return _Sums.of(top, lax.psum(self.rescaled(top), axes))

    def as_means(self) -> "_Sums":
        total = self.parts[..., :1, :]
        return _Sums.of(self.log_scale + log_mass(total), self.parts / unit_mass(total))

    def run(self, group: Count, first: Count, length: int) -> "_Sums":
        return _Sums(_run(self.table, group, first, length))

    def added_at(self, group: Count, first: Count, other: "_Sums") -> "_Sums":
        both = self.run(group, first, other.table.shape[-1]).plus(other)
        return _Sums(lax.dynamic_update_slice(self.table, both.table[None], (group, np.int32(0), first)))

    def on_tiles(self, tiles: Int[Array, " tiles"]) -> "_Sums":
        return _Sums(jnp.take(self.table, tiles, axis=0, mode="clip"))


def _run(
    table: Float[Array, "groups k places"], group: Count, first: Count, length: int
) -> Float[Array, "k length"]:
    return lax.dynamic_slice(table, (group, np.int32(0), first), (1, table.shape[1], length))[0]


class _Visit(NamedTuple):
    """One block, and some tiles of its window."""

    stored: Int[Array, " tiles"]  # out of bounds past the end of the window
    inside: Bool[Array, " tiles"]
    on_nodes: Float[Array, "tiles nodes"]  # the first of the three terms
    on_points: Float[Array, "tiles length"]  # the second
    factors: Float[Array, "nodes length"]  # the exponential of the third


class Halfway(NamedTuple):
    rows: Blocks
    columns: Blocks
    route: Route
    devices: tuple[str, ...]  # the axes of the enclosing `shard_map`, along which to deal out the work

    @property
    def tiling(self) -> Tiling:
        return Tiling.of(self.rows.centres)

    def log_sums(
        self, potential: Vector, mass: Vector, values: Float[Array, "m k"]
    ) -> tuple[Vector, Float[Array, "n k"]]:
        """As `Strips.log_sums`."""
        sites = self.columns.sites
        log_weight = jnp.where(self.columns.filled(), (potential + log_mass(mass))[sites], LOG_ZERO)[:, None]
        parts = jnp.concatenate([jnp.ones_like(log_weight), values[sites].swapaxes(1, 2)], axis=1)
        weights = _Sums.of(log_weight, parts)
        lattice = self._joined(self._spread(weights))
        sums = self._joined(self._direct(weights, self._gather(lattice)))
        by_row = sums.table.swapaxes(1, 2).reshape(self.rows.sites.size, -1)[self.rows.slots]
        return by_row[:, 0], by_row[:, 2:]

    def _joined(self, sums: _Sums) -> _Sums:
        return (sums.over_devices(self.devices) if self.devices else sums).as_means()

    def _spread(self, weights: _Sums) -> _Sums:
        def add(block: Count, turn: Count, lattice: _Sums) -> _Sums:
            visit = self._visit(self.columns, self.route.columns, block, turn)
            own = _Sums(weights.table[block])
            logits = visit.on_points + own.log_scale
            top = logits.max(axis=1, keepdims=True)
            terms = exp_below(logits, top)[:, None] * own.parts[None]
            new = _Sums.of((top + visit.on_nodes)[:, None], dot(terms, visit.factors.T))
            new = new.plus(lattice.on_tiles(visit.stored))
            return _Sums(lattice.table.at[visit.stored].set(new.table, mode="drop"))

        empty = weights.none(capacity(self.rows, self.columns), self.tiling.side**self.tiling.dimension)
        return self._each(self._turns(self.route.columns), add, empty)

    def _gather(self, lattice: _Sums) -> _Sums:
        log_constant = self.tiling.dimension * math.log(self.tiling.spacing * math.sqrt(2 / math.pi))

        def add(block: Count, turn: Count, sums: _Sums) -> _Sums:
            visit = self._visit(self.rows, self.route.rows, block, turn)
            near = lattice.on_tiles(visit.stored)
            logits = jnp.where(visit.inside[:, None], near.log_scale[:, 0] + visit.on_nodes, LOG_ZERO)
            tops = logits.max(axis=1, keepdims=True)
            by_tile = dot(exp_below(logits, tops)[:, None] * near.parts, visit.factors)
            logits = visit.on_points + tops
            top = logits.max(axis=0, keepdims=True)
            new = _Sums.of(top + log_constant, (exp_below(logits, top)[:, None] * by_tile).sum(axis=0))
            return sums.added_at(block, jnp.int32(0), new)

        return self._each(self._turns(self.route.rows), add, lattice.none(*self.rows.sites.shape))

    def _turns(self, windows: Windows) -> Int[Array, " blocks"]:
        return -(-windows.tiles // self.tiling.at_once)

    def _visit(self, blocks: Blocks, windows: Windows, block: Count, turn: Count) -> _Visit:
        tiling, offsets = self.tiling, blocks.points[block] - blocks.centres[block, :, None]
        nodes = tiling.nodes.astype(offsets.dtype)
        rest = turn * tiling.at_once + jnp.arange(tiling.at_once, dtype=jnp.int32)
        in_tile = np.stack(np.meshgrid(*[nodes] * tiling.dimension, indexing="ij")).reshape(
            len(offsets), 1, -1
        )
        stored, gaps = 0, []
        for k, count in enumerate(windows.shape[block]):
            rest, place = lax.div(rest, count), lax.rem(rest, count)
            stored = stored * self.route.shape[k] + windows.stored[block, k] + place
            centre = tiling.width * (windows.first[block, k] + place).astype(offsets.dtype)
            gaps.append((centre - blocks.centres[block, k])[:, None])
        inside = rest == 0
        factors = jnp.exp(2 * nodes[None, :, None] * offsets[:, None])
        return _Visit(
            stored=jnp.where(inside, stored, capacity(self.rows, self.columns)),
            inside=inside,
            on_nodes=-_added((gap + v) ** 2 for gap, v in zip(gaps, in_tile, strict=True)),
            on_points=_added(u[None] * (2 * gap - u[None]) for gap, u in zip(gaps, offsets, strict=True)),
            factors=functools.reduce(_outer, factors),
        )

    def _direct(self, weights: _Sums, sums: _Sums) -> _Sums:
        rows, columns = self.rows, self.columns
        in_block = columns.length // PATCH
        occupied = np.arange(in_block)[None] * PATCH < columns.sizes[:, None]
        table = jnp.concatenate([columns.points, weights.table], axis=1)
        patches = lax.collapse(table.reshape(*table.shape[:2], in_block, PATCH).swapaxes(1, 2), 0, 2)

        def with_patch(block: Count, turn: Count, sums: _Sums) -> _Sums:
            wanted = (self.route.direct[block][:, None] & occupied).ravel()
            count = wanted.sum(dtype=jnp.int32)
            queue = jnp.flatnonzero(wanted, size=len(wanted)).astype(jnp.int32).reshape(-1, _PATCHES_AT_ONCE)
            x = _run(rows.points, block, turn * PATCH, PATCH)

            def add(index: Count, sums: _Sums) -> _Sums:
                near = lax.collapse(patches[queue[index]].swapaxes(0, 1), 1, 3)
                y, own = near[: len(x)], _Sums(near[len(x) :])
                listed = (index * _PATCHES_AT_ONCE + np.arange(_PATCHES_AT_ONCE) < count).repeat(PATCH)
                squares = _added((q[:, None] - p[None]) ** 2 for p, q in zip(x, y, strict=True))
                logits = jnp.where(listed, own.log_scale[0], LOG_ZERO)[:, None] - squares / 2
                top = logits.max(axis=0, keepdims=True)
                return sums.plus(_Sums.of(top, dot(own.parts, exp_below(logits, top))))

            none = _Sums(sums.none(1, PATCH).table[0])
            found = control.fori_loop(jnp.int32(0), -(-count // _PATCHES_AT_ONCE), add, none)
            return sums.added_at(block, turn * PATCH, found)

        turns = jnp.where(self.route.direct.any(axis=1), -(-rows.sizes // PATCH), 0)
        return self._each(turns, with_patch, sums)

    def _each(self, turns: Int[Array, " blocks"], step: Callable, state: _Sums) -> _Sums:
        """Fold `step(block, turn, state)` over so many `turns` of each block, or this device's blocks."""
        if self.devices:
            mine = jnp.arange(len(turns)) % lax.axis_size(self.devices) == lax.axis_index(self.devices)
            turns = jnp.where(mine, turns, 0)

        queue = jnp.flatnonzero(turns, size=len(turns)).astype(jnp.int32)

        def of_block(index: Count, state: _Sums) -> _Sums:
            block = queue[index]
            return control.fori_loop(jnp.int32(0), turns[block], functools.partial(step, block), state)

        return control.fori_loop(jnp.int32(0), (turns > 0).sum(dtype=jnp.int32), of_block, state)


def _outer(left: Float[Array, "p length"], right: Float[Array, "q length"]) -> Float[Array, "pq length"]:
    return (left[:, None] * right[None]).reshape(-1, left.shape[1])


def _added(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms)
