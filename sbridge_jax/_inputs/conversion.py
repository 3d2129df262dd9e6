"""From what users pass to arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

from .._jax.hardware import replicated
from .._numerics.arrays import Scalar


def as_float(value: Any, name: str) -> Any:
    """Return `value` as a floating array, in NumPy and unrounded unless JAX already holds it."""
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value)):
        value = jnp.asarray(value)
    if not isinstance(value, jax.Array):
        try:
            value = np.asarray(value)
            if value.dtype.kind in "mM":
                raise TypeError("dates and durations have no unit here. Convert them to, say, days or years.")
            if value.dtype.kind in "OSU":
                value = np.asarray(value.tolist(), float)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be an array of real numbers: {error}") from None
    value = replicated(value)
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, but is complex.")
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value.astype(float)
    return value.astype(np.float32) if value.dtype.itemsize < 4 else value


def as_parameter(value: Any, name: str) -> Scalar:
    """Return a scalar parameter. A Python number stays weak, so that the data choose the dtype."""
    parameter = jnp.asarray(float(value) if type(value) in (int, float) else as_float(value, name))
    if parameter.shape != ():
        raise ValueError(f"{name} must be a scalar, but has shape {parameter.shape}. Batch with jax.vmap.")
    return parameter


@jax.custom_jvp
def repair(value: Array, valid: Array, placeholder: Array) -> Array:
    """Replace invalid input but pass derivatives through, so that a failed one reaches the user."""
    return jnp.where(valid, value, placeholder)


repair.defjvp(lambda primals, tangents: (repair(*primals), tangents[0]))
