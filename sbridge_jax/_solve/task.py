"""One segment, on its way to the loop and back."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._bridge.restart import Start
from .._inputs.failures import Verdict
from .._jax.module import replaced
from .._numerics.arrays import Count, Flag, Scalar
from .._references.base import Posed, Reference, Segment, Solved
from .._solver.driver import solve_system
from .._solver.implicit.rule import FixedPoint, implicit_potentials, optimal_value
from .._solver.loop import Solution
from .._solver.options import MOST_STEPS, status_faults
from .._solver.stopping import Settings
from .._solver.systems.base import System


class Outcome(NamedTuple):
    solved: Solved
    error: Scalar
    steps: Count
    history: Float[Array, "steps snapshots"]
    start: Start  # for a later solve
    verdict: Verdict


class Task(NamedTuple):
    posed: Posed
    ill_posed: Verdict
    invalid: Flag  # the input, or the way that it was posed
    snapshots: int

    @staticmethod
    def of(reference: Reference, segment: Segment, invalid: Any) -> "Task":
        posed = reference.pose(segment)
        ill_posed = Verdict.of(posed.faults)
        return Task(posed, ill_posed, jnp.asarray(invalid | ill_posed.failed), len(segment.snapshots))

    def for_loop(self, settings: Settings) -> tuple[System, Settings]:
        # A member with invalid input must not keep its batch waiting.
        max_steps = jnp.where(self.invalid, 1, jnp.minimum(settings.max_steps, MOST_STEPS))
        return lax.stop_gradient((self.posed.system, replaced(settings, max_steps=max_steps)))

    def solve(self, settings: Settings, start: Start | None) -> Solution:
        warm = None
        if start is not None:
            # Potentials change least with epsilon in units of cost.
            ratio = start.temperature / self.posed.temperature
            dtype = self.posed.temperature.dtype
            warm = lax.stop_gradient(tuple((part * ratio).astype(dtype) for part in start.potentials))
        return solve_system(*self.for_loop(settings), warm)

    def outcome(
        self, settings: Settings, solution: Solution, settled: Flag, throw: bool, cost_only: bool = False
    ) -> Outcome:
        """The loop's answer, given its derivatives and read. `settled` is `FixedPoint`'s.

        With `cost_only` nothing else has a derivative, and so less is traced.
        """
        system, temperature, _, read = self.posed
        system = system.anchored_at(solution.anchors)
        verdict = self.ill_posed.then(status_faults(solution.status))
        fixed_point = FixedPoint(
            potentials=solution.potentials,
            steps=solution.steps,
            tol=lax.stop_gradient(settings.tol),
            failed=self.invalid | verdict.failed,
            settled=settled,
            thorough=settings.thorough,
            throw=throw,
        )
        potentials = solution.potentials if cost_only else implicit_potentials(system, fixed_point)
        solved = read(system, potentials, optimal_value(system, fixed_point))
        for law, ends, *_ in lax.stop_gradient(solved.intervals):
            verdict = verdict.then(law.doubts(ends))
        return Outcome(
            solved=solved,
            error=jnp.where(self.invalid, jnp.inf, solution.error),
            steps=solution.steps,
            history=solution.history,
            start=lax.stop_gradient(Start(solution.whole()[: self.snapshots], temperature)),
            verdict=verdict,
        )
