"""The snapshots' times, and where another time falls among them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._arrays import Split, as_float, repair, split
from .._failures import Fault, Status
from .._references.base import Moment


def as_times(times: Any, count: int, dtype: Any) -> Split:
    """The times of `count` snapshots. Their differences survive float32, as timestamps need."""
    times = np.linspace(0, 1, count) if times is None else as_float(times, "times")
    if times.shape != (count,):
        raise ValueError(f"times has shape {times.shape}, but there are {count} snapshots.")
    return split(times, dtype)


def checked_times(times: Split) -> tuple[Split, Fault]:
    steps = durations(times)
    valid = (jnp.isfinite(steps) & (steps > 0)).all()
    even = jnp.arange(len(steps) + 1, dtype=steps.dtype)
    repaired = Split(repair(times.rounded, valid, even), jnp.where(valid, times.remainder, 0))
    return repaired, Fault(~valid, Status.invalid_times, "times must be finite and strictly increasing.")


def durations(times: Split) -> Float[Array, " legs"]:
    return times.at(slice(1, None)).minus(times.at(slice(-1)))


class Place(NamedTuple):
    """Where a time falls."""

    leg: Int[Array, ""]
    moment: Moment
    outside: Array

    @property
    def at_snapshot(self) -> Array:
        return (self.moment.passed == 0) | (self.moment.remaining == 0)

    @property
    def nearest(self) -> Int[Array, "..."]:
        return self.leg + (self.moment.passed > self.moment.remaining)


def locate(times: Split, t: Split, backward: bool = False) -> Place:
    """A snapshot's time belongs to the leg that it starts, or if `backward` to the one that it ends."""
    steps, gaps = durations(times), -times.minus(t)
    # A time that differs from a snapshot's only by rounding is that snapshot's.
    slack = jnp.minimum(2 * jnp.finfo(gaps.dtype).eps * jnp.abs(times.rounded), 1e-3 * steps.min())
    gaps = jnp.where(jnp.abs(gaps) <= slack, gaps - lax.stop_gradient(gaps), gaps)
    leg = jnp.clip((gaps > 0 if backward else gaps >= 0).sum(dtype=jnp.int32) - 1, 0, len(steps) - 1)
    outside = ~((gaps[0] >= 0) & (gaps[-1] <= 0))
    fractions = jnp.where(outside, 0.5, jnp.stack([gaps[leg], -gaps[leg + 1]]) / steps[leg])
    return Place(leg, Moment(*fractions), outside)


def outside_fault(place: Place, name: str = "t") -> Fault:
    message = f"{name} is outside the snapshots' times, or is not finite."
    return Fault(place.outside.any(), Status.invalid_times, message)
