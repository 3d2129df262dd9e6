"""The probability of each cell, under a mixture with one Gaussian for each pair of ends."""

import abc
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, Int

from ..._inputs.failures import Fault, Status
from ..._inputs.sites import Lattice, Sites, cell_edges, cell_indices
from ..._jax import control
from ..._jax.batching import batch_max
from ..._jax.module import Module
from ..._kernels.dense import plan_matrix
from ..._numerics.arrays import Scalar, choose, dot, einsum, inverse_of_definite
from ..._numerics.reductions import bincount
from ..._numerics.tiles import sum_tiles
from ..laws import Ends

Edges = list[Float[Array, " _"]]
Masses = Float[Array, "..."]

_SIDE = 64  # the quadrature takes up to _SIDE² nodes in a cell
_QUICK_WORK, _MOST_WORK = 1e8, 2e10  # for the sum over pairs, in evaluations of exp or erf

_TOO_COARSE = (
    "marginal(t) cannot resolve this time: the noise is far smaller than a cell, and there are too many "
    "pairs to place one by one. Use a finer grid, a larger epsilon, or a histogram of `sample`."
)

_UNCORRELATED = 0.01  # below this the axes are taken one by one
_NOBODY = 1e-9  # a share of the mass that no cell would show
_MOST_UNRESOLVED = 1e-2  # the share of the mass that may move and yet be shown as still


class Blend(NamedTuple):
    """Given its ends x and y, a path's position has the mean `from_start @ x + from_end @ y`."""

    from_start: Float[Array, "d d"]
    from_end: Float[Array, "d d"]
    covariance: Float[Array, "d d"]


