"""A path between its ends, where each start has a Gaussian process of its own.

No factor is shared between the starts, so a value at one point is a sum over all pairs of ends.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._inputs.failures import Fault, Status
from ..._inputs.limits import TooLarge
from ..._inputs.sites import Lattice, cell_edges
from ..._jax.module import Module
from ..._kernels.dense import Dense, plan_matrix
from ..._kernels.gaussian.entries import log_gaussian
from ..._numerics import cells
from ..._numerics.arrays import Scalar, Vector, dot, einsum
from ..._numerics.logs import log_mass, reach
from ..._numerics.tiles import map_tiles, sum_tiles
from .flow import Course, Matrices, Points, log_determinants, product, whitening

Places = Float[Array, "_ d"]
Terms = Float[Array, "n k"]

_MOST_TERMS = 1e12  # about half an hour on two cores
_INSIDE_A_CELL = (
    1 / 8
)  # of its width. A narrower Gaussian is so seldom at a corner that its tilt does not show
_NEGLIGIBLE = 1e-3  # the share of the starts whose Gaussians a marginal need not resolve

_UNRESOLVED = (
    "marginal(t) cannot resolve this time: the noise is drawn out into streaks far thinner than a cell. "
    "Use a finer grid with no axis of one cell, or a histogram of `sample`."
)


def _log_peaks(whiten: Matrices) -> Float[Array, " n"]:
    return log_determinants(whiten) - whiten.shape[1] / 2 * math.log(2 * math.pi)


def log_normals(means: Points, whiten: Matrices, z: Places) -> Terms:
    """The log density of each Gaussian at each place."""
    gaps = product(whiten, z.T[None] - means[:, :, None])
    return _log_peaks(whiten)[:, None] - (gaps**2).sum(axis=1) / 2


class Arrivals(Module):
    """The later snapshot, and its Schrödinger factor `mass * exp(potential)`."""

    points: Places
    potential: Vector
    mass: Vector

    def log_sums(self, means: Points, whiten: Matrices, shifts: Float[Array, "n k d"]) -> Terms:
        """The factor's log mean under each Gaussian, moved by each of its shifts."""

        def of_row(mean: Array, whiten: Array, shifts: Array) -> Vector:
            log_kernel = log_gaussian(dot(shifts, whiten.T), dot(self.points - mean[None], whiten.T))
            return Dense(log_kernel).log_apply(self.potential, self.mass)

        width = len(self.points) * sum(shifts.shape[1:])
        sums = map_tiles(lambda rows: jax.vmap(of_row)(*rows), (means, whiten, shifts), width)
        return sums + _log_peaks(whiten)[:, None]

    def log_factor(self, course: Course, epsilon: Scalar) -> Float[Array, " n"]:
        """At the starts of these courses."""
        whiten = whitening(epsilon * course.covariance)
        return self.log_sums(course.mean, whiten, jnp.zeros_like(course.mean[:, None]))[:, 0]


