"""Learning a drift from snapshots alone.

Each snapshot is carried to the time of the next by the diffusion itself, and the field is changed to bring
the two together in energy distance. A penalty holds the field back. Its strength is the greatest under which
a fit to half of the points predicts the other half about as well as any.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._inputs.failures import BridgeError
from .._jax.module import replaced
from .._numerics.arrays import Scalar, Vector, dot
from .._numerics.padding import size_class
from .._references.drift.fields import SmoothField
from .._references.drift.flow import noisy_step
from .._references.drift.reference import Drift
from .chart import Chart
from .default_field import Velocities, Whitened, axis_scales, default_field, spline_velocities
from .energy import Sample, energy_distance
from .samples import Census

STRENGTHS = 1e-2, 1e-3, 1e-4, 1e-5, 1e-6
_BATCH = 128  # points of a snapshot, in one step
_PAIRS = 4  # of snapshots, in one step
_STEPS = 400
_LONGEST = 6  # times as many steps, in the last fit to large snapshots
_SCORINGS = 64  # batches, of which a score is the mean
_RATE = 0.05  # in coordinates, which are of size 1
_COARSER = 4  # steps of a solve, for one of a fit, which needs less accuracy
_SOFTENING = 0.1  # of a snapshot's deviation
_NARROWEST = 0.02  # of the deviation of all the snapshots together: the least that one is taken to have
_STIFFER = 10  # the penalty on the start, since splines are rougher evidence than the snapshots
_NOISE_RANGE = 1e-3, 0.3  # of a snapshot's variance, that the noise of an interval adds at the start of a fit
_MOST_LOG_MOVE = 4.0  # of epsilon from there

_DIVERGED = "The field's paths are not finite. Start from a gentler field, or raise Drift's `steps`."


class _Intervals(NamedTuple):
    """Stacked, and about a common centre."""

    starts: Sample
    ends: Sample
    departures: Vector
    durations: Vector
    scales: Float[Array, "intervals d"]  # in which to measure distances to each end


class _Model(NamedTuple):
    chart: Chart
    roughness: Vector  # of the square of each coordinate
    centre: Vector

    def at(self, coordinates: Vector) -> Any:
        bounded = jnp.clip(coordinates, -_MOST_LOG_MOVE, _MOST_LOG_MOVE)
        return self.chart.at(jnp.where(self.chart.logarithmic, bounded, coordinates))

    def penalty(self, coordinates: Vector) -> Scalar:
        return dot(self.roughness, coordinates**2)

    def misfit(self, coordinates: Vector, intervals: _Intervals, key: PRNGKeyArray) -> Scalar:
        """For a random batch."""
        reference = self.at(coordinates)
        count = -(-reference.steps // _COARSER)

        def field(t: Scalar, x: Vector) -> Vector:
            return reference.velocity(t, x + self.centre)

        def of_interval(interval: _Intervals, key: PRNGKeyArray) -> Scalar:
            keys = jax.random.split(key, 3)
            (points, weights), ends = _batch(interval.starts, keys[0]), _batch(interval.ends, keys[1])
            step = interval.durations / count
            noise = jax.random.normal(keys[2], (count, 2, *points.shape), points.dtype)
            times = interval.departures + step * jnp.arange(count, dtype=step.dtype)
            points, _ = lax.scan(
                lambda points, item: (noisy_step(field, item[0], points, step, item[1]), None),
                points,
                (times, jnp.sqrt(reference.epsilon * step / 2) * noise),
            )
            middle = dot(ends.weights, ends.points)[None]
            one, other = ((each - middle) / interval.scales[None] for each in (points, ends.points))
            return energy_distance(Sample(one, weights), Sample(other, ends.weights), _SOFTENING)

        choice, key = jax.random.split(key)
        if (total := len(intervals.durations)) > _PAIRS:
            chosen = jax.random.permutation(choice, total)[:_PAIRS]
            intervals = jax.tree.map(lambda leaf: leaf[chosen], intervals)
        return jax.vmap(of_interval)(intervals, jax.random.split(key, len(intervals.durations))).mean()

    def mismatch(self, coordinates: Vector, splines: Velocities, speeds: Vector) -> Scalar:
        found = jax.vmap(self.at(coordinates).velocity)(splines.times, splines.points)
        return (((found - splines.velocities) / speeds[None]) ** 2).sum(axis=1).mean()


def _batch(sample: Sample, key: PRNGKeyArray) -> Sample:
    if len(sample.weights) <= _BATCH:
        return sample
    # One from each of many equal shares, so that a point comes twice only if it is heavier than those.
    shares = (jnp.arange(_BATCH) + jax.random.uniform(key, (_BATCH,), sample.weights.dtype)) / _BATCH
    totals = jnp.cumsum(sample.weights)
    chosen = jnp.searchsorted(totals, shares * totals[-1]).clip(max=len(totals) - 1)
    return Sample(sample.points[chosen], jnp.full(_BATCH, 1 / _BATCH, shares.dtype))


def _descend(loss: Callable[[Vector, PRNGKeyArray], Scalar], start: Vector, steps: Array) -> Vector:
    """Adam, with a rate that falls to nothing. A batch whose paths run away is skipped."""
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99))

    def step(index: Array, both: tuple) -> tuple:
        coordinates, state = both
        gradient = jax.grad(loss)(coordinates, jax.random.fold_in(jax.random.key(0), index))
        direction, state = adam.update(jnp.where(jnp.isfinite(gradient).all(), gradient, 0), state)
        rate = _RATE * (1 + jnp.cos(jnp.pi * index / steps)) / 2
        return coordinates - rate.astype(coordinates.dtype) * jnp.asarray(direction), state

    return lax.fori_loop(0, steps, step, (start, adam.init(start)))[0]


@eqx.filter_jit
def _regressed(model: _Model, splines: Velocities, speeds: Vector, strength: Scalar) -> Vector:
    def loss(coordinates: Vector, _: PRNGKeyArray) -> Scalar:
        return model.mismatch(coordinates, splines, speeds) + _STIFFER * strength * model.penalty(coordinates)

    return _descend(loss, jnp.zeros_like(model.roughness), jnp.int32(_STEPS))


@eqx.filter_jit
def _trained(model: _Model, start: Vector, intervals: _Intervals, strength: Scalar, steps: Array) -> Vector:
    def loss(coordinates: Vector, key: PRNGKeyArray) -> Scalar:
        return model.misfit(coordinates, intervals, key) + strength * model.penalty(coordinates)

    return _descend(loss, start, steps)


@eqx.filter_jit
def _score(model: _Model, coordinates: Vector, intervals: _Intervals) -> Scalar:
    keys = jax.random.split(jax.random.key(1), _SCORINGS)
    score = lax.map(lambda key: model.misfit(coordinates, intervals, key), keys).mean()
    return jnp.where(jnp.isfinite(score), score, jnp.inf)


class Learnt(NamedTuple):
    reference: Drift
    strength: float
    loss: float
    steps: int


def learn_drift(
    reference: Drift,
    censuses: Sequence[Census],
    times: np.ndarray,
    where: Callable[[Any], Any] | None,
    strengths: Sequence[float],
    tick: Callable[[], Any],
) -> Learnt:
    dtype = reference.epsilon.dtype
    scale, duration = axis_scales(censuses), float(np.diff(times).mean())
    splines = spline_velocities(censuses, times)
    model = _model(reference, where, censuses, splines, scale, duration)
    rng = np.random.default_rng(0)
    halves = [each.halves(rng) for each in censuses]
    shares = [each.shares for each in censuses], *zip(*halves, strict=True)
    whole, *folds = _intervals(censuses, shares, times, np.asarray(model.centre), scale, dtype)
    splines, speeds = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), (splines, scale / duration))

    def trained(strength: float, intervals: _Intervals, steps: int) -> Vector:
        weight = jnp.asarray(strength, dtype)
        starts = _regressed(model, splines, speeds, weight), jnp.zeros_like(model.roughness)
        start = min(starts, key=lambda start: float(_score(model, start, intervals)))
        tick()
        return _trained(model, start, intervals, weight, jnp.int32(steps))

    def held_out(strength: float) -> float:
        """Half of the points need twice the penalty."""
        pairs = zip(folds, folds[::-1], strict=True)
        return float(
            np.mean([_score(model, trained(2 * strength, seen, _STEPS), unseen) for seen, unseen in pairs])
        )

    size = float(np.median([each.size for each in censuses]))
    strength = strengths[0]
    if len(strengths) > 1 and model.roughness.any():
        scores = np.array(list(map(held_out, strengths)))
        # About the standard error of a difference between two of them.
        slack = 2 / size / math.sqrt(2 * (len(times) - 1))
        strength = strengths[int(np.argmax(scores <= scores.min() + slack))]
    steps = int(_STEPS * np.clip(size / _BATCH, 1, _LONGEST))
    coordinates = trained(strength, whole, steps)
    if not math.isfinite(loss := float(_score(model, coordinates, whole))):
        raise BridgeError(_DIVERGED)
    found = model.at(coordinates)
    if isinstance(found.field, Whitened):
        found = replaced(found, field=found.field.plain())
    return Learnt(found, strength, loss, steps)


def _model(
    reference: Drift,
    where: Callable[[Any], Any] | None,
    censuses: Sequence[Census],
    splines: Velocities,
    scale: np.ndarray,
    duration: float,
) -> _Model:
    dtype = reference.epsilon.dtype
    chosen = _chosen(reference, where)
    if "epsilon" in chosen:
        variance = (
            np.median([each.variances().mean() for each in censuses]) or (_NARROWEST * scale.mean()) ** 2
        )
        start = np.clip(float(reference.epsilon) * duration / variance, *_NOISE_RANGE) * variance / duration
        reference = replaced(reference, epsilon=jnp.asarray(start, dtype))
    if reference.field is None or isinstance(reference.field, SmoothField):
        field, roughness = default_field(splines.points, scale, duration, reference.gradient, dtype)
        reference = replaced(reference, field=field)
        chart = Chart.of(
            reference, lambda each: (each.field.coefficients, [each.epsilon] * ("epsilon" in chosen)), dtype
        )
        roughness = np.append(np.zeros(int("epsilon" in chosen)), roughness)
    else:
        chart = Chart.of(reference, where or (lambda each: each), dtype)
        # A parameter by itself is as well told by the data as it can be by any start.
        roughness = ~chart.scalar
    return _Model(chart, jnp.asarray(roughness, dtype), jnp.asarray(splines.points.mean(axis=0), dtype))


def _chosen(reference: Drift, where: Callable[[Any], Any] | None) -> set[str]:
    """Which of "epsilon" and "field" are varied. By default both are."""
    field = jax.tree.map(lambda leaf: "field" if eqx.is_inexact_array_like(leaf) else None, reference.field)
    marked = replaced(reference, epsilon="epsilon", field="field" if reference.field is None else field)
    return set(jax.tree.leaves(where(marked) if where else marked))


def varies_field(reference: Drift, where: Callable[[Any], Any] | None) -> bool:
    return "field" in _chosen(reference, where)


def _intervals(
    censuses: Sequence[Census],
    shares: Sequence[Sequence[np.ndarray]],
    times: np.ndarray,
    centre: np.ndarray,
    scale: np.ndarray,
    dtype: Any,
) -> list[_Intervals]:
    """For each of some `shares` of the snapshots' sites."""
    size = size_class(max(len(each.shares) for each in censuses))
    rng = np.random.default_rng(0)
    # Shuffled, since a batch has a point from each run of them.
    orders = [np.resize(rng.permutation(len(each.shares)), size) for each in censuses]
    points = np.stack([each.points[order] - centre for each, order in zip(censuses, orders, strict=True)])
    deviations = np.sqrt([(each.variances() / scale**2).mean() for each in censuses[1:]])
    scales = np.outer(deviations.clip(_NARROWEST), scale)

    on_device = functools.partial(jnp.asarray, dtype=dtype)

    def of(shares: Sequence[np.ndarray]) -> _Intervals:
        pairs = zip(shares, orders, strict=True)
        weights = np.stack([each[order] * (np.arange(size) < len(each)) for each, order in pairs])
        both = on_device(points), on_device(weights)
        starts, ends = (Sample(both[0][part], both[1][part]) for part in (slice(-1), slice(1, None)))
        return _Intervals(starts, ends, on_device(times[:-1]), on_device(np.diff(times)), on_device(scales))

    return list(map(of, shares))
