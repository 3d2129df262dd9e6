"""The reference, and its kernel."""

import math
import operator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._inputs.alignment import with_coordinates
from ..._inputs.conversion import as_parameter, repair
from ..._inputs.failures import Fault, Status
from ..._inputs.labels import Labelling, Labels, pandas
from ..._inputs.sites import Scatter
from ..._inputs.snapshots import Cloud
from ..._jax import hardware
from ..._jax.batching import pooled
from ..._jax.module import replaced
from ..._jax.traced import Traced, as_pytree
from ..._kernels.gaussian.entries import FEW_AXES
from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.logs import reach
from ..base import MOST_LOST, Segment, Shape, checked_positive, is_far, moments
from ..costs import TracedCost
from ..gibbs import LARGEST_PADDED, GibbsTransition
from ..labelled import ParameterLabels, WithLabels
from ..markov import Markov
from ..reduced import held, streamed
from .flow import Point, Points, applied, log_determinants, whitening
from .transition import DriftTransition, Motion

_MOST_ERROR = 0.1  # of a noiseless path, by a third-order estimate and in deviations of the noise
_NEGLIGIBLE = 1e-4  # the share of the mass whose paths may be less accurate than that

_UNLEARNT = (
    "This Drift has no field yet. Give it one, or learn one: sb.fit(marginals, sb.Drift(epsilon), times=...)."
)
_TOO_FEW_STEPS = (
    "Drift cannot follow the field over this time: raise its `steps`. If that does not help, the field is "
    "not finite somewhere, or carries points off to infinity."
)
_STRETCHED = (
    "The field stretches space too much over this time for this precision. Use float64, or closer times."
)
_FAR = (
    "The snapshots are too far from the origin for the field to tell their points apart in float32. Subtract "
    "a common centre, and write the field about it, or use float64."
)


