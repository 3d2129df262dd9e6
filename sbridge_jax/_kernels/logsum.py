"""From a sum that takes log weights to one that is linear in a mass, also where that is zero."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from .._jax import control
from .._jax.batching import batch_max
from .._jax.rules import differentiated_by, may_be_differentiated
from .._numerics.logs import LOG_ZERO, headroom, log_mass


def with_mass(log_sum: Partial, potential: Array, mass: Array) -> Array:
    """`log_sum(potential + log(mass))`, for a `log_sum` that is the log of a linear map of exponentials."""
    occupied = log_sum(potential + log_mass(mass))
    return _and_empty_cells(log_sum, potential, mass, occupied) if may_be_differentiated() else occupied


def _empty_cell_term(log_sum: Partial, potential: Array, mass: Array, occupied: Array) -> Array:
    """What empty cells add to a log sum: zero, but with the derivative that log(mass) cannot give."""
    empty = mass == 0
    total, mean = jax.jvp(log_sum, (jnp.where(empty, potential, LOG_ZERO),), (jnp.where(empty, mass, 0),))
    return jnp.log1p(jnp.exp(jnp.minimum(total - occupied, headroom(mass.dtype))) * mean)


def _differentiate_empty_cells(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    def term(log_sum: Partial, potential: Array, mass: Array, occupied: Array) -> Array:
        compute = jax.checkpoint(functools.partial(_empty_cell_term, log_sum, potential, mass))
        return occupied + control.cond(batch_max((mass == 0).any()), compute, jnp.zeros_like, occupied)

    return eqx.filter_jvp(term, primals, tangents)


@differentiated_by(_differentiate_empty_cells)
def _and_empty_cells(log_sum: Partial, potential: Array, mass: Array, occupied: Array) -> Array:
    return occupied
