"""The user's function in a reference. Only its arrays can leave a `jit`, or go in a file."""

from typing import Any

import equinox as eqx
import jax

from .._jax.module import replaced
from .drift.fields import SmoothField
from .drift.reference import Drift
from .gibbs import Gibbs


def callable_name(reference: Any) -> str | None:
    """Of the field that holds one."""
    name = {Gibbs: "cost", Drift: "field"}.get(type(reference))
    held = name and getattr(reference, name)
    return name if callable(held) and not isinstance(held, SmoothField) else None


def without_callable(reference: Any) -> Any:
    """With a tuple of the callable's arrays in its place."""
    if (name := callable_name(reference)) is None:
        return reference
    return replaced(
        reference, **{name: tuple(filter(eqx.is_array, jax.tree.leaves(getattr(reference, name))))}
    )
