"""Newton steps past the tolerance, because a derivative can amplify the error that it allows.

If two clusters exchange less mass than `tol`, a converged plan may have that exchange wrong many times
over, and the derivative with it. Nothing here is differentiable.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .. import _control
from .._arrays import Flag, Scalar, choose, dot, split_like
from .krylov import Krylov, visible
from .loop import Count
from .system import Potentials, System

_MOST_MOVES = 50


class _State(NamedTuple):
    potentials: Potentials
    longest: Scalar  # difference between two entries of the last move
    typical: Scalar
    moves: Count
    budget: Count  # of conjugate-gradient steps; none once the potentials have settled


def inner(weights: Potentials, left: Potentials, right: Potentials) -> Scalar:
    return jnp.stack(jax.tree.map(lambda weight, x, y: dot(weight * x, y), weights, left, right)).sum()


def floor(eps: float) -> float:
    """The residual at which linear solves stop, relative to terms of unit size."""
    return max(4 * eps, 1e-13)


def polish(system: System, potentials: Potentials, budget: Count) -> tuple[Potentials, Flag]:
    """Better potentials, and whether they have settled."""
    eps = float(jnp.finfo(potentials[0].dtype).eps)
    close = 7 * eps**0.29  # after a move this short, what is left is half its square

    def advance(state: _State) -> _State:
        linearised = system.linearise(state.potentials)
        masses = linearised.marginals
        # With this shift, rounding alone hardly causes a move that is not close.
        krylov = Krylov(floor(eps), close / 30, eps / close, state.budget)
        rhs = tuple(jnp.where(m > 0, -jnp.log(r), 0) for m, r in zip(masses, linearised.ratios, strict=True))
        move, effort = linearised.solve(rhs, krylov)
        move = tuple(jnp.where(visible(mass), part, 0) for mass, part in zip(masses, move, strict=True))
        longest, typical = (
            jnp.stack([jnp.ptp(part) for part in move]).max(),
            jnp.sqrt(inner(masses, move, move)),
        )
        # An exchange grows exponentially along a move, where the model has it growing linearly.
        damping = jnp.where(longest > 1, (1 + jnp.log(longest)) / longest, 1)
        moved = jax.tree.map(lambda old, part: old + damping * part, state.potentials, move)
        usable = effort.solved & jnp.isfinite(typical)
        noise = (longest < 0.5) & (longest > 0.7 * state.longest)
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
    state = _control.while_loop(lambda state: state.budget > 0, advance, state)
    return system.complete(state.potentials), state.typical < 0.075


def resolves_masses(system: System, potentials: Potentials, budget: Count) -> Flag:
    """Whether rounding the masses would leave the potentials nearly unchanged.

    It would not if a part of the plan is in balance, and exchanges next to nothing with the rest. The
    response to a random change of the masses finds such a part.
    """
    linearised = system.linearise(potentials)
    masses = linearised.marginals
    eps, joined = float(jnp.finfo(masses[0].dtype).eps), jnp.concatenate(masses)
    noise = jax.random.normal(jax.random.key(0), joined.shape, joined.dtype)
    probe = split_like(masses, jnp.where(visible(joined), noise * lax.rsqrt(joined), 0))
    # Each mode has a standard normal share of the probe, so the target misses one in a hundred at most.
    response, effort = linearised.solve(probe, Krylov(0.01, math.inf, 2 * eps, budget))
    return effort.solved & (
        2 * eps * inner(masses, response, response) <= 0.03 * inner(masses, response, probe)
    )
