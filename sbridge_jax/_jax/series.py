"""Long lists of pytrees, held as a few stacks so that no program grows with their length."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from . import control
from .eager import namespace, on_host
from .module import Module

Members = tuple[int, ...]


def shape_of(item: Any) -> tuple:
    leaves, structure = jax.tree.flatten(item)
    return structure, *(leaf.shape for leaf in leaves)


def grouped(keys: Sequence[Any]) -> tuple[Members, ...]:
    """The indices at which each key occurs."""
    groups: dict[Any, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return tuple(map(tuple, groups.values()))


def stacked(items: Sequence[Any]) -> Any:
    """Along a new first axis. A lone item gets none."""
    if len(items) == 1:
        return items[0]
    return jax.tree.map(lambda *leaves: namespace(*leaves).stack(leaves), *items)


class Series(Module):
    """A list whose items of one shape are `stacked`."""

    stacks: tuple[Any, ...]
    groups: tuple[Members, ...] = eqx.field(static=True)  # the items in each stack, in rising order

    @staticmethod
    def of(items: Sequence[Any]) -> "Series":
        groups = grouped(list(map(shape_of, items)))
        return Series(tuple(stacked([items[index] for index in group]) for group in groups), groups)

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    def __getitem__(self, index: int) -> Any:
        group, position = self._places()[index]
        if len(self.groups[group]) == 1:
            return self.stacks[group]
        return jax.tree.map(lambda leaf: on_host(leaf)[position], self.stacks[group])

    def __iter__(self) -> Iterator[Any]:
        items = {}
        for stack, group in zip(self.stacks, self.groups, strict=True):
            leaves, structure = jax.tree.flatten(stack)
            rows = [[leaf] if len(group) == 1 else _rows(on_host(leaf)) for leaf in leaves]
            for position, index in enumerate(group):
                items[index] = structure.unflatten(each[position] for each in rows)
        return (items[index] for index in range(len(self)))

    def _places(self) -> list[list[int]]:
        """Each item's stack, and its position there."""
        places = np.empty((len(self), 2), int)
        for number, group in enumerate(self.groups):
            places[list(group)] = [(number, position) for position in range(len(group))]
        return places.tolist()

    def map_stacks(self, function: Callable[..., Any], *others: Sequence[Any]) -> "Series":
        """For a function that takes any leading axis, or none. `others` have an entry for each stack."""
        return Series(tuple(map(function, self.stacks, *others)), self.groups)

    def map(self, function: Callable[[Any], Any]) -> "Series":
        """`[function(item) for item in self]`, traced once for each stack."""
        return self.map_stacks(
            lambda stack, group: function(stack) if len(group) == 1 else lax.map(function, stack), self.groups
        )

    def zip(self, *others: "Series") -> "Series":
        """Tuples of items, from series with the same groups."""
        return self.map_stacks(lambda *stacks: stacks, *(other.stacks for other in others))

    def whole(self) -> Any:
        """One stack of every item in order, where all have one shape."""
        parts = [
            stack if len(group) > 1 else jax.tree.map(lambda leaf: leaf[None], stack)
            for stack, group in zip(self.stacks, self.groups, strict=True)
        ]
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.concatenate(self.groups))
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[order], *parts)

    def split(self, whole: Any) -> "Series":
        """One stack of as many items, in the groups of this series."""

        def of(_: Any, group: Members) -> Any:
            rows = group[0] if len(group) == 1 else np.array(group)
            return whole if 1 < len(group) == len(self) else jax.tree.map(lambda leaf: leaf[rows], whole)

        return self.map_stacks(of, self.groups)

    def apply(self, function: Callable[[Any], Any], index: Int[Array, ""]) -> Any:
        """`function(self[index])` for a traced index."""
        if len(self) == 1:
            return function(self.stacks[0])
        number, position = jnp.array(self._places())[index]

        def branch(stack: Any, group: Members) -> Callable[[], Any]:
            if len(group) == 1:
                return lambda: function(stack)
            return lambda: function(jax.tree.map(lambda leaf: leaf[position], stack))

        return control.switch(number, list(map(branch, self.stacks, self.groups)))

    def scan(self, function: Callable[[Any, Any], tuple[Any, Any]], carry: Any) -> "Series":
        """What `function` keeps of each item in turn. It is traced once for each run from one stack."""
        runs: list[list[Any]] = [[] for _ in self.groups]
        for number, run in itertools.groupby(self._places(), lambda place: place[0]):
            stack = self.stacks[number]
            if len(self.groups[number]) == 1:
                carry, kept = function(carry, stack)
            else:
                positions = [position for _, position in run]
                part = jax.tree.map(lambda leaf, at=positions: leaf[at[0] : at[-1] + 1], stack)
                carry, kept = control.scan(function, carry, part)
            runs[number].append(kept)
        return self.map_stacks(lambda _, parts: jax.tree.map(_end_to_end, *parts), runs)


def _rows(stack: Any) -> list[Any]:
    """As slices, which XLA joins up again if they are stacked anew."""
    if isinstance(stack, np.ndarray):
        return list(stack)
    return [lax.index_in_dim(stack, position, keepdims=False) for position in range(len(stack))]


def _end_to_end(*parts: Any) -> Any:
    return parts[0] if len(parts) == 1 else jnp.concatenate(parts)
