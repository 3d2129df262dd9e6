"""A product of matrices in the log domain, log Σ_i exp(rows_ji + columns_ki) mass_i, by a real one.

Rows that belong to nearby points are alike. So a tile of them hands its mean to the other factor, and keeps
what is left, whose *span* is small. Each factor is then shifted along its rows and exponentiated. Whatever
the other factor is, a sum is at least the exponential of minus half that span, so no term that matters
underflows while the span is within the range of a float. A tile with a wider span takes float64 on a CPU, and
past that an exponential for every term.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._jax import control, hardware
from ..._jax.batching import batch_max
from ..._jax.rules import differentiated_by
from ..._jax.widening import with_float64
from ..._numerics.arrays import Scalar, Vector, einsum
from ..._numerics.logs import headroom, log_mass, unit_mass
from ..._numerics.tiles import map_tiles
from ..dense import Dense
from ..gaussian.tree import Order, from_blocks, in_blocks

Rows = Float[Array, "j i"]
Columns = Float[Array, "k i"]
Sums = Float[Array, "j k"]

TILE = 128  # rows. Their product takes about three times as long as the exponentials that they share
FEW_TERMS = 2**22  # take a few milliseconds one by one, and products would take a second to compile


def log_product(rows: Rows, columns: Columns, mass: Vector, order: Order | None) -> Sums:
    """Exact in every entry. With no `order` that puts alike rows together, it goes term by term."""
    if order is None:
        return _term_by_term(rows, columns, mass)
    ways, limits = _ways(mass.dtype)

    # Without the checkpoint a derivative would keep both factors of every tile.
    @jax.checkpoint
    def of_tile(tile: Rows) -> Sums:
        way = batch_max((_span(tile) > limits).sum())
        return control.switch(way, [jax.checkpoint(each) for each in ways], tile, columns, mass)

    return from_blocks(lax.map(of_tile, in_blocks(rows, order, TILE)), order)


def share_term_by_term(rows: Rows, order: Order) -> Scalar:
    """Of the tiles of a product."""
    spans = jax.vmap(_span)(in_blocks(rows, order, TILE))
    return (spans > _ways(rows.dtype)[1][-1]).astype(rows.dtype).mean()


def _ways(dtype: Any) -> tuple[list[Callable], Array]:
    """To take a tile, the quickest first, and the widest span that each but the last allows."""
    if dtype == jnp.float32 and not hardware.sizes().waits_for_host:
        limits = 2 * headroom(dtype), 2 * headroom(jnp.float64)
        return [_by_product, _in_float64, _term_by_term], jnp.array(limits, dtype)
    return [_by_product, _term_by_term], jnp.array([2 * headroom(dtype)], dtype)


def _span(tile: Rows) -> Scalar:
    tile = lax.stop_gradient(tile)
    return jnp.ptp(tile - tile.mean(axis=0, keepdims=True), axis=1).max()


def _term_by_term(rows: Rows, columns: Columns, mass: Vector) -> Sums:
    return map_tiles(jax.vmap(lambda row: Dense(columns).log_apply(row, mass)), rows, columns.size)


def _by_product(rows: Rows, columns: Columns, mass: Vector, working: Any = None) -> Sums:
    """With the exponentials and their product in the `working` dtype, if one is given."""
    working = working or mass.dtype
    shared = lax.stop_gradient(rows).mean(axis=0)
    own = rows - shared[None]
    middle = lax.stop_gradient(own.max(axis=1, keepdims=True) + own.min(axis=1, keepdims=True)) / 2
    unit = unit_mass(mass)
    left = jnp.exp((own - middle).astype(working)) * (mass / unit)[None]

    def of_columns(columns: Columns) -> Float[Array, "k j"]:
        fixed = lax.stop_gradient(columns + (shared + log_mass(mass))[None])
        top = fixed.max(axis=1, keepdims=True)
        # Only massless terms can exceed `top`. They add nothing, but have a derivative.
        exponent = jnp.minimum(columns + (shared + jnp.log(unit))[None] - top, headroom(mass.dtype))
        totals = einsum("ki,ji->kj", jnp.exp(exponent.astype(working)), left)
        return top + jnp.log(totals).astype(mass.dtype)

    return middle + map_tiles(of_columns, columns, len(mass)).T


@differentiated_by(functools.partial(eqx.filter_jvp, _term_by_term))
def _in_float64(rows: Rows, columns: Columns, mass: Vector) -> Sums:
    return with_float64(_by_wide_product, rows, columns, mass)


_by_wide_product = functools.partial(_by_product, working=jnp.float64)
