"""The entries -|x_i - y_j|²/2 of the log kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._jax import control, hardware
from ..._jax.batching import batch_max
from ..._numerics.arrays import Count, Flag, Vector, dot
from ..._numerics.reductions import any_of, largest
from ..exact import Entries, shifted, split

Points = Float[Array, "_ d"]
Matrix = Float[Array, "_ _"]

FEW_AXES = 4  # up to this many, differences are as fast as a matrix product
_TILES_IN_A_STRIP = 4  # an overwritten tile needs several arrays of its size
_STEP = 4  # half the square of a multiple of this is a multiple of `QUANTUM`
_WIDEST_SPLIT = 0.25  # over machine epsilon: the largest square norm at which products of integers are exact


@jax.custom_jvp
def log_gaussian(x: Points, y: Points, wide: Float[Array, "_ m"] | None = None) -> Matrix:
    """Every entry, in the fastest way that is accurate. A caller with many tiles of x passes `widened(y)`."""
    if x.shape[1] <= FEW_AXES:
        return by_differences(x, y)
    wide = widened(y) if wide is None else wide
    return control.cond(cancels(x, wide), lambda: by_differences(x, y), lambda: by_product(x, wide))


@log_gaussian.defjvp
def _differentiate(primals: tuple, tangents: tuple) -> tuple[Matrix, Matrix]:
    # Matrix products, so that no derivative holds an (n, m, d) array.
    x, y, _ = primals
    dx, dy, _ = tangents
    from_x = dot(with_columns(dx, -(x * dx).sum(axis=1)), with_columns(y, 1).T)
    # The barrier keeps reverse mode from transposing the large matrix rather than the small one.
    from_y = dot(with_columns(x, 1), lax.optimization_barrier(with_columns(dy, -(y * dy).sum(axis=1)).T))
    return log_gaussian(*primals), from_x + from_y


def cancels(x: Points, wide: Float[Array, "_ m"]) -> Flag:
    """Whether `by_product` would lose half of the digits, for any member of a batch."""
    return batch_max(any_of(_square_norms(x, wide) > widest_product(x.dtype))[0])


def _square_norms(x: Points, wide: Float[Array, "_ m"]) -> Float[Array, " _"]:
    return jnp.concatenate([(x**2).sum(axis=1), -2 * wide[-1]])


def widest_product(dtype: Any) -> float:
    """The largest square norm at which a product keeps half of the digits."""
    return float(jnp.finfo(dtype).eps) ** -0.5


def widened(y: Points) -> Float[Array, "_ m"]:
    """The right-hand factor of `by_product`."""
    return with_columns(y, 1, -(y**2).sum(axis=1) / 2).T


def by_product(x: Points, wide: Float[Array, "_ m"]) -> Matrix:
    """x·y - |x|²/2 - |y|²/2."""
    return dot(with_columns(x, -(x**2).sum(axis=1) / 2, 1), wide)


def by_differences(x: Points, y: Points) -> Matrix:
    return -_over_axes(lambda gap: gap**2, (x,), (y,)) / 2


def _over_axes[Tree](term: Callable[..., Tree], xs: tuple[Points, ...], ys: tuple[Points, ...]) -> Tree:
    """For each pair, the sum over the axes of a `term` of the differences between each of `xs` and `ys`."""
    dimension = xs[0].shape[1]
    pairs = list(zip(xs, ys, strict=True))
    if dimension <= FEW_AXES:
        terms = (term(*(x[:, k, None] - y[None, :, k] for x, y in pairs)) for k in range(dimension))
        return jax.tree.map(lambda first, *others: sum(others, first), *terms)
    if hardware.sizes().waits_for_host:
        # An accelerator's compiler fuses this, and never holds the differences.
        return jax.tree.map(lambda each: each.sum(axis=2), term(*(x[:, None] - y[None] for x, y in pairs)))

    # A few axes at a time, added in place: memory is reserved for this even when it does not run.
    def in_groups(points: Points) -> Array:
        padded = jnp.pad(points, ((0, 0), (0, -dimension % FEW_AXES)))
        return padded.reshape(len(points), -1, FEW_AXES).swapaxes(0, 1)

    def add(total: Any, group: tuple) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, _over_axes(term, *group)), None

    zeros = term(*(jnp.zeros((len(x), len(y)), x.dtype) for x, y in pairs))
    return control.scan(add, zeros, jax.tree.map(in_groups, (xs, ys)))[0]


def entries(x: Points, y: Points) -> Entries:
    """`Kernel.entries`. Coordinates are split, so that their leading parts multiply exactly."""
    if x.shape[1] <= FEW_AXES:
        return Entries(by_differences(x, y), functools.partial(_shifted_differences, x, y))
    wide = widened(y)
    widest = batch_max(largest(_square_norms(x, wide)))
    too_wide = widest > _WIDEST_SPLIT / float(jnp.finfo(x.dtype).eps)
    rounded = _overwritten(by_product(x, wide), too_wide, lambda x: by_differences(x, y), x)

    def plus(row: Vector, column: Vector) -> Matrix:
        def exact(x: Points, row: Vector) -> Matrix:
            return control.cond(too_wide, _shifted_differences, _shifted_product, x, y, row, column)

        needed = widest > widest_product(x.dtype)
        matrix = _overwritten(rounded, needed, exact, x, row)
        (row,), (column,) = (hardware.stored(jnp.where(needed, 0, terms)) for terms in (row, column))
        return matrix + (row[:, None] + column[None])

    return Entries(rounded, plus)


def _overwritten(matrix: Matrix, needed: Flag, function: Callable[..., Matrix], *by_row: Array) -> Matrix:
    """If `needed`, `function(*by_row)`: in place, since even an idle branch reserves memory."""
    height = min(len(matrix), hardware.sizes().height // _TILES_IN_A_STRIP)

    def overwrite(index: Count, matrix: Matrix) -> Matrix:
        tile = function(*(lax.dynamic_slice_in_dim(each, index * height, height) for each in by_row))
        return lax.dynamic_update_slice_in_dim(matrix, tile, index * height, 0)

    return control.fori_loop(0, jnp.where(needed, -(-len(matrix) // height), 0), overwrite, matrix)


def _shifted_differences(x: Points, y: Points, row: Vector, column: Vector) -> Matrix:
    parts = split(x, _STEP), split(y, _STEP)
    if x.shape[1] <= FEW_AXES:
        parts = tuple(tuple(part.T for part in hardware.stored(whole.T, rest.T)) for whole, rest in parts)
    square, rest = _over_axes(lambda gap, slip: (gap**2, slip * (gap + slip / 2)), *parts)
    return shifted(-square / 2, -rest, row, column)


def _shifted_product(x: Points, y: Points, row: Vector, column: Vector) -> Matrix:
    x_whole, x_rest = split(x, 1)
    y_whole, y_rest = split(y, 1)
    left = with_columns(jnp.hstack([x_rest, x_whole]), -(x_rest * (x_whole + x)).sum(axis=1) / 2, 1)
    right = with_columns(jnp.hstack([y, y_rest]), 1, -(y_rest * (y_whole + y)).sum(axis=1) / 2)
    return shifted(by_product(x_whole, widened(y_whole)), dot(left, right.T), row, column)


def with_columns(points: Points, *columns: Array | int) -> Float[Array, "_ _"]:
    return jnp.column_stack([points, *(jnp.full(len(points), column, points.dtype) for column in columns)])
