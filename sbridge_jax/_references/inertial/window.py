"""The position of an inertial bridge between sparse snapshots, path by path.

Given its sites, a path's position is Gaussian about their natural spline. A site's weight in that falls about
fourfold from one snapshot to the next, so only an interval's ends and their neighbours are enumerated. The
rest of the chain reaches this *window* through its two outermost velocities, which it tilts. Where even those
paths are too many, each pair of ends takes a few of its neighbours, by systematic importance sampling.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float

from ..._inputs.sites import Lattice, Sites
from ..._inputs.times import Moment
from ..._jax.module import Module
from ..._kernels.gaussian.entries import Points
from ..._kernels.gaussian.tree import tree_order
from ..._kernels.hidden.base import Message, log_sum_hidden
from ..._numerics.arrays import Scalar, Vector, dot, einsum
from ..._numerics.logs import log_mass
from ..._numerics.sampling import inverse_cdf
from ..._numerics.tiles import map_tiles
from . import splines
from .mixture import Mixture

_MOST_PATHS = 2**20
_FEW_PATHS = 2**16  # so few that two neighbours on each side are affordable, and that a line needs no `View`
_FEWEST_CHOSEN = 2  # neighbours, for each pair of ends
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over the unit interval
_FINER = 4  # than the lattice, for a table on which linear interpolation is right to about 0.2%


def window_spans(snapshots: Sequence[Sites]) -> list[tuple[int, int]]:
    """The first and last snapshot of each interval's window, or nothing if a `View` does better."""
    sizes = [sites.size for sites in snapshots]

    def spans(reach: int) -> list[tuple[int, int]]:
        return [(max(k - reach, 0), min(k + 1 + reach, len(sizes) - 1)) for k in range(len(sizes) - 1)]

    def paths(reach: int) -> int:
        return max(math.prod(sizes[first : last + 1]) for first, last in spans(reach))

    if paths(2) <= _FEW_PATHS:
        return spans(2)
    if snapshots[0].points().shape[1] == 1:
        return spans(1) if paths(1) <= _FEW_PATHS else []
    # Grids tend to be smooth, and then a sample would only add noise.
    grids = all(isinstance(sites, Lattice) for sites in snapshots)
    fewest = paths(1) if grids else min(paths(1), paths(0) * _FEWEST_CHOSEN**2)
    return spans(1) if fewest <= _MOST_PATHS else []


class _Tilt(NamedTuple):
    """What a factor does to a Gaussian velocity."""

    log_weight: Float[Array, " paths"]
    shift: Float[Array, "paths d"]
    widening: Float[Array, "paths d"]  # of the variance


class Outer(NamedTuple):
    """An end of a window."""

    velocities: Lattice
    factor: Message

    def tilt(self, variance: Scalar) -> Callable[[Array, Array], _Tilt]:
        """A map from sites, and the means of Gaussian velocities there, to what the factor does to those."""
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
        shifts, squares = moments[0::2], moments[1::2]
        widenings = [square - shift**2 - variance for shift, square in zip(shifts, squares, strict=True)]

        def at(sites: Array, means: Float[Array, "paths d"]) -> _Tilt:
            places = [sites.astype(means.dtype)]
            for axis, mean, length in zip(axes, means.T, table.shape[1:], strict=True):
                places.append((mean - axis[0]) / (axis[-1] - axis[0]) * (length - 1))

            def read(tables: list[Array]) -> Array:
                return jax.vmap(lambda each: map_coordinates(each, places, 1, "nearest"), out_axes=1)(
                    jnp.stack(tables)
                )

            return _Tilt(read([table])[:, 0], read(shifts), read(widenings))

        return at


