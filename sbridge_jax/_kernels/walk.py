"""Diffusion that is killed on its way, as many short steps on an even lattice.

A step moves along each axis in turn, so a wall on its line stops it however thin that is. Every other step
takes the axes in reverse, which makes the kernel symmetric and of second order in time.
"""

import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._inputs.sites import Lattice
from .._jax import control
from .._numerics.arrays import Scalar, Vector, dot
from .._numerics.logs import LOG_ZERO, log_mass
from .._numerics.sampling import Draw, inverse_cdf
from .._numerics.tiles import map_tiles
from .base import Kernel, Summary, Variants, plan_by_log_apply
from .exact import Entries
from .gaussian.choice import gaussian
from .logsum import with_mass
from .sweeper import Absorbed, PlanOperator, Rows, Sums, Sweeper

Field = Float[Array, "..."]  # on the lattice
Band = Float[Array, "offsets ..."]

_CACHED_BAND = 2**18  # the most entries of a band that stays in the cache
_BANDS, _FIELDS = 3, 4  # copies of each that XLA holds at once


class Layout(NamedTuple):
    """The static sizes of a walk. Lengths are counted in nodes of its lattice."""

    steps: int  # even
    reach: int  # the longest move in a step
    margin: int  # beyond the grid. With none, the grid's edges reflect
    split: int  # nodes to a cell on each axis; odd, so that one is at its centre

    @property
    def reflects(self) -> bool:
        return self.margin == 0

    def padding(self, otherwise: str) -> str:
        """How to continue a field past the lattice, as a mode of `jnp.pad`."""
        return "symmetric" if self.reflects else otherwise

    def shape(self, cells: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(count * self.split + 2 * self.margin for count in cells)

    def terms(self, cells: tuple[int, ...]) -> float:
        return float(self.steps) * len(cells) * (2 * self.reach + 1) * math.prod(self.shape(cells))

    def numbers(self, cells: tuple[int, ...]) -> float:
        """About the most that a solve or a readout holds: bands of twice the reach, and each move's field."""
        return (
            float(_BANDS * (4 * self.reach + 1) + _FIELDS * self.steps)
            * len(cells)
            * math.prod(self.shape(cells))
        )


class Route(NamedTuple):
    nodes: Int[Array, "_ num"]  # the flat index at the start, and after every move
    moves: Int[Array, "moves num d"]  # as they would be with no reflection


def tolls(line: Band) -> Band:
    """What a move from the middle of a line pays for a ridge higher than both of its ends."""
    reach = len(line) // 2

    def outward(values: Array) -> Array:
        return jnp.concatenate([jnp.cumsum(values[reach::-1], 0)[:0:-1], jnp.cumsum(values[reach:], 0)])

    walls = line == jnp.inf
    line = jnp.where(walls, 0, line)
    lengths = jnp.abs(jnp.arange(-reach, reach + 1, dtype=line.dtype)).clip(1)
    middle = line[reach][None]
    mean = (outward(line) - (middle + line) / 2) / lengths.reshape(-1, *(1,) * (line.ndim - 1))
    ridge = jnp.where(np.arange(len(line)).reshape(lengths.shape + (1,) * (line.ndim - 1)) == reach, 0, mean)
    ridge = jax.nn.relu(ridge - jnp.maximum(middle, line))
    # To first order a low ridge is already paid for, by the paths that land on it.
    return jnp.where(outward(walls) > 0, -LOG_ZERO, ridge * (ridge / (1 + ridge)))


def folded(position: Array, length: Any) -> Array:
    """Reflected into a row of nodes, by walls half a node beyond its ends."""
    position = (position + 0.5) % (2 * length)
    return jnp.minimum(position, 2 * length - position) - 0.5


def _padded(field: Array, axis: int, reach: int, mode: str) -> Array:
    beyond = {"constant_values": LOG_ZERO} if mode == "constant" else {}
    return jnp.pad(
        jnp.moveaxis(field, axis, 0), [(reach, reach)] + [(0, 0)] * (field.ndim - 1), mode, **beyond
    )


def _band(field: Array, axis: int, reach: int, mode: str) -> Array:
    """For each offset, the field shifted along `axis`, which comes next."""
    return _padded(field, axis, reach, mode)[np.arange(2 * reach + 1)[:, None] + np.arange(field.shape[axis])]


def move(field: Field, axis: int, log_weights: Band, layout: Layout) -> Field:
    mode = layout.padding("constant")
    count = len(log_weights)
    reach = len(log_weights) // 2
    if log_weights.size <= _CACHED_BAND:
        terms = (_band(field, axis, reach, mode) + log_weights).reshape(count, -1)
        total = jax.nn.logsumexp(terms, axis=0).reshape(log_weights.shape[1:])
    else:
        # One offset at a time, which is ten times faster once the band outgrows the cache.
        def term(padded: Field, weights: Band, offset: Array | int) -> Field:
            return lax.dynamic_slice_in_dim(padded, offset, field.shape[axis]) + weights[offset]

        parts = (_padded(field, axis, reach, mode), log_weights)
        blank = jnp.zeros_like(log_weights[0])
        fixed = lax.stop_gradient(parts)
        top = control.fori_loop(0, count, lambda k, top: jnp.maximum(top, term(*fixed, k)), term(*fixed, 0))
        total = top + jnp.log(
            control.fori_loop(0, count, lambda k, s: s + jnp.exp(term(*parts, k) - top), blank)
        )
    return jnp.moveaxis(jnp.maximum(total, LOG_ZERO), 0, axis)


class Walk(Kernel):
    """The probability of walking from the centre of one cell to that of another, and surviving."""

    killing: Field  # in one step: at least 0, and inf in a wall
    spreads: Float[Array, " d"]  # of one step, in nodes
    layout: Layout = eqx.field(static=True)
    cells: tuple[int, ...] = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.cells), math.prod(self.cells)

    @property
    def _centres(self) -> tuple[slice, ...]:
        _, _, margin, split = self.layout
        return tuple(slice(margin + split // 2, margin + count * split, split) for count in self.cells)

    @property
    def _order(self) -> list[int]:
        axes = list(range(len(self.cells)))
        return axes + axes[::-1]

    def log_weights(self, length: Scalar | float = 1.0, reach: int = 0) -> list[Band]:
        """For each axis, those of a step that is `length` times as long as the others."""
        reach = reach or self.layout.reach
        weights = []
        offsets = jnp.arange(-reach, reach + 1, dtype=self.spreads.dtype)
        killing = jnp.where(self.killing == jnp.inf, 0, self.killing) * length
        for axis, spread in enumerate(self.spreads):
            line, walls = (
                _band(field, axis, reach, self.layout.padding("edge"))
                for field in (killing, self.killing == jnp.inf)
            )
            free = jax.nn.log_softmax(-(offsets**2) / (2 * spread**2 * length))
            paid = (line + line[reach][None]) / (2 * len(self.cells)) + tolls(jnp.where(walls, jnp.inf, line))
            weights.append(free.reshape(-1, *(1,) * killing.ndim) - paid)
        return weights

    def _walk(self, log_weight: Vector, weights: list[Band], keep: bool) -> tuple[Field, Any]:
        def two_steps(field: Field, _: None) -> tuple[Field, Array | None]:
            fields = [field]
            for axis in self._order:
                fields.append(move(fields[-1], axis, weights[axis], self.layout))
            return fields[-1], jnp.stack(fields[:-1]) if keep else None

        start = jnp.full_like(self.killing, LOG_ZERO).at[self._centres].set(log_weight.reshape(self.cells))
        return control.scan(jax.checkpoint(two_steps), start, length=self.layout.steps // 2)

    def fields(self, log_weight: Vector) -> Float[Array, "moves ..."]:
        """The log weights on the lattice at the start, and after the move along each axis of each step."""
        last, earlier = self._walk(log_weight, self.log_weights(), keep=True)
        return jnp.concatenate([earlier.reshape(-1, *last.shape), last[None]])

    def log_sum(self, log_weight: Vector) -> Vector:
        return self._walk(log_weight, self.log_weights(), keep=False)[0][self._centres].ravel()

    def log_matrix(self) -> Float[Array, "n m"]:
        def column(index: Array) -> Vector:
            return self.log_sum(log_mass((jnp.arange(self.shape[0]) == index).astype(self.spreads.dtype)))

        width = (2 * self.layout.reach + 1) * self.killing.size
        matrix = map_tiles(jax.vmap(column), jnp.arange(self.shape[0]), width)
        return jnp.where(matrix > LOG_ZERO / 2, matrix, -jnp.inf)

    def entries(self) -> Entries:
        return Entries.of(self.log_matrix())

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        total = with_mass(Partial(Walk.log_sum, self), potential, mass)
        return jnp.where(total > LOG_ZERO / 2, total, 0)

    def transpose(self) -> "Walk":
        return self

    def tempered(self, scale: Scalar) -> "Walk":
        return Walk(self.killing / scale, self.spreads * jnp.sqrt(scale), self.layout, self.cells)

    def summary(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Summary:
        steps, reach, _, split = self.layout
        units = split / (self.spreads * math.sqrt(steps))
        sites = Lattice(tuple(jnp.arange(n, dtype=a.dtype) - (n - 1) / 2 for n in self.cells)).scaled(units)
        free = gaussian(sites, sites).summary(a, b)
        walls = self.killing == jnp.inf
        dearest = ((reach / self.spreads) ** 2 / 2 + jnp.log(2 * reach + 1)).sum()
        dearest += (1 + len(self.cells)) * jnp.where(walls, 0, self.killing).max()
        # Every move rounds the potentials again.
        rounding = math.sqrt(steps * len(self.cells)) * (16 + 2 * jnp.abs(lax.stop_gradient(free.mean)))
        return Summary(free.mean, free.variance, lax.stop_gradient(steps * dearest), walls.any(), rounding)

    def reaches(self, mass: Float[Array, " m"]) -> Bool[Array, " n"]:
        return lax.stop_gradient(self).log_sum(log_mass(lax.stop_gradient(mass))) > LOG_ZERO / 2

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        return plan_by_log_apply(self, f, g, a, b)

    def variants(self) -> Variants:
        return Variants.only(self)

    def sweeper(self, shared: bool) -> Sweeper:
        return Walking(self)

    def strain(self, f: Vector, g: Vector, a: Vector, b: Vector) -> Scalar:
        """How many times a path of this plan makes the longest move that it can, on average."""
        weights = self.log_weights()
        longest = [jnp.zeros_like(each).at[:: len(each) - 1].set(1) for each in weights]

        def walk(weights: list[Band]) -> Vector:
            return self._walk(g + log_mass(b), weights, keep=False)[0][self._centres].ravel()

        total, count = jax.jvp(walk, (weights,), (longest,))
        return dot(jnp.exp(jnp.minimum(f + total + log_mass(a), 0)), count)

    def routes(self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Vector) -> tuple[Draw, Route]:
        """Where walks from `rows` end, and how they get there. The probability is that of the whole route."""
        lattice = self.killing.shape
        reach = self.layout.reach
        weights = self.log_weights()
        offsets = jnp.arange(-reach, reach + 1, dtype=jnp.int32)

        def two_steps(nodes: Array, ahead: tuple[Array, Array]) -> tuple[Array, tuple]:
            visited = [nodes]
            moves = []
            log_probability = 0
            for axis, field, uniform in zip(self._order, ahead[0], ahead[1], strict=True):
                odds = _band(field, axis, reach, self.layout.padding("constant")) + weights[axis]
                odds = jnp.moveaxis(odds, (0, 1), (-1, axis)).reshape(-1, len(offsets))
                chosen, term = inverse_cdf(
                    odds[visited[-1]], jax.random.uniform(uniform, nodes.shape, odds.dtype)
                )
                stride = math.prod(lattice[axis + 1 :])
                here = visited[-1] // stride % lattice[axis]
                there = folded(here + offsets[chosen], lattice[axis]).astype(jnp.int32)
                visited.append(visited[-1] + (there - here) * stride)
                moves.append(offsets[chosen][:, None] * (np.arange(len(lattice)) == axis)[None])
                log_probability += term
            return visited[-1], (jnp.stack(visited[1:]), jnp.stack(moves), log_probability)

        rounds = self.layout.steps // 2, len(self._order)
        ahead = self.fields(log_weight)[-2::-1].reshape(*rounds, *lattice)
        centres = jnp.arange(self.killing.size, dtype=jnp.int32).reshape(lattice)[self._centres].ravel()
        keys = jax.random.split(key, rounds)
        last, (visited, moves, terms) = control.scan(jax.checkpoint(two_steps), centres[rows], (ahead, keys))
        nodes = jnp.concatenate([centres[rows][None], visited.reshape(-1, len(rows))])
        route = Route(nodes, moves.reshape(-1, *moves.shape[2:]))
        return Draw(jnp.searchsorted(centres, last).astype(jnp.int32), terms.sum(axis=0)), route

    def draw(self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]) -> Draw:
        return self.routes(key, rows, log_weight)[0]


class Walking(Sweeper):
    """Walks there and back in the log domain."""

    kernel: Walk
    covers_any_range: ClassVar[bool] = True
    absorbs: ClassVar[bool] = False

    @property
    def terms(self) -> float:
        # Each of a walk's many moves is launched by itself, so a wait is small beside even a short one.
        return math.inf

    def absorb(self, g: Vector, scale: Scalar, rows: Rows, b: Vector, resolving: bool) -> Absorbed:
        kernel = self.kernel.tempered(scale)

        def sweep(g: Vector) -> Sums:
            row_sums = kernel.log_apply(g, b)
            return Sums.of_only_form(row_sums, g + kernel.log_apply(rows.prox(row_sums).potential, rows.mass))

        # A free walk ends in the next cell about this often.
        steps, _, _, split = kernel.layout
        exchange = jnp.exp(-(split**2) / (2 * steps * kernel.spreads.min() ** 2))
        return Absorbed.nothing(rows.mass, b, [sweep], None)._replace(exchange=exchange)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        return self.kernel.plan_operator(f, g, a, b)

    def coarsened(self, a: Vector, b: Vector) -> None:
        return None
