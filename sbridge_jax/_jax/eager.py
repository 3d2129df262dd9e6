"""Work on known values, in NumPy. JAX would compile each operation anew for each shape."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

_FETCHED = 2**20  # entries: a copy to the host and back then takes about a millisecond


def _value(leaf: Any) -> Any:
    """None under `jit` or `vmap`, and on several devices. A bare derivative leaves the value known."""
    value = leaf.to_concrete_value() if isinstance(leaf, Tracer) else leaf
    return None if isinstance(value, jax.Array) and len(value.sharding.device_set) > 1 else value


def is_eager(tree: Any) -> bool:
    """Whether all of its values are known, and an operation on them would run at once."""
    return all(_value(leaf) is not None for leaf in jax.tree.leaves(tree)) and not _inside_jit()


def _inside_jit() -> bool:
    return isinstance(lax.stop_gradient(np.float32(0)), Tracer)


def as_array(value: Any) -> jax.Array:
    """`jnp.asarray`, with nothing compiled."""
    if isinstance(value, jax.Array) or _inside_jit():
        return jnp.asarray(value)
    # A copy, since the result may share its memory.
    return jax.device_put(copy.copy(value))


def seen(tree: Any) -> Any:
    """Arrays for a test, which has no derivative: in NumPy, where they are known."""

    def of(leaf: Any) -> Any:
        value = _value(leaf)
        return lax.stop_gradient(leaf) if value is None else np.asarray(value)

    return jax.tree.map(of, tree)


def constant(array: Any) -> Any:
    """`lax.stop_gradient`, which leaves NumPy's arrays to NumPy."""
    return lax.stop_gradient(array) if isinstance(array, Tracer) else array


def on_host(array: Any) -> Any:
    """The array in NumPy, unless it is traced, or too large to fetch from its devices."""
    if isinstance(array, Tracer) or not isinstance(array, jax.Array):
        return array
    device, *others = array.sharding.device_set
    return array if others or (device.platform != "cpu" and array.size > _FETCHED) else np.asarray(array)


def home(tree: Any) -> Any:
    """The device that the arrays of a tree are committed to, if any."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer) and leaf.committed:
            return next(iter(leaf.sharding.device_set))
    return None


def as_arguments[Tree](tree: Tree, like: Any) -> Tree:
    """For a jitted function, which takes NumPy's arrays as they are but must run where `like` is."""
    return tree if home(like) is None else as_results(tree, like)


def as_results[Tree](tree: Tree, like: Any) -> Tree:
    """With each of NumPy's arrays given back to JAX, where `like` is."""
    leaves, structure = jax.tree.flatten(tree)
    fetched = [leaf for leaf in leaves if isinstance(leaf, np.ndarray | np.generic)]
    if not fetched:
        return tree
    returned = iter(jax.device_put(fetched, home(like)))
    return structure.unflatten(
        next(returned) if isinstance(leaf, np.ndarray | np.generic) else leaf for leaf in leaves
    )


def namespace(*arrays: Any) -> Any:
    """NumPy, unless JAX holds one of the arrays."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np
