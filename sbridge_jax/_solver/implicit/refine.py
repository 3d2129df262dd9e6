"""Newton steps past the tolerance, for derivatives that amplify the error that it allows.

If two clusters exchange less mass than `tol`, a converged plan may have that exchange wrong many times
over, and their potentials with it. Nothing here is differentiable.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._jax import control
from ..._jax.batching import batch_max
from ..._numerics.arrays import Count, Scalar, choose
from ..._numerics.reductions import largest
from ..systems.base import Potentials, System
from .conjugate_gradient import ConjugateGradient, visible

_MOST_MOVES = 50  # a damped move gains a factor of e or more, so these cross any exchange that a float holds
_CONVERGING = 0.5  # Newton's moves shrink fast once they are shorter than this
_STAGNANT = 0.7  # so one that keeps this share of the last is rounding
_ENTRY_SHARE = 1 / 30  # of a close move: the error that a light site's residual may keep


class _State(NamedTuple):
    potentials: Potentials
    longest: Scalar  # difference between two entries of the last move
    moves: Count
    budget: Count  # of conjugate-gradient steps; none once the potentials have settled


def newton_refine(system: System, potentials: Potentials, solver: ConjugateGradient) -> Potentials:
    """Potentials whose residual is within the solver's target, also where there is next to no mass."""
    eps = float(jnp.finfo(potentials[0].dtype).eps)
    # After a move this short, what is left is half its square: 0.2% in float32, and 2e-8 in float64.
    close = 7 * eps**0.29
    # With this shift, rounding alone hardly causes a move that is not close.
    solver = solver._replace(entry_target=close * _ENTRY_SHARE, shift=eps / close, undamp=jnp.array(False))

    def advance(state: _State) -> _State:
        linearised = system.linearise(state.potentials)
        masses = linearised.marginals
        rhs = tuple(jnp.where(m > 0, -jnp.log(r), 0) for m, r in zip(masses, linearised.ratios, strict=True))
        move, effort = linearised.solve(rhs, solver._replace(max_steps=state.budget))
        move = tuple(jnp.where(visible(mass), part, 0) for mass, part in zip(masses, move, strict=True))
        longest = jnp.stack([largest(part) + largest(-part) for part in move]).max()
        # An exchange grows exponentially along a move, where the model has it growing linearly.
        damping = jnp.where(longest > 1, (1 + jnp.log(longest)) / longest, 1)
        moved = jax.tree.map(lambda old, part: old + damping * part, state.potentials, move)
        usable = (state.budget > 0) & effort.solved
        noise = (longest < _CONVERGING) & (longest > _STAGNANT * state.longest)
        done = ~usable | (longest < close) | noise | (state.moves >= _MOST_MOVES)
        return _State(
            potentials=choose(usable, moved, state.potentials),
            longest=longest,
            moves=state.moves + 1,
            budget=jnp.where(done, 0, state.budget - effort.steps),
        )

    state = _State(potentials, jnp.full_like(potentials[0][0], jnp.inf), jnp.int32(0), solver.max_steps)
    state = control.while_loop(lambda state: batch_max(state.budget > 0), advance, state)
    return system.complete(state.potentials)
