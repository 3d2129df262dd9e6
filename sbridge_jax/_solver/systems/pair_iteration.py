"""Sinkhorn's iteration on two snapshots. The unknown is g: the rows answer it exactly, so the error is all
in the columns."""

import math
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp

from ..._kernels.base import Summary
from ..._kernels.exact import exact_reach
from ..._kernels.sweeper import Sums, Sweeper
from ..._numerics.arrays import Scalar, Vector
from ..._numerics.logs import log_mass, scaled_mass
from ..._numerics.reductions import sums
from .base import SHORT_STEP, CoarseLevel, Iteration, Potentials, Stage, Sweep, rounding_error
from .marginals import Marginal, merged, stiffness, without_constant

# The rounding of one sweep, in units of machine epsilon: its own few operations, and a share of the kernel's,
# whose errors mostly cancel in a sum.
_SWEEP_ROUNDING = 8
_KERNEL_ROUNDING = 1 / 8
_REST_ROUNDING = 4  # the rest of an entry of `Entries` is rounded like this many roots of the whole
_STEP_ROUNDING = 2  # of a share near 1
_LINEAR_ERROR = 0.01  # at which half of a smooth step is taken
_CEILING_MARGIN = 1.01  # for the rounding of a dual value


class PairIteration(Iteration):
    sweeper: Sweeper
    rows: Marginal
    columns: Marginal
    summary: Summary
    held: bool = eqx.field(static=True)  # the plan will be read from a matrix, into which anchors cancel

    @property
    def snapshots(self) -> int:
        return 2

    @property
    def terms(self) -> float:
        return self.sweeper.terms

    @property
    def covers_any_range(self) -> bool:
        return self.sweeper.covers_any_range

    @property
    def anchored(self) -> bool:
        # A leak needs the digits of the whole potential.
        return self.held and self.sweeper.absorbs and self.rows.closed

    def zero_potentials(self) -> Potentials:
        return jnp.zeros_like(self.rows.mass), jnp.zeros_like(self.columns.mass)

    def unknown(self, potentials: Potentials) -> Vector:
        return potentials[1]

    def centred(self, unknown: Vector, scale: Scalar) -> Vector:
        return without_constant(self.columns.tempered(scale), unknown)

    def absorb(self, unknown: Vector, scale: Scalar, resolving: bool) -> Stage:
        rows, columns = self.rows.tempered(scale), self.columns.tempered(scale)
        a, b = rows.mass, columns.mass
        absorbed = self.sweeper.absorb(unknown, scale, rows, b, resolving)
        # Sweeps take only the small part of g: rounding the whole would make the iteration noisy.
        unabsorbed = unknown - absorbed.column
        # No plan costs more than this, so by weak duality a larger dual value proves that there is none.
        ceiling = _CEILING_MARGIN * self.summary.largest / scale + math.log(len(a)) + 1
        eps = jnp.finfo(a.dtype).eps
        least_noise = eps * (_SWEEP_ROUNDING + _KERNEL_ROUNDING * self.summary.rounding)
        anchors = ()
        if self.anchored:
            anchors = _if_firm(rows, absorbed.row, 0), _if_firm(columns, absorbed.column, 0)

        smooth_step = None
        if absorbed.smooth_step and rows.closed and columns.closed:
            smooth_step = absorbed.smooth_step(1 / (stiffness(rows) * stiffness(columns)))

        def sweep(apply: Callable[[Vector], Sums], correction: Vector, lengthening: Callable) -> Sweep:
            g, small_g = unknown + correction, unabsorbed + correction
            found = apply(small_g)
            answer = rows.prox(found.rows - absorbed.row)
            f = answer.potential
            row_tilt = answer.log_share if rows.closed else jnp.zeros_like(f)
            residual = columns.residual(g, found.columns)
            target = residual.target.mass
            gradient = residual.gradient
            step = jnp.where(b > 0, residual.step, 0)
            extra = lengthening(step)
            if smooth_step:
                # Far from the solution, as throughout annealing, it would overshoot.
                trust = (scale <= 1) * _LINEAR_ERROR / (_LINEAR_ERROR + jnp.abs(gradient).sum())
                extra += jnp.where(b > 0, trust * smooth_step(step), 0)

            potentials = f, g
            sizes = f * stiffness(rows), g
            if anchors:
                potentials = _if_firm(rows, answer.log_share - found.rows, f), _if_firm(columns, small_g, g)
                row_size, column_size = map(_rounded_like, anchors, potentials)
                # A soft target is computed from the whole potential.
                sizes = row_size + (stiffness(rows) - 1) * jnp.abs(f), column_size
            row_noise = rounding_error(scaled_mass(a, row_tilt), sizes[0])
            too_low = (found.rows < -absorbed.span) & (a > 0)
            too_high = small_g + log_mass(b) > absorbed.span
            noise, dual, outside, error, surplus, drift, slope, unsettled = sums(
                (row_noise, rounding_error(target, sizes[1])),
                (a * f, b * g),
                (too_low, too_high),
                jnp.abs(gradient),
                gradient,
                target * step,
                gradient * (step + extra),
                jnp.abs(step) >= SHORT_STEP,
            )
            if columns.closed:
                # A constant changes no plan. Left in, rounding would drive the potentials along it.
                centred_step = jnp.where(b > 0, step - drift, 0)
                gradient = gradient - target * surplus
            else:
                centred_step = step
            in_range = (outside == 0) & jnp.isfinite(error)

            def row_error() -> Scalar:
                row_sums = apply(small_g + step).rows
                log_share = answer.log_share + (row_sums - found.rows)
                return jnp.abs(rows.residual(f, log_share).gradient).sum()

            return Sweep(
                potentials=(potentials[0], potentials[1] + jnp.where(b > 0, 0, residual.step)),
                step=centred_step,
                long_step=centred_step + extra,
                gradient=gradient,
                slope=slope,
                weight=target + jnp.maximum(gradient, 0),
                error=error,
                noise=noise + least_noise,
                step_noise=eps * (_STEP_ROUNDING + _log_rounding(self.sweeper, g, b)),
                errors=lambda: jnp.stack([row_error(), error]),
                settled=unsettled == 0,
                in_range=in_range,
                infeasible=self.summary.forbids & in_range & (dual > ceiling),
                exact=found.exact,
                next_form=found.next_form,
                # Σ_i plan_ij² over the two marginals is a sum of squares at these potentials.
                linearised_at=(
                    answer.log_share - row_tilt / 2 - found.rows,
                    small_g - (residual.log_ratio + residual.target.log_tilt) / 2,
                ),
            )

        def jacobian_diagonal(at: Potentials) -> Vector:
            assert absorbed.squares
            squares = jnp.nan_to_num(absorbed.squares(*at), posinf=0)
            return (squares / (stiffness(rows) * stiffness(columns))).clip(0, 1)

        diagonal = absorbed.squares and jacobian_diagonal
        return Stage(
            absorbed.forms,
            sweep,
            diagonal,
            absorbed.exchange,
            anchors,
            absorbed.first_form,
            absorbed.model_starts_exact,
            absorbed.needs_check,
        )

    def coarsened(self) -> CoarseLevel | None:
        if (coarse := self.sweeper.coarsened(self.rows.mass, self.columns.mass)) is None:
            return None
        rows = merged(self.rows, coarse.merge_rows)
        columns = merged(self.columns, coarse.merge_columns)

        def prolong(potentials: Potentials, scale: Scalar) -> Potentials:
            log_sums = coarse.prolongation.tempered(scale).log_apply(potentials[0], rows.mass)
            return jnp.zeros_like(self.rows.mass), self.columns.tempered(scale).prox(log_sums).potential

        iteration = PairIteration(coarse.sweeper, rows, columns, self.summary, held=False)
        return CoarseLevel(iteration, coarse.cluster_variance, prolong)


def _if_firm(marginal: Marginal, firm: Vector, soft: Vector | int) -> Vector:
    """A softness above 1 keeps a potential small, and needs more of its digits than an anchor would leave."""
    return firm if marginal.softness is None else jnp.where(marginal.softness < 1, firm, soft)


def _rounded_like(anchor: Vector, small: Vector) -> Vector:
    """The size of a lone float whose rounding would disturb the plan as much as this potential's does."""
    size = jnp.abs(anchor)
    return jnp.where(size < exact_reach(size.dtype), _REST_ROUNDING * jnp.sqrt(size), size) + jnp.abs(small)


def _log_rounding(sweeper: Sweeper, g: Vector, b: Vector) -> Vector:
    """What a sweep in the log domain adds to the rounding of a step, in units of machine epsilon."""
    return jnp.zeros_like(g) if sweeper.absorbs else (jnp.abs(g) + jnp.abs(log_mass(b))) / 4
