"""Array helpers that keep precision, memory and derivatives under control."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from . import _control
from ._hardware import replicated, sizes

Tree = TypeVar("Tree")
Scalar = Float[Array, ""]
Flag = Bool[Array, ""]

# Stands for log 0. Being finite, it can be subtracted from itself and differentiated.
LOG_ZERO = -1e30


def as_float(value: Any, name: str) -> Any:
    """Return `value` as a floating array, in NumPy and unrounded unless JAX already holds it."""
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value)):
        value = jnp.asarray(value)
    if not isinstance(value, jax.Array):
        try:
            value = np.asarray(value)
            if value.dtype.kind in "mM":
                raise TypeError("dates and durations have no unit here. Convert them to, say, days or years.")
            if value.dtype.kind in "OSU":
                value = np.asarray(value.tolist(), float)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be an array of real numbers: {error}") from None
    value = replicated(value)
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, but is complex.")
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value.astype(float)
    return value.astype(np.float32) if value.dtype.itemsize < 4 else value


def as_parameter(value: Any, name: str) -> Scalar:
    """Return a scalar parameter. A Python number stays weak, so that the data choose the dtype."""
    parameter = jnp.asarray(float(value) if type(value) in (int, float) else as_float(value, name))
    if parameter.shape != ():
        raise ValueError(f"{name} must be a scalar, but has shape {parameter.shape}. Batch with jax.vmap.")
    return parameter


class Split(NamedTuple):
    """A number held as its rounding and what the rounding lost, so that differences stay exact."""

    rounded: Float[Array, "..."]
    remainder: Float[Array, "..."]

    def minus(self, other: "Split") -> Float[Array, "..."]:
        rounded, remainder = jnp.broadcast_arrays(other.rounded, other.remainder)
        lift = (1,) * (self.rounded.ndim - rounded.ndim) + rounded.shape
        lost = lax.stop_gradient(self.remainder - remainder.reshape(lift))
        return (self.rounded - rounded.reshape(lift)) + lost

    def astype(self, dtype: Any) -> "Split":
        rounded = self.rounded.astype(dtype)
        return (
            Split(rounded, (self.remainder + lax.stop_gradient(self.rounded - rounded)).astype(dtype))
            if rounded.dtype != self.rounded.dtype
            else self
        )

    def at(self, index: Any) -> "Split":
        return Split(self.rounded[index], self.remainder[index])


def split(value: Any, dtype: Any = None) -> Split:
    """Cast the result of `as_float` to a JAX dtype without losing what lies below its rounding."""
    dtype = jax.dtypes.canonicalize_dtype(dtype or value.dtype)
    rounded = value.astype(dtype)
    if value.dtype == dtype:
        return Split(jnp.asarray(rounded), jnp.asarray(np.zeros(value.shape, dtype)))
    with np.errstate(invalid="ignore"):
        return Split(jnp.asarray(rounded), jnp.asarray((value - rounded).astype(dtype)))


def dot(left: Array, right: Array) -> Array:
    """A product at full precision. Accelerators default to less, and epsilon divides the error."""
    return jnp.dot(left, right, precision=lax.Precision.HIGHEST)


def einsum(subscripts: str, *operands: Array) -> Array:
    """`jnp.einsum` at full precision."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def reduce_together(
    sums: Sequence[Array] = (), maxima: Sequence[Array] = (), flags: Sequence[Array] = ()
) -> list[Array]:
    """Each sum, each maximum and whether each flag is ever set, for arrays of one shape. Not differentiable.

    A short reduction costs far more to compile than to run, and these compile as one. Long ones stay
    apart, because adding in sequence would lose too many digits.
    """
    sums, maxima = lax.stop_gradient((sums, maxima))
    operands = (*sums, *maxima, *flags)
    if operands[0].size > 4096:
        return [*map(jnp.sum, sums), *map(jnp.max, maxima), *map(jnp.any, flags)]
    kinds = [(lax.add, 0)] * len(sums) + [(lax.max, -np.inf)] * len(maxima) + [(lax.max, False)] * len(flags)
    starts = tuple(np.array(start, array.dtype) for (_, start), array in zip(kinds, operands, strict=True))

    def combine(left: tuple, right: tuple) -> tuple:
        return tuple(kind(x, y) for (kind, _), x, y in zip(kinds, left, right, strict=True))

    return list(lax.reduce(operands, starts, combine, range(operands[0].ndim)))


