"""Conjugate gradients for the singular, self-adjoint systems behind implicit derivatives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from ..._jax import control, hardware
from ..._jax.batching import batch_max
from ..._jax.packing import Packed
from ..._numerics.arrays import Count, Flag, Scalar, Vector, choose, split_like
from ..._numerics.reductions import sums

DIAGONAL_ROUNDING = 100  # in units of machine epsilon
_UNDAMPED = 0.1  # of the target: the residual that damping leaves is itself about the target
_STILL_SOLVED = 100  # times the target, for a solve that runs out of steps


class Effort(NamedTuple):
    solved: Flag
    steps: Count


class _State(NamedTuple):
    solution: Vector
    residual: Vector
    direction: Vector
    product: Scalar  # of the residual and its preconditioned self
    square: Scalar
    unfinished: Flag
    undamp: Flag  # see `ConjugateGradient`; it is still to be done
    steps: Count


def visible(mass: Vector) -> Array:
    """Where a mass is large enough for a linear solve to resolve. The rest follow their neighbours."""
    return mass > float(jnp.finfo(mass.dtype).eps) ** 2


def least_target(eps: float) -> float:
    """The residual that rounding leaves, relative to terms of unit size."""
    return max(4 * eps, 1e-13)


class ConjugateGradient(NamedTuple):
    """When to stop a linear solve."""

    target: Scalar  # for the residual's weighted norm
    entry_target: Scalar | float  # for each of its entries, since that norm hardly sees light points
    shift: float  # keeps rounding from being divided by zero when the plan falls apart into blocks
    undamp: Flag  # once finished, go on to solve for the residual that the shift leaves
    max_steps: Count

    def solve(
        self,
        operator: Callable[[Vector], Vector],
        rhs: Vector,
        guess: Vector,
        blocks: Sequence[Vector],
        diagonal: Callable[[], Vector] | None,
        singular: bool,
        terms: float,
    ) -> tuple[Vector, Effort]:
        """Solve operator(x) = rhs, leaving out a constant in each block if it is `singular`.

        `blocks` holds the weights under which the operator is self-adjoint. One product adds up `terms`.
        """
        weights = jnp.concatenate(blocks)
        occupied = weights > 0
        pivots = jnp.ones_like(rhs)
        if diagonal:
            # In a branch of its own, XLA reads the plan rather than exponentiating it again.
            pivots = control.cond(batch_max(self.max_steps > 0), diagonal, lambda: pivots).clip(0, 1)
            pivots += max(self.shift, DIAGONAL_ROUNDING * float(jnp.finfo(rhs.dtype).eps))

        def masses(vector: Vector) -> tuple[Vector, ...]:
            """What to add up for `deflated`."""
            return (*split_like(blocks, weights * vector), *blocks) if singular else ()

        def deflated(vector: Vector, totals: Sequence[Scalar]) -> Vector:
            if singular:
                means = map(jnp.divide, totals[: len(blocks)], totals[len(blocks) :])
                vector = jnp.concatenate(list(map(jnp.subtract, split_like(blocks, vector), means)))
            return jnp.where(occupied, vector, 0)

        def conjugate(state: _State, residual: Vector) -> _State:
            # Rounding leaves a constant in the residual, which no step could remove.
            residual = deflated(residual, sums(*masses(residual)) if singular else ())
            scaled = residual / pivots
            rough = visible(weights) & (jnp.abs(residual) > self.entry_target)
            product, square, rough, *totals = sums(
                weights * residual * scaled, weights * residual**2, rough, *masses(scaled)
            )
            target = jnp.where(self.undamp & ~state.undamp, _UNDAMPED * self.target, self.target)
            return _State(
                solution=state.solution,
                residual=residual,
                direction=deflated(scaled, totals) + product / state.product * state.direction,
                product=product,
                square=square,
                unfinished=(square > target**2) | ((rough > 0) & (product > 0)),
                undamp=state.undamp,
                steps=state.steps + 1,
            )

        def going(state: _State) -> Flag:
            return (state.unfinished | state.undamp) & (state.steps < self.max_steps)

        def step(state: _State) -> _State:
            direction = state.direction
            image = jnp.where(occupied, operator(direction), 0)
            curvature, square = sums(weights * direction * image, weights * direction**2)
            length = state.product / (jnp.maximum(curvature, 0) + self.shift * square)
            # The first step goes to the guess, and the one that undamps stands still. Both start afresh.
            first = state.steps < 0
            undamping = ~state.unfinished
            length = jnp.where(first, 1, jnp.where(undamping, 0, length))
            residual = state.residual - length * (image + self.shift * direction)
            residual += jnp.where(undamping, self.shift * state.solution, 0)
            moved = state._replace(
                solution=state.solution + length * direction,
                product=jnp.where(first | undamping, jnp.inf, state.product),
                undamp=state.undamp & ~undamping,
            )
            return choose(going(state), conjugate(moved, residual), state)

        one = jnp.ones_like(rhs[0])
        start = _State(
            solution=jnp.zeros_like(rhs),
            residual=rhs,
            direction=jnp.where(occupied, guess, 0),
            product=one,
            square=one,
            unfinished=jnp.array(True),
            undamp=self.undamp,
            steps=jnp.int32(-1),
        )
        state = control.counted_loop(
            lambda _, packed: batch_max(going(packed.unpacked())),
            lambda _, packed: Packed(step(packed.unpacked())),
            jnp.int32(0),
            Packed(start),
            hardware.inner_iterations(terms),
        )[1].unpacked()
        return state.solution, Effort(state.square <= (_STILL_SOLVED * self.target) ** 2, state.steps)
