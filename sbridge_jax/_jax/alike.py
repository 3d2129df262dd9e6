"""Lists of pytrees, in which items of one shape share their compiled code."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .series import Members, Series, shape_of


def alike(one: Any, other: Any) -> bool:
    return shape_of(one) == shape_of(other)


def map_alike[Tree](function: Callable[[Any], Tree], items: Sequence[Any]) -> list[Tree]:
    """`[function(item) for item in items]`, traced once for each shape of item."""
    return list(Series.of(items).map(function))


def vmap_alike[Tree](function: Callable[..., Tree], *lists: Sequence[Any]) -> tuple[Tree, ...]:
    """`tuple(map(function, *lists))`, with the arguments of one shape in one batch. It is for light work."""
    series = Series.of(list(zip(*lists, strict=False)))

    def of(stack: tuple, group: Members) -> Any:
        return (function if len(group) == 1 else jax.vmap(function))(*stack)

    return tuple(series.map_stacks(of, series.groups))


def scan_alike[Tree](function: Callable[[Tree, Any], Tree], first: Tree, items: Sequence[Any]) -> list[Tree]:
    """`itertools.accumulate`, traced once for each run of items of one shape, which must keep the carry's."""

    def carry_and_keep(carry: Any, item: Any) -> tuple[Any, Any]:
        result = function(carry, item)
        return result, result

    results = [first]
    for _, run in itertools.groupby(items, shape_of):
        results += Series.of(list(run)).scan(carry_and_keep, results[-1])
    return results
