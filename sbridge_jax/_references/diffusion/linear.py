"""Diffusion with a linear drift, posed about the path that the means would take."""

import functools
import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from ..._inputs.conversion import as_coordinates, as_float, as_parameter, is_finite, repair
from ..._inputs.failures import Fault, Status
from ..._inputs.sites import Scatter, Sites
from ..._inputs.snapshots import Cloud, Grid, Snapshot
from ..._inputs.times import Moment
from ..._jax import control
from ..._jax.batching import pooled
from ..._jax.eager import as_array, seen
from ..._jax.module import Module, replaced
from ..._kernels.gaussian.base import Gaussian
from ..._kernels.gaussian.choice import as_frozen, gaussian
from ..._kernels.gaussian.entries import log_gaussian
from ..._kernels.gaussian.once import log_apply
from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.compensated import Compensated, affine
from ..._numerics.logs import reach
from ..._numerics.padding import both_resized
from ..._numerics.sampling import Draw
from ..base import MOST_LOST, Segment, Shape, checked_positive, is_far, moments, rounded_away
from ..labelled import ParameterLabels, WithLabels, noted
from ..laws import Advanced, Ends, Trip
from ..markov import Markov
from .base import Diffusion
from .brownian import balanced
from .cells import Blend, Pairs

Matrix = Float[Array, "d d"]
PerAxis = Float[Array, " d"]

_DOUBLINGS = 32
_LEAST_PIVOT = 1e3  # machine epsilons, which leaves three digits in the narrowest direction

_STRETCHED = (
    "matrix stretches space too much over this time for this precision. Use float64, or closer times."
)
_COARSE_DRIFT = (
    "The snapshots are too far from the origin for a matrix and an offset that jit, vmap or grad has rounded "
    "to float32. Subtract a common centre from the snapshots, and give the drift about it, or use float64."
)


