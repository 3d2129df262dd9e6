"""Targets for a network that learns a bridge's drift."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._inputs.times import durations
from .._jax.programs import program
from .._numerics.arrays import Scalar
from .._numerics.compensated import Compensated

# How much of the forward drift, and of the backward one, each kind of target has.
TARGETS = {"forward": (1.0, 0.0), "backward": (0.0, 1.0), "flow": (0.5, 0.5)}
_MARGIN = 0.01  # of an interval, at an end where the target's variance would be infinite


@program()
def matching_batch(
    key: PRNGKeyArray,
    knots: Float[Array, "num snapshots d"],
    clock: Compensated,
    epsilon: Scalar,
    target: str,
) -> tuple[Any, Any, Any]:
    """At a random time on the Brownian bridge through each path's `knots`."""
    keys = jax.random.split(key, 3)
    num, _, d = knots.shape
    forward, backward = TARGETS[target]
    steps = durations(clock)
    i = jax.random.categorical(keys[0], jnp.log(steps), shape=(num,))
    low, high = _MARGIN * bool(backward), 1 - _MARGIN * bool(forward)
    passed = jax.random.uniform(keys[1], (num, 1), knots.dtype, low, high)
    noise = jax.random.normal(keys[2], (num, d), knots.dtype)

    start, end, duration = knots[jnp.arange(num), i], knots[jnp.arange(num), i + 1], steps[i, None]
    points = start + passed * (end - start) + jnp.sqrt(epsilon * duration * passed * (1 - passed)) * noise
    pull = jnp.zeros_like(passed)
    if forward:
        pull -= forward * jnp.sqrt(passed / (1 - passed))
    if backward:
        pull += backward * jnp.sqrt((1 - passed) / passed)
    targets = (end - start) / duration + jnp.sqrt(epsilon / duration) * pull * noise
    return clock.rounded[i] + (passed * duration)[:, 0], points, targets
