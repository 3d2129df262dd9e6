"""From what users pass to arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

from .._jax.eager import as_array, namespace
from .._jax.hardware import replicated
from .._numerics.arrays import Scalar
from .._numerics.compensated import Compensated, compensated
from .labels import is_of, pandas
from .limits import TooLarge

_MOST_DENSIFIED = 2**28  # entries: 2 GB in float64


def as_float(value: Any, name: str, masked: float | None = None) -> Any:
    """Return `value` as a floating array, in NumPy and unrounded unless JAX already holds it.

    `masked` is what a masked entry means, if it has a meaning.
    """
    value = _as_real(value, name, masked)
    return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float)


def as_coordinates(value: Any, name: str, dtype: Any = None) -> Compensated:
    """With every digit that was given. Those of a traced float32 may have been rounded away."""
    value = _as_real(value, name, None)
    return compensated(value, dtype, suspect=isinstance(value, Tracer))


def as_instants(value: Any, name: str, dtype: Any = None) -> Compensated:
    """As `as_coordinates`, for times, of which any float32 is likely to be a rounding."""
    return compensated(_as_real(value, name, None), dtype, suspect=True)


def _as_real(value: Any, name: str, masked: float | None) -> Any:
    """A floating array, or one of JAX's wide integers, which a float may be too short to hold."""
    value = _unwrapped(value, name)
    if np.ma.is_masked(value):
        if masked is None:
            raise ValueError(f"{name} has a masked entry, which has no meaning here. Fill it in.")
        value = np.where(value.mask, masked, value.data)
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value)):
        value = jnp.asarray(value)
    if not isinstance(value, jax.Array):
        try:
            value = np.asarray(value)
            if value.dtype.kind in "mM":
                raise TypeError("dates and durations have no unit here. Convert them to, say, days or years.")
            if value.dtype.kind in "OSUT":
                value = np.asarray(value.tolist(), float)
            value = value.astype(value.dtype.newbyteorder("="), copy=False)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be an array of real numbers: {error}") from None
    value = replicated(value)
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, but is complex.")
    if jnp.issubdtype(value.dtype, jnp.floating):
        return value.astype(np.float32) if value.dtype.itemsize < 4 else value
    return value if isinstance(value, jax.Array) and value.dtype.itemsize >= 4 else value.astype(float)


def _unwrapped(value: Any, name: str) -> Any:
    """What NumPy would not make an array of."""
    if is_of(value, "pandas", "Series", "DataFrame", "Index"):
        plain = value.to_numpy()
        return np.where(pandas().isna(plain), np.nan, plain) if plain.dtype == object else plain
    if is_of(value, "xarray", "DataArray"):
        return value.data
    if is_of(value, "torch", "Tensor"):
        value = value.detach().to_dense()
        return (value.float() if value.element_size() < 4 else value).numpy(force=True)
    if hasattr(value, "tocsr"):
        if math.prod(value.shape) > _MOST_DENSIFIED:
            raise TooLarge(f"{name} is sparse, and too large to hold at shape {value.shape}.")
        return value.toarray()
    if is_of(value, "anndata", "AnnData") or is_of(value, "xarray", "Dataset"):
        raise TypeError(f"{name} must be an array, not a whole {type(value).__name__}. See sb.snapshots.")
    return value


def as_parameters(value: Any, name: str, masked: float | None = None) -> Array:
    """Return a parameter of any shape. A Python number stays weak, so that the data choose the dtype."""
    return as_array(float(value) if type(value) in (int, float) else as_float(value, name, masked))


def as_parameter(value: Any, name: str) -> Scalar:
    """Return a scalar parameter."""
    parameter = as_parameters(value, name)
    if parameter.shape != ():
        raise ValueError(f"{name} must be a scalar, but has shape {parameter.shape}. Batch with jax.vmap.")
    return parameter


def is_finite(values: Any) -> Any:
    return abs(values) < np.inf


def repair(value: Array, valid: Any, placeholder: Any) -> Array:
    """Replace invalid input but pass derivatives through, so that a failed one reaches the user."""
    if namespace(valid) is np and valid.all():
        return value
    return _replace(value, valid, np.asarray(placeholder, value.dtype))


@jax.custom_jvp
def _replace(value: Any, valid: Any, placeholder: Any) -> Array:
    return jnp.where(valid, value, placeholder)


_replace.defjvp(lambda primals, tangents: (_replace(*primals), tangents[0]))
