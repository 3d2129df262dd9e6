"""Conjugate gradients for the singular, self-adjoint systems behind implicit derivatives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from .. import _control
from .._arrays import Flag, Scalar, choose, reduce_together, split_like
from .._batching import batch_max
from .._kernels.base import Vector


class Effort(NamedTuple):
    solved: Flag
    steps: Int[Array, ""]


class _State(NamedTuple):
    solution: Vector
    residual: Vector
    direction: Vector
    product: Scalar  # of the residual and its preconditioned self
    square: Scalar
    unfinished: Flag
    steps: Int[Array, ""]


def visible(mass: Vector) -> Array:
    """Where a mass is large enough for a linear solve to resolve. The rest follow their neighbours."""
    return mass > float(jnp.finfo(mass.dtype).eps) ** 2


class Krylov(NamedTuple):
    """When to stop a linear solve."""

    target: float  # for the residual's weighted norm
    entry_target: float  # for each of its entries, since that norm hardly sees light points
    shift: float  # keeps rounding from being divided by zero when the plan falls apart into blocks
    max_steps: Int[Array, ""]

    def solve(
        self,
        operator: Callable[[Vector], Vector],
        rhs: Vector,
        blocks: Sequence[Vector],
        returns: Callable[[], Vector] | None,
        singular: bool = True,
        burst: int = 1,
    ) -> tuple[Vector, Effort]:
        """Solve operator(x) = rhs, leaving out a constant in each block if it is `singular`.

        `blocks` holds the weights under which the operator is self-adjoint. Its diagonal is 1 - returns().
        """
        weights = jnp.concatenate(blocks)
        occupied, seen = weights > 0, visible(weights)
        diagonal = jnp.ones_like(rhs)
        if returns:
            # In a branch of its own, XLA reads the plan rather than exponentiating it again.
            diagonal -= _control.cond(batch_max(self.max_steps > 0), returns, lambda: jnp.zeros_like(rhs))
            diagonal = diagonal.clip(0, 1) + max(self.shift, 100 * float(jnp.finfo(rhs.dtype).eps))

        def deflate(vector: Vector) -> Vector:
            parts = zip(blocks, split_like(blocks, vector), strict=True)
            centred = jnp.concatenate([x - (w * x).sum() / w.sum() for w, x in parts])
            return jnp.where(occupied, centred if singular else vector, 0)

        def conjugate(state: _State, residual: Vector) -> _State:
            scaled = residual / diagonal
            weighted = weights * residual
            product, square, rough = reduce_together(
                sums=[weighted * scaled, weighted * residual],
                flags=[seen & (jnp.abs(residual) > self.entry_target)],
            )
            direction = deflate(scaled) + product / state.product * state.direction
            unfinished = (square > self.target**2) | (rough & (product > 0))
            return _State(state.solution, residual, direction, product, square, unfinished, state.steps + 1)

        def step(state: _State) -> _State:
            direction = state.direction
            image = jnp.where(occupied, operator(direction), 0)
            curvature, square = reduce_together(sums=[weights * direction * image, weights * direction**2])
            length = state.product / (jnp.maximum(curvature, 0) + self.shift * square)
            # Rounding leaves a constant in the residual, which no step could remove.
            residual = deflate(state.residual - length * (image + self.shift * direction))
            return conjugate(state._replace(solution=state.solution + length * direction), residual)

        def going(state: _State) -> Flag:
            return state.unfinished & (state.steps < self.max_steps)

        zeros, one = jnp.zeros_like(rhs), jnp.ones_like(rhs[0])
        state = conjugate(_State(zeros, zeros, zeros, one, one, jnp.array(True), jnp.int32(-1)), deflate(rhs))
        state = _control.while_loop(
            going, step if burst == 1 else lambda s: choose(going(s), step(s), s), state, burst
        )
        return state.solution, Effort(state.square <= (100 * self.target) ** 2, state.steps)
