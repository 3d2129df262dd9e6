"""One end of an interval of an inertial bridge, as functions of the velocity on a lattice."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._inputs.sites import Lattice, Sites
from ..._kernels.hidden.base import Message, log_sum_hidden
from ..._kernels.hidden.phase import Phase
from ..._numerics.arrays import Scalar, Vector, einsum


def interpolate(values: Array, places: Array, axis: int) -> Array:
    """Cubic interpolation at fractional indices. The log of a Gaussian comes out exact."""
    first = (jnp.floor(places) - 1).clip(0, values.shape[axis] - 4)
    t = places - first
    first = first.astype(jnp.int32)
    taps = [
        -(t - 1) * (t - 2) * (t - 3) / 6,
        t * (t - 2) * (t - 3) / 2,
        -t * (t - 1) * (t - 3) / 2,
        t * (t - 1) * (t - 2) / 6,
    ]
    one, *others = (tap * jnp.take_along_axis(values, first + k, axis) for k, tap in enumerate(taps))
    return sum(others, one)


def along(values: Array, axis: int, dimensions: int) -> Array:
    """Reshape (sites, nodes) to broadcast with the nodes on `axis`."""
    return values.reshape(len(values), *(-1 if k == axis else 1 for k in range(1, dimensions)))


def site_term(factor: Message, carried: Message, message: Message) -> Vector:
    """What each site's potential has added to `message` to make `factor`, read at its peak."""
    peak = jnp.argmax(factor + carried, axis=1, keepdims=True)
    return jnp.take_along_axis(factor - message, peak, axis=1)[:, 0]


class Source(NamedTuple):
    """The step from beyond an interval, whose message is a `Side`'s factor but for a term for each site."""

    step: Phase
    factor: Message
    mass: Vector
    real: Scalar  # zero for a stand-in at an end of the chain, which keeps all sides of one shape


class Side(NamedTuple):
    """One end of an interval."""

    sites: Sites
    velocities: Lattice
    mass: Vector
    factor: Message
    carried: Message  # the other end's factor
    source: "Source | None"

    def refined(self, finer: int) -> "Side":
        """With `finer` velocities to each one along an axis. It has no `carried`."""
        axes = tuple(
            jnp.linspace(axis[0], axis[-1], finer * (len(axis) - 1) + 1) for axis in self.velocities.axes
        )
        factor = self.factor.reshape(-1, *self.velocities.shape)
        for k, axis in enumerate(axes):
            places = jnp.arange(len(axis), dtype=axis.dtype)[None] / finer
            factor = interpolate(factor, along(places, k + 1, factor.ndim), k + 1)
        factor = factor.reshape(len(factor), -1)
        if self.source is not None:
            # Between the nodes a factor may have valleys that no interpolation finds.
            step = self.source.step
            arriving = Lattice(
                tuple(
                    jnp.linspace(a[0], a[-1], len(b)) for a, b in zip(step.arriving.axes, axes, strict=True)
                )
            )
            message = dataclasses.replace(step, arriving=arriving).carry(self.source.factor, self.source.mass)
            nodes = (slice(None), *(slice(None, None, finer),) * len(axes))
            at_nodes = message.reshape(-1, *arriving.shape)[nodes].reshape(self.factor.shape)
            potential = site_term(self.factor, self.carried, at_nodes)[:, None]
            factor = jnp.where(self.source.real > 0, message + potential, factor)
        return Side(self.sites, Lattice(axes), self.mass, factor, jnp.zeros_like(factor), None)

    def log_law(self) -> Message:
        """Of the velocity, given the site."""
        return jax.nn.log_softmax(self.factor + self.carried, axis=1)

    def mean(self, values: Array) -> Array:
        return einsum("i,iv,iv...->...", self.mass, jnp.exp(self.log_law()), values)

    def gaps(self) -> Float[Array, " d"]:
        return jnp.stack([(axis[-1] - axis[0]) / (len(axis) - 1) for axis in self.velocities.axes])

    def states(self) -> Float[Array, "sites velocities 2 d"]:
        return jnp.stack(
            jnp.broadcast_arrays(self.sites.points()[:, None], self.velocities.points()[None]), axis=2
        )

    def log_spread(
        self, epsilon: Scalar, time: Scalar, x: Float[Array, " d"], v: Float[Array, " d"]
    ) -> Scalar:
        """The factor after free motion for a time, which may be negative, as a density at (x, v).

        Over a short time the integrand is narrower than the lattice, so the nodes follow it.
        """
        values = self.factor.reshape(-1, *self.velocities.shape)
        variance = epsilon * jnp.abs(time)
        rates = (x[None] - self.sites.points()) / time
        exponent = jnp.zeros_like(time)
        for k, (axis, gap) in enumerate(zip(self.velocities.axes, self.gaps(), strict=True)):
            shrink = lax.stop_gradient(jnp.minimum(1, 0.6 * jnp.sqrt(variance) / gap))
            rate = rates[:, k, None]
            room = (1 - shrink) * axis[-1]
            nodes = lax.stop_gradient((1.5 * rate - v[k] / 2).clip(-room, room) + shrink * axis[None])
            values = interpolate(values, along((nodes - axis[0]) / gap, k + 1, values.ndim), k + 1)
            square = 12 * (rate - (nodes + v[k]) / 2) ** 2 + (v[k] - nodes) ** 2
            weight = jnp.log(
                shrink * lax.stop_gradient(gap) / gap * math.sqrt(3) / (math.pi * variance * jnp.abs(time))
            )
            exponent += along(weight - square / (2 * variance), k + 1, values.ndim)
        by_site = jax.nn.logsumexp((values + exponent).reshape(len(values), -1), axis=1)
        return log_sum_hidden(by_site[None], self.mass)[0]