class Window(Module):
    points: tuple[Points, ...]  # about the course
    masses: tuple[Vector, ...]
    potentials: tuple[Vector, ...]  # of the inner snapshots
    ends: tuple[Outer, Outer]
    own: tuple[Outer, Outer]  # the ends of the interval itself
    durations: Vector
    epsilon: Scalar
    interval: int = eqx.field(static=True)

    def _action(self, knots: slice, paths: Float[Array, "knots paths d"]) -> Float[Array, " paths"]:
        bending = splines.bending(self.durations[knots.start : knots.stop - 1])
        return (einsum("rk,kpd->rpd", bending, paths) ** 2).sum(axis=(0, 2)) / (2 * self.epsilon)

    def _neighbours(self, side: int, pairs: Array, count: int) -> tuple[Array, Array]:
        """For each pair of ends, `count` sites before it (side 0) or after (-1), and their log weights."""
        first = self.interval - (side == 0)
        knots = slice(first, first + 3)
        durations = self.durations[knots.start : knots.stop - 1]
        variances = self.epsilon * jnp.diag(splines.slope_covariance(durations))
        across = -1 - side
        tilts = self.ends[side].tilt(variances[side]), self.own[across].tilt(variances[across])
        mass = self.masses[side]
        # In this order, evenly spaced draws are also spread evenly in space.
        everyone = tree_order(self.points[side])

        def choose(pair: Array, offset: Scalar) -> tuple[Array, Array]:
            sites = jnp.broadcast_arrays(*([everyone, *pair] if side == 0 else [*pair, everyone]))
            paths = jnp.stack([points[at] for points, at in zip(self.points[knots], sites, strict=True)])
            logs = log_mass(mass[everyone]) - self._action(knots, paths)
            for tilt, end in zip(tilts, (side, across), strict=True):
                logs += tilt(
                    sites[end], einsum("k,kpd->pd", splines.slopes(durations)[end], paths)
                ).log_weight
            levels = (jnp.arange(count, dtype=offset.dtype) + offset) / count
            drawn = inverse_cdf(jnp.broadcast_to(logs, (count, len(mass))), levels)
            return everyone[drawn.chosen], -drawn.log_probability - math.log(count)

        offsets = jnp.asarray(np.arange(1, len(pairs) + 1) * _GOLDEN * (2 + side) % 1, mass.dtype)
        return map_tiles(lambda tile: jax.vmap(choose)(*tile), (pairs, offsets), (count + 10) * len(mass))

    def _paths(self) -> tuple[list[Array], Array | float]:
        """Each path's site at each snapshot, and the log of the number of paths that it stands for."""
        sizes = tuple(map(len, self.masses))
        if math.prod(sizes) <= _MOST_PATHS:
            return [index.ravel() for index in jnp.indices(sizes)], 0.0
        pairs = jnp.indices(sizes[self.interval : self.interval + 2]).reshape(2, -1).T
        count = math.isqrt(_MOST_PATHS // len(pairs))
        sites = [pairs[:, 0, None, None], pairs[:, 1, None, None]]
        logs = jnp.zeros((1, 1, 1), self.epsilon.dtype)
        fixed = lax.stop_gradient(self)
        if self.interval > 0:
            before, weights = fixed._neighbours(0, pairs, count if len(sizes) == 4 else count**2)
            sites.insert(0, before[:, :, None])
            logs += weights[:, :, None]
        if self.interval + 2 < len(sizes):
            after, weights = fixed._neighbours(-1, pairs, count if len(sizes) == 4 else count**2)
            sites.append(after[:, None])
            logs += weights[:, None]
        return [index.ravel() for index in jnp.broadcast_arrays(*sites)], logs.ravel()

    def mixture(self, moment: Moment) -> Mixture:
        sites, log_share = self._paths()
        paths = jnp.stack([points[at] for points, at in zip(self.points, sites, strict=True)])
        log_share -= self._action(slice(0, len(sites)), paths)
        for potential, at in zip(self.potentials, sites[1:], strict=False):
            log_share += potential[at]
        weights, noise, on_slopes = splines.between(self.durations, self.interval, moment.passed)
        position, velocity = einsum("ak,kpd->apd", weights, paths)
        variance, covariance = self.epsilon * noise[0]

        slopes = splines.slopes(self.durations)
        scatter = splines.slope_covariance(self.durations)
        forces = []
        for knot, outer in zip((0, -1), self.ends, strict=True):
            own = self.epsilon * scatter[knot, knot]
            tilt = outer.tilt(own)(sites[knot], einsum("k,kpd->pd", slopes[knot], paths))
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
