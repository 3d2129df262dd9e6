"""A Markov bridge is a sequence of independent legs. Legs of one shape share their compiled code."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from .._arrays import Tree
from .._references.base import Ends, Link


class Leg(NamedTuple):
    """The solved bridge between two successive snapshots."""

    link: Link
    ends: Ends


def _groups(items: Sequence[Any]) -> list[list[int]]:
    """The indices of the items, grouped by structure and shapes."""
    groups: dict[Any, list[int]] = {}
    for index, item in enumerate(items):
        leaves, structure = jax.tree.flatten(item)
        groups.setdefault((structure, *(leaf.shape for leaf in leaves)), []).append(index)
    return list(groups.values())


def _stack(items: Sequence[Any], indices: list[int]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *(items[index] for index in indices))


def _unstack(stacked: Tree, position: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[position], stacked)


def map_alike(function: Callable[[Any], Tree], items: Sequence[Any]) -> list[Tree]:
    """`[function(item) for item in items]`, traced once for each shape of item."""
    results = {}
    for indices in _groups(items):
        if len(indices) == 1:
            results[indices[0]] = function(items[indices[0]])
        else:
            stacked = lax.map(function, _stack(items, indices))
            results.update({index: _unstack(stacked, position) for position, index in enumerate(indices)})
    return [results[index] for index in range(len(items))]


def apply_to_one(function: Callable[[Any], Tree], items: Sequence[Any], index: Int[Array, ""]) -> Tree:
    """`function(items[index])` for a traced index."""
    groups = _groups(items)

    def branch(indices: list[int]) -> Callable[[], Tree]:
        if len(indices) == 1:
            return lambda: function(items[indices[0]])
        return lambda: function(_unstack(_stack(items, indices), jnp.argmax(jnp.array(indices) == index)))

    group_of = jnp.array([[item in indices for indices in groups].index(True) for item in range(len(items))])
    return lax.switch(group_of[index], [branch(indices) for indices in groups])