class Between(Module):
    before: Course
    after: Course
    mass: Vector  # of each start
    arrivals: Arrivals
    epsilon: Scalar

    def _log_totals(self) -> Vector:
        # Not the solve's own, whose steps differ, so that the density adds up to 1 whatever their error.
        return self.arrivals.log_factor(self.before.then(self.after), self.epsilon)

    def _factors(self, count: int) -> tuple:
        """For each start, the logs of its two Schrödinger factors, as functions of `count` places in all."""
        n, m = len(self.mass), len(self.arrivals.mass)
        if (terms := float(n) * m * count) > _MOST_TERMS:
            raise TooLarge(
                f"Under Drift this sums over {n} × {m} pairs at each of {count} places, which is {terms:.2g} "
                f"terms and past {_MOST_TERMS:.0g}. Ask at fewer places, or use `sample`."
            )
        so_far, rest = (whitening(self.epsilon * each.covariance) for each in (self.before, self.after))

        def onward(z: Places) -> Terms:
            shifts = product(self.after.sensitivity, z.T[None] - self.before.mean[:, :, None])
            return self.arrivals.log_sums(self.after.mean, rest, shifts.mT)

        return lambda z: log_normals(self.before.mean, so_far, z), onward

    def _width(self) -> int:
        return max(self.before.mean.size, len(self.arrivals.mass))

    def log_density(self, z: Places) -> Vector:
        hither, onward = self._factors(len(z))
        totals = self._log_totals()
        return map_tiles(
            lambda z: Dense((hither(z) + onward(z)).T).log_apply(-totals, self.mass), z, self._width()
        )

    def drift(self, z: Places, speeds: Points, slopes: Matrices, backward: bool) -> Places:
        """The mean drift of the paths at `z`, given the field and its slope on each noiseless one."""
        hither, onward = self._factors(len(z))
        log_weights = log_mass(self.mass) - self._log_totals()

        def at(z: Places) -> Places:
            steering, other = (hither, onward) if backward else (onward, hither)
            logs, pull_back = jax.vjp(steering, z)
            shares = jax.nn.softmax(logs + other(z) + log_weights[:, None], axis=0)
            free = speeds[:, :, None] + product(slopes, z.T[None] - self.before.mean[:, :, None])
            pull = (-self.epsilon if backward else self.epsilon) * pull_back(shares)[0]
            return einsum("nk,ndk->kd", shares, free) + pull

        return map_tiles(at, z, self._width())

    def cell_masses(self, grid: Lattice) -> tuple[cells.Masses, list[Fault]]:
        """Pair by pair if the axes may be taken as independent, and else by quadrature."""
        gain, covariance = self.before.pinned(self.after)
        covariance = self.epsilon * covariance
        spreads = jnp.sqrt(jnp.diagonal(covariance, axis1=1, axis2=2))
        # A lone cell takes its whole axis.
        edges = [cell_edges(axis, reach(axis.dtype)) for axis in grid.axes]
        tilted, nodes = _resolution(*lax.stop_gradient((covariance, self.mass, edges)))
        stuck = tilted & (nodes.prod() > cells.MOST_NODES)
        nodes = jnp.where(tilted & ~stuck, nodes, 1).astype(jnp.int32)
        zeros = jnp.zeros(grid.shape, spreads.dtype)
        by_nodes = cells.only_if(
            tilted & ~stuck,
            lambda: cells.by_quadrature(lambda axes: self.log_density(Lattice(axes).points()), edges, nodes),
            zeros,
        )
        by_pairs = cells.only_if(~tilted, lambda: self._by_pairs(gain, spreads, edges), zeros)
        return by_nodes + by_pairs, [Fault(stuck, Status.resolution, _UNRESOLVED)]

    def _by_pairs(self, gain: Matrices, spreads: Points, edges: cells.Edges) -> cells.Masses:
        y, g, b = self.arrivals.points, self.arrivals.potential, self.arrivals.mass
        whiten = whitening(self.epsilon * self.before.then(self.after).covariance)
        rows = self.before.mean, self.after.mean, whiten, gain, spreads, self._log_totals()

        def from_rows(tile: tuple[Array, Array]) -> cells.Masses:
            here, end, whiten, gain, spreads, totals = (each[tile[0]] for each in rows)
            plan = plan_matrix(log_normals(end, whiten, y), -totals, g, tile[1], b)
            means = (here[:, :, None] + product(gain, y.T[None] - end[:, :, None])).mT
            spreads = jnp.repeat(spreads, len(y), axis=0)
            return cells.gaussian_masses(plan.ravel(), means.reshape(spreads.shape), spreads, edges)

        starts = jnp.arange(len(self.mass)), self.mass
        return sum_tiles(from_rows, starts, len(y) * cells.numbers_per_gaussian(edges))


def _resolution(covariance: Matrices, mass: Vector, edges: cells.Edges) -> tuple[Array, Array]:
    """Whether the tilt of the Gaussians would show in the cells, and the nodes that resolve them."""
    spreads = jnp.sqrt(jnp.diagonal(covariance, axis1=1, axis2=2))
    widths = jnp.stack([jnp.abs(jnp.diff(edge)).min() for edge in edges])
    wide = spreads > _INSIDE_A_CELL * widths[None]
    correlated = jnp.abs(covariance) > cells.UNCORRELATED * spreads[:, :, None] * spreads[:, None]
    shows = jnp.triu(correlated & wide[:, :, None] & wide[:, None], 1).any(axis=(1, 2))
    # Along each axis, with the others held still.
    finest = (whitening(covariance) ** 2).sum(axis=1) ** -0.5
    order = jnp.argsort(finest, axis=0)
    counted = jnp.cumsum(mass[order], axis=0) > _NEGLIGIBLE
    finest = jnp.where(counted, jnp.take_along_axis(finest, order, 0), jnp.inf).min(axis=0)
    nodes = jnp.stack([cells.nodes_needed(edge, finest[k]) for k, edge in enumerate(edges)])
    return dot(mass, shows.astype(mass.dtype)) > _NEGLIGIBLE, nodes