class OrnsteinUhlenbeck(Markov, WithLabels):
    """Diffusion with a linear drift, dX = (matrix @ X + offset) dt + √ε dW. It is exact in time.

    Args:
        epsilon: the diffusion, in length² per time.
        matrix: of shape `(d, d)`, per time. `[[0, -ω], [ω, 0]]` is a rotation. A scalar or a vector stands
            for a diagonal matrix, under which grids never form their kernel. A negative one is a spring.
        offset: a constant wind: a scalar, or of shape `(d,)`.

    >>> wind = sb.OrnsteinUhlenbeck(0.5, offset=3.0)
    >>> round(float(sb.solve([sb.Cloud([0.0]), sb.Cloud([3.0])], wind).cost), 4)  # it blows the mass there
    0.0
    """

    epsilon: Scalar
    matrix: Float[Array, "..."]
    offset: Float[Array, "..."]
    _remainder_matrix: Float[Array, "..."] = eqx.field(repr=False)
    _remainder_offset: Float[Array, "..."] = eqx.field(repr=False)
    labels: ParameterLabels = eqx.field(static=True, repr=False)
    symmetric: ClassVar[bool] = False

    def __init__(self, epsilon: Any, matrix: Any = 0.0, offset: Any = 0.0) -> None:
        self.epsilon = as_parameter(epsilon, "epsilon")
        self.matrix, self.offset = (
            as_parameter(value, name) if type(value) in (int, float) else as_array(as_float(value, name))
            for name, value in (("matrix", matrix), ("offset", offset))
        )
        # As float32, so that they never choose the dtype.
        self._remainder_matrix = as_coordinates(matrix, "matrix").remainder.astype(jnp.float32)
        self._remainder_offset = as_coordinates(offset, "offset").remainder.astype(jnp.float32)
        self.labels = noted(matrix=matrix, offset=offset)

    def roles(self) -> dict[str, str]:
        return {"matrix": "d", "offset": "d"}

    def checked(self) -> tuple["OrnsteinUhlenbeck", list[Fault]]:
        epsilon, fault = checked_positive(self.epsilon, "epsilon")
        parts, faults = {"epsilon": epsilon}, [fault]
        for name, value in ("matrix", self.matrix), ("offset", self.offset):
            finite = is_finite(seen(value)).all()
            parts[name] = repair(value, finite, 0)
            faults.append(Fault(~finite, Status.invalid_reference, f"{name} holds NaN or inf."))
        return replaced(self, **parts), faults

    def padded(self, shape: Shape, padded: Shape) -> "OrnsteinUhlenbeck":
        return self

    def connect(self, pair: Segment, closed: bool) -> tuple["LinearTransition", list[Fault]]:
        start, end = pair.snapshots
        duration = pair.durations[0]
        geometry = lax.stop_gradient((start.sites(), end.sites(), self.matrix, duration))
        d = start.dimension
        if (
            end.dimension != d
            or self.matrix.shape not in [(), (d,), (d, d)]
            or self.offset.shape not in [(), (d,)]
        ):
            raise ValueError(
                f"The snapshots have dimensions {d} and {end.dimension}, which does not suit a matrix of "
                f"shape {self.matrix.shape} and an offset of shape {self.offset.shape}."
            )
        diagonal = self.matrix.ndim < 2 or d == 1
        matrix, matrix_rest = (
            part if part.ndim == 2 else jnp.diag(jnp.broadcast_to(part, d))
            for part in (self.matrix, self._remainder_matrix)
        )
        offset = Compensated(*(jnp.broadcast_to(part, d) for part in (self.offset, self._remainder_offset)))
        trial = _Flow.over(*lax.stop_gradient((matrix, duration))).covariance
        pivots = jnp.diag(jnp.linalg.cholesky(trial)) ** 2 / jnp.diag(trial)
        sound = (pivots > _LEAST_PIVOT * jnp.finfo(trial.dtype).eps).all() & (
            trial < duration * reach(trial.dtype) ** 4
        ).all()
        matrix = repair(matrix, sound, 0)
        flow = _Flow.over(matrix, duration)

        a, b = pooled(lax.stop_gradient((start.probabilities(), end.probabilities())), geometry)
        spreads = moments(start, a), moments(end, b)
        origin, target = spreads[0][0], spreads[1][0]
        wind = affine(Compensated(matrix, matrix_rest), origin, offset)
        miss = target.minus(origin) - dot(flow.integral, wind)
        limit = lax.stop_gradient(jnp.sqrt(self.epsilon * duration)) * reach(a.dtype)
        x, y = (
            each.sites(at).map(lambda z: z.clip(-limit, limit))
            for each, at in ((start, origin), (end, target))
        )

        whiten = _whitening(flow.covariance)
        sources = _mapped(x, dot(whiten, flow.transition), diagonal)
        sinks = _mapped(y, whiten, diagonal)
        pull = dot(whiten, miss)
        linear = -sources.total(jnp.multiply, pull), sinks.total(jnp.multiply, pull) + dot(pull, pull) / 2
        if closed:
            variances = (dot(m, lax.stop_gradient(s.points()) ** 2) for m, s in ((a, sources), (b, sinks)))
            at, own, _ = balanced(sources, sinks, *variances)
            offsets = own[0] + linear[0], own[1] + linear[1]
        else:
            at = functools.partial(_in_noise_units, sources, sinks.map(jnp.add, pull))
            own = (-linear[0], -linear[1])
            offsets = (jnp.zeros_like(a), jnp.zeros_like(b))
        motion = _Motion(matrix, wind, dot(whiten.T, pull), duration, self.epsilon, diagonal)
        temperature = self.epsilon * duration
        kernel = at(self.epsilon)
        frozen = as_frozen(kernel, at(lax.stop_gradient(temperature) / duration))
        transition = LinearTransition(
            kernel, frozen, offsets, self.epsilon, temperature, motion, origin, x, y, own
        )
        noise = jnp.sqrt(self.epsilon * jnp.diag(trial).min())
        # Far from the origin the wind is a small difference of large terms.
        doubt = (
            dot(Compensated(matrix, matrix_rest).uncertainty(), jnp.abs(origin.rounded))
            + offset.uncertainty()
        )
        blown = is_far(spreads[0]).any() & (dot(jnp.abs(flow.integral), doubt) > MOST_LOST * noise).any()
        return transition, [
            Fault(~sound, Status.precision, _STRETCHED),
            Fault(blown & (matrix != 0).any(), Status.precision, _COARSE_DRIFT),
            rounded_away(list(zip(pair.snapshots, spreads, strict=True)), noise),
        ]


def _in_noise_units(x: Sites, y: Sites, epsilon: Scalar) -> Gaussian:
    return gaussian(x.map(lambda z: z * epsilon**-0.5), y.map(lambda z: z * epsilon**-0.5))


