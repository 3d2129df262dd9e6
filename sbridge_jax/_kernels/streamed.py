"""A Gaussian kernel too large to hold, recomputed in strips of rows.

A strip leaves out the blocks of columns whose terms add up to less than one rounding error of any row's
sum. On a mesh, the devices take the strips in turn.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .. import _control, _hardware
from .._arrays import dot, headroom, log_mass, unit_mass
from .._batching import batch_max, pooled
from .._sites import Scatter, Sites
from .base import LEAST_RATIO, Absorbed, Coarse, Kernel, Means, Vector, unabsorbed
from .blocks import LEAF, Envelope, Order, centroids, from_blocks, in_blocks, tree_order
from .dense import Dense
from .squares import Gaussian, log_gaussian, widened

BLOCK = 128
_FEWEST_BLOCKS, _WIDTHS = 8, 9  # of a strip. Each width is compiled.
_MOST_AXES = 8  # past this, boxes overlap too much for any block to be left out
_MOST_SHARED = 2**28  # entries of a kernel that a batch holds in common


class _Strip(NamedTuple):
    """Some rows, and the columns that matter to them."""

    log_kernel: Float[Array, "rows columns"]
    potential: Vector
    mass: Vector
    on_rows: Vector
    on_columns: Vector

    def conditional(self) -> tuple[Float[Array, "rows columns"], Vector, Vector]:
        """Each row's weighted terms with 1 as the largest, their sum, and the log of the true sum."""
        logits = self.log_kernel + (self.potential + log_mass(self.mass))[None]
        top = logits.max(axis=1)
        terms = jnp.exp(logits - top[:, None])
        total = dot(terms, jnp.ones_like(self.mass))
        return terms, total, top + jnp.log(total)


# From a strip, a result for each of its rows, and perhaps one to add to each of its columns.
Visit = Callable[[_Strip], tuple[Vector, Vector | None]]


def _squares(strip: _Strip) -> tuple[Vector, Vector]:
    terms, total, _ = strip.conditional()
    return total, dot(strip.on_rows / total**2, terms**2)


