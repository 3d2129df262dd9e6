"""How the next trial follows from a sweep. A method changes the speed, never the answer."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._arrays import Flag, Scalar, choose
from .._kernels.base import Vector


class Method(eqx.Module):
    """A rule for the move from one trial to the next."""

    anneal: eqx.AbstractVar[bool]

    @abc.abstractmethod
    def start(self, unknown: Vector) -> Any:
        """An empty memory."""

    @abc.abstractmethod
    def move(self, memory: Any, step: Vector, gradient: Vector, plain: Flag) -> tuple[Vector, Any]:
        """The move from this trial, which must be `step` if `plain`, and the new memory."""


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

    def start(self, unknown: Vector) -> None:
        return None

    def move(self, memory: None, step: Vector, gradient: Vector, plain: Flag) -> tuple[Vector, None]:
        return step, None


class _Secants(NamedTuple):
    """Recent moves, newest first, and what each changed."""

    moves: Float[Array, "memory n"]
    gradients: Float[Array, "memory n"]
    steps: Float[Array, "memory n"]
    weights: Float[Array, " memory"]  # 1 / (move · change of gradient), or 0 for an empty slot


class _Memory(NamedTuple):
    secants: _Secants
    scale: Scalar  # of the plain step, as a guess at the inverse Hessian
    step: Vector  # at the last accepted trial
    gradient: Vector
    move: Vector  # from there to the present trial
    retreats: Int[Array, ""]  # since then; negative if the present trial needs no test


class LBFGS(Method):
    """Quasi-Newton steps on the dual, with the plain iteration as preconditioner. The default.

    Each trial costs one sweep. One that overshoots is pulled back along its line, and the plain step
    takes over whenever the model fails, so a batch never waits on a line search.

    Args:
        memory: how many past steps shape the next.
        anneal: solve at a large epsilon first, and lower it in stages.

    >>> snapshots = [sb.Cloud([0.0, 1.0, 2.0]), sb.Cloud([0.5, 1.2, 3.0])]
    >>> bool(sb.solve(snapshots, sb.Brownian(0.5), method=sb.LBFGS(memory=10)).converged)
    True
    """

    memory: int = eqx.field(static=True, default=5)
    anneal: bool = eqx.field(static=True, default=True)

    def __check_init__(self) -> None:
        if self.memory < 1:
            raise ValueError(f"memory must be at least 1, not {self.memory}. sb.Sinkhorn() has none.")

    def start(self, unknown: Vector) -> _Memory:
        zero = jnp.zeros_like(unknown)
        past = jnp.zeros_like(unknown, shape=(self.memory, len(unknown)))
        secants = _Secants(past, past, past, past[:, 0])
        return _Memory(secants, jnp.ones_like(unknown[0]), zero, zero, zero, jnp.int32(-1))

    def move(self, memory: _Memory, step: Vector, gradient: Vector, plain: Flag) -> tuple[Vector, _Memory]:
        last = memory.move
        change, step_change = gradient - memory.gradient, memory.step - step
        descent, curvature = -(memory.gradient * last).sum(), (change * last).sum()
        # Only slopes are compared: in float32 the dual's value stops resolving progress long before they do.
        accepted = plain | (memory.retreats < 0) | (curvature < 1.9 * descent)

        curved = curvature > 1e-4 * jnp.abs(descent)
        newest = _Secants(last, change, step_change, 1 / jnp.where(curved, curvature, 1))
        pushed = _Secants(
            *(jnp.concatenate([n[None], o[:-1]]) for n, o in zip(newest, memory.secants, strict=True))
        )
        secants = choose(accepted & curved, pushed, memory.secants)
        stiffness = (change * step_change).sum()
        scale = jnp.where(
            accepted & curved & (stiffness > 0), jnp.maximum(curvature / stiffness, 1), memory.scale
        )

        direction = _direction(secants, scale, step, gradient)
        # On a plateau the slope does not change, and only ever longer moves get across.
        direction = jnp.where(~curved & (descent > 0), 2 * last + step, direction)
        radius = jnp.maximum(jnp.maximum(2 * jnp.abs(last), jnp.abs(step)).max(), 8)
        direction *= jnp.minimum(1, radius / jnp.abs(direction).max())
        downhill = ~plain & ((direction * gradient).sum() < 0)
        direction = jnp.where(downhill, direction, step)

        give_up = ~accepted & (memory.retreats >= 5)
        shorter = jnp.where(give_up, memory.step, jnp.clip(descent / curvature, 0.1, 0.7) * last)
        secants = secants._replace(weights=jnp.where(give_up, 0, secants.weights))
        onward = step, gradient, direction, jnp.where(downhill, jnp.int32(0), -1)
        back = memory.step, memory.gradient, shorter, jnp.where(give_up, -1, memory.retreats + 1)
        memory = _Memory(secants, jnp.where(give_up, 1, scale), *choose(accepted, onward, back))
        return jnp.where(accepted, direction, shorter - last), memory


def _direction(secants: _Secants, scale: Scalar, step: Vector, gradient: Vector) -> Vector:
    """The two-loop recursion, with the plain step in place of a fixed preconditioner times the gradient.

    The plain step is logarithmic in the marginal's error, so it stays good far from the solution.
    """

    def remove(residual: Vector, secant: _Secants) -> tuple[Vector, Scalar]:
        share = secant.weights * (secant.moves * residual).sum()
        return residual - share * secant.gradients, share

    def restore(direction: Vector, item: tuple[_Secants, Scalar]) -> tuple[Vector, None]:
        secant, share = item
        return direction - secant.moves * (
            share + secant.weights * (secant.gradients * direction).sum()
        ), None

    _, shares = lax.scan(remove, gradient, secants)
    preconditioned = scale * (step + (shares[:, None] * secants.steps).sum(axis=0))
    return lax.scan(restore, preconditioned, (secants, shares), reverse=True)[0]
