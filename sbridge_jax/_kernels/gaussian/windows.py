"""Which pairs of blocks matter to a Gaussian sum, and where on the halfway lattice they meet.

For each pair, `Envelope` bounds the share of any row's sum that the columns would hold with all of the mass.
A pair whose bound is under machine epsilon is left out. Each term of another pair is spread about its
midpoint with a deviation of 1/2, and Chernoff's bound gives a *reach* in each direction, beyond which the
share is under machine epsilon too. A block's *window* is the box of tiles within the reach of any of its
pairs. In all, under 4d + 1 roundings of each sum are left out.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._jax import control
from ..._numerics.arrays import Count, Flag, Vector
from ..._numerics.logs import headroom
from .envelope import Envelope
from .tree import GROUP, Blocks

PATCH = 64  # rows and columns that the direct pass takes at once
_FARTHEST = 2.0**20  # from the origin, for a block on the lattice. Nodes are exact in float32 up to here
_FEWEST_TILES, _MOST_TILES = 2**13, 2**16  # that the lattice has room for
_POINTS_PER_TILE = 32  # with fewer, a direct pass is as quick
_SLACK = 7  # about how far a bound on a log share is above the truth

# Measured on a CPU, in units of one term of a direct pass.
_TILE_COST = 3  # for one point and one tile
_STRIP_TERM_COST = 0.35  # strips bound each row by itself and so keep fewer terms, and go both ways at once
_STRIP_BOUND_COST = 1 / 64  # but their bounds cost this for every pair of points


class Tiling(NamedTuple):
    """The lattice, in cubes of nodes."""

    spacing: float
    side: int  # nodes along an axis of a tile
    dimension: int
    at_once: int  # tiles

    @staticmethod
    def of(points: Float[Array, "n d"]) -> "Tiling":
        dimension = points.shape[1]
        # The sum over an axis is off by 2 exp(-π² / 2 spacing²): 3e-7 and 1e-15. Both multiply exactly.
        spacing = 9 / 16 if points.dtype == jnp.float32 else 3 / 8
        side, at_once = {1: (8, 4), 2: (8, 16), 3: (4, 128)}[dimension]
        return Tiling(spacing, side, dimension, at_once)

    @property
    def width(self) -> float:
        return self.side * self.spacing

    @property
    def nodes(self) -> np.ndarray:
        """Along an axis, from a tile's centre."""
        return self.spacing * (np.arange(self.side) - (self.side - 1) / 2)

    @property
    def widest(self) -> float:
        """The sum of a block's radii at which its factors exp(2 offset · node) fill float32's headroom."""
        return headroom(np.float32) / (2 * float(self.nodes[-1]))

    def suits(self, blocks: Blocks) -> Bool[Array, " blocks"]:
        compact = blocks.radii.sum(axis=1) <= self.widest
        return compact & (jnp.abs(blocks.centres).max(axis=1) < _FARTHEST)


class Windows(NamedTuple):
    """A box of tiles for each block. It is empty for a block that is not on the lattice."""

    first: Int[Array, "blocks d"]  # tile k is centred on k times the width
    shape: Int[Array, "blocks d"]
    stored: Int[Array, "blocks d"]  # `first`, in a lattice from which the unused slabs have been cut

    @property
    def tiles(self) -> Int[Array, " blocks"]:
        return self.shape.prod(axis=1, dtype=jnp.int32)


class Route(NamedTuple):
    """How each pair of blocks is summed."""

    rows: Windows
    columns: Windows
    shape: Int[Array, " d"]  # of the stored lattice, in tiles
    direct: Bool[Array, "rows columns"]  # the pairs that matter, and are not both on the lattice
    pays: Flag  # a sweep of two such passes is quicker than one in strips


