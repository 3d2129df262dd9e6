"""One interval of an inertial bridge: the law of (x, v, x′, v′), and of the path between."""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._inputs.failures import Fault, Status
from ..._inputs.sites import Lattice, Scatter, Sites
from ..._inputs.snapshots import Cloud, Grid, Snapshot
from ..._inputs.times import Moment
from ..._jax.alike import Tree, apply_to_one
from ..._kernels.base import LogOperator, plan_by_log_apply
from ..._kernels.gaussian.entries import Points
from ..._kernels.hidden.base import Message, log_sum_hidden
from ..._kernels.hidden.phase import Phase
from ..._kernels.sweeper import PlanOperator
from ..._numerics.arrays import Scalar, Vector, dot, einsum
from ..._numerics.logs import log_mass
from ..._numerics.tiles import map_tiles
from ..laws import RESOLVED_SPREAD
from . import splines
from .base import Course, InertialLaw
from .mixture import Mixture

_MOST_COMPONENTS = 2**20  # that grouping the far sites and refining the velocities may make
_MOST_GROUPS = 8


def _interpolate(values: Array, places: Array, axis: int) -> Array:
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


def _along(values: Array, axis: int, dimensions: int) -> Array:
    """Reshape (sites, nodes) to broadcast with the nodes on `axis`."""
    return values.reshape(len(values), *(-1 if k == axis else 1 for k in range(1, dimensions)))


class Side(NamedTuple):
    """One end of an interval."""

    sites: Sites
    velocities: Lattice
    mass: Vector
    factor: Message
    carried: Message  # the other end's factor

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
            values = _interpolate(values, _along((nodes - axis[0]) / gap, k + 1, values.ndim), k + 1)
            square = 12 * (rate - (nodes + v[k]) / 2) ** 2 + (v[k] - nodes) ** 2
            weight = jnp.log(
                shrink * lax.stop_gradient(gap) / gap * math.sqrt(3) / (math.pi * variance * jnp.abs(time))
            )
            exponent += _along(weight - square / (2 * variance), k + 1, values.ndim)
        by_site = jax.nn.logsumexp((values + exponent).reshape(len(values), -1), axis=1)
        return log_sum_hidden(by_site[None], self.mass)[0]


class Projected(LogOperator):
    """An interval with its velocities summed out."""

    step: Phase
    start: Message
    end: Message

    @property
    def shape(self) -> tuple[int, int]:
        return self.step.start.size, self.step.end.size

    def transpose(self) -> "Projected":
        return Projected(self.step.reversed(), self.end, self.start)

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        return jax.nn.logsumexp(self.start + self.step.backward(self.end + potential[:, None], mass), axis=1)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        return plan_by_log_apply(self, f, g, a, b)

    def log_matrix(self) -> Float[Array, "n m"]:
        def row(point: Array, factor: Vector) -> Vector:
            lone = eqx.tree_at(lambda step: step.start, self.step, Scatter(point[None]))
            return jax.nn.logsumexp(self.end + lone.carry(factor[None], jnp.ones_like(factor[:1])), axis=1)

        width = self.end.size * max(self.step.middle.shape)
        return map_tiles(lambda tile: jax.vmap(row)(*tile), (self.step.start.points(), self.start), width)


