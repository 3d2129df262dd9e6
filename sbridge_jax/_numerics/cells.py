"""The probability of each cell of a grid: of Gaussians with independent axes, or of any smooth density."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, Int

from .._jax import control
from .._jax.batching import batch_max
from .arrays import Scalar, Vector, einsum

Edges = list[Float[Array, " _"]]
Masses = Float[Array, "..."]

_SIDE = 64
MOST_NODES = _SIDE**2  # of a quadrature, in a cell
UNCORRELATED = 0.01  # below this the axes may be taken one by one


def gaussian_masses(
    weights: Vector, means: Float[Array, "p d"], spreads: Float[Array, "#p d"], edges: Edges
) -> Masses:
    shares = [
        jnp.diff(ndtr((edge[None] - means[:, k, None]) / spreads[:, k, None]), axis=1)
        * jnp.sign(edge[1] - edge[0])
        for k, edge in enumerate(edges)
    ]
    axes = "abcdefghijklmno"[: len(edges)]
    return einsum(f"p,{','.join('p' + axis for axis in axes)}->{axes}", weights, *shares)


def numbers_per_gaussian(edges: Edges) -> int:
    """That `gaussian_masses` holds."""
    lengths = sorted(map(len, edges))
    return sum(lengths) + math.prod(lengths[:-1])


def nodes_needed(edges: Float[Array, " n"], spread: Scalar) -> Scalar:
    widths = jnp.abs(jnp.diff(edges))
    # Where the spacing changes the midpoint rule is only of second order.
    per_spread = jnp.where(widths.max() > 1.01 * widths.min(), 16, 0.9)
    return jnp.ceil(per_spread * widths.max() / spread).clip(1, MOST_NODES + 1)


def by_quadrature(log_density: Callable[[tuple], Vector], edges: Edges, nodes: Int[Array, " d"]) -> Masses:
    """The midpoint rule, which for a Gaussian is exact in total once the nodes resolve it.

    `log_density` takes the axes of a lattice.
    """
    widths = [jnp.diff(edge) for edge in edges]
    volumes = functools.reduce(jnp.multiply, jnp.ix_(*map(jnp.abs, widths)))
    zeros = jnp.zeros_like(volumes)
    count = nodes.prod()

    def at_node(index: Array) -> Masses:
        places = (index // (jnp.cumprod(nodes) // nodes) % nodes + 0.5).astype(zeros.dtype) / nodes
        axes = tuple(edge[:-1] + places[k] * widths[k] for k, edge in enumerate(edges))
        return jnp.exp(log_density(axes)).reshape(zeros.shape)

    # Reverse mode needs loops of fixed length. Two levels of them skip what is not needed cheaply.
    def add_up(term: Callable[[Array], Masses], indices: Array) -> Masses:
        def add(total: Masses, index: Array) -> tuple[Masses, None]:
            return total + only_if(index < count, lambda: term(index), zeros), None

        return control.scan(jax.checkpoint(add), zeros, indices)[0]

    side = jnp.arange(_SIDE, dtype=jnp.int32)
    return add_up(lambda first: add_up(at_node, first + side), side * _SIDE) * volumes / count


def only_if(chosen: Array, compute: Callable[[], Masses], zeros: Masses) -> Masses:
    return jnp.where(chosen, control.cond(batch_max(chosen), jax.checkpoint(compute), lambda: zeros), 0)
