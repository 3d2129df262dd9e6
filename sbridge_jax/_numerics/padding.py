"""Padding with sites of no mass, so that problems of many sizes share a few programs.

A padded site repeats the last true one, with its position and its potentials, and so is always in range.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.eager import namespace, on_host

# Three classes to each doubling. Round numbers and powers of two, about which sizes cluster, are well inside.
_CLASSES = 9, 11, 14
_WIDEST_GAP = 2048  # between two classes. Past it, a solve takes longer than its compilation
_FEW_SITES = 288  # up to this many, a call's own overhead hides the padding
_FEWEST_SITES = 72
_ALIKE = 1.12  # snapshots within this factor of each other share a class

# Problems share one size if that multiplies their pairs of sites by at most this, or adds only a few.
_MOST_WASTE = 4
_FEW_PAIRS = 2**20


def size_class(size: int) -> int:
    """At most 29% more than `size`."""
    if size <= _CLASSES[0]:
        return size
    unit = 1 << ((size - 1) // _CLASSES[-1]).bit_length()
    rounded = next(each * unit for each in _CLASSES if each * unit >= size)
    return min(rounded, _WIDEST_GAP * math.ceil(size / _WIDEST_GAP))


def site_classes(sizes: Sequence[int]) -> tuple[int, ...]:
    """`size_class` for snapshots that are solved together, where each new combination costs seconds."""
    if max(sizes) <= _ALIKE * min(sizes):
        sizes = [max(sizes)] * len(sizes)
    return tuple(map(_sites_class if max(sizes) * _FEWEST_SITES <= _FEW_PAIRS else size_class, sizes))


def _sites_class(size: int) -> int:
    if size > _FEW_SITES:
        return size_class(size)
    return _FEWEST_SITES << ((size - 1) // _FEWEST_SITES).bit_length()


def shared_shapes(shapes: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """For each of some matrices, a shape that holds it. How many differ depends on their range alone."""
    table = np.array(shapes)
    rows, columns = table.max(axis=0).tolist()
    # Between the same places, those who stay are told apart by being on the diagonal.
    if (table[:, 0] == table[:, 1]).any():
        rows = columns = max(rows, columns)
    if len(table) * rows * columns <= _MOST_WASTE * table.prod(axis=1).sum() + _FEW_PAIRS:
        return [(rows, columns)] * len(table)
    logs = np.log(table)
    widest = logs[:, np.ptp(logs, axis=0).argmax()]
    small = widest < (widest.min() + widest.max()) / 2
    halves = iter(shared_shapes(table[~small].tolist())), iter(shared_shapes(table[small].tolist()))
    return [next(halves[side]) for side in small.tolist()]


def resized(array: Any, size: int, axis: int = -1, mass: bool = False) -> Any:
    """Cut or padded along an axis, in NumPy if that can be done. A `mass` is padded with zeros."""
    if array.shape[axis] == size:
        return array
    array = on_host(array)
    return (_resized if isinstance(array, np.ndarray) else _resized_by_jax)(array, size, axis, mass)


def _resized(array: Any, size: int, axis: int, mass: bool) -> Any:
    xp = namespace(array)
    before = (slice(None),) * (axis % array.ndim)
    if size < array.shape[axis]:
        return array[*before, :size]
    last = array[*before, -1:]
    padding = xp.repeat(xp.zeros_like(last) if mass else last, size - array.shape[axis], axis)
    return xp.concatenate([array, padding], axis)


_resized_by_jax = jax.jit(_resized, static_argnums=(1, 2, 3))


def both_resized(pair: Sequence[Any], rows: int, columns: int) -> tuple[Any, Any]:
    """A vector on the rows and one on the columns."""
    return resized(pair[0], rows), resized(pair[1], columns)


def matrix_resized(matrix: Any, rows: int, columns: int) -> Any:
    return resized(resized(matrix, rows, -2), columns)


def padded_stack(arrays: Sequence[Any], size: int, mass: bool = False) -> Any:
    """`stacked`, once each has been `resized` along its first axis. However many, it is two operations."""
    if len(arrays) == 1:
        return resized(arrays[0], size, 0, mass)
    arrays = list(map(on_host, arrays))
    if all(isinstance(array, np.ndarray) for array in arrays):
        return np.stack([resized(array, size, 0, mass) for array in arrays])
    return _gathered(arrays, size, mass)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _gathered(arrays: list[Any], size: int, mass: bool) -> Any:
    lengths = np.array([len(array) for array in arrays], np.int32)[:, None]
    if (lengths == size).all():
        return jnp.stack(arrays)
    places = jnp.arange(size, dtype=jnp.int32)[None]
    stack = jnp.concatenate(arrays)[jnp.minimum(places, lengths - 1) + (lengths.cumsum(axis=0) - lengths)]
    return jnp.where(places < lengths, stack, 0) if mass else stack