class _View(NamedTuple):
    """An interval, and a moment in it, as seen from one end."""

    step: Phase
    near: Side
    far: Side
    duration: Scalar  # negative from the later end
    fraction: Scalar
    epsilon: Scalar

    def conditional(self) -> tuple[Float[Array, "n v 2 d"], Float[Array, "n v 2 d 2 d"]]:
        """The mean and covariance of position and velocity at the moment, given the state at the near end."""
        basis = splines.hermite(self.fraction, self.duration)
        far = einsum("ab,ivbd->ivad", basis[:, 2:], self.far.states())
        shape = far.shape[2:]
        flat = far.reshape(*far.shape[:2], -1)
        rows, columns = np.triu_indices(flat.shape[2])
        mean_of = jax.linearize(lambda factor: self.step.backward(factor, self.far.mass), self.far.factor)[1]
        features = jnp.concatenate([flat, flat[..., rows] * flat[..., columns]], axis=2)
        means, products = jnp.split(
            jnp.moveaxis(lax.map(mean_of, jnp.moveaxis(features, 2, 0)), 0, 2), [flat.shape[2]], axis=2
        )
        place = np.zeros((flat.shape[2],) * 2, int)
        place[rows, columns] = place[columns, rows] = np.arange(len(rows))
        noise = jnp.kron(
            self.epsilon * splines.pinned_noise(self.fraction, self.duration),
            jnp.eye(shape[1], dtype=far.dtype),
        )
        covariance = products[..., place] - means[..., None] * means[..., None, :] + noise[None, None]
        mean = means.reshape(*means.shape[:2], *shape) + einsum(
            "ab,ivbd->ivad", basis[:, :2], self.near.states()
        )
        return mean, covariance.reshape(*mean.shape, *shape)

    def mixture(self) -> Mixture:
        """One Gaussian, with the exact moments, for each state at the near end and group of far sites."""
        near, far = self.near, self.far
        count = max(1, min(len(far.mass), _MOST_GROUPS, _MOST_COMPONENTS // 16 // near.factor.size))
        ranks = jnp.argsort(jnp.argsort(far.sites.points()[:, 0]))
        # Each group keeps a trace of the others, so that none is empty.
        shares = (jax.nn.one_hot(ranks * count // len(ranks), count, dtype=far.mass.dtype).T + 1e-7) / (
            1 + count * 1e-7
        )

        def toward(share: Vector) -> tuple[Array, Array, Message]:
            view = self._replace(far=far._replace(mass=far.mass * share))
            return *view.conditional(), near.factor + self.step.backward(far.factor, view.far.mass)

        mean, covariance, log_law = (
            part.swapaxes(0, 1).reshape(-1, *part.shape[2:]) for part in lax.map(toward, shares)
        )
        lattice = near.velocities.shape
        axes = np.arange(mean.shape[3])
        fields = [
            mean[:, :, 0],
            covariance[:, :, 0, axes, 0, axes],
            mean[:, :, 1],
            covariance[:, :, 0, axes, 1, axes],
        ]
        table = jnp.concatenate([*fields, covariance[:, :, 0, :1, 0, -1], log_law[..., None]], axis=2)
        table = table.reshape(len(table), *lattice, -1)
        finer = min(8, max(1, int((_MOST_COMPONENTS / log_law.size) ** (1 / len(axes)))))
        for k, nodes in enumerate(lattice if finer > 1 else ()):
            places = jnp.arange(finer * (nodes - 1) + 1, dtype=table.dtype)[None] / finer
            table = _interpolate(table, _along(places, k + 1, table.ndim), k + 1)
        table = table.reshape(len(near.mass), -1, table.shape[-1])
        mass = jnp.repeat(near.mass, table.shape[1])
        log_share = jax.nn.log_softmax(table[..., -1], axis=1).ravel()
        table = table.reshape(-1, table.shape[-1])
        position, variance, velocity, slope = jnp.split(table[:, :-2], 4, axis=1)
        # Narrower components would show the lattice of velocities as a comb.
        comb = (jnp.maximum(self.fraction, 1e-6) * self.duration * near.gaps() / (1.5 * finer)) ** 2
        own = self.epsilon * splines.pinned_noise(self.fraction, self.duration)[0, 0]
        variance = jnp.maximum(variance, jnp.maximum(comb, own)[None])
        law = Mixture(mass, log_share, position, variance, velocity, slope)
        return law if len(axes) == 1 else _with_correlation(law, table[:, -2])


def _with_correlation(law: Mixture, covariance: Vector) -> Mixture:
    """Compensated each component in two, to give it a covariance between its two axes."""
    spreads = jnp.sqrt(law.variance)
    correlation = (covariance / spreads.prod(axis=1)).clip(-0.7, 0.7)
    size = jnp.sqrt(correlation**2 + 0.01) ** 0.5
    offset = spreads * jnp.stack([size, correlation / size], axis=1)
    halves = [
        law._replace(
            mass=law.mass / 2, position=law.position + sign * offset, variance=law.variance - offset**2
        )
        for sign in (1, -1)
    ]
    return jax.tree.map(lambda *both: jnp.concatenate(both), *halves)


class PhaseLaw(InertialLaw):
    course: Course
    step: Phase
    start: Side
    end: Side
    epsilon: Scalar

    @property
    def kernel(self) -> Projected:
        return Projected(self.step, self.start.factor, self.end.factor)

    def _from_nearer_end(self, moment: Moment, function: Callable[[_View], Tree]) -> Tree:
        h = self.course.duration
        views = [
            _View(self.step, self.start, self.end, h, moment.passed, self.epsilon),
            _View(self.step.reversed(), self.end, self.start, -h, moment.remaining, self.epsilon),
        ]
        return apply_to_one(function, views, (moment.passed > moment.remaining).astype(jnp.int32))

    def read(self, moment: Moment, readout: Callable[[Mixture], Tree]) -> Tree:
        return self._from_nearer_end(moment, lambda view: readout(view.mixture()))

    def velocity_sums(self, moment: Moment) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
        def total(view: _View) -> tuple[Array, Array]:
            mean, covariance = view.conditional()
            square = covariance[:, :, 1, :, 1] + mean[:, :, 1, :, None] * mean[:, :, 1, None, :]
            return view.near.mean(mean[:, :, 1]), view.near.mean(square)

        return self._from_nearer_end(moment, total)

    def _each(
        self, function: Callable[[Array, Array], Array], moment: Moment, points: Cloud, velocities: Points
    ) -> Array:
        states = self.course.relative(points, moment).points(), velocities - self.course.at(moment)[1][None]
        return map_tiles(
            lambda tile: jax.vmap(function)(*tile),
            states,
            4 * max(self.start.factor.size, self.end.factor.size),
        )

    def _log_scale(self) -> Scalar:
        """The log of the lattice kernel over the transition density."""
        nodes = jnp.stack([(axis[-1] - axis[0]) / (len(axis) - 1) for axis in self.step.middle.axes])
        return jnp.log(math.pi**1.5 / math.sqrt(3) * self.epsilon * self.course.duration**2 / nodes).sum()

    def log_phase_density(self, moment: Moment, points: Cloud, velocities: Points) -> Vector:
        passed, remaining = (part * self.course.duration for part in moment)

        def both(x: Array, v: Array) -> Scalar:
            return self.start.log_spread(self.epsilon, passed, x, v) + self.end.log_spread(
                self.epsilon, -remaining, x, v
            )

        return self._each(both, moment, points, velocities) + self._log_scale()

    def log_velocity_law(self, moment: Moment, points: Cloud, velocities: Points) -> Vector:
        def given_site(view: _View) -> Vector:
            side = view.near
            log_law = view.near.log_law()

            def at(x: Array, v: Array) -> Scalar:
                values = log_law[jnp.argmin(((side.sites.points() - x[None]) ** 2).sum(axis=1))].reshape(
                    side.velocities.shape
                )
                places = (v - side.velocities.points()[0]) / side.gaps()
                for k, place in enumerate(places):
                    values = _interpolate(values, place.reshape((1,) * values.ndim), k)
                inside = ((places >= 0) & (places <= len(side.velocities.axes[0]) - 1)).all()
                return jnp.where(inside, values.reshape(()) - jnp.log(side.gaps()).sum(), -jnp.inf)

            return self._each(at, moment, points, velocities)

        return self._from_nearer_end(moment, given_site)

    def control(self, moment: Moment, points: Cloud, velocities: Points) -> Points:
        remaining = moment.remaining * self.course.duration
        slope = jax.grad(lambda x, v: self.end.log_spread(self.epsilon, -remaining, x, v), argnums=1)
        return (
            self.epsilon * self._each(slope, moment, points, velocities)
            + self.course.acceleration(moment)[None]
        )

    def entropies(self, start: Snapshot, end: Snapshot) -> tuple[Float[Array, " 5"], list[Fault]]:
        def of(side: Side, snapshot: Snapshot) -> tuple[Scalar, Scalar, Scalar, Scalar]:
            sites = dot(side.mass, jnp.where(side.mass > 0, log_mass(side.mass) - snapshot.log_volumes(), 0))
            base = sites - jnp.log(side.gaps()).sum()
            return (
                sites,
                base + side.mean(side.factor),
                side.mean(side.carried),
                base + side.mean(side.log_law()),
            )

        (sites, at_start, behind, first), (_, at_end, ahead, last) = of(self.start, start), of(self.end, end)
        # The mean motion adds its own action, since what is left has a mean acceleration of zero.
        one, other = (
            self.course.acceleration(Moment(*jnp.array(ends, sites.dtype))) for ends in ((0, 1), (1, 0))
        )
        scale = self._log_scale() + self.course.duration * (one**2 + one * other + other**2).sum() / (
            6 * self.epsilon
        )
        widest = jnp.concatenate(
            [width for each in (start, end) if isinstance(each, Grid) for width in each.widths()]
        ).max()
        message = "This needs cells no wider than √(epsilon · duration³ / 12). Use a finer grid, or `cost`."
        coarse = Fault(
            self.epsilon * self.course.duration**3 / 12 < (RESOLVED_SPREAD * widest) ** 2,
            Status.resolution,
            message,
        )
        return jnp.stack([at_end - behind + scale, at_start - ahead + scale, first, last, sites]), [coarse]
