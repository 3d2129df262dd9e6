"""Loop states that compile to few kernels.

XLA compiles a kernel for each array that a loop carries, so here many travel as the parts of one.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from . import hardware
from .module import Module

_SMALL = 32  # entries


class Packed(Module):
    """A pytree of float arrays and any scalars. Integers become floats, and so are exact up to 2²⁴.

    Small leaves share one vector, or on a CPU one array for each shape. Larger ones would have to be copied.
    """

    groups: tuple[Array, ...]
    members: tuple[tuple[int, ...], ...] = eqx.field(static=True)  # the leaves in each group
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    dtypes: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(self, tree: Any) -> None:
        leaves, self.structure = jax.tree.flatten(tree)
        members: dict[Any, list[int]] = {}
        for index, leaf in enumerate(leaves):
            if not 0 < leaf.size <= _SMALL:
                key = index
            else:
                key = "small" if hardware.sizes().waits_for_host else leaf.shape
            members.setdefault(key, []).append(index)
        self.members = tuple(map(tuple, members.values()))
        self.shapes = tuple(leaf.shape for leaf in leaves)
        self.dtypes = tuple(leaf.dtype for leaf in leaves)
        self.groups = tuple(_joined([leaves[index] for index in group]) for group in self.members)

    def unpacked(self) -> Any:
        leaves = {}
        for group, joined in zip(self.members, self.groups, strict=True):
            parts = [joined]
            if len(group) > 1 and joined.ndim > 1:
                parts = list(joined)
            elif len(group) > 1:
                parts = lax.split(joined, [math.prod(self.shapes[index]) for index in group])
            for index, part in zip(group, parts, strict=True):
                leaves[index] = part.reshape(self.shapes[index]).astype(self.dtypes[index])
        return jax.tree.unflatten(self.structure, [leaves[index] for index in sorted(leaves)])


def _joined(parts: list[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    if all(part.ndim and part.shape == parts[0].shape for part in parts):
        return jnp.concatenate([part[None] for part in parts])
    dtype = jnp.result_type(*parts)
    flat = [part.astype(dtype).ravel() for part in parts]
    if hardware.sizes().waits_for_host:
        return jnp.concatenate(flat)
    # All scalars. XLA's CPU compiler does not fuse a concatenation of more than eight.
    places = np.eye(len(flat), dtype=bool)
    joined = jnp.broadcast_to(flat[0], len(flat))
    for place, part in zip(places[1:], flat[1:], strict=True):
        joined = jnp.where(place, part, joined)
    return joined