def capacity(rows: Blocks, columns: Blocks) -> int:
    """In tiles."""
    return int(
        np.clip((len(rows.slots) + len(columns.slots)) // _POINTS_PER_TILE, _FEWEST_TILES, _MOST_TILES)
    )


def route(rows: Blocks, columns: Blocks, potential: Vector, mass: Vector) -> Route:
    """For the sums under these weights on the columns."""
    tiling = Tiling.of(rows.centres)
    kept, on_rows, on_columns = _survey(tiling, rows, columns, potential, mass)
    windows, shape = _stored(on_rows.worthwhile(tiling, rows), on_columns.worthwhile(tiling, columns))
    fits = shape.astype(mass.dtype).prod() <= capacity(rows, columns)
    onward, back = (each._replace(shape=each.shape * fits) for each in windows)
    direct = kept & ~((onward.tiles > 0)[:, None] & (back.tiles > 0)[None])

    terms = on_rows.terms.sum()
    direct_terms = jnp.where(onward.tiles > 0, 0, on_rows.terms).sum()
    direct_terms += jnp.where(back.tiles > 0, 0, on_columns.terms).sum()
    visits = rows.length * onward.tiles.sum(dtype=mass.dtype) + columns.length * back.tiles.sum(
        dtype=mass.dtype
    )
    by_strips = _STRIP_TERM_COST * terms + _STRIP_BOUND_COST * len(rows.slots) * len(columns.slots)
    return Route(
        onward, back, shape, direct, _TILE_COST * visits + jnp.minimum(direct_terms, terms) < by_strips
    )


class _Needs(NamedTuple):
    """Of each block of one side."""

    reach: Float[Array, "directions blocks"]  # from the origin: down each axis, and then up. It may be -inf
    terms: Float[Array, " blocks"]  # of a direct pass

    def worthwhile(self, tiling: Tiling, blocks: Blocks) -> "_Boxes":
        # A tile is needed if one of its nodes is within reach.
        down, up = jnp.split(jnp.floor((self.reach + float(tiling.nodes[-1])) / tiling.width).T, 2, axis=1)
        shape = (up + down + 1).clip(min=0)
        tiles = shape.prod(axis=1)
        cost = _TILE_COST * blocks.length * jnp.maximum(tiles, tiling.at_once)
        used = ((tiles > 0) & (cost < self.terms))[:, None]
        return _Boxes(
            jnp.where(used, -down, _FARTHEST).astype(jnp.int32), jnp.where(used, shape, 0).astype(jnp.int32)
        )


class _Boxes(NamedTuple):
    first: Int[Array, "blocks d"]
    shape: Int[Array, "blocks d"]


def _survey(
    tiling: Tiling, rows: Blocks, columns: Blocks, potential: Vector, mass: Vector
) -> tuple[Bool[Array, "rows columns"], _Needs, _Needs]:
    """The pairs that matter, and what they ask of the rows and of the columns."""
    masses = columns.masses(mass)
    occupied = masses.sum(axis=1) > 0
    envelope = Envelope.of(columns.points, potential[columns.sites], masses)
    least = math.log(jnp.finfo(mass.dtype).eps)
    rate = 2 * math.sqrt(_SLACK - least)  # of Chernoff's bound: the best for a plan as wide as the noise
    column_middles = _both_ways(envelope.centres) / 2
    column_faces = (_both_ways(columns.centres.T) + jnp.tile(columns.radii.T, (2, 1))) / 2
    heights, widths = _patched(rows), _patched(columns)
    suited_rows, suited_columns = tiling.suits(rows), tiling.suits(columns)

    def add_group(index: Count, found: tuple) -> tuple:
        def take(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, index * GROUP, GROUP)

        centres, radii = take(rows.centres), take(rows.radii)
        shares, tilted = envelope.log_shares_in(centres, radii, rate / 2)
        # Rounding may have spoilt the bounds, as it can for far padding. The best block is kept anyway.
        shares = jnp.where(occupied[None], jnp.nan_to_num(shares), -jnp.inf)
        kept = (shares - shares.max(axis=1, keepdims=True).clip(max=0) > least) & (take(heights) > 0)[:, None]
        terms = jnp.where(kept, take(heights)[:, None] * widths[None], 0)
        meets = kept & take(suited_rows)[:, None] & suited_columns[None]
        by_row, by_column = [], []
        for k, row_middle in enumerate(_both_ways(centres.T) / 2):
            by_chernoff = column_middles[k, None] + (tilted[k] - least) / rate + rate / 8
            # However loose its bound, no pair holds more than all of a sum.
            by_boxes = (
                column_faces[k, None] + radii[:, k % tiling.dimension, None] / 2 + math.sqrt(-least / 2)
            )
            reach = jnp.where(meets, row_middle[:, None] + jnp.fmin(by_chernoff, by_boxes), -jnp.inf)
            by_row.append(reach.max(axis=1))
            by_column.append(reach.max(axis=0))

        def put(whole: Array, part: Array, axis: int) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, index * GROUP, axis)

        every_kept, on_rows, on_columns = found
        return (
            put(every_kept, kept, 0),
            _Needs(put(on_rows.reach, jnp.stack(by_row), 1), put(on_rows.terms, terms.sum(axis=1), 0)),
            _Needs(jnp.maximum(on_columns.reach, jnp.stack(by_column)), on_columns.terms + terms.sum(axis=0)),
        )

    def no_needs(sizes: Vector) -> _Needs:
        return _Needs(
            jnp.full((2 * tiling.dimension, len(sizes)), -jnp.inf, sizes.dtype), jnp.zeros_like(sizes)
        )

    nothing = jnp.zeros((len(heights), len(widths)), bool), no_needs(heights), no_needs(widths)
    return control.fori_loop(
        jnp.int32(0), -(-(heights > 0).sum(dtype=jnp.int32) // GROUP), add_group, nothing
    )


def _both_ways(coordinates: Float[Array, "d blocks"]) -> Float[Array, "directions blocks"]:
    return jnp.concatenate([-coordinates, coordinates])


def _patched(blocks: Blocks) -> Vector:
    """How many points the direct pass takes each block to have."""
    return (PATCH * -(-blocks.sizes // PATCH)).astype(blocks.radii.dtype)


def _stored(rows: _Boxes, columns: _Boxes) -> tuple[list[Windows], Int[Array, " d"]]:
    """The windows, and the shape of a lattice that leaves out each slab of tiles that none of them meets."""
    first, shape = map(jnp.concatenate, zip(rows, columns, strict=True))
    order = jnp.argsort(first, axis=0)
    starts = jnp.take_along_axis(first, order, 0)
    ends = lax.cummax(starts + jnp.take_along_axis(shape, order, 0))
    cut = starts[:1] + jnp.cumsum((starts - jnp.concatenate([starts[:1], ends[:-1]])).clip(min=0), axis=0)
    stored = jnp.put_along_axis(first, order, (starts - cut).astype(jnp.int32), 0, inplace=False)
    halves = (jnp.split(part, [len(rows.first)]) for part in (first, shape, stored))
    return [Windows(*parts) for parts in zip(*halves, strict=True)], (stored + shape).max(axis=0)
