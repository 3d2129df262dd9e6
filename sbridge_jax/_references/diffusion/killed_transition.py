"""One interval of Brownian motion under a potential. Positions are counted in nodes of its lattice."""

import itertools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._inputs.failures import Fault, Status
from ..._inputs.sites import Sites, cell_edges
from ..._inputs.snapshots import Cloud, Grid, Snapshot
from ..._inputs.times import Moment
from ..._kernels.logsum import with_mass
from ..._kernels.walk import Field, Route, Walk, folded, move, tolls
from ..._numerics.arrays import Scalar, Vector, choose, dot
from ..._numerics.compensated import Compensated
from ..._numerics.logs import LOG_ZERO, log_mass, reach
from ..._numerics.sampling import Draw
from ..._numerics.tiles import map_tiles
from ..laws import Advanced, Ends, Trip
from .base import Diffusion, pinned_step

_ON_THE_WALL = 1e-3  # of a node: more than rounding
_SOLID = 10.0  # a path keeps out of a node that kills this much in a step

_STRAINED = (
    "Paths under this potential need longer moves than Brownian's resolution allows. "
    "Take sb.resolution(marginals, reference, times), and raise the `reach` of each of its entries."
)

_MOST_STRAIN = 3e-3  # longest moves on a path. With more, cutting the steps off there changes the plan


