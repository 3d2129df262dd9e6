"""Numbers far from the origin, whose differences must survive rounding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float


class Compensated(NamedTuple):
    """A number held as its rounding and what the rounding lost, so that differences stay exact."""

    rounded: Float[Array, "..."]
    remainder: Float[Array, "..."]

    def minus(self, other: "Compensated") -> Float[Array, "..."]:
        rounded, remainder = jnp.broadcast_arrays(other.rounded, other.remainder)
        lift = (1,) * (self.rounded.ndim - rounded.ndim) + rounded.shape
        lost = lax.stop_gradient(self.remainder - remainder.reshape(lift))
        return (self.rounded - rounded.reshape(lift)) + lost

    def astype(self, dtype: Any) -> "Compensated":
        rounded = self.rounded.astype(dtype)
        return (
            Compensated(rounded, (self.remainder + lax.stop_gradient(self.rounded - rounded)).astype(dtype))
            if rounded.dtype != self.rounded.dtype
            else self
        )

    def at(self, index: Any) -> "Compensated":
        return Compensated(self.rounded[index], self.remainder[index])


def compensated(value: Any, dtype: Any = None) -> Compensated:
    """Cast the result of `as_float` to a JAX dtype without losing what lies below its rounding."""
    dtype = jax.dtypes.canonicalize_dtype(dtype or value.dtype)
    rounded = value.astype(dtype)
    if value.dtype == dtype:
        return Compensated(jnp.asarray(rounded), jnp.asarray(np.zeros(value.shape, dtype)))
    with np.errstate(invalid="ignore"):
        return Compensated(jnp.asarray(rounded), jnp.asarray((value - rounded).astype(dtype)))
