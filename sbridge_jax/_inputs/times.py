"""The snapshots' times, and where another time falls among them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from .._jax.eager import namespace, seen
from .._numerics.arrays import Scalar
from .._numerics.compensated import UNKNOWN, Compensated
from .conversion import as_instants, is_finite, repair
from .failures import Fault, Status

_MOST_SLACK = 1e-3  # of the shortest interval: a time further from a snapshot's is never taken for it
_MOST_UNCERTAIN = 1e-2  # of an interval, in a time that came as a float32
_DOUBLE = float(np.finfo(np.float64).eps)
_FINE = 1 / 8  # a float32 with an uncertainty below this is seldom whole by chance

_COARSE = (
    "{} came as float32, which is too coarse this far from zero; jit, vmap and grad round their arguments to "
    "it. Count time from the first snapshot, or pass integers, or NumPy float64 outside the transformation."
)


def as_times(times: Any, count: int, dtype: Any) -> Compensated:
    """The times of `count` snapshots. Their differences survive float32, as timestamps need."""
    times = as_instants(np.linspace(0, 1, count) if times is None else times, "times", dtype)
    if times.rounded.shape != (count,):
        raise ValueError(f"times has shape {times.rounded.shape}, but there are {count} snapshots.")
    return times


def checked_times(times: Compensated) -> tuple[Compensated, list[Fault]]:
    given = seen(times)
    steps = durations(given)
    valid = (is_finite(steps) & (steps > 0)).all()
    even = np.arange(len(steps) + 1)
    repaired = Compensated(repair(times.rounded, valid, even), repair(times.remainder, valid, 0))
    coarse = _too_coarse(given, steps.min())
    return repaired, [
        # Times that have been rounded to one number may have been valid.
        Fault(coarse.any() & (steps >= 0).all(), Status.precision, _COARSE.format("times")),
        Fault(~valid, Status.invalid_times, "times must be finite and strictly increasing."),
    ]


def _too_coarse(t: Compensated, duration: Any) -> Any:
    uncertainty = t.uncertainty()
    whole = (t.rounded == t.rounded.round()) & (uncertainty <= _FINE)
    # Near zero no digit is lost by the choice of an origin, so equal times are just that.
    least = namespace(duration).where(duration > 0, _MOST_UNCERTAIN * duration, _FINE)
    return ~whole & (uncertainty > least) & is_finite(uncertainty)


def durations(times: Compensated) -> Any:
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
    coarse: Array  # the time is too uncertain to place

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
    eps = float(jnp.finfo(gaps.dtype).eps)
    uncertainty = jnp.maximum(times.uncertainty(), t.uncertainty())
    rounding = eps * jnp.abs(times.rounded - times.rounded[0]) + max(eps**2, _DOUBLE) * jnp.abs(times.rounded)
    slack = jnp.minimum(2 * (uncertainty + rounding + UNKNOWN), _MOST_SLACK * steps.min() + uncertainty / 2)
    gaps = jnp.where(jnp.abs(gaps) <= slack, gaps - lax.stop_gradient(gaps), gaps)
    interval = jnp.clip((gaps > 0 if backward else gaps >= 0).sum(dtype=jnp.int32) - 1, 0, len(steps) - 1)
    outside = ~((gaps[0] >= 0) & (gaps[-1] <= 0))
    fractions = jnp.where(outside, 0.5, jnp.stack([gaps[interval], -gaps[interval + 1]]) / steps[interval])
    return Place(interval, Moment(*fractions), outside, _too_coarse(t, steps[interval]))


def time_faults(place: Place, name: str = "t") -> list[Fault]:
    message = f"{name} is outside the snapshots' times, or is not finite."
    return [
        Fault(place.coarse.any(), Status.precision, _COARSE.format(name)),
        Fault(place.outside.any(), Status.invalid_times, message),
    ]
