"""Sums that compile to few kernels, lose few digits, and come out the same on every run."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int

from .._jax import control, hardware
from .._jax.eager import namespace
from .arrays import Scalar, Vector

_RUN = 32  # XLA's CPU compiler fuses a reduction of up to this many terms with its neighbours
_LONG = 4096  # and hands one of more than this many to a library. Between the two it makes three kernels
_LARGE_MATRIX = 2**20  # entries, from which a loop over its rows repays compiling
_ROWS = 8  # in one turn of that loop


def total(values: Float[Array, "n *rest"]) -> Float[Array, "*rest"]:
    """`values.sum(axis=0)`."""
    return _in_runs(jnp.sum, 0, values)


def largest(values: Float[Array, "n *rest"]) -> Float[Array, "*rest"]:
    """`values.max(axis=0)`. Not differentiable."""
    return _largest(lax.stop_gradient(values))


@custom_vmap
def _largest(values: Array) -> Array:
    return _in_runs(jnp.max, -np.inf, values)


@_largest.def_vmap
def _batch_of_largest(size: int, batched: list[bool], values: Array) -> tuple[Array, bool]:
    return values.max(axis=1), True


def column_tops(matrix: Float[Array, "n m"], shifts: Float[Array, " n"]) -> Float[Array, " m"]:
    """`(matrix + shifts[:, None]).max(axis=0)`, which XLA's CPU library takes three times as long over."""
    if hardware.sizes().waits_for_host or matrix.size < _LARGE_MATRIX or len(matrix) < _ROWS:
        return (matrix + shifts[:, None]).max(axis=0)

    def take(index: Array, tops: Vector) -> Vector:
        # The last slice may overlap the one before.
        rows, own = (lax.dynamic_slice_in_dim(each, index * _ROWS, _ROWS) for each in (matrix, shifts))
        return functools.reduce(jnp.maximum, (rows[k] + own[k] for k in range(_ROWS)), tops)

    return control.fori_loop(0, -(-len(matrix) // _ROWS), take, jnp.full_like(matrix[0], -np.inf))


def _in_runs(reduce: Callable, filler: float | int, values: Array) -> Array:
    while not hardware.sizes().waits_for_host and len(values) > _RUN and values.size < _LONG:
        spare = [(0, -len(values) % _RUN)] + [(0, 0)] * (values.ndim - 1)
        runs = jnp.pad(values, spare, constant_values=filler).reshape(-1, _RUN, *values.shape[1:])
        # Without the barrier the levels would be merged again.
        values = lax.optimization_barrier(reduce(runs, axis=1))
    return reduce(values, axis=0)


def sums(*terms: Array | tuple[Array, ...]) -> tuple[Scalar, ...]:
    """The sum of each vector, or tuple of vectors, by one kernel. Not differentiable.

    It may add a few thousand terms in sequence, so it is for diagnostics and slopes.
    """
    size = max(map(len, jax.tree.leaves(terms)))
    dtype = jnp.result_type(*jax.tree.leaves(terms))
    padded = jax.tree.map(lambda vector: jnp.pad(vector.astype(dtype), (0, size - len(vector))), terms)
    vectors = tuple(lax.stop_gradient(jax.tree.reduce(jnp.add, term)) for term in padded)
    return _stacked_sums(vectors) if size > _LONG else _short_sums(vectors)


def _stacked_sums(vectors: tuple[Array, ...]) -> tuple[Array, ...]:
    return tuple(jnp.stack(vectors).sum(axis=-1))


@custom_vmap
def _short_sums(vectors: tuple[Array, ...]) -> tuple[Array, ...]:
    zeros = tuple(np.zeros((), vector.dtype) for vector in vectors)
    return lax.reduce(vectors, zeros, functools.partial(jax.tree.map, lax.add), (0,))


@_short_sums.def_vmap
def _batch_of_sums(size: int, batched: list[Any], vectors: tuple[Array, ...]) -> tuple[tuple, tuple]:
    # A batch has enough terms for the library, which is several times faster.
    members = tuple(jnp.broadcast_to(each, (size, each.shape[-1])) for each in vectors)
    return _stacked_sums(members), (True,) * len(vectors)


def any_of(*flags: Any) -> tuple[Any, ...]:
    """Whether each array has a flag set, by one kernel."""
    if namespace(*flags) is np:
        return tuple(flag.any() for flag in flags)
    if len(flags) == 1:
        return (largest(flags[0].ravel().astype(jnp.float32)) > 0,)
    size = max(flag.size for flag in flags)
    padded = tuple(jnp.pad(flag.ravel(), (0, size - flag.size)) for flag in flags)
    return lax.reduce(padded, (False,) * len(flags), functools.partial(jax.tree.map, lax.bitwise_or), (0,))


def bincount(bins: Int[Array, " n"], weights: Float[Array, " n"], length: int) -> Vector:
    """As `jnp.bincount`, whose order of addition changes from run to run on a GPU. This one's is fixed."""
    if not hardware.sizes().waits_for_host:
        return (
            jnp.zeros(length, weights.dtype)
            .at[bins]
            .add(weights, mode="promise_in_bounds", wrap_negative_indices=False)
        )
    order = jnp.argsort(bins)
    bins = bins[order]
    totals = running_totals(bins, weights[order])
    last = jnp.append(bins[1:] != bins[:-1], True)
    return jnp.zeros(length, weights.dtype).at[jnp.where(last, bins, length)].set(totals, mode="drop")


def running_totals(bins: Int[Array, " n"], weights: Float[Array, " n"]) -> Float[Array, " n"]:
    """The cumulative sum within each run of equal `bins`, which loses no digits to the runs before it."""
    places = jnp.arange(len(bins))

    def double(level: Array, totals: Vector) -> Vector:
        earlier = places - (1 << level)
        same = (earlier >= 0) & (jnp.roll(bins, 1 << level) == bins)
        return totals + jnp.where(same, jnp.roll(totals, 1 << level), 0)

    return control.fori_loop(0, len(bins).bit_length(), double, weights)
