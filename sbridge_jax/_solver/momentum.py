"""Fixed points of a slowly contracting map, and their derivatives.

The iteration has Nesterov's momentum, which starts again when it points against the step: see O'Donoghue and
Candès, arXiv:1204.3982. Where the map is nearly flat in many directions, this gains where Anderson's
method stalls.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._jax import control
from .._jax.rules import differentiated_by
from .._numerics.arrays import Count, Scalar, Vector, dot

_SETBACK = 4  # times the least error so far. Past it the momentum is dropped
_LINEAR_TOL = 1e-3  # relative
_LINEAR_STEPS = 200


class Image(NamedTuple):
    value: Vector
    scales: Vector  # by which each entry of a residual counts
    error: Scalar  # of the argument. It is -inf if the map has failed, and the search should stop


class Found(NamedTuple):
    point: Vector
    error: Scalar


class _State(NamedTuple):
    steps: Count
    trial: Vector
    image: Vector  # of the last trial
    run: Scalar  # steps since the last restart
    least: Scalar  # error among those
    best: Found


def fixed_point(step: Callable[[Vector], Image], start: Vector, tol: Any, max_steps: Any) -> Found:
    """The point with the least error. It is not differentiable: see `implicitly`."""

    def advance(state: _State) -> _State:
        image, scales, error = step(state.trial)
        setback = (state.run > 1) & ~((error < _SETBACK * state.least) & jnp.isfinite(image).all())
        image = jnp.where(setback, state.image, image)
        momentum = image - state.image
        overshot = dot(scales * (image - state.trial), scales * momentum) < 0
        run = jnp.where(setback | overshot, 0, state.run)
        better = error < state.best.error
        return _State(
            steps=state.steps + 1,
            trial=image + run / (run + 3) * momentum,
            image=image,
            run=run + 1,
            least=jnp.where(run > 0, jnp.fmin(error, state.least), error),
            best=Found(jnp.where(better, state.trial, state.best.point), jnp.fmin(error, state.best.error)),
        )

    def going(state: _State) -> Array:
        return (state.best.error > tol) & (state.steps < max_steps) & jnp.isfinite(state.trial).all()

    unknown = jnp.full((), jnp.inf, start.dtype)
    first = _State(jnp.int32(0), start, start, jnp.zeros_like(unknown), unknown, Found(start, unknown))
    return control.while_loop(going, advance, first).best


def implicitly(step: Callable[[Any, Vector], Image], inputs: Any, point: Vector) -> Vector:
    """A fixed `point` of `step(inputs, ·)`, with the derivative in the `inputs` that keeps it so."""
    arrays, rest = eqx.partition(inputs, eqx.is_array)

    def image(arrays: Any, point: Vector) -> tuple[Vector, Vector]:
        value, scales, _ = step(eqx.combine(arrays, rest), point)
        return value, scales

    def rule(primals: tuple, tangents: tuple) -> tuple[Vector, Vector]:
        arrays, point = primals[0], attached(*primals)
        push = eqx.filter_jvp(lambda arrays: image(arrays, point)[0], (arrays,), tangents[:1])[1]
        _, slope, scales = jax.linearize(lambda point: image(arrays, point), point, has_aux=True)
        scales = lax.stop_gradient(scales)
        # In these units plain norms suit both this system and its transpose.
        scaled = lax.custom_linear_solve(
            lambda change: change - scales * slope(change / scales), scales * push, _linear, _linear
        )
        return point, scaled / scales

    @differentiated_by(rule)
    def attached(arrays: Any, point: Vector) -> Vector:
        return point

    return attached(arrays, lax.stop_gradient(point))


def _linear(operator: Callable[[Vector], Vector], target: Vector) -> Vector:
    size = jnp.abs(target).max()
    unit = target / jnp.where(size > 0, size, 1)

    def step(trial: Vector) -> Image:
        residual = unit - operator(trial)
        return Image(trial + residual, jnp.ones_like(unit), jnp.linalg.norm(residual))

    return size * fixed_point(step, unit, _LINEAR_TOL * jnp.linalg.norm(unit), _LINEAR_STEPS).point
