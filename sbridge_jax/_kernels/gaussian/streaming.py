"""Sweeps on a kernel that is too large to hold, in the log domain."""

import abc
import functools
import math
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._inputs.sites import Scatter
from ..._jax import control, hardware
from ..._jax.alike import alike
from ..._jax.batching import batch_max
from ..._jax.series import stacked
from ..._numerics.arrays import Count, Flag, Scalar, Vector, dot
from ..._numerics.logs import log_mass, unit_mass
from ..._numerics.reductions import any_of
from ..base import Kernel, capped_ratio
from ..dense import Absorbing
from ..sweeper import Absorbed, CoarseProblem, PlanOperator, Rows, Sums, Sweeper
from .clusters import MOST_SMOOTHED, Clusters, smooth_step
from .pointwise import Pointwise
from .shortlist import Shortlist
from .strips import log_ratio_of
from .summation import LATTICE_AXES, Summation

# What strips leave out is at most eps of a column's mass. Beside this much more, that hardly shows.
_STARVED = 1e3


class Recomputed(Kernel):
    """A kernel whose entries are computed again at each use."""

    @abc.abstractmethod
    def tempered[Same: Kernel](self: Same, scale: Scalar) -> Same: ...

    @abc.abstractmethod
    def summation(self) -> Summation: ...

    @abc.abstractmethod
    def log_entries(self, columns: Int[Array, "n k"]) -> Float[Array, "n k"]:
        """In these columns of each row."""

    @abc.abstractmethod
    def clusters(self, a: Vector, b: Vector, most: int) -> tuple[Clusters, Clusters] | None:
        """Of the rows and of the columns, if it is Gaussian."""

    def largest_terms(
        self, potential: Vector, mass: Vector, count: int
    ) -> tuple[Int[Array, "n k"], Float[Array, "n k"]]:
        """For each row of a `log_apply`, the columns of its largest terms, and the log entries there.

        A row with fewer than `count` that matter has -inf for the rest.
        """
        fixed, potential, mass = lax.stop_gradient((self, potential, mass))
        columns, found = fixed.summation().strips.likeliest(potential, mass, count)
        return columns, jnp.where(found, self.log_entries(columns), -jnp.inf)


