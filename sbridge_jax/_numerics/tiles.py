"""Computations over many rows, cut into tiles to save memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._jax import control, hardware


def map_tiles[Tree](function: Callable[[Any], Tree], rows: Any, width: int) -> Tree:
    """Apply `function` to tiles of `rows`, where one row needs `width` numbers of working memory."""
    tiles = _tiles(rows, width, "edge")
    if tiles is None:
        return function(rows)
    size = jax.tree.leaves(rows)[0].shape[0]
    results = lax.map(jax.checkpoint(function), tiles)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:size], results)


def sum_tiles(function: Callable[[Any], Array], rows: Any, width: int) -> Array:
    """The sum of `function` over tiles of `rows`. Rows of zeros must add nothing to it."""
    tiles = _tiles(rows, width, "constant")
    if tiles is None:
        return function(rows)
    one = jax.eval_shape(function, jax.tree.map(lambda leaf: leaf[0], tiles))
    add = jax.checkpoint(function)
    return control.scan(
        lambda total, tile: (total + add(tile), None), jnp.zeros(one.shape, one.dtype), tiles
    )[0]


def _tiles(rows: Any, width: int, padding: str) -> Any:
    size = jax.tree.leaves(rows)[0].shape[0]
    count = min(size, -(-size * width // hardware.sizes().tile))
    if count <= 1:
        return None
    height = -(-size // count)

    def tile(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, -size % height)] + [(0, 0)] * (leaf.ndim - 1), mode=padding)
        return padded.reshape(-1, height, *leaf.shape[1:])

    return jax.tree.map(tile, rows)
