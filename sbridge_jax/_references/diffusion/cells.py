"""The probability of each cell, under a mixture with one Gaussian for each pair of ends."""

import abc
import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._inputs.failures import Fault, Status
from ..._inputs.sites import Lattice, Sites, cell_edges, cell_indices
from ..._jax.module import Module
from ..._kernels.dense import plan_matrix
from ..._numerics.arrays import Scalar, choose, dot, inverse_of_definite
from ..._numerics.cells import (
    MOST_NODES,
    UNCORRELATED,
    Edges,
    Masses,
    by_quadrature,
    gaussian_masses,
    nodes_needed,
    numbers_per_gaussian,
    only_if,
)
from ..._numerics.reductions import bincount
from ..._numerics.tiles import sum_tiles
from ..laws import Ends

_QUICK_WORK, _MOST_WORK = 1e8, 2e10  # for the sum over pairs, in evaluations of exp or erf

_TOO_COARSE = (
    "marginal(t) cannot resolve this time: the noise is far smaller than a cell, and there are too many "
    "pairs to place one by one. Use a finer grid, a larger epsilon, or a histogram of `sample`."
)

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
            correlated = jnp.abs(correlation).max() > UNCORRELATED
        widest = fixed.halfway().blend().covariance + covariance
        # A lone cell takes its whole axis.
        edges = [
            cell_edges(axis, span[k] + 7 * jnp.sqrt(widest[k, k]) + jnp.abs(axis[0]))
            for k, axis in enumerate(cells.axes)
        ]
        nodes = jnp.stack([nodes_needed(lax.stop_gradient(edge), finest[k]) for k, edge in enumerate(edges)])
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
        use_pairs = (use_pairs | (count > MOST_NODES)) & (pairs_work <= _MOST_WORK)
        stuck = ~use_pairs & (count > MOST_NODES)
        still = (movers <= _NOBODY) | stuck

        def binned() -> Masses:
            return jnp.where(early, _bin(self.x, self.ends.a, frozen), _bin(self.y, self.ends.b, frozen))

        # Each way gets harmless arguments when it is not chosen, since a batch may need several.
        moving = choose(still, self.halfway(), self)
        use_nodes = ~still & ~use_pairs
        nodes = jnp.where(use_nodes, nodes, 1).astype(jnp.int32)
        ways = [
            (still, binned),
            (use_nodes, lambda: by_quadrature(lambda axes: moving.log_density(Lattice(axes)), edges, nodes)),
        ]
        if pairs_work <= _MOST_WORK:
            ways.append((~still & use_pairs, lambda: moving._by_pairs(edges)))
        zeros = jnp.zeros(cells.shape, spread.dtype)
        masses = sum((only_if(chosen, way, zeros) for chosen, way in ways), zeros)
        return masses, [Fault(stuck & (movers > _MOST_UNRESOLVED), Status.resolution, _TOO_COARSE)]

    @staticmethod
    def _extent(sites: Sites, mass: Float[Array, " n"]) -> Float[Array, " d"]:
        return jnp.where(mass[:, None] > 0, jnp.abs(sites.points()), 0).max(axis=0)

    def _by_pairs(self, edges: Edges) -> Masses:
        """Each pair's Gaussian, integrated over each cell."""
        f, g, a, b = self.ends
        blend = self.blend()
        y = dot(self.y.points(), blend.from_end.T)
        spread = jnp.sqrt(jnp.diag(blend.covariance))

        def from_rows(rows: tuple[Array, Array, Array]) -> Masses:
            x, potential, mass = rows
            plan = plan_matrix(self.log_kernel(x), potential, g, mass, b)
            means = dot(x, blend.from_start.T)[:, None] + y[None]
            return gaussian_masses(plan.ravel(), means.reshape(plan.size, -1), spread[None], edges)

        return sum_tiles(from_rows, (self.x.points(), f, a), len(y) * numbers_per_gaussian(edges))


def _near_edges(sites: Sites, mass: Float[Array, " n"], edges: Edges, margin: Float[Array, " d"]) -> Scalar:
    low, high = (jnp.stack(cell_indices(sites.map(jnp.add, shift), edges)) for shift in (-margin, margin))
    return jnp.where((low != high).any(axis=0), mass, 0).sum()


def _bin(sites: Sites, mass: Float[Array, " n"], edges: Edges) -> Masses:
    shape = tuple(len(edge) + 1 for edge in edges)
    cells = jnp.ravel_multi_index(cell_indices(sites, edges), shape, mode="clip")
    padded = bincount(cells, mass, math.prod(shape)).reshape(shape)
    return padded[(slice(1, -1),) * len(edges)]
