"""From a problem to its bridge. The reference poses each segment, and the rest is the same for all."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._bridge.base import Bridge, Start
from .._bridge.inertial import InertialBridge
from .._bridge.markov import MarkovBridge
from .._inputs.failures import Fault, Verdict
from .._inputs.snapshots import Snapshot
from .._jax import hardware
from .._jax.alike import map_alike
from .._numerics.arrays import Flag
from .._references.base import Posed, Reference, Segment, Solved, Unbalanced
from .._solver.driver import solve_system
from .._solver.implicit.rule import FixedPoint, implicit_potentials, nan_derivative_if, optimal_value
from .._solver.loop import Solution
from .._solver.options import MOST_STEPS, option_faults, status_faults
from .._solver.stopping import Settings
from .._solver.systems.base import System
from .problem import Problem


class Outcome(NamedTuple):
    """Of one segment."""

    solved: Solved
    solution: Solution
    start: Start  # for a later solve
    verdict: Verdict


class Task(NamedTuple):
    """One segment, on its way to the loop and back."""

    posed: Posed
    invalid: Verdict
    snapshots: int

    @staticmethod
    def of(reference: Reference, segment: Segment, faults: list[Fault]) -> "Task":
        posed = reference.pose(segment)
        return Task(posed, Verdict.of([*faults, *posed.faults]), len(segment.snapshots))

    def for_loop(self, settings: Settings) -> tuple[System, Settings]:
        # A member with invalid input must not keep its batch waiting.
        max_steps = jnp.where(self.invalid.failed, 1, jnp.minimum(settings.max_steps, MOST_STEPS))
        return lax.stop_gradient((self.posed.system, dataclasses.replace(settings, max_steps=max_steps)))

    def solve(self, settings: Settings, start: Start | None) -> Solution:
        warm = None
        if start is not None:
            # Potentials change least with epsilon in units of cost.
            ratio = start.temperature / self.posed.temperature
            dtype = self.posed.temperature.dtype
            warm = lax.stop_gradient(tuple((part * ratio).astype(dtype) for part in start.potentials))
        return solve_system(*self.for_loop(settings), warm)

    def outcome(self, settings: Settings, solution: Solution, settled: Flag, throw: bool) -> Outcome:
        """The loop's answer, given its derivatives and read. `settled` is `FixedPoint`'s."""
        system, temperature, _, read = self.posed
        system = system.anchored_at(solution.anchors)
        solution = solution._replace(error=jnp.where(self.invalid.failed, jnp.inf, solution.error))
        verdict = self.invalid.then(status_faults(solution.status))
        fixed_point = FixedPoint(
            potentials=solution.potentials,
            steps=solution.steps,
            tol=lax.stop_gradient(settings.tol),
            failed=verdict.failed,
            settled=settled,
            thorough=settings.thorough,
            throw=throw,
        )
        potentials = implicit_potentials(system, fixed_point)
        solved = read(system, potentials, optimal_value(system, fixed_point))
        for law, ends, _ in lax.stop_gradient(solved.intervals):
            verdict = verdict.then(law.doubts(ends))
        return Outcome(
            solved,
            solution,
            lax.stop_gradient(Start(solution.whole()[: self.snapshots], temperature)),
            verdict,
        )


@hardware.placed
@eqx.filter_jit
def solve_problem(
    problem: Problem, settings: Settings, starts: list[Start] | None, throw: bool
) -> tuple[Bridge, Verdict]:
    """The bridge, and the verdict that the caller must enforce."""
    problem, faults = problem.checked()
    faults += option_faults(settings)
    segments = problem.reference.segments(problem.whole())
    if starts is not None and len(starts) != len(segments):
        raise ValueError("init must come from the same kind of problem: inertial or soft, or neither.")

    def solve_segment(item: tuple[Segment, Start | None]) -> Outcome:
        segment, start = item
        task = Task.of(problem.reference, segment, faults)
        return task.outcome(settings, task.solve(settings, start), jnp.array(False), throw)

    outcomes = map_alike(solve_segment, list(zip(segments, starts or [None] * len(segments), strict=True)))
    verdict = Verdict.first_of([outcome.verdict for outcome in outcomes])
    return _bridge(problem, outcomes, verdict, throw), verdict


def _bridge(problem: Problem, outcomes: list[Outcome], verdict: Verdict, throw: bool) -> Bridge:
    parts = [outcome.solved for outcome in outcomes]
    solutions = [outcome.solution for outcome in outcomes]
    intervals = tuple(interval for part in parts for interval in part.intervals)
    cost = jnp.stack([part.cost for part in parts]).sum()
    snapshots = problem.snapshots
    unbalanced = None
    if parts[0].unbalanced is not None:
        unbalanced = Unbalanced(
            *(sum(field, ()) for field in zip(*(part.unbalanced or () for part in parts), strict=True))
        )
        per_member = tuple(each / snapshots[0].mass.sum() for each in unbalanced.divergences)
        unbalanced = unbalanced._replace(divergences=per_member)
        shares = [intervals[0].ends.a, *(interval.ends.b for interval in intervals)]
        snapshots = tuple(map(Snapshot.with_mass, snapshots, shares))
    fields: dict[str, Any] = {
        "status": verdict.status,
        "error": jnp.stack([solution.error for solution in solutions]).max(),
        "steps": jnp.stack([solution.steps for solution in solutions]).max(),
        "cost": cost if throw else nan_derivative_if(verdict.failed, cost),
        "history": _joined_history(solutions),
        "snapshots": snapshots,
        "intervals": intervals,
        "unbalanced": unbalanced,
        "starts": [outcome.start for outcome in outcomes],
        "clock": problem.times,
        "throw": throw,
    }
    if parts[0].hidden is None:
        return MarkovBridge(**fields)
    return InertialBridge(**fields, hidden=parts[0].hidden)


def _joined_history(solutions: list[Solution]) -> Float[Array, "steps snapshots"]:
    """A snapshot between two pairs has the larger of its two errors."""
    records = [
        jnp.pad(solution.history, ((0, 0), (index, len(solutions) - 1 - index)), constant_values=jnp.nan)
        for index, solution in enumerate(solutions)
    ]
    return jnp.nanmax(jnp.stack(records), axis=0)
