"""The warning that mass lies beyond the edge of a grid."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Float

from .._inputs.failures import blank_if
from .._jax.batching import batch_max
from .._jax.eager import seen
from .._jax.host import call_host
from .._jax.raising import has_cpu

_NOTABLE = 0.01  # of the mass


def announce_outside(masses: Float[Array, "..."], dimension: int, when_traced: bool) -> Float[Array, "..."]:
    """The masses, after a warning if at some time the cells hold notably less than 1."""
    outside = 1 - seen(masses).sum(axis=tuple(range(-dimension, 0))).min()
    if not isinstance(outside, Tracer):
        if outside > _NOTABLE:
            _warn(outside)
        return masses
    if not (when_traced and has_cpu()):
        return masses
    worst = batch_max(outside)

    def on_accelerator() -> Array:
        jax.debug.callback(_warn, worst)
        return jnp.array(False)

    def report() -> Array:
        return lax.platform_dependent(cpu=lambda: call_host(_warn_or_fail, worst, ""), default=on_accelerator)

    return blank_if(lax.cond(worst > _NOTABLE, report, lambda: jnp.array(False)), masses)


def _warn_or_fail(outside: float, _: str) -> str | None:
    try:
        return _warn(outside)
    except Warning as error:  # the user's filter has made it one
        return str(error)


def _warn(outside: Any) -> None:
    warnings.warn(
        f"At this time {float(outside):.0%} of the mass is outside the grid, past its edge, and marginal "
        "leaves it out. If nothing can cross the edge, use sb.Brownian(epsilon, walls=True). Otherwise see "
        "all of it with marginal(t, grid=wider_axes).",
        stacklevel=5,
    )
