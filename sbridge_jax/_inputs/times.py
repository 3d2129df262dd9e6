"""The snapshots' times, and where another time falls among them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.arrays import Scalar
from .._numerics.compensated import Compensated, compensated
from .conversion import as_float, repair
from .failures import Fault, Status

_MOST_SLACK = 1e-3  # of the shortest interval: a time further from a snapshot's is never taken for it


def as_times(times: Any, count: int, dtype: Any) -> Compensated:
    """The times of `count` snapshots. Their differences survive float32, as timestamps need."""
    times = np.linspace(0, 1, count) if times is None else as_float(times, "times")
    if times.shape != (count,):
        raise ValueError(f"times has shape {times.shape}, but there are {count} snapshots.")
    return compensated(times, dtype)


def checked_times(times: Compensated) -> tuple[Compensated, Fault]:
    steps = durations(times)
    valid = (jnp.isfinite(steps) & (steps > 0)).all()
    even = jnp.arange(len(steps) + 1, dtype=steps.dtype)
    repaired = Compensated(repair(times.rounded, valid, even), jnp.where(valid, times.remainder, 0))
    return repaired, Fault(~valid, Status.invalid_times, "times must be finite and strictly increasing.")


def durations(times: Compensated) -> Float[Array, " intervals"]:
    return times.at(slice(1, None)).minus(times.at(slice(-1)))


class Moment(NamedTuple):
    """A time within an interval, as the fractions of it that have passed and that remain."""

    passed: Scalar
    remaining: Scalar


class Place(NamedTuple):
    """Where a time falls."""

    interval: Int[Array, ""]
    moment: Moment
    outside: Array

    @property
    def at_snapshot(self) -> Array:
        return (self.moment.passed == 0) | (self.moment.remaining == 0)

    @property
    def nearest(self) -> Int[Array, "..."]:
        return self.interval + (self.moment.passed > self.moment.remaining)


def locate(times: Compensated, t: Compensated, backward: bool = False) -> Place:
    """A snapshot's time belongs to the interval that it starts, or if `backward` to the one that it ends."""
    steps = durations(times)
    gaps = -times.minus(t)
    # A time that differs from a snapshot's only by rounding is that snapshot's.
    slack = jnp.minimum(2 * jnp.finfo(gaps.dtype).eps * jnp.abs(times.rounded), _MOST_SLACK * steps.min())
    gaps = jnp.where(jnp.abs(gaps) <= slack, gaps - lax.stop_gradient(gaps), gaps)
    interval = jnp.clip((gaps > 0 if backward else gaps >= 0).sum(dtype=jnp.int32) - 1, 0, len(steps) - 1)
    outside = ~((gaps[0] >= 0) & (gaps[-1] <= 0))
    fractions = jnp.where(outside, 0.5, jnp.stack([gaps[interval], -gaps[interval + 1]]) / steps[interval])
    return Place(interval, Moment(*fractions), outside)


def outside_fault(place: Place, name: str = "t") -> Fault:
    message = f"{name} is outside the snapshots' times, or is not finite."
    return Fault(place.outside.any(), Status.invalid_times, message)
