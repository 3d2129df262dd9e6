"""The warning that mass lies beyond the edge of a grid."""

import warnings

import jax
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Float

from .._jax.batching import batch_max
from .._jax.raising import has_cpu

_NOTABLE = 0.01  # of the mass


def announce_outside(masses: Float[Array, "..."], when_traced: bool) -> None:
    """Warn if the cells hold notably less than 1. In compiled code that takes a callback to the host."""
    outside = 1 - lax.stop_gradient(masses).sum()
    if isinstance(outside, Tracer):
        if when_traced and has_cpu():
            worst = batch_max(outside)
            lax.cond(worst > _NOTABLE, lambda: jax.debug.callback(_warn, worst), lambda: None)
    elif outside > _NOTABLE:
        _warn(outside)


def _warn(outside: Array) -> None:
    warnings.warn(
        f"At this time {float(outside):.0%} of the mass is outside the grid, past its edge, and marginal "
        "leaves it out. If nothing can cross the edge, use sb.Brownian(epsilon, walls=True). Otherwise see "
        "all of it with marginal(t, grid=wider_axes).",
        stacklevel=5,
    )