class Streaming(Sweeper):
    """Not differentiable."""

    kernel: Recomputed
    covers_any_range: ClassVar[bool] = True
    absorbs: ClassVar[bool] = False

    @property
    def terms(self) -> float:
        return float(math.prod(self.kernel.shape))

    def absorb(self, g: Vector, scale: Scalar, rows: Rows, b: Vector, resolving: bool) -> Absorbed:
        kernel = self.kernel.tempered(scale)
        summation = kernel.summation()
        squares = functools.partial(_squares, summation, a=rows.mass, b=b)
        sweeps = _sweeps(summation, rows, b)
        direct = Absorbed.nothing(rows.mass, b, sweeps, squares)._replace(
            first_form=int(summation.blocks is not None),  # only two passes can tell whether the lattice pays
            needs_check=summation.is_fused,
        )
        few_axes = summation.strips.x.shape[1] <= LATTICE_AXES
        if few_axes and (clusters := kernel.clusters(rows.mass, b, MOST_SMOOTHED)):
            return direct._replace(smooth_step=functools.partial(smooth_step, clusters[0], clusters[1], g))
        if hardware.sizes().waits_for_host:
            return direct
        return _listed(Shortlist.of(summation.strips, g, rows, b), sweeps, b)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        summation = self.kernel.summation()
        onward, back = summation.under(g, b), summation.transpose().under(f, a)
        row_ratios = capped_ratio(f + onward.log_sums().logs, a)
        column_ratios = capped_ratio(g + back.log_sums().logs, b)

        def in_one_pass(values: Vector, weights: Vector) -> Vector:
            return back.summation.strips.round_trip(f, a, b * weights * column_ratios**2, values) / unit_mass(
                a
            )

        def in_two(values: Vector, weights: Vector) -> Vector:
            return row_ratios * onward.mean(weights * column_ratios * back.mean(values))

        round_trip = in_two if summation.is_fused else in_one_pass
        if summation.blocks:
            round_trip = functools.partial(control.cond, onward.pays, in_two, in_one_pass)
        return PlanOperator(
            rows=lambda values: row_ratios * onward.mean(values),
            columns=lambda values: column_ratios * back.mean(values),
            ratios=(row_ratios, column_ratios),
            round_trip=round_trip,
            diagonal=lambda weights: _squares(back.summation, g, f, b * weights, a),
        )

    def coarsened(self, a: Vector, b: Vector) -> CoarseProblem | None:
        if (clusters := self.kernel.clusters(a, b, math.isqrt(hardware.sizes().dense) // 2)) is None:
            return None
        rows, columns = clusters
        return CoarseProblem(
            sweeper=Absorbing(Pointwise(Scatter(rows.centres), Scatter(columns.centres)), None),
            prolongation=Pointwise(Scatter(columns.points), Scatter(rows.centres)),
            merge_rows=rows.sums,
            merge_columns=columns.sums,
            cluster_variance=dot(rows.mass, rows.variances) + dot(columns.mass, columns.variances),
        )


def _starved(log_ratio: Vector, b: Vector) -> Flag:
    """Whether some column gets so little that one pass cannot tell how little."""
    return any_of((b > 0) & (log_ratio < math.log(_STARVED * jnp.finfo(b.dtype).eps)))[0]


def _sweeps(summation: Summation, rows: Rows, b: Vector) -> list[Callable]:
    """The forms. In strips one pass serves both ways, unless a column is starved or the lattice pays."""

    def next_form(log_ratio: Vector) -> Count:
        return batch_max(_starved(log_ratio, b)).astype(jnp.int32)

    def one_pass(g: Vector) -> Sums:
        row_sums, marginal = summation.strips.sweep(g, b, rows)
        log_ratio = log_ratio_of(marginal, b)
        return Sums(row_sums, log_ratio, jnp.array(True), next_form(log_ratio))

    def two_passes(g: Vector) -> Sums:
        row_sums, log_ratio, pays = _both_ways(summation, rows, b, g)
        return Sums(row_sums, log_ratio, jnp.array(True), jnp.maximum(next_form(log_ratio), pays))

    def fused(g: Vector) -> Sums:
        return Sums.of_only_form(*_both_ways(summation, rows, b, g)[:2])

    return [fused, one_pass] if summation.is_fused else [one_pass, two_passes]


def _listed(shortlist: Shortlist, sweeps: list[Callable], b: Vector) -> Absorbed:
    """The model as the first form, and the full `sweeps` after it."""
    model = shortlist.model

    def on_model(g: Vector) -> Sums:
        return model.forms[0](g)._replace(next_form=(~shortlist.useful).astype(jnp.int32))

    def in_full(sweep: Callable, g: Vector) -> Sums:
        found = sweep(model.column + g)
        return found._replace(rows=found.rows + model.row, next_form=found.next_form + 1)

    forms = on_model, *(functools.partial(in_full, sweep) for sweep in sweeps)
    return model._replace(forms=forms, model_starts_exact=~_starved(shortlist.log_ratio, b))


def _both_ways(summation: Summation, rows: Rows, b: Vector, g: Vector) -> tuple[Vector, Vector, Flag]:
    """The `rows` and `columns` of `Sums`, and `Conditional.pays`."""
    onward, back = (summation, b), (summation.transpose(), rows.mass)

    def one_way(potential: Vector, direction: tuple[Summation, Vector]) -> tuple[Vector, Flag]:
        conditional = direction[0].under(potential, direction[1])
        return conditional.log_sums().logs, conditional.pays

    def answered(potential: Vector, direction: tuple[Summation, Vector]) -> tuple[Vector, tuple]:
        found = one_way(potential, direction)
        return rows.prox(found[0]).potential, found

    if alike(onward, back):
        logs, pays = control.scan(answered, g, stacked([onward, back]))[1]
    else:
        f, first = answered(g, onward)
        logs, pays = zip(first, one_way(f, back), strict=True)
    return logs[0], g + logs[1], pays[0]


def _squares(summation: Summation, f: Vector, g: Vector, a: Vector, b: Vector) -> Vector:
    """Σ_i a_i b_j (exp(f_i + g_j) K_ij)²."""
    log_sums = summation.transpose().squared().under(2 * f, a).log_sums().logs
    # The sum is at most 1, but rounding can break that for far padding.
    return jnp.exp(jnp.minimum(log_sums + 2 * g + log_mass(b), 1))
