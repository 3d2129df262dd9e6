"""The bases of the pytree classes."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import equinox as eqx


class Module(eqx.Module):
    """Equinox makes a new pytree of each method that is called, which took half the time of a small solve."""

    __getattribute__ = object.__getattribute__


class Result(eqx.Module):
    """As `Module` for private names. A user may pass a public method to a transformation, as a pytree."""

    def __getattribute__(self, name: str) -> Any:
        return (object if name.startswith("_") else eqx.Module).__getattribute__(self, name)


def remembered[Value](method: Callable[[Any], Value]) -> Callable[[Any], Value]:
    """Keep a result while its module lives. An attribute would change the module's tree structure."""
    results: dict[int, Value] = {}

    @functools.wraps(method)
    def call(module: Any) -> Value:
        if id(module) not in results:
            results[id(module)] = method(module)
            weakref.finalize(module, results.pop, id(module), None)
        return results[id(module)]

    return call


def replaced[Same: eqx.Module](module: Same, **fields: Any) -> Same:
    """A copy with other fields, several times quicker than `eqx.tree_at`."""
    # Equinox's own `__new__` holds on to an object until its `__init__` has run.
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **fields)
    return copy
