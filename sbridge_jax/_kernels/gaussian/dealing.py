"""How a pass over a streamed kernel is laid out: rows in strips, columns in blocks, and strips on devices."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._jax import hardware
from ..._numerics.arrays import Scalar
from ..sweeper import map_sites
from .tree import Order, from_blocks, in_blocks


class Columns(NamedTuple):
    """Each field has an entry for every column, or in a `Run` for every block and place within it."""

    points: Array
    potential: Array
    mass: Array
    values: Array

    def in_line(self) -> "Columns":
        """From blocks."""
        return Columns(*(lax.collapse(part, 0, 2) for part in self))


class ColumnSums(NamedTuple):
    """The sums exp(log_factor) · values."""

    values: Array
    log_factor: Scalar

    def rescaled(self, log_factor: Scalar) -> Array:
        return self.values * jnp.exp(self.log_factor - log_factor)

    def plus(self, other: "ColumnSums") -> "ColumnSums":
        top = jnp.maximum(self.log_factor, other.log_factor)
        return ColumnSums(self.rescaled(top) + other.rescaled(top), top)


class Found(NamedTuple):
    by_row: Any
    by_column: Any = None  # `ColumnSums`, if the pass gathers any


# It takes what all rows share, one device's strips of points and of what else is known there, and the blocks.
Run = Callable[[Any, Float[Array, "strips height d"], Any, Columns], Found]


class Layout(NamedTuple):
    orders: tuple[Order, Order]
    height: int  # the most rows in a strip
    block: int  # columns
    unit: int = 1  # the blocks come to a multiple of this

    def deal(self, run: Run, shared: Any, x: Float[Array, "n d"], on_rows: Any, columns: Columns) -> Found:
        """What `run` finds on every strip, in the sites' own order."""
        row_order, column_order = self.orders
        devices = hardware.device_count(x, on_rows, columns)
        # A power of two is a node of the tree, and so compact.
        height = 1 << (self.height.bit_length() - 1)
        count = -(-len(x) // (height * devices)) * devices

        def in_strips(leaf: Array) -> Array:
            if leaf.ndim == 0:
                return jnp.broadcast_to(leaf, count)
            return in_blocks(leaf, row_order, height, count, "constant")

        rows = in_blocks(x, row_order, height, count), jax.tree.map(in_strips, on_rows)
        blocks = self.unit * -(-len(column_order) // (self.unit * self.block))
        columns = Columns(
            points=in_blocks(columns.points, column_order, self.block, blocks),
            potential=in_blocks(columns.potential, column_order, self.block, blocks),
            mass=in_blocks(columns.mass, column_order, self.block, blocks, "constant"),
            values=in_blocks(columns.values, column_order, self.block, blocks, "constant"),
        )
        by_row, by_column = hardware.on_each_device(
            functools.partial(_over_devices, run), shared, rows, columns
        )
        return Found(
            map_sites(lambda blocks: from_blocks(blocks, row_order), by_row),
            map_sites(lambda blocks: from_blocks(blocks, column_order), by_column),
        )


def strip_height(x: Float[Array, "n d"], on_rows: Any, columns: Columns) -> int:
    """For a pass that holds a strip's entries in memory."""
    sizes = hardware.sizes()
    each_device = -(-len(x) // hardware.device_count(x, on_rows, columns))
    return min(sizes.height, max(1, sizes.strip // len(columns.mass)), each_device)


def _over_devices(run: Run, axes: tuple[str, ...], shared: Any, rows: tuple, columns: Columns) -> Found:
    """Neighbouring strips cost about the same, so dealing them out in turn balances the work."""
    if not axes:
        return run(shared, rows[0], rows[1], columns)

    def dealt(strips: Array) -> Array:
        return strips.reshape(-1, lax.axis_size(axes), *strips.shape[1:])[:, lax.axis_index(axes)]

    def collected(strips: Array) -> Array:
        every = lax.all_gather(strips, axes, axis=1)
        return every.reshape(len(strips) * lax.axis_size(axes), *strips.shape[1:])

    x, on_rows = jax.tree.map(dealt, rows)
    by_row, by_column = run(shared, x, on_rows, columns)
    if by_column is not None:
        top = lax.pmax(by_column.log_factor, axes)
        by_column = ColumnSums(lax.psum(by_column.rescaled(top), axes), top)
    return Found(jax.tree.map(collected, by_row), by_column)
