"""Numbers far from the origin, whose differences must survive rounding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._jax.eager import as_array, constant, namespace
from .arrays import dot

# In place of a remainder: the number came as a float32, which may be the rounding of one with more digits.
UNKNOWN = 2.0**-110


class Compensated(NamedTuple):
    """A number held as its rounding and what the rounding lost, so that differences stay exact."""

    rounded: Float[Array, "..."]
    remainder: Float[Array, "..."]

    def minus(self, other: "Compensated") -> Any:
        xp = namespace(*self, *other)
        rounded, remainder = xp.broadcast_arrays(other.rounded, other.remainder)
        lift = (1,) * (self.rounded.ndim - rounded.ndim) + rounded.shape
        lost = constant(self.remainder - remainder.reshape(lift))
        return (self.rounded - rounded.reshape(lift)) + lost

    def astype(self, dtype: Any) -> "Compensated":
        rounded = self.rounded.astype(dtype)
        return (
            Compensated(rounded, (self.remainder + lax.stop_gradient(self.rounded - rounded)).astype(dtype))
            if rounded.dtype != self.rounded.dtype
            else self
        )

    def uncertainty(self) -> Any:
        """At least the spacing of float32 at each number whose remainder is unknown, and otherwise zero."""
        size = abs(constant(self.rounded))
        return namespace(*self).where(self.remainder == UNKNOWN, float(jnp.finfo(jnp.float32).eps) * size, 0)

    def at(self, index: Any) -> "Compensated":
        return Compensated(self.rounded[index], self.remainder[index])


def compensated(value: Any, dtype: Any = None, suspect: bool = False) -> Compensated:
    """Cast an array of NumPy or JAX to a JAX float without losing what lies below its rounding.

    A float32 that is `suspect` gets an `UNKNOWN` remainder.
    """
    if jnp.issubdtype(value.dtype, jnp.integer):
        # Without its last byte an int32 is exact as a float32.
        low = value % 256
        rounded = value.astype(jax.dtypes.canonicalize_dtype(dtype or float))
        return Compensated(
            rounded, ((value - low).astype(rounded.dtype) - rounded) + low.astype(rounded.dtype)
        )
    dtype = jax.dtypes.canonicalize_dtype(dtype or value.dtype)
    rounded = value.astype(dtype)
    if value.dtype.itemsize <= dtype.itemsize:
        remainder = np.full(value.shape, UNKNOWN if suspect and value.dtype == np.float32 else 0, dtype)
        return Compensated(as_array(rounded), as_array(remainder))
    with np.errstate(invalid="ignore"):
        return Compensated(as_array(rounded), as_array((value - rounded).astype(dtype)))


def affine(matrix: Compensated, vector: Compensated, offset: Compensated) -> Float[Array, " d"]:
    """`matrix @ vector + offset`, accurate also where its terms nearly cancel."""
    plain = dot(matrix.rounded, vector.rounded) + offset.rounded
    matrix, vector, offset = lax.stop_gradient((matrix, vector, offset))
    info = jnp.finfo(plain.dtype)

    def halves(values: Array) -> tuple[Array, Array]:
        """Two parts, short enough to multiply exactly."""
        high = lax.reduce_precision(values, info.nexp, (info.nmant - 1) // 2)
        return high, values - high

    products = [
        left * right[None]
        for left in (*halves(matrix.rounded), matrix.remainder)
        for right in (*halves(vector.rounded), vector.remainder)
    ]
    terms = jnp.column_stack([*products, *offset])
    # Multiples of this power of two add up exactly.
    size = jnp.abs(terms).sum(axis=1, keepdims=True).clip(float(info.tiny) ** 0.5)
    quantum = lax.reduce_precision(4 * info.eps * size, info.nexp, 0)
    leading = quantum * jnp.round(terms / quantum)
    return (leading.sum(axis=1) + (terms - leading).sum(axis=1)) + (plain - lax.stop_gradient(plain))
