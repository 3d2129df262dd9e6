"""Lists of pytrees, in which items of one shape share their compiled code."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .series import Series, shape_of

Tree = TypeVar("Tree")


def alike(one: Any, other: Any) -> bool:
    return shape_of(one) == shape_of(other)


def map_alike(function: Callable[[Any], Tree], items: Sequence[Any]) -> list[Tree]:
    """`[function(item) for item in items]`, traced once for each shape of item."""
    return list(Series.of(items).map(function))


def scan_alike(function: Callable[[Tree, Any], Tree], first: Tree, items: Sequence[Any]) -> list[Tree]:
    """`itertools.accumulate`, traced once for each run of items of one shape, which must keep the carry's."""

    def carry_and_keep(carry: Any, item: Any) -> tuple[Any, Any]:
        result = function(carry, item)
        return result, result

    results = [first]
    for _, run in itertools.groupby(items, shape_of):
        results += Series.of(list(run)).scan(carry_and_keep, results[-1])
    return results
