"""How the next trial follows from a sweep. A method changes the speed, never the answer."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .. import _control
from .._arrays import Flag, Scalar, choose, dot, reduce_together
from .._hardware import beside
from .._kernels.base import Vector
from .system import Sweep

_GAVE_UP = -2  # in place of a count of retreats: back at the base, from where the plain step is next


class Turn(NamedTuple):
    """The circumstances of one move."""

    tick: Int[Array, ""]  # counts the moves, and is the same across a batch
    hot: Flag  # the stage is not the last; also the same across a batch
    counts: Flag  # if not, the sweep means nothing and the move is not made
    first: Flag  # the memory is of another problem
    plain: Flag  # the move must be the plain step
    unbroken: bool  # the move is part of a burst, where a branch would wait for the host


class Method(eqx.Module):
    """A rule for the move from one trial to the next."""

    anneal: eqx.AbstractVar[bool]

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

    def start(self, unknown: Vector) -> None:
        return None

    def move(self, memory: None, sweep: Sweep, turn: Turn) -> tuple[Vector, None]:
        return sweep.step, None


class _Secants(NamedTuple):
    """A ring of recent moves s, the changes y of the gradient and -z of the plain step along each."""

    vectors: Float[Array, "slots n"]  # s and z in turn
    inverse: Float[Array, "memory memory"]  # of the matrix s_i · y_j with i no newer than j; 0 where empty
    products: Float[Array, "memory memory"]  # z_i · y_j, taken to be symmetric


class _Base(NamedTuple):
    """The last accepted trial."""

    step: Vector
    gradient: Vector
    move: Vector  # from there to the present trial
    retreats: Int[Array, ""]  # since then; negative if the present trial needs no test
    returns: Vector  # as last measured
    scale: Scalar  # of the plain step, as a guess at the inverse Hessian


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

    def start(self, unknown: Vector) -> tuple[_Secants, _Base]:
        zero = jnp.zeros_like(unknown)
        square = jnp.zeros_like(unknown, shape=(self.memory, self.memory))
        secants = _Secants(jnp.zeros_like(unknown, shape=(2 * self.memory, len(unknown))), square, square)
        return secants, _Base(zero, zero, zero, jnp.int32(-1), zero, jnp.ones_like(unknown[0]))

    def move(
        self, memory: tuple[_Secants, _Base], sweep: Sweep, turn: Turn
    ) -> tuple[Vector, tuple[_Secants, _Base]]:
        secants, base = memory
        returns = _returns(sweep, turn, base.returns)
        step = sweep.step if sweep.returns is None else _jacobi_step(sweep, returns)
        gradient, last = sweep.gradient, jnp.where(turn.first, 0, base.move)
        change, step_change = gradient - base.gradient, base.step - step
        descent, curvature, stiffness, last_length = reduce_together(
            sums=[-base.gradient * last, change * last, change * step_change], maxima=[jnp.abs(base.move)]
        )
        radius = jnp.maximum(jnp.where(turn.first, 0, 2 * last_length), sweep.longest)
        # Only slopes are compared: in float32 the dual's value stops resolving progress long before they do.
        accepted = turn.first | turn.plain | (base.retreats < 0) | (curvature < 1.9 * descent)
        give_up = ~accepted & (base.retreats >= 5)
        curved = curvature > 1e-4 * jnp.abs(descent)
        learns, forgets = turn.counts & accepted & curved, turn.first | (turn.counts & give_up)
        secants = _record(secants, turn.tick, learns, forgets, last, change, step_change, curvature)
        scale = jnp.where(learns & (stiffness > 0), jnp.maximum(curvature / stiffness, 1), base.scale)
        scale = jnp.where(forgets, 1, scale)

        direction = _direction(secants, scale, sweep._replace(step=step))
        # On a plateau the slope does not change, and only ever longer moves get across.
        direction = jnp.where(~curved & (descent > 0), 2 * last + step, direction)
        slope, length = reduce_together(sums=[direction * gradient], maxima=[jnp.abs(direction)])
        downhill = ~turn.plain & (base.retreats != _GAVE_UP) & (slope < 0)
        direction = jnp.where(
            downhill, direction * jnp.minimum(1, jnp.maximum(radius, 8) / length), sweep.step
        )

        shorter = jnp.where(give_up, 0, jnp.clip(descent / curvature, 0.1, 0.7) * last)
        onward = _Base(step, gradient, direction, jnp.where(downhill, jnp.int32(0), -1), returns, scale)
        back = _Base(
            base.step, base.gradient, shorter, jnp.where(give_up, _GAVE_UP, base.retreats + 1), returns, scale
        )
        base = choose(turn.counts, choose(accepted, onward, back), base)
        return jnp.where(accepted, direction, shorter - last), (secants, base)


def _returns(sweep: Sweep, turn: Turn, last: Vector) -> Vector:
    """`Sweep.returns`, measured only now and then since that costs a sweep or two."""
    if (measure := sweep.returns) is None:
        return last
    due = (turn.tick % 8 == 4) & (~turn.hot | (turn.tick > 32))
    latest = jnp.where(due, measure(), last) if turn.unbroken else _control.cond(due, measure, lambda: last)
    return jnp.where(turn.first, 0, jnp.nan_to_num(latest).clip(0, 1))


def _jacobi_step(sweep: Sweep, returns: Vector) -> Vector:
    """The plain step, lengthened where most of a point's mass comes from places that feed only it.

    Near the solution this divides by the diagonal of the Jacobian. Far from it, the logarithm and the
    error keep the step short.
    """
    slack = 1 - returns + 100 * jnp.finfo(returns.dtype).eps + sweep.error
    return sweep.step + returns * jnp.sign(sweep.step) * jnp.log1p(jnp.abs(sweep.step) / slack)


def _record(
    secants: _Secants,
    tick: Array,
    learns: Flag,
    forgets: Flag,
    move: Vector,
    change: Vector,
    step_change: Vector,
    curvature: Scalar,
) -> _Secants:
    """Overwrite the oldest secant. A whole batch writes to one slot, which is far cheaper than a scatter."""
    slot = lax.rem(tick, jnp.int32(len(secants.inverse)))
    newest = jnp.where(learns, jnp.stack([move, step_change]), 0)
    vectors = lax.dynamic_update_slice_in_dim(
        beside(secants.vectors, newest), newest, 2 * slot, 0, allow_negative_indices=False
    )
    on_moves, on_steps = jnp.where(learns, _project(vectors, change), 0)
    new = jnp.arange(len(secants.inverse)) == slot
    crossing = new[:, None] | new[None]
    inverse = jnp.where(crossing | forgets, 0, secants.inverse)
    column = jnp.where(learns, (new - _times(inverse, on_moves)) / curvature, 0)
    products = jnp.where(new[None], on_steps[:, None], on_steps[None])
    return _Secants(
        vectors,
        jnp.where(new[None], column[:, None], inverse),
        jnp.where(crossing, products, secants.products),
    )


def _times(matrix: Float[Array, "memory memory"], vector: Float[Array, " memory"]) -> Float[Array, " memory"]:
    """Written out, because a batch of tiny reductions is slow."""
    return sum((matrix[:, k] * vector[k] for k in range(1, len(vector))), matrix[:, 0] * vector[0])


def _project(vectors: Float[Array, "slots n"], onto: Vector) -> Float[Array, "2 memory"]:
    return dot(vectors, onto).reshape(-1, 2).T


def _direction(secants: _Secants, scale: Scalar, sweep: Sweep) -> Vector:
    """The two-loop recursion in matrix form, with the plain step for the preconditioned gradient.

    The plain step is logarithmic in the marginal's error, so it stays good far from the solution.
    """
    vectors, inverse, products = secants
    on_moves, on_steps = _project(vectors, sweep.gradient)
    shares = _times(inverse, on_moves)
    diagonal = _times(jnp.where(jnp.eye(len(inverse), dtype=bool), inverse, 0), jnp.ones_like(shares))
    source = shares / jnp.where(diagonal > 0, diagonal, 1)
    source += scale * (_times(products, shares) - on_steps)
    back = _times(inverse.T, source)

    def combine(of_moves: Array, of_steps: Array) -> Vector:
        return dot(jnp.stack([of_moves, of_steps], axis=1).ravel(), vectors)

    # No inner product sees a faint point, so nothing would stop it from diverging. It follows instead
    # where the plain step would take it, which does not depend on its own potential.
    faint = sweep.weight < sweep.error**2
    full = scale * sweep.step + combine(-back, scale * shares)
    return jnp.where(faint, sweep.step + combine(-back, back), full)