class KilledTransition(Diffusion):
    kernel: Walk
    offsets: tuple[Vector, Vector]
    epsilon: Scalar
    temperature: Scalar
    frozen: ClassVar[None] = None
    origin: Compensated  # the centre of the first cell
    spacings: Float[Array, " d"]  # negative on a descending axis
    floor: Scalar  # the killing over the whole interval that the kernel leaves out

    def log_normaliser(self) -> Scalar:
        return len(self.spacings) / 2 * jnp.log(2 * math.pi * self.temperature)

    def finest_spread(self) -> Scalar:
        return jnp.sqrt(self.temperature)

    def doubts(self, ends: Ends) -> list[Fault]:
        return [Fault(self.kernel.strain(*ends) > _MOST_STRAIN, Status.resolution, _STRAINED)]

    @property
    def _first(self) -> int:
        return self.kernel.layout.margin + self.kernel.layout.split // 2

    def _in_nodes(self, snapshot: Snapshot) -> Sites:
        return snapshot.sites(self.origin).map(lambda x, spacing: x / spacing + self._first, self.spacings)

    def _before(self, log_weight: Vector, fraction: Scalar) -> tuple[Field, Array, Scalar]:
        """The walk's field between one and two steps ago, so that the nodes resolve the spread since."""
        position = fraction * self.kernel.layout.steps
        step = jnp.maximum(jnp.floor(position) - 1, 0)
        index = step.astype(jnp.int32) * len(self.spacings)
        return self.kernel.fields(log_weight)[index], index, jnp.maximum(position - step, 1e-6)

    def _carry(self, field: Field, length: Scalar, reverse: bool = False) -> Field:
        moves = list(enumerate(self.kernel.log_weights(length, 2 * self.kernel.layout.reach)))
        for axis, weights in reversed(moves) if reverse else moves:
            field = move(field, axis, weights, self.kernel.layout)
        return field

    def _spread(self, fraction: Scalar, log_weight: Vector) -> Field:
        field, _, length = self._before(log_weight, fraction)
        return self._carry(field, length)

    def _far_field(self, index: Array, log_weight: Vector) -> Field:
        return self.kernel.fields(log_weight)[self.kernel.layout.steps * len(self.spacings) - index]

    def _onward(
        self, fraction: Scalar, far: tuple[Vector, Vector], remaining: Scalar, log_weight: Vector
    ) -> Field:
        """The law at a step, carried on by moves that are normalised for each node, so no mass is lost."""
        near, index, length = self._before(log_weight, fraction)
        then = with_mass(Partial(KilledTransition._far_field, self, index), *far)
        now = with_mass(Partial(KilledTransition._spread, self, remaining), *far)
        totals = self._carry(now, length, reverse=True)
        return now + self._carry(jnp.where(totals > LOG_ZERO / 2, near + then - totals, LOG_ZERO), length)

    def marginal(self, ends: Ends, moment: Moment, grid: Grid) -> tuple[Float[Array, "..."], list[Fault]]:
        sides = ((ends.f, ends.a), moment.passed), ((ends.g, ends.b), moment.remaining)
        (near, passed), (far, remaining) = choose(moment.passed <= moment.remaining, sides, sides[::-1])
        masses = jnp.exp(with_mass(Partial(KilledTransition._onward, self, passed, far, remaining), *near))
        cells = grid.sites(self.origin).map(lambda x, spacing: x / spacing + self._first, self.spacings)
        for axis in cells.axes:
            # Each node's mass is spread evenly over its own width. A lone cell takes its whole axis.
            edges = cell_edges(axis, reach(axis.dtype))
            below = (edges[None] - jnp.arange(len(masses), dtype=axis.dtype)[:, None] + 0.5).clip(0, 1)
            below = jnp.where(jnp.abs(below - 0.5) > 0.499, jnp.round(below), below)
            masses = dot(jnp.moveaxis(masses, 0, -1), jnp.abs(jnp.diff(below, axis=1)))
        return masses, []

    def _at_points(self, fraction: Scalar, points: Float[Array, "k d"], log_weight: Vector) -> Vector:
        field, _, length = self._before(log_weight, fraction)
        radius = 2 * self.kernel.layout.reach
        dimension = len(self.spacings)
        walls = self.kernel.killing == jnp.inf
        window = (2 * radius + 1,) * dimension
        killing = jnp.where(walls, 0, self.kernel.killing) * length
        layout = self.kernel.layout
        beyond = {} if layout.reflects else {"constant_values": LOG_ZERO}
        field = jnp.pad(field - killing / 2, radius, layout.padding("constant"), **beyond)
        heights = jnp.pad(jnp.where(walls, jnp.inf, killing), radius, layout.padding("edge"))
        variances = self.kernel.spreads**2 * length
        last = jnp.array(walls.shape) - 1

        def at(point: Array) -> Scalar:
            node = jnp.round(point).clip(0, last).astype(jnp.int32)
            values, lines = (lax.dynamic_slice(each, tuple(node), window) for each in (field, heights))
            gaps = point - node
            own = _limited_line(lines, gaps.clip(-0.5, 0.5))
            for gap, variance in zip(gaps, variances, strict=True):
                free = (gap - jnp.arange(-radius, radius + 1, dtype=gap.dtype)) ** 2 / (2 * variance)
                terms = values - tolls(lines) - free.reshape(-1, *(1,) * (lines.ndim - 1))
                values = jax.nn.logsumexp(terms, axis=0)
                lines = lines[radius]
            return values - own / 2

        normaliser = jnp.log(2 * math.pi * variances * self.spacings**2).sum() / 2
        return map_tiles(jax.vmap(at), points, 4 * math.prod(window)) - normaliser

    def log_factor(self, ends: Ends, moment: Moment, points: Cloud, forward: bool) -> Float[Array, " k"]:
        fraction, source = (
            (moment.passed, (ends.f, ends.a)) if forward else (moment.remaining, (ends.g, ends.b))
        )
        spread = with_mass(
            Partial(KilledTransition._at_points, self, fraction, self._in_nodes(points).points()), *source
        )
        floor = self.floor * moment.remaining
        return spread + (jnp.log(jnp.abs(self.spacings)).sum() + floor if forward else -floor)

    def log_density(self, ends: Ends, moment: Moment, points: Cloud) -> Float[Array, " k"]:
        value = self.log_factor(ends, moment, points, True) + self.log_factor(ends, moment, points, False)
        if not self.kernel.layout.reflects:
            return value
        lengths = jnp.array(self.kernel.killing.shape, value.dtype)[None]
        gaps = jnp.abs(self._in_nodes(points).points() + 0.5 - lengths / 2) - lengths / 2
        return jnp.where((gaps > _ON_THE_WALL).any(axis=1), -jnp.inf, value)

    def route(self, key: PRNGKeyArray, ends: Ends, rows: Int[Array, " num"]) -> tuple[Draw, Route]:
        return self.kernel.routes(key, rows, ends.g + log_mass(ends.b))

    def advance(self, key: PRNGKeyArray, trip: Trip, state: Array, before: Moment, now: Moment) -> Advanced:
        steps = self.kernel.layout.steps
        dimension = len(self.spacings)
        solid = self.kernel.killing > _SOLID
        step = jnp.floor(now.passed * steps).clip(0, steps - 1)
        earlier, passed = (jnp.maximum(moment.passed * steps - step, 0) for moment in (before, now))
        first = step.astype(jnp.int32) * dimension
        flat = lax.dynamic_slice_in_dim(trip.route.nodes, first, dimension + 1)
        moves = lax.dynamic_slice_in_dim(trip.route.moves, first, dimension)
        nodes = jnp.stack(jnp.unravel_index(flat, solid.shape), axis=2)
        corners = jnp.cumsum(jnp.concatenate([nodes[:1], moves]), axis=0).astype(state.dtype)
        state = pinned_step(key, state, Moment(earlier, 1 - earlier), Moment(passed, 1 - passed))
        free = corners[0] + passed * (corners[-1] - corners[0]) + state * self.kernel.spreads[None]
        # Where that might touch a wall the path keeps to the step's own moves, which do not.
        shares = (passed * dimension - jnp.arange(dimension, dtype=passed.dtype)).clip(0, 1)
        safe = corners[0] + (shares[:, None, None] * jnp.diff(corners, axis=0)).sum(axis=0)
        if self.kernel.layout.reflects:
            free, safe = (folded(each, jnp.array(solid.shape, each.dtype)[None]) for each in (free, safe))
        touched = jnp.concatenate([nodes, jnp.round(free).astype(nodes.dtype)[None]])
        position = jnp.where(
            _any_within(solid, touched.min(axis=0), touched.max(axis=0))[:, None], safe, free
        )
        lengths = (position - self._first) * self.spacings[None]
        return Advanced(state, lengths + self.origin.remainder[None] + self.origin.rounded[None])


