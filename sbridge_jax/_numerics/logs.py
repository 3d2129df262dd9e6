"""The range of a float, and masses that may be zero or tiny."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .arrays import Vector

# Stands for log 0. Being finite, it can be subtracted from itself and differentiated.
LOG_ZERO = -1e30


def headroom(dtype: Any) -> float:
    """An exponent that can be used twice over and still leave every digit clear of underflow."""
    info = jnp.finfo(dtype)
    return 0.5 * math.log(float(info.eps) / float(info.tiny)) - 1


def reach(dtype: Any) -> float:
    """A magnitude whose square survives being differentiated twice."""
    return float(jnp.finfo(dtype).max) ** (1 / 6)


def log_mass(mass: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The logarithm, with `LOG_ZERO` and a zero derivative where there is no mass."""
    return jnp.where(mass > 0, jnp.log(jnp.where(mass > 0, mass, 1)), LOG_ZERO)


def unit_mass(mass: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A constant to measure each mass by. Results stay linear in the mass, also where it is zero."""
    return lax.stop_gradient(jnp.where(mass > 0, mass, 1))


def exp_below(logits: Array, top: Array) -> Array:
    """exp(logits - top), for a `top` that is their largest."""
    # The logits of far padding are so large that two fusions may round them far apart.
    return jnp.exp(jnp.minimum(logits - top, 1))


def tilted(mass: Vector, log_ratio: Vector) -> Vector:
    """mass · exp(log_ratio) where that is at most 1, linear in the mass."""
    cap = jnp.where(mass > 0, 1 - log_mass(mass), headroom(mass.dtype))
    return scaled_mass(mass, jnp.minimum(log_ratio, cap))


def floored_tilt(mass: Vector, log_ratio: Vector) -> Vector:
    """`log_ratio`, raised where the `tilted` mass would underflow.

    A potential from which it is subtracted keeps the rest, so logarithms of the plan stay finite and exact.
    """
    info = jnp.finfo(mass.dtype)
    floor = jnp.minimum(math.log(float(info.tiny / info.eps)) - log_mass(lax.stop_gradient(mass)), 0)
    return jnp.where((mass > 0) & (log_ratio < floor), floor, log_ratio)


def scaled_mass(mass: Vector, exponent: Vector) -> Vector:
    """mass · exp(exponent), in two halves: a tiny mass can bring an overflow back into range."""
    half = jnp.exp(jnp.minimum(exponent / 2, 2 * headroom(mass.dtype)))
    return mass * half * half