def headroom(dtype: Any) -> float:
    """An exponent that can be used twice over and still leave every digit clear of underflow."""
    info = jnp.finfo(dtype)
    return 0.5 * math.log(float(info.eps) / float(info.tiny)) - 1


def reach(dtype: Any) -> float:
    """A magnitude whose square survives being differentiated twice."""
    return float(jnp.finfo(dtype).max) ** (1 / 6)


def log_mass(mass: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The logarithm, with `LOG_ZERO` and a zero derivative where there is no mass."""
    return jnp.where(mass > 0, jnp.log(jnp.where(mass > 0, mass, 1)), LOG_ZERO)


def unit_mass(mass: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A constant to measure each mass by. Results stay linear in the mass, also where it is zero."""
    return lax.stop_gradient(jnp.where(mass > 0, mass, 1))


@jax.custom_jvp
def repair(value: Array, valid: Array, placeholder: Array) -> Array:
    """Replace invalid input but pass derivatives through, so that a failed one reaches the user."""
    return jnp.where(valid, value, placeholder)


repair.defjvp(lambda primals, tangents: (repair(*primals), tangents[0]))


def map_tiles(function: Callable[[Any], Tree], rows: Any, width: int) -> Tree:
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
    return _control.scan(
        lambda total, tile: (total + add(tile), None), jnp.zeros(one.shape, one.dtype), tiles
    )[0]


def _tiles(rows: Any, width: int, padding: str) -> Any:
    size = jax.tree.leaves(rows)[0].shape[0]
    count = min(size, -(-size * width // sizes().tile))
    if count <= 1:
        return None
    height = -(-size // count)

    def tile(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, -size % height)] + [(0, 0)] * (leaf.ndim - 1), mode=padding)
        return padded.reshape(-1, height, *leaf.shape[1:])

    return jax.tree.map(tile, rows)


def split_like(parts: Sequence[Array], joined: Array) -> tuple[Array, ...]:
    """Undo `jnp.concatenate(parts)`."""
    return tuple(jnp.split(joined, np.cumsum([len(part) for part in parts])[:-1]))


def choose(condition: Flag, if_true: Tree, if_false: Tree) -> Tree:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda yes, no: jnp.where(condition, yes, no), if_true, if_false)


def inverse_cdf(log_weights: Float[Array, "num m"], uniform: Float[Array, " num"]) -> Array:
    """Draw one index from each row of unnormalised log weights."""
    weights = jnp.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    cumulative = jnp.cumsum(weights, axis=1)
    # A parallel cumulative sum need not be monotone, so entries of no weight are excluded outright.
    total = jnp.where(weights > 0, cumulative, 0).max(axis=1, keepdims=True)
    return jnp.argmax((cumulative >= uniform[:, None] * total) & (weights > 0), axis=1)


def draw_many(key: PRNGKeyArray, log_weight: Float[Array, " n"], num: int) -> Array:
    """Draw in two stages: a single float32 number cannot pick among millions of cells evenly."""
    side = math.isqrt(len(log_weight) - 1) + 1
    table = jnp.pad(log_weight, (0, side**2 - len(log_weight)), constant_values=LOG_ZERO).reshape(side, side)
    totals = jax.nn.logsumexp(table, axis=1)

    def draw(uniform: Array) -> Array:
        rows = inverse_cdf(jnp.broadcast_to(totals, (len(uniform), side)), uniform[:, 0])
        return rows * side + inverse_cdf(table[rows], uniform[:, 1])

    return map_tiles(draw, jax.random.uniform(key, (num, 2), log_weight.dtype), side)
