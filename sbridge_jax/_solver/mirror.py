"""A snapshot against itself, where a symmetric kernel makes the two potentials equal."""

import equinox as eqx
import jax.numpy as jnp

from .. import _control
from .._arrays import Flag, choose
from .._batching import batch_max
from .._failures import Status
from .._kernels.base import Vector
from .batch import run
from .loop import Settings, Solution
from .methods import Method, Turn
from .system import Sweep, System

_MOST_STEPS = 60


class Averaging(Method):
    """Move g toward the f that it implies. Each step halves the error or better, whatever epsilon is."""

    anneal: bool = eqx.field(static=True, default=False)

    def start(self, unknown: Vector) -> None:
        return None

    def move(self, memory: None, sweep: Sweep, turn: Turn) -> tuple[Vector, None]:
        f, g = sweep.potentials
        move = jnp.where(sweep.weight > 0, 0.6 * (f - g), 0)
        return jnp.where(turn.plain, sweep.step, move), None


def run_mirrored(pair: System, settings: Settings, symmetric: bool) -> tuple[Solution, Flag]:
    """Solve a pair whose masses are equal, and say whether the potentials came out equal too.

    If the kernel is not known to be `symmetric`, the usual method takes over wherever averaging fails.
    """
    steps = jnp.minimum(settings.max_steps, _MOST_STEPS)
    solution = run(pair, eqx.tree_at(lambda s: (s.method, s.max_steps), settings, (Averaging(), steps)), None)
    mirrored = solution.status == Status.converged
    if symmetric:
        return solution, mirrored
    general = _control.cond(batch_max(~mirrored), lambda: run(pair, settings, None), lambda: solution)
    return choose(mirrored, solution, general), mirrored
