"""Conjugate gradients for the singular, self-adjoint systems behind implicit derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from .._arrays import Flag, Scalar
from .._kernels.base import Vector
from .loop import Count


class _State(NamedTuple):
    solution: Vector
    residual: Vector
    direction: Vector
    square: Scalar
    steps: Count


def conjugate_gradients(
    operator: Callable[[Vector], Vector], rhs: Vector, weights: Vector, max_steps: Count
) -> tuple[Vector, Flag]:
    """Solve operator(x) = rhs, where rhs came from terms of unit norm and constants are in the null space.

    The iteration runs down to rounding. Two clusters that exchange little mass give a part of `rhs`
    that is as small as the exchange, yet a part of x that is not small at all.
    """
    eps = float(jnp.finfo(rhs.dtype).eps)
    target = max(8 * eps, 1e-13)

    def inner(left: Vector, right: Vector) -> Scalar:
        return (weights * left * right).sum()

    def deflate(vector: Vector) -> Vector:
        return jnp.where(weights > 0, vector - (weights * vector).sum() / weights.sum(), 0)

    def step(state: _State) -> _State:
        # The shift keeps rounding from being divided by zero when the plan falls apart into blocks.
        image = deflate(operator(state.direction)) + eps / 4 * state.direction
        curvature = jnp.maximum(
            inner(state.direction, image), eps / 4 * inner(state.direction, state.direction)
        )
        length = state.square / curvature
        residual = state.residual - length * image
        square = inner(residual, residual)
        direction = residual + square / state.square * state.direction
        return _State(state.solution + length * state.direction, residual, direction, square, state.steps + 1)

    rhs = deflate(rhs)
    state = _State(jnp.zeros_like(rhs), rhs, rhs, inner(rhs, rhs), jnp.int32(0))
    state = lax.while_loop(lambda state: (state.square > target**2) & (state.steps < max_steps), step, state)
    return state.solution, state.square <= (100 * target) ** 2
