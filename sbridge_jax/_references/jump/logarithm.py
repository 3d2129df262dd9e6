"""The rates of the chain that gives a table of flows: the logarithm of its matrix of shares."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jax import control
from ..._jax.batching import batch_max
from ..._jax.eager import is_eager
from ..._numerics.arrays import Flag, Vector, dot
from .exponential import Square, fastest, log_transitions

_MOST_MISSED = 0.25  # of the movers, by rates that are to reproduce a table
_BLOCKS = 4  # of three terms in the series, each of which takes one product
_NODES = 48  # of the quadrature: right to 1e-8 for eigenvalues down to 0.01


def rates_of(counts: Square) -> tuple[Square, Flag]:
    """Over the time that the table spans, and whether they reproduce it."""
    change, totals, few_move = _change(counts)
    if is_eager((few_move, change)):
        # Only the branch that is taken is then compiled.
        return (_by_series if few_move else _by_quadrature)(change, totals)
    return control.cond(batch_max(~few_move), _by_quadrature, _by_series, change, totals)


@jax.jit
def _change(counts: Square) -> tuple[Square, Vector, Flag]:
    """The shares less the identity, each row's total, and whether the series serves."""
    totals = counts.sum(axis=1)
    moves = jnp.fill_diagonal(counts, 0, inplace=False) / jnp.where(totals > 0, totals, 1)[:, None]
    leaving = moves.sum(axis=1)
    # Twice the most that leave bounds the norm, whose power is then the error beside the first term.
    bound = (2 * leaving.max()) ** (3 * _BLOCKS) / (3 * _BLOCKS + 1)
    return moves - jnp.diag(leaving), totals, bound <= 4 * jnp.finfo(counts.dtype).eps


@jax.jit
def _by_series(change: Square, totals: Vector) -> tuple[Square, Flag]:
    """Where so few move, the moves that a chain cannot leave out are far fewer than may be missed."""
    second = dot(change, change)
    third = dot(second, change)

    def block(index: int) -> Square:
        terms = enumerate((change, second, third), 3 * index + 1)
        return sum(((-1) ** (k + 1) / k * power for k, power in terms), jnp.zeros_like(change))

    logarithm = block(_BLOCKS - 1)
    for index in reversed(range(_BLOCKS - 1)):
        logarithm = block(index) + dot(third, logarithm)
    return _as_rates(logarithm, change), jnp.array(True)


@jax.jit
def _by_quadrature(change: Square, totals: Vector) -> tuple[Square, Flag]:
    """log(I + E) is the integral of (I + tE)⁻¹E over t from 0 to 1."""
    one = jnp.eye(len(change), dtype=change.dtype)
    nodes, weights = (part.astype(change.dtype) for part in np.polynomial.legendre.leggauss(_NODES))

    @jax.checkpoint
    def add(total: Square, node: tuple) -> tuple[Square, None]:
        return total + node[1] * jnp.linalg.solve(one + node[0] * change, change), None

    rates = _as_rates(control.scan(add, jnp.zeros_like(change), ((nodes + 1) / 2, weights / 2))[0], change)
    fixed = lax.stop_gradient(rates)
    usable = fixed.sum(axis=1).max() <= fastest(change.dtype)
    shares = jnp.exp(log_transitions(jnp.where(usable, fixed, 0))[0])
    missed = dot(totals, jnp.abs(shares - one - change).sum(axis=1))
    return rates, usable & (missed <= _MOST_MISSED * -dot(totals, jnp.diagonal(change)))


def _as_rates(logarithm: Square, change: Square) -> Square:
    return jnp.where((change > 0) & (logarithm > 0), logarithm, 0)