class Streamed(Gaussian):
    """Memory is linear in the number of points, also in derivatives."""

    orders: tuple[Order, Order]

    @staticmethod
    def between(x: Sites, y: Sites) -> "Streamed":
        return Streamed(x, y, (tree_order(x.points()), tree_order(y.points())))

    def transpose(self) -> "Streamed":
        return Streamed(self.y, self.x, (self.orders[1], self.orders[0]))

    def shared(self) -> Kernel:
        return Dense(self.log_matrix(), plain=True) if math.prod(self.shape) <= _MOST_SHARED else self

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        def visit(strip: _Strip) -> tuple[Vector, None]:
            return Dense(strip.log_kernel).log_apply(strip.potential, strip.mass), None

        return self._visit(visit, potential, mass, empty_cells=True)[0]

    def _log_sums(self, potential: Vector, mass: Vector) -> Vector:
        return self._visit(lambda strip: (strip.conditional()[2], None), potential, mass)[0]

    def absorb(self, g: Float[Array, " m"], a: Float[Array, " n"], b: Float[Array, " m"]) -> Absorbed:
        def there_and_back(strip: _Strip) -> tuple[Vector, Vector]:
            terms, total, log_sum = strip.conditional()
            return -log_sum, dot(strip.on_rows / total, terms)

        def sweep(g: Vector) -> tuple[Vector, Vector]:
            f, marginal = self._visit(there_and_back, g, b, a)
            ratio = jnp.where(b > 0, marginal / unit_mass(b), 1)
            # What was left out is small beside a column's mass, but not beside a starved column's marginal.
            starved = batch_max((ratio < LEAST_RATIO).any())
            return f, _control.cond(
                starved, lambda: -self.transpose()._log_sums(f, a), lambda: g - jnp.log(ratio)
            )

        def returns(f: Vector, g: Vector, matched: Vector) -> Vector:
            return self._visit(_squares, g, b, a)[1] * jnp.exp(jnp.minimum(matched - g, 30)) / unit_mass(b)

        absorbed = unabsorbed(self._log_sums, self.transpose()._log_sums, a, b)
        return absorbed._replace(returns=returns, sweep=sweep)

    def means(self, f: Vector, g: Vector, a: Vector, b: Vector) -> Means:
        def mean(strip: _Strip) -> tuple[Vector, None]:
            terms, total, _ = strip.conditional()
            return dot(terms, strip.on_columns) / total, None

        flipped = self.transpose()
        left, right = (
            jnp.exp(jnp.minimum(potential + sums, headroom(f.dtype))).clip(LEAST_RATIO)
            for potential, sums in ((f, self._log_sums(g, b)), (g, flipped._log_sums(f, a)))
        )

        def back(strip: _Strip) -> tuple[Vector, Vector]:
            terms, total, _ = strip.conditional()
            return total, dot(strip.on_rows * (dot(terms, strip.on_columns) / total**2), terms)

        def gather(visit: Visit, values: Vector | None = None) -> Vector:
            return flipped._visit(visit, f, a, b * right, values)[1] / unit_mass(a * left)

        return Means(
            lambda values: self._visit(mean, g, b, on_columns=values)[0],
            lambda values: flipped._visit(mean, f, a, on_columns=values)[0],
            (left, right),
            lambda: gather(_squares),
            functools.partial(gather, back),
        )

    def coarsened(self, a: Vector, b: Vector) -> Coarse:
        points = self.x.points(), self.y.points()
        most = math.isqrt(_hardware.sizes().dense) // 2
        parts = []
        for sites, order, mass, weights in zip(
            points, self.orders, (a, b), pooled((a, b), points), strict=True
        ):
            length = max(LEAF, 1 << ((len(order) - 1) // most).bit_length()) if len(order) > most else 1
            mass, weights = (in_blocks(each, order, length, filler="constant") for each in (mass, weights))
            centres, variances = centroids(in_blocks(sites, order, length), weights)
            parts.append((centres, mass.sum(axis=1), dot(weights.sum(axis=1), variances) / sites.shape[1]))
        (x, a, x_variance), (y, b, y_variance) = parts
        lift = Streamed(self.y, Scatter(x), (self.orders[1], jnp.arange(len(x), dtype=jnp.int32)))
        return Coarse(Dense(log_gaussian(x, y)), a, b, lift, x_variance + y_variance)

    def _visit(
        self,
        visit: Visit,
        potential: Vector,
        mass: Vector,
        on_rows: Vector | None = None,
        on_columns: Vector | None = None,
        empty_cells: bool = False,
    ) -> tuple[Vector, Any]:
        """Visit every strip. With `empty_cells`, also the columns that would matter if they had mass."""
        x, y, sizes = self.x.points(), self.y.points(), _hardware.sizes()
        mesh = _hardware.mesh_of(x, y, potential, mass)
        devices = math.prod(mesh[0].shape[name] for name in mesh[1]) if mesh else 1
        tallest = min(sizes.height, max(1, sizes.strip // len(y)), -(-len(x) // devices))
        height = 1 << (tallest.bit_length() - 1)
        count = -(-len(x) // (height * devices)) * devices
        on_rows = jnp.zeros_like(x[:, 0]) if on_rows is None else on_rows
        rows = (
            in_blocks(x, self.orders[0], height, count),
            in_blocks(on_rows, self.orders[0], height, count, "constant"),
        )
        on_columns = jnp.zeros_like(mass) if on_columns is None else on_columns
        columns = (
            *(in_blocks(each, self.orders[1], BLOCK) for each in (y, potential, on_columns)),
            in_blocks(mass, self.orders[1], BLOCK, filler="constant"),
        )
        run = functools.partial(_over_strips, visit, empty_cells)
        by_row, by_column = _over_devices(run, *mesh, rows, columns) if mesh else run(rows, columns)
        return from_blocks(by_row, self.orders[0]), jax.tree.map(
            lambda v: from_blocks(v, self.orders[1]), by_column
        )


def _over_strips(visit: Visit, empty_cells: bool, rows: tuple, columns: tuple) -> tuple[Array, Any]:
    y, potential, _, mass = columns
    count, _, dimension = y.shape
    widths = [count]
    if dimension <= _MOST_AXES and count > _FEWEST_BLOCKS:
        steps = min(_WIDTHS, 1 + math.ceil(2 * math.log(count / _FEWEST_BLOCKS)))
        widths = sorted({int(width) for width in np.geomspace(_FEWEST_BLOCKS, count, steps).round()})
    envelope = Envelope.of(y, potential, mass, (mass > 0) | empty_cells)
    wide = widened(y.reshape(-1, dimension))

    def at_width(width: int, x: Array, on_rows: Vector, ranking: Any, columns: tuple) -> tuple[Vector, Any]:
        whole = width == count
        y, potential, on_columns, mass = (
            (each if whole else each[ranking[:width]]).reshape(-1, *each.shape[2:]) for each in columns
        )
        log_kernel = log_gaussian(x, y, wide if whole else None)
        by_row, by_column = visit(_Strip(log_kernel, potential, mass, on_rows, on_columns))
        if by_column is None:
            return by_row, None
        by_column = by_column.reshape(width, -1)
        return by_row, by_column if whole else jnp.zeros_like(columns[1]).at[ranking[:width]].set(by_column)

    # Without the checkpoints a derivative would keep every strip, at every width.
    branches = [jax.checkpoint(functools.partial(at_width, width)) for width in widths]

    @jax.checkpoint
    def one_strip(x: Array, on_rows: Vector) -> tuple[Vector, Any]:
        if len(widths) == 1:
            return at_width(count, x, on_rows, None, columns)
        shares = envelope.log_shares(x)
        # The best block is kept even if rounding has spoilt the bounds, as it can for far padding.
        kept = batch_max(~(shares < jnp.minimum(math.log(jnp.finfo(x.dtype).eps), shares.max())))
        before = jnp.cumsum(kept, dtype=jnp.int32)
        places = jnp.arange(count, dtype=jnp.int32)
        ranking = (
            jnp.zeros_like(places).at[jnp.where(kept, before - 1, before[-1] + places - before)].set(places)
        )
        return _control.switch((before[-1] > jnp.array(widths)).sum(), branches, x, on_rows, ranking, columns)

    def add(total: Any, strip: tuple) -> tuple[Any, Vector]:
        by_row, by_column = one_strip(*strip)
        return jax.tree.map(jnp.add, total, by_column), by_row

    gathers = jax.eval_shape(one_strip, rows[0][0], rows[1][0])[1] is not None
    by_column, by_row = _control.scan(add, jnp.zeros_like(mass) if gathers else None, rows)
    return by_row, by_column


def _over_devices(
    run: Callable, mesh: Any, axes: tuple[str, ...], rows: tuple, columns: tuple
) -> tuple[Array, Any]:
    """Neighbouring strips cost about the same, so dealing them out in turn balances the work."""

    def on_device(rows: tuple, columns: tuple) -> tuple[Array, Any]:
        devices, index = lax.axis_size(axes), lax.axis_index(axes)
        by_row, by_column = run(
            tuple(part.reshape(-1, devices, *part.shape[1:])[:, index] for part in rows), columns
        )
        return lax.all_gather(by_row, axes, axis=1), lax.psum(by_column, axes)

    whole = jax.P()
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=frozenset(axes), check_vma=False
    )(rows, columns)
