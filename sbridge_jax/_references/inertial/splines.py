"""Cubic splines, and the noise of an inertial particle about them. Everything is for one axis, and ε = 1."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..._numerics.arrays import Scalar, dot, inverse_of_definite

Durations = Float[Array, " intervals"]
Square = Float[Array, "knots knots"]


def _sums_and_differences(durations: Durations) -> tuple[Array, Array]:
    knots = jnp.eye(len(durations) + 1, dtype=durations.dtype)
    return knots[1:] + knots[:-1], knots[1:] - knots[:-1]


def _gram(left: Array, weights: Durations, right: Array) -> Square:
    return dot(left.T * weights[None], right)


def slope_covariance(durations: Durations) -> Square:
    """The covariance of the velocities at the knots, given the positions there."""
    sums, differences = _sums_and_differences(durations)
    return inverse_of_definite(
        _gram(sums, 3 / durations, sums) + _gram(differences, 1 / durations, differences)
    )


def slopes(durations: Durations) -> Square:
    """The matrix from positions at the knots to the natural spline's velocities there."""
    sums, differences = _sums_and_differences(durations)
    return dot(slope_covariance(durations), _gram(sums, 6 / durations**2, differences))


def bending(durations: Durations) -> Float[Array, "rows knots"]:
    """A matrix B such that |B x|² is ∫ẍ² along the natural spline through x."""
    sums, differences = _sums_and_differences(durations)
    to_slopes = slopes(durations)
    h = durations[:, None]
    return jnp.vstack(
        [
            (differences - h / 2 * dot(sums, to_slopes)) * jnp.sqrt(12 / h**3),
            dot(differences, to_slopes) / jnp.sqrt(h),
        ]
    )


def hermite(s: Scalar, h: Scalar) -> Float[Array, "2 4"]:
    """From (x, v, x′, v′) a time h apart to position and velocity at the fraction s. h may be negative."""
    r = 1 - s
    position = [r**2 * (1 + 2 * s), h * s * r**2, s**2 * (1 + 2 * r), -h * s**2 * r]
    return jnp.array([position, [-6 * s * r / h, r * (1 - 3 * s), 6 * s * r / h, s * (3 * s - 2)]])


def pinned_noise(s: Scalar, h: Scalar) -> Float[Array, "2 2"]:
    """The covariance of position and velocity about `hermite`."""
    q = s * (1 - s)
    cross = h * q**2 * (1 - 2 * s) / 2
    return jnp.abs(h) * jnp.array([[h**2 * q**3 / 3, cross], [cross, q * (1 - 3 * q)]])


def between(
    durations: Durations, k: int, s: Scalar
) -> tuple[Float[Array, "2 knots"], Float[Array, "2 2"], Float[Array, "2 knots"]]:
    """Position and velocity at the fraction s of interval k, given the positions at all the knots.

    These are the weights of those in the mean, the covariance, and the weights of the knots' velocities.
    """
    basis = hermite(s, durations[k])
    ends = jnp.eye(len(durations) + 1, dtype=durations.dtype)[k : k + 2]
    on_slopes = dot(basis[:, 1::2], ends)
    weights = dot(basis[:, ::2], ends) + dot(on_slopes, slopes(durations))
    loose = dot(on_slopes, dot(slope_covariance(durations), on_slopes.T))
    return weights, pinned_noise(s, durations[k]) + loose, on_slopes


def step_spread(epsilon: Scalar, duration: Scalar) -> Scalar:
    """Of the end of a step, given its start and both of its velocities."""
    return jnp.sqrt(epsilon * duration**3 / 12)


def least_variance(epsilon: Scalar, duration: Scalar) -> Scalar:
    """Of a position. It keeps a Gaussian at a snapshot's own time finite."""
    return 1e-12 * epsilon * duration**3


def free_paths(
    key: PRNGKeyArray, shape: tuple[int, int], times: Float[Array, " t"]
) -> tuple[Float[Array, "num t d"], Float[Array, "num t d"]]:
    """Positions and velocities of particles that start at rest, at times in any order."""
    order = jnp.argsort(times)
    gaps = jnp.diff(times[order], prepend=times[order[:1]])[None, :, None]
    roots = jnp.where(gaps > 0, jnp.sqrt(jnp.where(gaps > 0, gaps, 1)), 0)
    # With the paths along the first axis, asking for more changes none.
    noise = jax.random.normal(key, (shape[0], 2, len(times), shape[1]), times.dtype)
    kicks, wobbles = roots[None] * noise.swapaxes(0, 1)
    velocities = jnp.cumsum(kicks, axis=1)
    positions = jnp.cumsum(gaps * (velocities - kicks / 2 + wobbles / 12**0.5), axis=1)
    return positions[:, jnp.argsort(order)], velocities[:, jnp.argsort(order)]
