"""The linear noise approximation of a diffusion, from one snapshot to the next, and the diffusion beyond."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..._inputs.failures import Fault, Status
from ..._inputs.sites import Scatter
from ..._inputs.snapshots import Cloud, Grid
from ..._inputs.times import Moment
from ..._jax import control
from ..._jax.batching import batch_max
from ..._jax.module import Module, replaced
from ..._jax.traced import Traced
from ..._kernels.base import Kernel
from ..._kernels.dense import Dense
from ..._numerics.arrays import Scalar, Vector
from ..._numerics.compensated import Compensated
from ..._numerics.sampling import Draw
from ..._numerics.tiles import map_tiles
from ..diffusion.base import Diffusion
from ..gibbs import GibbsTransition
from ..laws import Advanced, Ends, Trip
from . import flow
from .between import Arrivals, Between, log_normals
from .flow import Course, Point, Points, Span

_NEAR_AN_END = 0.7  # the power of machine epsilon that is the least share of an interval on either side
_LONGEST_FORECAST = 64  # last intervals, from one time that is asked for to the next

_TOO_FAR_AHEAD = f"A forecast may go {_LONGEST_FORECAST} last intervals at a time. Ask for times in between."
_RUNS_AWAY = "The forecast is not finite: the field carries paths off to infinity, or needs more `steps`."


class Motion(Module):
    """The field over one interval, in coordinates about an origin and in time since the interval began."""

    field: Traced
    origin: Compensated
    departure: Scalar
    duration: Scalar
    steps: int = eqx.field(static=True)

    def __call__(self, t: Scalar, x: Point) -> Point:
        return self.field(self.departure + t, self.origin.rounded + (x + self.origin.remainder))

    def span(self, start: Any, length: Any) -> Span:
        """From shares of the interval."""
        count = jnp.ceil(lax.stop_gradient(length) * self.steps).clip(1, self.steps).astype(jnp.int32)
        return Span(start * self.duration, length * self.duration, count)

    def flow(self, points: Points, share: Any = 1.0) -> Points:
        return flow.flow(self, points, self.span(0.0, share), self.steps)

    def course(self, points: Points, start: Any = 0.0, length: Any = 1.0) -> Course:
        span = self.span(start, length)
        return map_tiles(lambda x: flow.course(self, x, span, self.steps), points, points.shape[1] ** 2)


class DriftTransition(Diffusion):
    gibbs: GibbsTransition
    motion: Motion
    x: Scatter
    y: Scatter
    log_scale: Scalar  # the mean log determinant of the rows' whitening, at ε = 1
    finest: Scalar

    @property
    def kernel(self) -> Kernel:
        return self.gibbs.kernel

    @property
    def frozen(self) -> Dense | None:
        return self.gibbs.frozen

    @property
    def offsets(self) -> tuple[Vector, Vector]:
        return self.gibbs.offsets

    @property
    def epsilon(self) -> Scalar:
        return self.gibbs.epsilon

    @property
    def temperature(self) -> Scalar:
        return self.gibbs.temperature

    @property
    def resizable(self) -> bool:
        return self.gibbs.resizable

    def resized(self, rows: int, columns: int) -> "DriftTransition":
        gibbs = self.gibbs.resized(rows, columns)
        return replaced(self, gibbs=gibbs, x=self.x.resized(rows), y=self.y.resized(columns))

    def doubts(self, ends: Ends) -> list[Fault]:
        return self.gibbs.doubts(ends)

    def log_normaliser(self) -> Scalar:
        return self.x.points().shape[1] / 2 * jnp.log(2 * math.pi * self.epsilon) - self.log_scale

    def finest_spread(self) -> Scalar:
        return self.finest

    def _centred(self, points: Cloud) -> Points:
        return points.sites(self.motion.origin).points()

    def _arrivals(self, ends: Ends) -> Arrivals:
        return Arrivals(self.y.points(), ends.g + self.offsets[1] / self.epsilon, ends.b)

    def _between(self, ends: Ends, moment: Moment) -> Between:
        least = float(jnp.finfo(ends.a.dtype).eps) ** _NEAR_AN_END
        passed, remaining = (jnp.clip(share, least, 1 - least) for share in moment)
        before = self.motion.course(self.x.points(), 0.0, passed)
        after = self.motion.course(before.mean, passed, remaining)
        return Between(before, after, ends.a, self._arrivals(ends), self.epsilon)

    def _log_forward(self, ends: Ends, course: Course, points: Cloud) -> Vector:
        potential = ends.f + self.offsets[0] / self.epsilon + self.log_normaliser()
        whiten = flow.whitening(self.epsilon * course.covariance)

        def at(z: Points) -> Vector:
            return Dense(log_normals(course.mean, whiten, z).T).log_apply(potential, ends.a)

        return map_tiles(at, self._centred(points), course.mean.size)

    def log_factor(self, ends: Ends, moment: Moment, points: Cloud, forward: bool) -> Float[Array, " k"]:
        hither = self._log_forward(ends, self._between(ends, moment).before, points)
        return hither if forward else self.log_density(ends, moment, points) - hither

    def log_factor_across(self, ends: Ends, points: Cloud, forward: bool) -> Float[Array, " k"]:
        if forward:
            return self._log_forward(ends, self.motion.course(self.x.points()), points)
        return self._arrivals(ends).log_factor(self.motion.course(self._centred(points)), self.epsilon)

    def log_density(self, ends: Ends, moment: Moment, points: Cloud) -> Float[Array, " k"]:
        return self._between(ends, moment).log_density(self._centred(points))

    def drift(self, ends: Ends, moment: Moment, points: Cloud, backward: bool) -> Float[Array, "k d"]:
        between = self._between(ends, moment)

        def field(x: Point) -> Point:
            return self.motion(moment.passed * self.motion.duration, x)

        speeds, slopes = (jax.vmap(each)(between.before.mean) for each in (field, jax.jacfwd(field)))
        return between.drift(self._centred(points), speeds, slopes, backward)

    def marginal(self, ends: Ends, moment: Moment, grid: Grid) -> tuple[Float[Array, "..."], list[Fault]]:
        return self._between(ends, moment).cell_masses(grid.sites(self.motion.origin))

    def route(self, key: PRNGKeyArray, ends: Ends, rows: Array) -> tuple[Draw, Any]:
        return super().route(key, ends, rows)[0], self.x.points()[rows]

    def route_from(self, key: PRNGKeyArray, ends: Ends, points: Cloud) -> tuple[Draw, Any]:
        return super().route_from(key, ends, points)[0], self._centred(points)

    def advance(self, key: PRNGKeyArray, trip: Trip, state: Array, before: Moment, now: Moment) -> Advanced:
        """The state is each path's departure from its noiseless one."""
        length = now.passed - before.passed
        noisy = (length > 0) & (now.remaining > 0)
        # A step that has no noise is not used, but must be harmless.
        length, remaining = (jnp.where(noisy, share, 0.5) for share in (length, now.remaining))
        noiseless = self.motion.flow(trip.route, before.passed)
        state = jnp.where(before.passed > 0, state, 0)
        step = self.motion.course(noiseless, before.passed, length)
        rest = self.motion.course(step.mean, before.passed + length, remaining)
        gain, covariance = step.pinned(rest)

        carried = flow.applied(step.sensitivity, state)
        surprise = self.y.points()[trip.columns] - rest.mean - flow.applied(rest.sensitivity, carried)
        noise = jax.random.normal(key, state.shape, state.dtype)
        noise = flow.applied(jnp.linalg.cholesky(self.epsilon * covariance), noise)
        state = jnp.where(noisy, carried + flow.applied(gain, surprise) + noise, state)
        return Advanced(state, self._uncentred(jnp.where(noisy, step.mean, noiseless) + state))

    def _uncentred(self, points: Array) -> Array:
        origin = self.motion.origin
        return origin.rounded[None] + (points + origin.remainder[None])

    def forecast(
        self, key: PRNGKeyArray, columns: Array, ahead: Vector
    ) -> tuple[Float[Array, "times num d"], list[Fault]]:
        """Paths of the diffusion itself from these ends, at each of some times since the interval's end."""
        motion = self.motion
        order = jnp.argsort(ahead)
        shares = jnp.concatenate([jnp.zeros_like(ahead[:1]), ahead[order] / motion.duration])
        lengths = jnp.diff(shares)

        def onward(points: Points, item: tuple) -> tuple[Points, Points]:
            key, start, length = item

            def leg(points: Points, start: Scalar, length: Scalar, index: Array) -> Points:
                span = motion.span(start, length)
                own = jax.random.fold_in(key, index)
                return flow.simulated(motion, self.epsilon, own, points, span, motion.steps)

            legs = Span(1 + start, length, jnp.ceil(lax.stop_gradient(length)).astype(jnp.int32))
            points = control.cond(
                batch_max(length > 0), lambda: legs.fold(leg, points, _LONGEST_FORECAST), lambda: points
            )
            return points, self._uncentred(points)

        items = jax.random.split(key, len(ahead)), shares[:-1], lengths
        paths = control.scan(onward, self.y.points()[columns], items)[1]
        return paths[jnp.argsort(order)], [
            Fault((lengths > _LONGEST_FORECAST).any(), Status.invalid_times, _TOO_FAR_AHEAD),
            Fault(~jnp.isfinite(paths).all(), Status.resolution, _RUNS_AWAY),
        ]
