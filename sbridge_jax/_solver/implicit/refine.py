"""Newton steps past the tolerance, because a derivative can amplify the error that it allows.

If two clusters exchange less mass than `tol`, a converged plan may have that exchange wrong many times
over, and the derivative with it. Nothing here is differentiable.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax import control
from ..._numerics.arrays import Count, Flag, Scalar, choose, split_like
from ..._numerics.reductions import largest, total
from ..systems.base import Potentials, System
from .conjugate_gradient import ConjugateGradient, visible

_MOST_MOVES = 50  # a damped move gains a factor of e or more, so these cross any exchange that a float holds
_SETTLED = 0.075  # a last move of this typical size leaves an error of half its square
_STAGNANT = 0.7  # Newton's moves shrink faster than this once they are under 1/2, unless they are rounding
_PROBE_TARGET = 0.01  # each mode has a standard normal share of a probe, so this misses one in a hundred
_RESOLVED = 0.03  # the most that rounding the masses may change a potential


class _State(NamedTuple):
    potentials: Potentials
    longest: Scalar  # difference between two entries of the last move
    typical: Scalar
    moves: Count
    budget: Count  # of conjugate-gradient steps; none once the potentials have settled


def inner(weights: Potentials, left: Potentials, right: Potentials) -> Scalar:
    return total(jnp.concatenate(jax.tree.map(lambda weight, x, y: weight * x * y, weights, left, right)))


def floor(eps: float) -> float:
    """The residual at which linear solves stop, relative to terms of unit size."""
    return max(4 * eps, 1e-13)


def newton_refine(system: System, potentials: Potentials, budget: Count) -> tuple[Potentials, Flag]:
    """Better potentials, and whether they have settled."""
    eps = float(jnp.finfo(potentials[0].dtype).eps)
    close = 7 * eps**0.29  # after a move this short, what is left is half its square

    def advance(state: _State) -> _State:
        linearised = system.linearise(state.potentials)
        masses = linearised.marginals
        # With this shift, rounding alone hardly causes a move that is not close.
        solver = ConjugateGradient(floor(eps), close / 30, eps / close, state.budget)
        rhs = tuple(jnp.where(m > 0, -jnp.log(r), 0) for m, r in zip(masses, linearised.ratios, strict=True))
        move, effort = linearised.solve(rhs, solver)
        move = tuple(jnp.where(visible(mass), part, 0) for mass, part in zip(masses, move, strict=True))
        longest = jnp.stack([largest(part) + largest(-part) for part in move]).max()
        typical = jnp.sqrt(inner(masses, move, move))
        # An exchange grows exponentially along a move, where the model has it growing linearly.
        damping = jnp.where(longest > 1, (1 + jnp.log(longest)) / longest, 1)
        moved = jax.tree.map(lambda old, part: old + damping * part, state.potentials, move)
        usable = effort.solved & jnp.isfinite(typical)
        noise = (longest < 0.5) & (longest > _STAGNANT * state.longest)
        done = ~usable | (longest < close) | noise | (state.moves >= _MOST_MOVES)
        return _State(
            choose(usable, moved, state.potentials),
            longest,
            jnp.where(usable, typical, jnp.inf),
            state.moves + 1,
            jnp.where(done, 0, state.budget - effort.steps),
        )

    never = jnp.full_like(potentials[0][0], jnp.inf)
    state = _State(potentials, never, never, jnp.int32(0), budget)
    state = control.while_loop(lambda state: state.budget > 0, advance, state)
    return system.complete(state.potentials), state.typical < _SETTLED


def resolves_masses(system: System, potentials: Potentials, budget: Count) -> Flag:
    """Whether rounding the masses would leave the potentials nearly unchanged.

    It would not if a part of the plan is in balance, and exchanges next to nothing with the rest. The
    response to a random change of the masses finds such a part.
    """
    linearised = system.linearise(potentials)
    masses = linearised.marginals
    eps = float(jnp.finfo(masses[0].dtype).eps)
    joined = jnp.concatenate(masses)
    noise = jax.random.normal(jax.random.key(0), joined.shape, joined.dtype)
    probe = split_like(masses, jnp.where(visible(joined), noise * lax.rsqrt(joined), 0))
    response, effort = linearised.solve(probe, ConjugateGradient(_PROBE_TARGET, math.inf, 2 * eps, budget))
    return effort.solved & (
        2 * eps * inner(masses, response, response) <= _RESOLVED * inner(masses, response, probe)
    )
