"""Lists of pytrees, in which items of one shape share their compiled code."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from . import control

Tree = TypeVar("Tree")


def _shape(item: Any) -> tuple:
    leaves, structure = jax.tree.flatten(item)
    return structure, *(leaf.shape for leaf in leaves)


def _groups(items: Sequence[Any]) -> list[list[int]]:
    """The indices of the items, grouped by structure and shapes."""
    groups: dict[Any, list[int]] = {}
    for index, item in enumerate(items):
        groups.setdefault(_shape(item), []).append(index)
    return list(groups.values())


def alike(one: Any, other: Any) -> bool:
    return _shape(one) == _shape(other)


def stacked(items: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *items)


def _stack(items: Sequence[Any], indices: list[int]) -> Any:
    return stacked([items[index] for index in indices])


def _unstack(stack: Tree, position: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[position], stack)


def map_alike(function: Callable[[Any], Tree], items: Sequence[Any]) -> list[Tree]:
    """`[function(item) for item in items]`, traced once for each shape of item."""
    results = {}
    for indices in _groups(items):
        if len(indices) == 1:
            results[indices[0]] = function(items[indices[0]])
        else:
            stack = lax.map(function, _stack(items, indices))
            results.update({index: _unstack(stack, position) for position, index in enumerate(indices)})
    return [results[index] for index in range(len(items))]


def selector(items: Sequence[Any]) -> Callable[[Callable[[Any], Any], Int[Array, ""]], Any]:
    """`apply_to_one`, prepared for many uses."""
    groups = _groups(items)
    stacks = [items[indices[0]] if len(indices) == 1 else _stack(items, indices) for indices in groups]
    group_of = jnp.array([[item in indices for indices in groups].index(True) for item in range(len(items))])

    def apply(function: Callable[[Any], Tree], index: Int[Array, ""]) -> Tree:
        def branch(indices: list[int], stack: Any) -> Callable[[], Tree]:
            if len(indices) == 1:
                return lambda: function(stack)
            return lambda: function(_unstack(stack, jnp.argmax(jnp.array(indices) == index)))

        return control.switch(group_of[index], list(map(branch, groups, stacks)))

    return apply


def apply_to_one(function: Callable[[Any], Tree], items: Sequence[Any], index: Int[Array, ""]) -> Tree:
    """`function(items[index])` for a traced index."""
    return selector(items)(function, index)


def scan_alike(function: Callable[[Tree, Any], Tree], first: Tree, items: Sequence[Any]) -> list[Tree]:
    """`itertools.accumulate`, traced once for each run of items of one shape, which must keep the carry's."""

    def carry_and_keep(carry: Any, item: Any) -> tuple[Any, Any]:
        result = function(carry, item)
        return result, result

    results = [first]
    for _, run in itertools.groupby(range(len(items)), lambda index: _shape(items[index])):
        indices = list(run)
        if len(indices) == 1:
            results.append(function(results[-1], items[indices[0]]))
        else:
            stack = control.scan(carry_and_keep, results[-1], _stack(items, indices))[1]
            results += [_unstack(stack, position) for position in range(len(indices))]
    return results