class _Flow(NamedTuple):
    """Over a time t: exp(At), ∫exp(As) ds, and the covariance that unit noise leaves."""

    transition: Matrix
    integral: Matrix
    covariance: Matrix

    @staticmethod
    @jax.jit
    def over(matrix: Matrix, time: Scalar) -> "_Flow":
        # By doubling a tiny time. Unlike a block exponential, this cannot overflow for a stiff spring.
        def double(state: tuple, _: None) -> tuple[tuple, None]:
            change, integral, covariance = state
            carried = covariance + dot(change, covariance)
            return (
                2 * change + dot(change, change),
                2 * integral + dot(change, integral),
                covariance + carried + dot(carried, change.T),
            ), None

        step = time * 2.0**-_DOUBLINGS
        one = jnp.eye(len(matrix), dtype=matrix.dtype)
        half = matrix * (step / 2)
        first = 2 * dot(half, one + half), one + half, one + half + half.T
        change, integral, covariance = control.scan(double, first, length=_DOUBLINGS)[0]
        return _Flow(one + change, integral * step, covariance * step)


def _whitening(covariance: Matrix) -> Matrix:
    one = jnp.eye(len(covariance), dtype=covariance.dtype)
    return solve_triangular(jnp.linalg.cholesky(covariance), one, lower=True)


def _mapped(sites: Sites, matrix: Matrix, diagonal: bool) -> Sites:
    return sites.scaled(jnp.diag(matrix)) if diagonal else Scatter(dot(sites.points(), matrix.T))


class _Motion(Module):
    matrix: Matrix
    wind: PerAxis  # the drift at the origin
    costate: PerAxis  # the force that steers the mean, at the end
    duration: Scalar
    epsilon: Scalar
    diagonal: bool = eqx.field(static=True)

    def flows(self, moment: Moment) -> tuple[_Flow, _Flow]:
        return _Flow.over(self.matrix, moment.passed * self.duration), _Flow.over(
            self.matrix, moment.remaining * self.duration
        )

    def course(self, moment: Moment) -> PerAxis:
        before, after = self.flows(moment)
        return dot(before.integral, self.wind) + dot(before.covariance, dot(after.transition.T, self.costate))

    def blend(self, moment: Moment) -> Blend:
        before, after = self.flows(moment)
        carried = dot(after.transition, before.covariance)
        whole = dot(carried, after.transition.T) + after.covariance
        gain = cho_solve((jnp.linalg.cholesky(whole), True), carried).T
        kept = jnp.eye(len(gain), dtype=gain.dtype) - dot(gain, after.transition)
        covariance = dot(dot(kept, before.covariance), kept.T) + dot(dot(gain, after.covariance), gain.T)
        return Blend(dot(kept, before.transition), gain, self.epsilon * covariance)

    def transition(self, flow: _Flow, x: Sites, y: Sites) -> tuple[tuple[Sites, Sites], Scalar]:
        """The transition density from x to y, as the sites of a `gaussian` and the log of its factor."""
        whiten = _whitening(self.epsilon * flow.covariance)
        sites = _mapped(x, dot(whiten, flow.transition), self.diagonal), _mapped(y, whiten, self.diagonal)
        return sites, jnp.log(jnp.diag(whiten) / math.sqrt(2 * math.pi)).sum()


class _Between(Pairs):
    """The position about the course. `ends` go with the kernel exp(-action / ε) of centred points."""

    x: Sites
    y: Sites
    ends: Ends
    motion: _Motion
    moment: Moment

    @property
    def separable(self) -> bool:
        return self.motion.diagonal

    def blend(self) -> Blend:
        return self.motion.blend(self.moment)

    def halfway(self) -> "_Between":
        return eqx.tree_at(lambda s: s.moment, self, Moment(*(jnp.full_like(self.moment.passed, 0.5),) * 2))

    def _whole(self, x: Sites) -> tuple[tuple[Sites, Sites], Scalar]:
        return self.motion.transition(_Flow.over(self.motion.matrix, self.motion.duration), x, self.y)

    def log_kernel(self, x: Float[Array, "rows d"]) -> Float[Array, "rows m"]:
        start, end = self._whole(Scatter(x))[0]
        return log_gaussian(start.points(), end.points())

    def log_factor(self, z: Sites, forward: bool) -> Float[Array, " k"]:
        f, g, a, b = self.ends
        before, after = self.motion.flows(self.moment)
        if forward:
            (start, here), log_scale = self.motion.transition(before, self.x, z)
            return log_apply(here, start, f, a) + log_scale - self._whole(self.x)[1]
        (here, end), log_scale = self.motion.transition(after, z, self.y)
        return log_apply(here, end, g, b) + log_scale

    def log_density(self, z: Sites) -> Float[Array, " k"]:
        return self.log_factor(z, True) + self.log_factor(z, False)


