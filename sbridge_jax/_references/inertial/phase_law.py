"""One interval of an inertial bridge: the law of (x, v, x′, v′), and of the path between."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._inputs.failures import Fault, Status
from ..._inputs.sites import Scatter
from ..._inputs.snapshots import Cloud, Grid, Snapshot
from ..._inputs.times import Moment
from ..._jax.series import Series
from ..._kernels.base import LogOperator, plan_by_log_apply
from ..._kernels.gaussian.entries import Points
from ..._kernels.hidden.base import Message
from ..._kernels.hidden.phase import Phase
from ..._kernels.sweeper import PlanOperator
from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.logs import log_mass
from ..._numerics.tiles import map_tiles
from ..laws import RESOLVED_SPREAD
from . import splines
from .base import Course, InertialLaw
from .mixture import Mixture
from .side import Side, interpolate
from .view import View
from .window import Window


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


class PhaseLaw(InertialLaw):
    course: Course
    plan: Projected
    step: Phase
    start: Side
    end: Side
    epsilon: Scalar
    window: Window | None  # if the snapshots are sparse enough

    @property
    def kernel(self) -> Projected:
        return self.plan

    def finest_spread(self) -> Scalar:
        return splines.step_spread(self.epsilon, self.course.duration)

    def _from_nearer_end[Tree](self, moment: Moment, function: Callable[[View], Tree]) -> Tree:
        h = self.course.duration
        views = [
            View(self.step, self.start, self.end, h, moment.passed, self.epsilon),
            View(self.step.reversed(), self.end, self.start, -h, moment.remaining, self.epsilon),
        ]
        return Series.of(views).apply(function, (moment.passed > moment.remaining).astype(jnp.int32))

    def read[Tree](self, moment: Moment, readout: Callable[[Mixture], Tree]) -> Tree:
        if self.window is not None:
            return readout(self.window.mixture(moment))
        return self._from_nearer_end(moment, lambda view: readout(view.mixture()))

    def velocity_sums(self, moment: Moment) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
        def total(view: View) -> tuple[Array, Array]:
            near, far, noise = view.shares()
            d = near.shape[3]
            products = (far[:, :, 1, :, None] * far[:, :, 1, None, :]).reshape(*far.shape[:2], -1)
            means = view.means(view.far.factor, jnp.concatenate([far[:, :, 1], products], axis=2))[1]
            own, pull = near[:, :, 1], means[..., :d]
            cross = own[..., None] * (own / 2 + pull)[..., None, :]
            square = cross + cross.swapaxes(2, 3) + means[..., d:].reshape(cross.shape)
            return view.near.mean(own + pull), view.near.mean(square) + noise[1, 1] * jnp.eye(
                d, dtype=own.dtype
            )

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
        def given_site(view: View) -> Vector:
            side = view.near
            log_law = view.near.log_law()

            def at(x: Array, v: Array) -> Scalar:
                values = log_law[jnp.argmin(((side.sites.points() - x[None]) ** 2).sum(axis=1))].reshape(
                    side.velocities.shape
                )
                places = (v - side.velocities.points()[0]) / side.gaps()
                for k, place in enumerate(places):
                    values = interpolate(values, place.reshape((1,) * values.ndim), k)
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
