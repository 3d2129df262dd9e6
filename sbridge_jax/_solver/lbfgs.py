"""Limited-memory BFGS on the dual, with Sinkhorn's step as its preconditioner."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from .._jax import hardware
from .._numerics.arrays import Count, Flag, Scalar, Vector, choose, dot
from .._numerics.logs import log_mass, unit_mass
from .methods import Method, Turn
from .systems.base import Sweep

# Only slopes are compared: in float32 the dual's value stops resolving progress long before they do. On a
# parabola a trial is no better than its base once the curvature along it is twice the descent.
_OVERSHOT = 1.9
_FLAT = 1e-4  # of the descent. A curvature below this may be rounding, and teaches nothing
_RETREAT = 0.1, 0.7  # the least and the most of an overshooting move that is tried next
_MOST_RETREATS = 5  # before the memory is given up
_GAVE_UP = -2  # in place of a count of retreats: back at the base, from where the plain step is next
_UNTESTED = -1  # likewise: the present trial came by a plain step, which cannot overshoot
_MOST_STEEPENING = 4  # of a move's descent over the last one's. At 2, sharp grids take a quarter more sweeps
_LEAST_RADIUS = 8.0  # a move may always change a marginal by the factor exp(8)


class _Secants(NamedTuple):
    """A ring of recent moves s, with the changes y of the gradient and -z of the plain step along each."""

    vectors: Float[Array, "slots n"]  # s and z in turn
    inverse: Float[Array, "memory memory"]  # of the matrix s_i · y_j with i no newer than j; 0 where empty
    products: Float[Array, "memory memory"]  # z_i · y_j, taken to be symmetric
    gain: Scalar  # on the plain step, as a guess at the inverse Hessian


class _Base(NamedTuple):
    """The last accepted trial."""

    step: Vector
    gradient: Vector
    move: Vector  # from there to the present trial
    retreats: Count  # since then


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
    uses_diagonal: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if self.memory < 1:
            raise ValueError(f"memory must be at least 1, not {self.memory}. sb.Sinkhorn() has none.")

    def start(self, unknown: Vector) -> tuple[_Secants, _Base]:
        zero = jnp.zeros_like(unknown)
        vectors = jnp.zeros_like(unknown, shape=(2 * self.memory, len(unknown)))
        square = jnp.zeros_like(unknown, shape=(self.memory, self.memory))
        secants = _Secants(vectors, inverse=square, products=square, gain=jnp.ones_like(unknown[0]))
        return secants, _Base(step=zero, gradient=zero, move=zero, retreats=jnp.int32(_UNTESTED))

    def move(self, memory: tuple[_Secants, _Base], sweep: Sweep, turn: Turn) -> tuple[Vector, Any]:
        secants, base = memory
        step = sweep.long_step
        last = jnp.where(turn.first, 0, base.move)

        slot = lax.rem(turn.tick, jnp.int32(self.memory))
        newest = jnp.where(turn.counts, jnp.stack([last, base.step - step]), 0)
        vectors = _written(hardware.beside(secants.vectors, newest), newest, 2 * slot)
        on_gradient = dot(vectors, sweep.gradient)
        on_change = dot(vectors, sweep.gradient - base.gradient)
        curvature = _entry(on_change, 2 * slot)
        descent = curvature - _entry(on_gradient, 2 * slot)

        accepted = turn.first | turn.plain | (base.retreats < 0) | (curvature < _OVERSHOT * descent)
        give_up = ~accepted & (base.retreats >= _MOST_RETREATS)
        curved = curvature > _FLAT * jnp.abs(descent)
        secants = _updated(
            secants._replace(vectors=vectors),
            slot,
            on_change,
            learns=turn.counts & accepted & curved,
            forgets=turn.first | (turn.counts & give_up),
        )
        # A slope over the error is the mean length of a move, where the error is.
        steepest = jnp.maximum(_MOST_STEEPENING * descent, _LEAST_RADIUS * sweep.error)
        direction = _direction(secants, on_gradient, sweep, steepest)
        # On a plateau the slope does not change, and only ever longer moves get across.
        plateau = ~curved & (descent > 0)
        direction = jnp.where(plateau, 2 * last + step, direction)
        # A light site may always move as far as would give it all of the mass.
        radius = jnp.maximum(-log_mass(sweep.weight), _LEAST_RADIUS)
        radius = jnp.maximum(radius, jnp.maximum(2 * jnp.abs(last), jnp.abs(sweep.step)))
        direction = direction.clip(-radius, radius)
        plain = turn.plain | (base.retreats == _GAVE_UP)
        direction = jnp.where(plain, sweep.step, direction)

        share = jnp.clip(descent / unit_mass(curvature), *_RETREAT)
        shorter = jnp.where(give_up, 0, share * last)
        onward = _Base(step, sweep.gradient, direction, jnp.where(plain, jnp.int32(_UNTESTED), 0))
        back = base._replace(move=shorter, retreats=jnp.where(give_up, _GAVE_UP, base.retreats + 1))
        base = choose(turn.counts, choose(accepted, onward, back), base)
        return jnp.where(accepted, direction, shorter - last), (secants, base)


@custom_vmap
def _written(ring: Float[Array, "*batch slots n"], rows: Float[Array, "*batch 2 n"], first: Count) -> Array:
    return lax.dynamic_update_slice_in_dim(ring, rows, first, ring.ndim - 2, allow_negative_indices=False)


@_written.def_vmap
def _write_batch(
    size: int, batched: list[bool], ring: Array, rows: Array, first: Count
) -> tuple[Array, bool]:
    """A whole batch writes to one slot. JAX would scatter, and so read the slot too."""
    assert not batched[2]
    ring, rows = (
        part if varies else lax.broadcast(part, (size,))
        for part, varies in zip((ring, rows), batched, strict=False)
    )
    return _written(ring, rows, first), True


def _updated(secants: _Secants, slot: Count, on_change: Vector, learns: Flag, forgets: Flag) -> _Secants:
    """With the small matrices up to date, given each vector's product with the y of the newest `slot`."""
    moves, steps = on_change[0::2], on_change[1::2]
    curvature = _entry(on_change, 2 * slot)
    stiffness = _entry(on_change, 2 * slot + 1)
    new = np.arange(len(moves)) == slot
    crossing = new[:, None] | new[None]
    inverse = jnp.where(crossing | forgets, 0, secants.inverse)
    column = jnp.where(learns, (new - _times(inverse, moves)) / curvature, 0)
    products = jnp.where(learns, jnp.where(new[None], steps[:, None], steps[None]), 0)
    gain = jnp.where(learns & (stiffness > 0), jnp.maximum(curvature / stiffness, 1), secants.gain)
    return _Secants(
        vectors=secants.vectors,
        inverse=jnp.where(new[None], column[:, None], inverse),
        products=jnp.where(crossing, products, secants.products),
        gain=jnp.where(forgets, 1, gain),
    )


