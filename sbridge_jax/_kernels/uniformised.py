"""The transition probabilities of a jump process on a large graph, as a series that is never formed.

Each node is given jumps to itself until all jump at one *pace*. With B the sparse matrix of all jumps, the
kernel is exp(-pace) Σ Bᵏ/k!, and every term is positive. Time and memory are linear in the edges.
"""

import math
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._jax import control
from .._jax.batching import batch_max
from .._jax.module import replaced
from .._numerics.arrays import Count, Flag, Scalar, Vector
from .._numerics.logs import LOG_ZERO, log_mass
from .._numerics.sampling import Draw, inverse_cdf
from .._numerics.tiles import map_tiles
from .base import Kernel, Summary, Variants, plan_by_log_apply
from .exact import Entries
from .logsum import with_mass
from .sparse import Places, Sparse, Values
from .sweeper import Absorbed, PlanOperator, Rows, Sums, Sweeper

_SPARE_PACE = 1.05  # so that every node has jumps to itself, whose logarithm carries a derivative
_LEAST_PACE = 1e-6


class Route(NamedTuple):
    """Drawn paths. Their jumps fall at independent, uniform times."""

    nodes: Int[Array, "num _"]  # where a path is with each number of jumps still to make
    times: Float[Array, "num _"]  # of its jumps, as shares of the interval; -1 for those that it never makes

    def at(self, passed: Scalar) -> Int[Array, " num"]:
        remaining = (self.times > passed).sum(axis=1, dtype=jnp.int32)
        return jnp.take_along_axis(self.nodes, remaining[:, None], axis=1)[:, 0]