class Pairs(Module):
    """The position at one moment of a Gaussian path whose two ends are drawn from a plan."""

    x: eqx.AbstractVar[Sites]
    y: eqx.AbstractVar[Sites]
    ends: eqx.AbstractVar[Ends]

    @abc.abstractmethod
    def blend(self) -> Blend: ...

    @abc.abstractmethod
    def halfway(self) -> "Pairs": ...

    @abc.abstractmethod
    def log_kernel(self, x: Float[Array, "rows d"]) -> Float[Array, "rows m"]: ...

    @abc.abstractmethod
    def log_density(self, z: Sites) -> Float[Array, " k"]: ...

    @property
    def separable(self) -> bool:
        """Whether the axes are independent, given the ends."""
        return True

    def cell_masses(self, cells: Lattice) -> tuple[Masses, list[Fault]]:
        """The probability of each cell, by the cheapest of three ways that is accurate at this time."""
        fixed = lax.stop_gradient(self)
        from_start, from_end, covariance = fixed.blend()
        one = jnp.eye(len(covariance), dtype=covariance.dtype)
        spread = jnp.sqrt(jnp.diag(covariance))
        extents = fixed._extent(fixed.x, fixed.ends.a), fixed._extent(fixed.y, fixed.ends.b)
        span = extents[0] + extents[1]
        finest = spread
        correlated = jnp.array(False)
        if not self.separable:
            correlation = jnp.nan_to_num(covariance / jnp.outer(spread, spread), posinf=0, neginf=0) * (
                1 - one
            )
            finest = spread * jnp.diag(inverse_of_definite(one + correlation)) ** -0.5
            correlated = jnp.abs(correlation).max() > _UNCORRELATED
        widest = fixed.halfway().blend().covariance + covariance
        # A lone cell takes its whole axis.
        edges = [
            cell_edges(axis, span[k] + 7 * jnp.sqrt(widest[k, k]) + jnp.abs(axis[0]))
            for k, axis in enumerate(cells.axes)
        ]
        nodes = jnp.stack([_nodes_needed(lax.stop_gradient(edge), finest[k]) for k, edge in enumerate(edges)])
        count = nodes.prod()

        moves = [
            dot(jnp.abs(from_start - one), extents[0]) + dot(jnp.abs(from_end), extents[1]),
            dot(jnp.abs(from_start), extents[0]) + dot(jnp.abs(from_end - one), extents[1]),
        ]
        early = moves[0].sum() <= moves[1].sum()
        margin = jnp.where(early, *moves) + 6 * spread
        frozen = lax.stop_gradient(edges)
        movers = jnp.where(
            early,
            _near_edges(fixed.x, fixed.ends.a, frozen, margin),
            _near_edges(fixed.y, fixed.ends.b, frozen, margin),
        )

        pairs_work = float(self.x.size) * self.y.size * (sum(cells.shape) + cells.size / 30)
        node_work = float(self.x.size + self.y.size) * cells.size
        if self.separable and isinstance(self.x, Lattice) and isinstance(self.y, Lattice):
            node_work /= 30 if len(cells.axes) == 1 else cells.size / sum(cells.shape) * 8
        use_pairs = (count > 1) & (pairs_work <= _QUICK_WORK) | (count * node_work > pairs_work) & (count > 1)
        # The sum over pairs takes the axes as independent, which matters only near the corners of cells.
        use_pairs &= ~correlated
        use_pairs = (use_pairs | (count > _SIDE**2)) & (pairs_work <= _MOST_WORK)
        stuck = ~use_pairs & (count > _SIDE**2)
        still = (movers <= _NOBODY) | stuck

        def binned() -> Masses:
            return jnp.where(early, _bin(self.x, self.ends.a, frozen), _bin(self.y, self.ends.b, frozen))

        # Each way gets harmless arguments when it is not chosen, since a batch may need several.
        moving = choose(still, self.halfway(), self)
        use_nodes = ~still & ~use_pairs
        nodes = jnp.where(use_nodes, nodes, 1).astype(jnp.int32)
        ways = [(still, binned), (use_nodes, lambda: moving._by_quadrature(edges, nodes))]
        if pairs_work <= _MOST_WORK:
            ways.append((~still & use_pairs, lambda: moving._by_pairs(edges)))
        zeros = jnp.zeros(cells.shape, spread.dtype)
        masses = sum((_only_if(chosen, way, zeros) for chosen, way in ways), zeros)
        return masses, [Fault(stuck & (movers > _MOST_UNRESOLVED), Status.resolution, _TOO_COARSE)]

    @staticmethod
    def _extent(sites: Sites, mass: Float[Array, " n"]) -> Float[Array, " d"]:
        return jnp.where(mass[:, None] > 0, jnp.abs(sites.points()), 0).max(axis=0)

    def _by_quadrature(self, edges: Edges, nodes: Int[Array, " d"]) -> Masses:
        """The midpoint rule, which for a Gaussian is exact in total once the nodes resolve it."""
        widths = [jnp.diff(edge) for edge in edges]
        volumes = functools.reduce(jnp.multiply, jnp.ix_(*map(jnp.abs, widths)))
        zeros = jnp.zeros_like(volumes)
        count = nodes.prod()

        def at_node(index: Array) -> Masses:
            places = (index // (jnp.cumprod(nodes) // nodes) % nodes + 0.5).astype(zeros.dtype) / nodes
            z = Lattice(tuple(edge[:-1] + places[k] * widths[k] for k, edge in enumerate(edges)))
            return jnp.exp(self.log_density(z)).reshape(z.shape)

        # Reverse mode needs loops of fixed length. Two levels of them skip what is not needed cheaply.
        def add_up(term: Callable[[Array], Masses], indices: Array) -> Masses:
            def add(total: Masses, index: Array) -> tuple[Masses, None]:
                return total + _only_if(index < count, lambda: term(index), zeros), None

            return control.scan(jax.checkpoint(add), zeros, indices)[0]

        side = jnp.arange(_SIDE, dtype=jnp.int32)
        return add_up(lambda first: add_up(at_node, first + side), side * _SIDE) * volumes / count

    def _by_pairs(self, edges: Edges) -> Masses:
        """Each pair's Gaussian, integrated over each cell."""
        f, g, a, b = self.ends
        blend = self.blend()
        y = dot(self.y.points(), blend.from_end.T)
        spread = jnp.sqrt(jnp.diag(blend.covariance))

        def from_rows(rows: tuple[Array, Array, Array]) -> Masses:
            x, potential, mass = rows
            operands = [plan_matrix(self.log_kernel(x), potential, g, mass, b).ravel()]
            for k, edge in enumerate(edges):
                means = (dot(x, blend.from_start[k])[:, None] + y[None, :, k]).reshape(-1, 1)
                shares = jnp.diff(ndtr((edge[None] - means) / spread[k]), axis=1)
                operands.append(shares * jnp.sign(edge[1] - edge[0]))
            axes = "abcdefghijklmno"[: len(edges)]
            return einsum(f"p,{','.join('p' + axis for axis in axes)}->{axes}", *operands)

        lengths = sorted(map(len, edges))
        return sum_tiles(
            from_rows, (self.x.points(), f, a), len(y) * (sum(lengths) + math.prod(lengths[:-1]))
        )


def _only_if(chosen: Array, compute: Callable[[], Masses], zeros: Masses) -> Masses:
    return jnp.where(chosen, control.cond(batch_max(chosen), jax.checkpoint(compute), lambda: zeros), 0)


def _nodes_needed(edges: Float[Array, " n"], spread: Scalar) -> Scalar:
    widths = jnp.abs(jnp.diff(edges))
    # Where the spacing changes the midpoint rule is only of second order.
    per_spread = jnp.where(widths.max() > 1.01 * widths.min(), 16, 0.9)
    return jnp.ceil(per_spread * widths.max() / spread).clip(1, _SIDE**2 + 1)


def _near_edges(sites: Sites, mass: Float[Array, " n"], edges: Edges, margin: Float[Array, " d"]) -> Scalar:
    low, high = (jnp.stack(cell_indices(sites.map(jnp.add, shift), edges)) for shift in (-margin, margin))
    return jnp.where((low != high).any(axis=0), mass, 0).sum()


def _bin(sites: Sites, mass: Float[Array, " n"], edges: Edges) -> Masses:
    shape = tuple(len(edge) + 1 for edge in edges)
    cells = jnp.ravel_multi_index(cell_indices(sites, edges), shape, mode="clip")
    padded = bincount(cells, mass, math.prod(shape)).reshape(shape)
    return padded[(slice(1, -1),) * len(edges)]
