"""How the next trial follows from a sweep. A method changes the speed, never the answer."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from .._jax.module import Module
from .._numerics.arrays import Count, Flag, Vector
from .systems.base import Potentials, Sweep


class Turn(NamedTuple):
    """The circumstances of one move."""

    tick: Count  # counts the moves, and is the same across a batch
    counts: Flag  # if not, the sweep means nothing and the move is not made
    first: Flag  # the memory is of another epsilon scale
    plain: Flag  # the move must be the plain step
    anchors: Potentials  # the stage's


class Method(Module):
    """A rule for the move from one trial to the next."""

    anneal: eqx.AbstractVar[bool]
    uses_diagonal: eqx.AbstractClassVar[bool]

    @abc.abstractmethod
    def start(self, unknown: Vector) -> Any:
        """An empty memory."""

    @abc.abstractmethod
    def move(self, memory: Any, sweep: Sweep, turn: Turn) -> tuple[Vector, Any]:
        """The move from this trial, and the new memory."""


class Sinkhorn(Method):
    """The plain iteration: match each snapshot in turn. For teaching, and as a baseline.

    Its error falls by a constant factor in each step: the square of the largest correlation that the
    plan allows between a function of the start and a function of the end.

    Args:
        anneal: solve at a large epsilon first, and lower it in stages.

    >>> snapshots = [sb.Cloud([0.0, 1.0, 2.0]), sb.Cloud([0.5, 1.2, 3.0])]
    >>> bool(sb.solve(snapshots, sb.Brownian(0.5), method=sb.Sinkhorn()).converged)
    True
    """

    anneal: bool = eqx.field(static=True, default=False)
    uses_diagonal: ClassVar[bool] = False

    def start(self, unknown: Vector) -> None:
        return None

    def move(self, memory: None, sweep: Sweep, turn: Turn) -> tuple[Vector, None]:
        return sweep.step, None


# A plain step would turn each mode of the error into -λ times itself, with λ in [0, 1]. A share s of it
# leaves 1 - s(1 + λ), which for this share is at most 0.4.
_AVERAGED = 0.6


class Symmetric(Method):
    """For a snapshot against itself: move g toward the f that it implies. Its rate ignores epsilon."""

    anneal: ClassVar[bool] = False
    uses_diagonal: ClassVar[bool] = False

    def start(self, unknown: Vector) -> None:
        return None

    def move(self, memory: None, sweep: Sweep, turn: Turn) -> tuple[Vector, None]:
        f, g = jax.tree.map(jnp.add, sweep.potentials, turn.anchors) if turn.anchors else sweep.potentials
        return jnp.where(turn.plain, sweep.step, jnp.where(sweep.weight > 0, _AVERAGED * (f - g), 0)), None