class Uniformised(Kernel):
    jumps: Sparse  # B
    pace: Scalar
    leaving: Vector  # how often each node jumps to another
    max_jumps: int = eqx.field(static=True)

    @staticmethod
    def of(rows: Places, columns: Places, rates: Values, size: int, max_jumps: int) -> "Uniformised":
        """From the rates between distinct nodes, times the duration."""
        leaving = Sparse(rows, columns, rates, (size, size)).row_sums(rates)
        pace = _SPARE_PACE * lax.stop_gradient(leaving.max()) + _LEAST_PACE
        nodes = jnp.arange(size, dtype=rows.dtype)
        logs = log_mass(jnp.concatenate([rates, pace - leaving]))
        jumps = Sparse(jnp.concatenate([rows, nodes]), jnp.concatenate([columns, nodes]), logs, (size, size))
        return Uniformised(jumps, pace, leaving, max_jumps)

    def over(self, share: Scalar) -> "Uniformised":
        """For a share of the duration."""
        jumps = replaced(self.jumps, log_values=self.jumps.log_values + log_mass(share))
        return Uniformised(jumps, self.pace * share, self.leaving * share, self.max_jumps)

    @property
    def shape(self) -> tuple[int, int]:
        return self.jumps.shape

    def _series(self, log_weight: Vector) -> tuple[Vector, Float[Array, "jumps n"]]:
        """The log sums, and their terms of one jump or more. Those after a negligible one are left out."""
        negligible = math.log(jnp.finfo(log_weight.dtype).eps)

        def add(term: Vector, total: Vector, count: Scalar) -> tuple[Vector, Vector, Flag]:
            term = jnp.maximum(self.jumps.log_apply(term, jnp.ones_like(term)) - jnp.log(count), LOG_ZERO)
            matters = (term > LOG_ZERO / 2) & (term > total + negligible)
            return term, jnp.logaddexp(total, term), batch_max(matters.any() | (count < 2 * self.pace))

        def skip(term: Vector, total: Vector, count: Scalar) -> tuple[Vector, Vector, Flag]:
            return jnp.full_like(term, LOG_ZERO), total, jnp.array(False)

        @jax.checkpoint
        def step(state: tuple[Vector, Vector, Flag], count: Scalar) -> tuple[tuple, Vector]:
            state = control.cond(state[2], add, skip, state[0], state[1], count)
            return state, state[0]

        counts = jnp.arange(1, self.max_jumps + 1, dtype=log_weight.dtype)
        (_, total, _), terms = control.scan(step, (log_weight, log_weight, jnp.array(True)), counts)
        return total - self.pace, terms

    def log_sum(self, log_weight: Vector) -> Vector:
        return self._series(log_weight)[0]

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        return with_mass(Partial(Uniformised.log_sum, self), potential, mass)

    def log_matrix(self) -> Float[Array, "n m"]:
        nodes = jnp.arange(self.shape[0])

        def column(node: Count) -> Vector:
            return self.log_sum(jnp.where(nodes == node, jnp.zeros_like(self.leaving), LOG_ZERO))

        logs = map_tiles(jax.vmap(column), nodes, len(self.jumps.rows)).T
        return jnp.where(logs > LOG_ZERO / 2, logs, -jnp.inf)

    def entries(self) -> Entries:
        return Entries.of(self.log_matrix())

    def transpose(self) -> "Uniformised":
        return replaced(self, jumps=self.jumps.transpose())

    def tempered(self, scale: Scalar) -> "Uniformised":
        """Its `summary` has no spread, so the loop asks for no other scale than 1."""
        return self

    def summary(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Summary:
        logs = lax.stop_gradient(self.jumps.log_values)
        dearest = jnp.where(logs > LOG_ZERO / 2, jnp.abs(logs), 0).max()
        largest = self.pace + self.max_jumps * dearest + math.lgamma(self.max_jumps + 1)
        zero = jnp.zeros_like(largest)
        return Summary(mean=zero, variance=zero, largest=largest, forbids=jnp.array(True), rounding=zero)

    def reaches(self, mass: Float[Array, " m"]) -> Bool[Array, " n"]:
        return lax.stop_gradient(self).log_sum(log_mass(lax.stop_gradient(mass))) > LOG_ZERO / 2

    def is_cut_short(self, a: Vector, b: Vector) -> Flag:
        """Whether some mass reaches none of `b`, though more jumps would reach further."""
        _, terms = self._series(log_mass(b))
        before = jnp.maximum(log_mass(b), terms[:-1].max(axis=0, initial=LOG_ZERO)) > LOG_ZERO / 2
        newly = ~before & (terms[-1] > LOG_ZERO / 2)
        return newly.any() & ((a > 0) & ~before & ~newly).any()

    def share_of_longest(self, g: Vector, a: Vector, b: Vector) -> Scalar:
        """Of a plan's mass, that which makes `max_jumps` jumps."""
        log_sums, terms = self._series(g + log_mass(b))
        return (a * jnp.where(terms[-1] > LOG_ZERO / 2, jnp.exp(terms[-1] - self.pace - log_sums), 0)).sum()

    def routes(self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Vector) -> tuple[Draw, Route]:
        """`draw`, and the way there."""
        count_key, time_key, jump_key = jax.random.split(key, 3)
        terms = jnp.concatenate([log_weight[None], self._series(log_weight)[1]])
        uniform = jax.random.uniform(count_key, rows.shape, terms.dtype)
        counts, log_probability = inverse_cdf(terms[:, rows].T, uniform)

        def jump(nodes: Array, key: PRNGKeyArray, ahead: Vector, moving: Array) -> Draw:
            drawn = self.jumps.draw(key, nodes, ahead)
            return Draw(jnp.where(moving, drawn.chosen, nodes), jnp.where(moving, drawn.log_probability, 0))

        def stay(nodes: Array, *_: Array) -> Draw:
            return Draw(nodes, jnp.zeros_like(uniform))

        def step(nodes: Array, item: tuple[Count, PRNGKeyArray, Vector]) -> tuple[Array, Draw]:
            moving = counts > item[0]
            drawn = control.cond(batch_max(moving.any()), jump, stay, nodes, *item[1:], moving)
            return drawn.chosen, drawn

        later = jnp.arange(self.max_jumps, dtype=jnp.int32)
        items = later, jax.random.split(jump_key, self.max_jumps), terms[:-1]
        ends, steps = control.scan(step, rows, items, reverse=True)
        times = jax.random.uniform(time_key, (len(rows), self.max_jumps), terms.dtype)
        route = Route(
            jnp.column_stack([steps.chosen.T, rows]), jnp.where(later[None] < counts[:, None], times, -1)
        )
        return Draw(ends, log_probability + steps.log_probability.sum(axis=0)), route

    def draw(self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]) -> Draw:
        return self.routes(key, rows, log_weight)[0]

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        return plan_by_log_apply(self, f, g, a, b)

    def variants(self) -> Variants:
        return Variants.only(self)

    def sweeper(self, shared: bool) -> Sweeper:
        return JumpByJump(self)


class JumpByJump(Sweeper):
    """Sums the series there and back, in the log domain."""

    kernel: Uniformised
    covers_any_range: ClassVar[bool] = True
    absorbs: ClassVar[bool] = False

    @property
    def terms(self) -> float:
        # Each jump waits for the host anyway.
        return math.inf

    def absorb(self, g: Vector, scale: Scalar, rows: Rows, b: Vector, resolving: bool) -> Absorbed:
        log_a, log_b = log_mass(rows.mass), log_mass(b)

        def sweep(g: Vector) -> Sums:
            row_sums = self.kernel.log_sum(g + log_b)
            column_sums = self.kernel.transpose().log_sum(rows.prox(row_sums).potential + log_a)
            return Sums.of_only_form(row_sums, g + column_sums)

        def own_squares(f: Vector, g: Vector) -> Vector:
            """The term of those who never jump. It is the only one that can be near 1."""
            return jnp.exp(2 * (f + g - self.kernel.leaving) + log_a + log_b)

        return Absorbed.nothing(rows.mass, b, [sweep], own_squares)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        return self.kernel.plan_operator(f, g, a, b)

    def coarsened(self, a: Vector, b: Vector) -> None:
        return None
