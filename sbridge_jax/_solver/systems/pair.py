"""The Schrödinger system of two snapshots."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from ..._jax import control
from ..._jax.batching import batch_max
from ..._kernels.base import Kernel, Summary, held
from ..._kernels.frozen import Frozen, shared_log_apply
from ..._kernels.sweeper import PlanOperator, Sweeper
from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.reductions import any_of
from ..implicit.conjugate_gradient import ConjugateGradient, Effort, visible
from .base import Linearised, Potentials, System
from .marginals import Marginal, Matched, stiffness
from .pair_iteration import PairIteration


class Pair(System):
    """Find f and g such that the plan a_i b_j exp(f_i + g_j) K_ij meets both marginals."""

    kernel: Kernel
    frozen: Frozen | None  # the kernel again, if it has that form
    power: Scalar
    marginals: tuple[Marginal, Marginal]
    summary: Summary

    @property
    def _held(self) -> bool:
        return self.frozen is not None and self.frozen.held

    def anchored_at(self, anchors: Potentials) -> "Pair":
        return self if self.frozen is None else eqx.tree_at(lambda pair: pair.frozen.anchors, self, anchors)

    def _unanchored(self, potentials: Potentials) -> Potentials:
        return potentials if self.frozen is None else jax.tree.map(jnp.add, self.frozen.anchors, potentials)

    def whole(self, potentials: Potentials) -> Potentials:
        return tuple(self.power * potential for potential in self._unanchored(potentials))

    def iteration(self, batched: Any) -> PairIteration:
        shared = batched is not None and not any(jax.tree.leaves(batched.kernel))
        return PairIteration(self.kernel.sweeper(shared), *self.marginals, self.summary, self._held)

    def _plan(self, potentials: Potentials, sweeper: Sweeper | None = None) -> "_Plan":
        """Differentiable, unless it is through a `sweeper`."""
        # Measured by its targets, any plan looks like a balanced one.
        f, g = self.whole(potentials)
        rows, columns = self.marginals[0].target(f), self.marginals[1].target(g)
        masses = rows.mass, columns.mass
        if self.frozen is None or (sweeper and not self._held):
            operator = (sweeper or self.kernel).plan_operator(
                f - rows.log_tilt, g - columns.log_tilt, *masses
            )
        else:
            f = rows.untilted(potentials[0], self.power)
            g = columns.untilted(potentials[1], self.power)
            operator = self.frozen.plan_operator(f, g, *masses, in_runs=False)
        ratios = rows.ratio(operator.ratios[0]), columns.ratio(operator.ratios[1])
        return _Plan(operator, ratios, masses)

    def ratios(self, potentials: Potentials) -> Potentials:
        return self._plan(potentials).ratios

    def jacobian(self, potentials: Potentials) -> Callable[[Potentials], Potentials]:
        plan = self._plan(potentials)

        def apply(changes: Potentials) -> Potentials:
            f, g = map(_stiffened, changes, map(stiffness, self.marginals), plan.targets)
            return self.power * (f + plan.row_means(changes[1])), self.power * (
                g + plan.column_means(changes[0])
            )

        return apply

    def linearise(self, potentials: Potentials) -> Linearised:
        sweeper = self.kernel.sweeper(shared=False)
        plan = self._plan(potentials, sweeper)
        row_stiffness, column_stiffness = map(stiffness, self.marginals)
        on_rows = 1 / (plan.ratios[0] * row_stiffness)
        on_columns = 1 / (plan.ratios[1] * column_stiffness)
        marginals = plan.targets[0] * plan.ratios[0], plan.targets[1] * plan.ratios[1]
        round_trip_diagonal = plan.operator.diagonal

        def diagonal() -> Vector:
            assert round_trip_diagonal
            return 1 - on_rows * round_trip_diagonal(on_columns)

        def solve_columns(rhs: Vector) -> Vector:
            return _stiffened(rhs, 1 / column_stiffness, plan.targets[1])

        def solve(rhs: Potentials, solver: ConjugateGradient) -> tuple[Potentials, Effort]:
            # Eliminating g halves the iterations.
            f, effort = solver.solve(
                operator=lambda f: f - on_rows * plan.operator.round_trip(f, on_columns),
                rhs=(rhs[0] - plan.row_means(solve_columns(rhs[1]))) / row_stiffness,
                # Where the plan falls into blocks this stays: each block's constant is split evenly.
                guess=rhs[0] / (2 * row_stiffness),
                blocks=marginals[:1],
                diagonal=round_trip_diagonal and diagonal,
                singular=self.marginals[0].closed,
                terms=sweeper.terms,
            )
            return (f, solve_columns(rhs[1] - plan.column_means(f))), effort

        return Linearised(plan.ratios, marginals, solve)

    def complete(self, potentials: Potentials) -> Potentials:
        f, g = self._unanchored(potentials)
        rows, columns = self.marginals
        seen_rows, seen_columns = visible(rows.target(f).mass), visible(columns.target(g).mass)

        def fill() -> Potentials:
            kernel = held(self.kernel)
            apply = (
                shared_log_apply
                if self._held and self.frozen and self.frozen.shared
                else type(kernel).log_apply
            )
            exact_f = jnp.where(seen_rows, f, rows.prox(apply(kernel, g, columns.mass)).potential)
            exact_g = columns.prox(apply(kernel.transpose(), exact_f, rows.mass)).potential
            return (
                jnp.where(seen_rows, potentials[0], potentials[0] + (exact_f - f)),
                jnp.where(seen_columns, potentials[1], potentials[1] + (exact_g - g)),
            )

        unseen = any_of(~jnp.concatenate([seen_rows, seen_columns]))[0]
        return control.cond(batch_max(unseen), fill, lambda: potentials)

    def value(self, potentials: Potentials) -> Scalar:
        f, g = self.whole(potentials)
        rows, columns = self.marginals
        value = rows.dual(f) + columns.dual(g)
        # What vanishes from the rows is a part of `total`.
        return value if rows.closed else value + (rows.mass * rows.target(f).leaked).sum()

    def keeps_total(self, tangent: Any) -> bool:
        return not jax.tree.leaves((tangent.kernel, tangent.power)) and all(
            isinstance(each, Matched) for each in self.marginals
        )

    def total(self, potentials: Potentials) -> Scalar:
        plan = self._plan(potentials)
        return dot(plan.targets[0], plan.ratios[0])


class _Plan(NamedTuple):
    operator: PlanOperator
    ratios: tuple[Vector, Vector]
    targets: tuple[Vector, Vector]

    def row_means(self, values: Vector) -> Vector:
        return self.operator.rows(values) / self.ratios[0]

    def column_means(self, values: Vector) -> Vector:
        return self.operator.columns(values) / self.ratios[1]


def _stiffened(change: Vector, factor: Scalar | float, mass: Vector) -> Vector:
    """`change` with all but its mean multiplied by `factor`. A soft target keeps its total."""
    if isinstance(factor, float):
        return change
    mean = dot(mass, change)
    return mean + factor * (change - mean)