def _entry(vector: Vector, index: Count) -> Scalar:
    return lax.dynamic_index_in_dim(vector, index, keepdims=False, allow_negative_indices=False)


def _times(matrix: Float[Array, "memory memory"], vector: Vector) -> Vector:
    """As a sum, which fuses with its neighbours."""
    return (matrix * vector[None]).sum(axis=1)


def _direction(secants: _Secants, on_gradient: Vector, sweep: Sweep, steepest: Scalar) -> Vector:
    """The two-loop recursion in matrix form, given the product of each vector with the gradient.

    Sinkhorn's step stands for the preconditioned gradient. It is logarithmic in the marginal's error, so it
    stays good far from the solution.
    """
    vectors, inverse, products, gain = secants
    moves, steps = on_gradient[0::2], on_gradient[1::2]
    shares = _times(inverse, moves)
    diagonal = jnp.where(np.eye(len(moves), dtype=bool), inverse, 0).sum(axis=1)
    back = _times(inverse.T, shares / unit_mass(diagonal) + gain * (_times(products, shares) - steps))
    # No inner product sees a faint point, so nothing would stop it from diverging. It follows instead
    # where the plain step would take it, which does not depend on its own potential.
    faint = sweep.weight < sweep.error**2
    direction = jnp.where(faint, 1, gain) * sweep.long_step
    for k in range(len(moves)):
        s = vectors[2 * k]
        z = vectors[2 * k + 1]
        direction += jnp.where(faint, back[k], gain * shares[k]) * z - back[k] * s
    # The model may point uphill, since the preconditioner changes. The step alone never does.
    slope = gain * sweep.slope + (gain * shares * steps - back * moves).sum()
    steepest = jnp.maximum(steepest, -sweep.slope)
    return jnp.where(slope < 0, direction * jnp.minimum(1, steepest / -slope), sweep.long_step)
