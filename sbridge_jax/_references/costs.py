"""A user's cost on every pair of points, with a derivative also where two points coincide.

A norm has a kink at zero, where JAX gives NaN. The mean of the slopes on its two sides is 0, and is also
right for whatever smooth terms the cost has beside it.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._jax import control
from .._jax.batching import batch_max
from .._jax.module import Module
from .._jax.rules import differentiated_by
from .._jax.traced import Traced
from .._numerics.arrays import Flag, Scalar
from .._numerics.tiles import map_tiles

Points = Float[Array, "_ _"]
Costs = Float[Array, "_ _"]

_LEAST_NUDGE = 4  # roundings of a coordinate
_NUDGE_POWER = 2 / 3  # of machine epsilon, times the points' spread: a network's features must still differ


class TracedCost(Module):
    function: Traced
    spread: Scalar  # of the points

    @staticmethod
    def of(cost: Callable[[Array, Array], Any], x: Points, y: Points) -> "TracedCost":
        def one(p: Array, q: Array) -> Scalar:
            value = jnp.asarray(cost(p, q), p.dtype)
            if value.size != 1:
                raise ValueError(f"Gibbs' cost must return a scalar, but returned shape {value.shape}.")
            return value.reshape(())

        points = lax.stop_gradient(jnp.concatenate([x, y]) if x.shape[1] == y.shape[1] else y)
        return TracedCost(Traced.of(one, cost, x[0], y[0]), jnp.median(jnp.abs(points - points[-1:])))


def pairwise_costs(cost: TracedCost, x: Points, y: Points) -> tuple[Costs, Flag]:
    """The matrix, and whether it is being differentiated where it has no derivative."""

    def evaluate(parameters: list[Array], x: Points, y: Points) -> Costs:
        pair = Traced(cost.function.program, parameters)
        every_pair = jax.vmap(jax.vmap(pair, (None, 0)), (0, None))
        return map_tiles(lambda tile: every_pair(tile, y), x, y.size)

    def rule(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        change, undefined = _across_kinks(evaluate, primals[:3], tangents[:3], primals[3])
        return (evaluate(*primals[:3]), undefined.astype(x.dtype)), (change, jnp.zeros((), x.dtype))

    @differentiated_by(rule)
    def flagged(parameters: list[Array], x: Points, y: Points, nudge: Points) -> tuple[Costs, Scalar]:
        return evaluate(parameters, x, y), jnp.zeros((), x.dtype)

    costs, undefined = flagged(cost.function.parameters, x, y, _nudge(lax.stop_gradient(y), cost.spread))
    return costs, undefined > 0


def _across_kinks(evaluate: Callable, primals: tuple, tangents: tuple, nudge: Points) -> tuple[Costs, Flag]:
    """The costs' tangent, and whether it is undefined. It is then zero, to spare the rest of a batch."""
    varies = jax.tree.map(lambda tangent: tangent is not None, tangents, is_leaf=lambda leaf: leaf is None)
    varied, fixed = eqx.partition(primals, varies)

    def nudged(nudge: Array) -> Callable[[Any], Costs]:
        def costs(varied: Any) -> Costs:
            parameters, x, y = eqx.combine(varied, fixed)
            return evaluate(parameters, x, y + nudge)

        return costs

    def is_undefined(nudge: Array) -> Flag:
        costs, pull_back = jax.vjp(nudged(nudge), varied)
        slopes = jax.tree.leaves(pull_back(jnp.ones_like(costs)))
        return ~jnp.stack([jnp.isfinite(slope).all() for slope in slopes]).all()

    nudge = lax.stop_gradient(nudge)
    sides = jnp.stack([nudge, -nudge])
    here = jnp.zeros_like(nudge)
    kinked = batch_max(is_undefined(here))
    undefined = control.cond(kinked, lambda: lax.map(is_undefined, sides).any(), lambda: jnp.array(False))
    tangents = jax.tree.map(lambda tangent: jnp.where(undefined, 0, tangent), tangents)

    @jax.checkpoint
    def slope(nudge: Array) -> Costs:
        return jax.jvp(nudged(nudge), (varied,), (tangents,))[1]

    def mean_slope() -> Costs:
        zeros = jnp.zeros((len(primals[1]), len(primals[2])), nudge.dtype)
        return control.scan(lambda total, side: (total + slope(side) / 2, None), zeros, sides)[0]

    return jnp.where(undefined, 0, control.cond(kinked, mean_slope, lambda: slope(here))), undefined


def _nudge(y: Points, spread: Scalar) -> Points:
    """A short move of each y, which is along no axis or diagonal."""
    eps = float(jnp.finfo(y.dtype).eps)
    length = _LEAST_NUDGE * eps * jnp.abs(y) + eps**_NUDGE_POWER * jnp.where(spread > 0, spread, 1)
    return length * np.sqrt(np.linspace(1, 2, y.shape[1], dtype=y.dtype))[None]
