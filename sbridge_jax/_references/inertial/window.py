"""The position of an inertial bridge between sparse snapshots, path by path.

Given its sites, a path's position is Gaussian about their natural spline. A site's weight in that falls about
fourfold from one snapshot to the next, so only an interval's ends and their neighbours are enumerated. The
rest of the chain reaches this *window* through its two outermost velocities, which it tilts.
"""

import functools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float

from ..._inputs.sites import Lattice
from ..._inputs.times import Moment
from ..._kernels.gaussian.entries import Points
from ..._kernels.hidden.base import Message, log_sum_hidden
from ..._numerics.arrays import Scalar, Vector, dot, einsum
from . import splines
from .mixture import Mixture

# From the best down: the neighbours on each side of an interval, and the most paths that are worth it.
_REACHES = (2, 2**16), (1, 2**20)
_FINER = 4  # than the lattice, for a table on which linear interpolation is right to about 0.2%


def window_spans(sizes: list[int]) -> list[tuple[int, int]]:
    """The first and last snapshot of each interval's window, or nothing if there are too many paths."""
    for reach, most in _REACHES:
        spans = [(max(k - reach, 0), min(k + 1 + reach, len(sizes) - 1)) for k in range(len(sizes) - 1)]
        if all(math.prod(sizes[first : last + 1]) <= most for first, last in spans):
            return spans
    return []


class _Tilt(NamedTuple):
    """What a factor does to a Gaussian velocity."""

    log_weight: Float[Array, " paths"]
    shift: Float[Array, "paths d"]
    widening: Float[Array, "paths d"]  # of the variance


class Outer(NamedTuple):
    """An end of a window."""

    velocities: Lattice
    factor: Message

    def tilt(self, sites: Array, means: Float[Array, "paths d"], variance: Scalar) -> _Tilt:
        """On velocities with these means, at these sites."""
        axes = self.velocities.axes
        table = self.factor.reshape(-1, *self.velocities.shape)
        moments = []
        for k, axis in enumerate(axes, 1):
            gaps = axis[None] - jnp.linspace(axis[0], axis[-1], _FINER * (len(axis) - 1) + 1)[:, None]
            gaps = gaps.reshape(*(1,) * len(axes), *gaps.shape)
            terms = jnp.moveaxis(table, k, -1)[..., None, :] - gaps**2 / (2 * variance)
            values = [*(jnp.moveaxis(each, k, -1)[..., None, :] for each in moments), gaps, gaps**2]
            shares = jax.nn.softmax(terms, axis=-1)
            moments = [jnp.moveaxis((shares * each).sum(axis=-1), -1, k) for each in values]
            table = jnp.moveaxis(jax.nn.logsumexp(terms, axis=-1), -1, k)
        places = [
            (means[:, k] - axis[0]) / (axis[-1] - axis[0]) * (table.shape[k + 1] - 1)
            for k, axis in enumerate(axes)
        ]

        def at_paths(table: Array) -> Array:
            return map_coordinates(table, [sites.astype(means.dtype), *places], order=1, mode="nearest")

        shifts, squares = moments[0::2], moments[1::2]
        widenings = [square - shift**2 - variance for shift, square in zip(shifts, squares, strict=True)]
        found = jax.vmap(at_paths, out_axes=1)(jnp.stack([table, *shifts, *widenings]))
        return _Tilt(found[:, 0], *jnp.split(found[:, 1:], 2, axis=1))


class Window(eqx.Module):
    points: tuple[Points, ...]  # about the course
    masses: tuple[Vector, ...]
    potentials: tuple[Vector, ...]  # of the inner snapshots
    ends: tuple[Outer, Outer]
    durations: Vector
    epsilon: Scalar
    interval: int = eqx.field(static=True)

    def mixture(self, moment: Moment) -> Mixture:
        sites = [index.ravel() for index in jnp.indices(tuple(map(len, self.masses)))]
        paths = jnp.stack([points[at] for points, at in zip(self.points, sites, strict=True)])
        action = (einsum("rk,kpd->rpd", splines.bending(self.durations), paths) ** 2).sum(axis=(0, 2)) / 2
        log_share = sum(
            (part[at] for part, at in zip(self.potentials, sites[1:], strict=False)), -action / self.epsilon
        )
        weights, noise, on_slopes = splines.between(self.durations, self.interval, moment.passed)
        position, velocity = einsum("ak,kpd->apd", weights, paths)
        variance, covariance = self.epsilon * noise[0]

        slopes = splines.slopes(self.durations)
        scatter = splines.slope_covariance(self.durations)
        forces = []
        for knot, outer in zip((0, -1), self.ends, strict=True):
            own = self.epsilon * scatter[knot, knot]
            tilt = outer.tilt(sites[knot], einsum("k,kpd->pd", slopes[knot], paths), own)
            on_position, on_velocity = dot(on_slopes, scatter[:, knot]) / scatter[knot, knot]
            log_share += tilt.log_weight
            position += on_position * tilt.shift
            velocity += on_velocity * tilt.shift
            variance += on_position**2 * tilt.widening
            covariance += on_position * on_velocity * tilt.widening
            forces.append(tilt.shift / own)
        # The two velocities have a correlation of at most 1/26, unless one is free. This is its first order.
        log_share += self.epsilon * scatter[0, -1] * (forces[0] * forces[1]).sum(axis=1)

        mass = functools.reduce(jnp.multiply, (each[at] for each, at in zip(self.masses, sites, strict=True)))
        log_share -= log_sum_hidden(log_share[None], mass)[0]
        least = splines.least_variance(self.epsilon, self.durations[self.interval])
        return Mixture(mass, log_share, position, jnp.maximum(variance, least), velocity, covariance)