class LinearTransition(Diffusion):
    kernel: Gaussian
    frozen: Gaussian | None
    offsets: tuple[Vector, Vector]
    epsilon: Scalar
    temperature: Scalar
    motion: _Motion
    origin: Compensated
    x: Sites  # each about its own mean
    y: Sites
    own: tuple[Vector, Vector]  # the offsets, less what the course accounts for

    @property
    def resizable(self) -> bool:
        return True

    def resized(self, rows: int, columns: int) -> "LinearTransition":
        return replaced(
            self,
            kernel=self.kernel.resized(rows, columns),
            frozen=self.frozen and self.frozen.resized(rows, columns),
            offsets=both_resized(self.offsets, rows, columns),
            x=self.x.resized(rows),
            y=self.y.resized(columns),
            own=both_resized(self.own, rows, columns),
        )

    def _covariance(self) -> Matrix:
        return self.epsilon * _Flow.over(self.motion.matrix, self.motion.duration).covariance

    def doubts(self, ends: Ends) -> list[Fault]:
        return []

    def log_normaliser(self) -> Scalar:
        return -jnp.log(jnp.diag(_whitening(2 * math.pi * self._covariance()))).sum()

    def finest_spread(self) -> Scalar:
        return (_whitening(self._covariance()) ** 2).sum(axis=0).max() ** -0.5

    def _between(self, ends: Ends, moment: Moment) -> _Between:
        ends = ends._replace(f=ends.f + self.own[0] / self.epsilon, g=ends.g + self.own[1] / self.epsilon)
        return _Between(self.x, self.y, ends, self.motion, moment)

    def _about_course(self, snapshot: Snapshot, moment: Moment) -> Any:
        return snapshot.sites(self.origin).map(jnp.subtract, self.motion.course(moment))

    def log_factor(self, ends: Ends, moment: Moment, points: Cloud, forward: bool) -> Float[Array, " k"]:
        z = self._about_course(points, moment)
        before, after = self.motion.flows(moment)
        force = dot(after.transition.T, self.motion.costate)
        # What the course took out of the two factors. It cancels in their product.
        steering = (dot(z.points(), force) + dot(force, dot(before.covariance, force)) / 2) / self.epsilon
        return self._between(ends, moment).log_factor(z, forward) + (-steering if forward else steering)

    def log_density(self, ends: Ends, moment: Moment, points: Cloud) -> Float[Array, " k"]:
        return self._between(ends, moment).log_density(self._about_course(points, moment))

    def drift(self, ends: Ends, moment: Moment, points: Cloud, backward: bool) -> Float[Array, "k d"]:
        free = dot(points.sites(self.origin).points(), self.motion.matrix.T) + self.motion.wind[None]
        return free + super().drift(ends, moment, points, backward)

    def marginal(self, ends: Ends, moment: Moment, grid: Grid) -> tuple[Float[Array, "..."], list[Fault]]:
        return self._between(ends, moment).cell_masses(self._about_course(grid, moment))

    def route(self, key: PRNGKeyArray, ends: Ends, rows: Array) -> tuple[Draw, Any]:
        return super().route(key, ends, rows)[0], self.x.points()[rows]

    def route_from(self, key: PRNGKeyArray, ends: Ends, points: Cloud) -> tuple[Draw, Any]:
        return super().route_from(key, ends, points)[0], points.sites(self.origin).points()

    def advance(self, key: PRNGKeyArray, trip: Trip, state: Array, before: Moment, now: Moment) -> Advanced:
        state = jnp.where(before.passed == 0, trip.route, state)
        rest = Moment(now.passed - before.passed, jnp.where(before.remaining > 0, now.remaining, 1))
        from_here, from_end, covariance = self.motion.blend(rest)
        noisy = (rest.passed > 0) & (rest.remaining > 0)
        root = noisy * jnp.linalg.cholesky(
            jnp.where(noisy, covariance, jnp.eye(len(covariance), dtype=state.dtype))
        )
        noise = jax.random.normal(key, state.shape, state.dtype)
        state = dot(state, from_here.T) + dot(self.y.points()[trip.columns], from_end.T) + dot(noise, root.T)
        from_origin = state + (self.motion.course(now) + self.origin.remainder)[None]
        return Advanced(state, from_origin + self.origin.rounded[None])
