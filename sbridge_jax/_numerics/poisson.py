"""The chance that a Poisson count is small."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

MOST_BELOW = 80  # the sum reaches about the exponential of this, which float32 must hold


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_series_below(count: int, log_mean: Array) -> Array:
    """log Σ meanᵏ/k! over k < `count`, which is the mean plus the log of the chance of fewer than `count`.

    The incomplete gamma function would underflow, and take a loop over the whole array.
    """
    mean = jnp.exp(log_mean)
    small, inverse = jnp.minimum(mean, count), 1 / jnp.maximum(mean, count)
    # By Horner's rule: from the first term where the mean is small, and otherwise from the last.
    rising = falling = jnp.zeros_like(mean)
    for k in range(1, count):
        rising = (1 + rising) * small / (count - k)
        falling = (1 + falling) * inverse * k
    last = (count - 1) * log_mean - math.lgamma(count)
    return jnp.where(mean < count, jnp.log1p(rising), last + jnp.log1p(falling))


@log_series_below.defjvp
def _differentiate(count: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (log_mean,), (change,) = primals, tangents
    value = log_series_below(count, log_mean)
    slope = jnp.exp(log_mean + log_series_below(count - 1, log_mean) - value) if count > 1 else 0
    return value, slope * change
