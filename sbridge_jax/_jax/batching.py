"""Values that `jax.vmap` must not batch, because a kernel or a branch depends on them."""

from typing import Any

import jax
from jax import lax
from jax.core import Tracer
from jax.custom_batching import custom_vmap
from jaxtyping import Array


@custom_vmap
def batch_max(value: Array) -> Array:
    """The largest value over every enclosing `vmap`. Not differentiable."""
    return value


@batch_max.def_vmap
def _reduce(size: int, batched: list[bool], value: Array) -> tuple[Array, bool]:
    return batch_max(value.max(axis=0) if batched[0] else value), False


@custom_vmap
def pooled(masses: Any, geometry: Any) -> Any:
    """The masses, averaged over every enclosing `vmap` whose members share `geometry`.

    Whatever a kernel takes from the masses must come from these, or each member would need its own
    copy of it. Not differentiable.
    """
    return masses


@pooled.def_vmap
def _pool(size: int, batched: list[Any], masses: Any, geometry: Any) -> tuple[Any, Any]:
    if any(jax.tree.leaves(batched[1])):
        return masses, batched[0]
    means = jax.tree.map(lambda mass, varies: mass.mean(axis=0) if varies else mass, masses, batched[0])
    return pooled(means, geometry), jax.tree.map(lambda _: False, masses)


def varies_alone(masses: Any, geometry: Any) -> bool:
    """Whether `vmap` is seen to batch `masses` and not `geometry`. It is not seen through a `jit`."""
    if not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(masses)):
        return False
    seen = []

    @custom_vmap
    def probe(masses: Any, geometry: Any) -> tuple:
        return ()

    @probe.def_vmap
    def record(size: int, batched: list[Any], masses: Any, geometry: Any) -> tuple[tuple, tuple]:
        seen.append(not any(jax.tree.leaves(batched[1])))
        return probe(masses, geometry), ()

    probe(*lax.stop_gradient((masses, geometry)))
    return any(seen)