def _limited_line(window: Field, gaps: Float[Array, " d"]) -> Scalar:
    """The window's value near its middle, on a slope that is flat at a peak, a pit or a cliff."""
    radius = len(window) // 2
    middle = (radius,) * window.ndim
    finite = jnp.where(window == jnp.inf, 0, window)
    value = finite[middle]
    for axis, gap in enumerate(gaps):
        near = (*middle[:axis], slice(radius - 1, radius + 2), *middle[axis + 1 :])
        left, right = jnp.diff(finite[near])
        smooth = jnp.isfinite(window[near]).all() & (
            jnp.abs(left + right) <= 8 * jnp.minimum(abs(left), abs(right))
        )
        value += jnp.where(smooth, (left + right) / 2, 0) * gap
    return value


def _any_within(marked: Array, low: Int[Array, "num d"], high: Int[Array, "num d"]) -> Array:
    """Whether each box holds a marked node, from a table of running sums."""
    table = jnp.pad(marked.astype(jnp.int32), (1, 0))
    last = jnp.array(marked.shape)[None] - 1
    for axis in range(marked.ndim):
        table = jnp.cumsum(table, axis)
    bounds = low.clip(0, last), high.clip(0, last) + 1
    count = sum(
        (-1) ** sum(corner) * table[tuple(bounds[side][:, axis] for axis, side in enumerate(corner))]
        for corner in itertools.product((0, 1), repeat=marked.ndim)
    )
    return jnp.not_equal(count, 0)