class Drift(Markov, WithLabels):
    """Diffusion with any drift, dX = field(t, X) dt + √ε dW, in its linear noise approximation.

    From each point of a snapshot, the path with no noise is followed to the next snapshot's time, and the
    field is linearised about that path. That is exact for a linear field, and otherwise good while the
    field's slope changes little across the noise. Past the last snapshot, `sample` follows the diffusion
    itself.

    Args:
        epsilon: the diffusion, in length² per time.
        field: a function, or a callable pytree such as an Equinox module, from a time and a point of shape
            `(d,)` to a velocity of that shape. By default it is a smooth one, which `fit` must learn first.
        gradient: the field returns a scalar potential, and the drift is minus its gradient.
        steps: Runge-Kutta steps from one snapshot to the next. If they are too few the solve fails.
        coordinates: the names of a point's entries, by which labelled snapshots are put in that order.

    >>> wells = sb.Drift(0.01, lambda t, x: x - x**3)
    >>> bridge = sb.solve([sb.Cloud([0.1]), sb.Cloud([0.9])], wells, times=[0, 3])
    >>> paths = bridge.sample(jax.random.key(0), 1000, [1.5, 9.0])  # between the snapshots, and past them
    >>> np.asarray(paths.mean(axis=0), float).round(1).tolist()
    [[0.4], [1.0]]
    """

    epsilon: Scalar
    field: Any
    gradient: bool = eqx.field(static=True)
    steps: int = eqx.field(static=True)
    labels: ParameterLabels = eqx.field(static=True, repr=False)
    symmetric: ClassVar[bool] = False

    def __init__(
        self,
        epsilon: Any,
        field: Any = None,
        *,
        gradient: bool = False,
        steps: Any = 32,
        coordinates: Any = None,
    ) -> None:
        if not (field is None or callable(field)):
            raise TypeError(f"field must be a callable of (t, x), not {type(field).__name__}.")
        if operator.index(steps) < 1:
            raise ValueError(f"steps must be at least 1, not {steps}.")
        self.epsilon = as_parameter(epsilon, "epsilon")
        self.field = None if field is None else as_pytree(field)
        self.gradient = gradient
        self.steps = operator.index(steps)
        self.labels = _named(coordinates)

    def with_coordinates(self, names: Any) -> "Drift":
        return replaced(self, labels=_named(names))

    def roles(self) -> dict[str, str]:
        return {}

    def aligned(self, start: Labelling, end: Labelling) -> "Drift":
        return self

    @property
    def fixed_coordinates(self) -> Labels | None:
        return self.labels[0][1][0] if self.labels else None

    @property
    def coordinates(self) -> list | None:
        return self.fixed_coordinates.index.tolist() if self.fixed_coordinates else None

    def at(self, t: Any, points: Any) -> Float[Array, "k d"]:
        """The drift at time `t`, a number, and at `points` of shape `(k, d)`."""
        cloud: Any = with_coordinates(Cloud(points), self.fixed_coordinates, "points", "the field")
        return _drift_at(self, jnp.asarray(t, cloud.points.dtype), cloud.points)

    def velocity(self, t: Scalar, x: Point) -> Point:
        if self.field is None:
            raise ValueError(_UNLEARNT)

        def checked(x: Point) -> Array:
            value = jnp.asarray(self.field(t, x), x.dtype)
            shape = () if self.gradient else x.shape
            if value.size != math.prod(shape):
                raise ValueError(
                    f"Drift's field must return shape {shape} for a point of shape {x.shape}, but returned "
                    f"{value.shape}. With gradient=True it returns a potential, and otherwise a velocity."
                )
            return value.reshape(shape)

        return -jax.grad(checked)(x) if self.gradient else checked(x)

    def learned(self) -> Any:
        return self.field if jax.tree.leaves(self.field) else self.epsilon

    def positive(self) -> tuple[Any, ...]:
        return (self.epsilon,)

    def checked(self) -> tuple["Drift", list[Fault]]:
        epsilon, fault = checked_positive(self.epsilon, "epsilon")
        return replaced(self, epsilon=epsilon), [fault]

    def padded(self, shape: Shape, padded: Shape) -> "Drift | None":
        return self if math.prod(padded) <= min(LARGEST_PADDED, hardware.sizes().dense) else None

    def connect(self, pair: Segment, closed: bool) -> tuple[DriftTransition, list[Fault]]:
        start, end = pair.snapshots
        if start.dimension != end.dimension:
            raise ValueError(f"The snapshots differ in dimension: {start.dimension} and {end.dimension}.")
        masses = lax.stop_gradient((start.probabilities(), end.probabilities()))
        a, _ = pooled(masses, lax.stop_gradient((start.sites(), end.sites())))
        spread = moments(start, a)
        origin, duration = spread[0], pair.durations[0]
        limit = lax.stop_gradient(jnp.sqrt(self.epsilon * duration)) * reach(a.dtype)
        x, y = (each.sites(origin).points().clip(-limit, limit) for each in pair.snapshots)
        field = Traced.of(self.velocity, self.field, duration, x[0])
        motion = Motion(field, origin, pair.departures[0], duration, self.steps)

        # A site whose path runs away must not spoil the others, if it is empty, nor a batch if it is not.
        runs_away = ~(jnp.abs(lax.stop_gradient(motion).flow(lax.stop_gradient(x))) <= 2 * limit).all(axis=1)
        x = jnp.where(runs_away[:, None], lax.stop_gradient(x[jnp.argmax(a * ~runs_away)])[None], x)
        course = motion.course(x)
        sound = jnp.isfinite(whitening(lax.stop_gradient(course.covariance))).all(axis=(1, 2))
        whiten = whitening(repair(course.covariance, sound[:, None, None], np.eye(start.dimension)))
        means = repair(course.mean, sound[:, None], 0)

        rows = jnp.column_stack([means, whiten.reshape(len(x), -1)])
        form = held if len(x) * len(y) <= hardware.sizes().dense else streamed
        reduced = form(TracedCost.of(_action, rows, y), rows, y, masses, lax.stop_gradient(self.epsilon))
        log_scales = log_determinants(whiten)
        log_scale = dot(start.probabilities(), log_scales)
        offsets = reduced.offsets[0] - self.epsilon * (log_scales - log_scale), reduced.offsets[1]
        gibbs = GibbsTransition(reduced.kernel, offsets, self.epsilon, self.epsilon)  # pyright: ignore[reportCallIssue]

        whiten, errors, noise = lax.stop_gradient((whiten, course.error, jnp.sqrt(self.epsilon)))
        finest = noise * dot(a, (whiten**2).sum(axis=1).max(axis=1) ** -0.5)
        inexact = ~(jnp.abs(applied(whiten, errors)).max(axis=1) <= _MOST_ERROR * noise)
        spacing = jnp.finfo(a.dtype).eps * jnp.abs(origin.rounded)
        return DriftTransition(gibbs, motion, Scatter(x), Scatter(y), log_scale, finest), [  # pyright: ignore[reportCallIssue]
            Fault((is_far(spread) & (spacing > MOST_LOST * finest)).any(), Status.precision, _FAR),
            Fault(_share(masses[0], runs_away | inexact) > _NEGLIGIBLE, Status.resolution, _TOO_FEW_STEPS),
            Fault(_share(masses[0], ~sound) > _NEGLIGIBLE, Status.precision, _STRETCHED),
        ]


def _named(coordinates: Any) -> ParameterLabels:
    return () if coordinates is None else ((("field", None), (Labels(pandas().Index(list(coordinates))),)),)


@eqx.filter_jit
def _drift_at(reference: Drift, t: Scalar, points: Points) -> Points:
    return jax.vmap(reference.velocity, (None, 0))(t, points)


def _share(mass: Vector, chosen: Array) -> Scalar:
    return jnp.where(chosen, mass, 0).sum()


def _action(row: Vector, y: Point) -> Scalar:
    """A row holds the end of a noiseless path, and then the whitening of the noise about it."""
    d = len(y)
    mean, whiten = row[:d], row[d:].reshape(d, d)
    if d > FEW_AXES:
        return ((dot(whiten, y) - dot(whiten, mean)) ** 2).sum() / 2
    gaps = [sum(whiten[i, k] * (y[k] - mean[k]) for k in range(i + 1)) for i in range(d)]
    return jnp.asarray(sum(gap**2 for gap in gaps)) / 2
