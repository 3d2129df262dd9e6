"""From a problem to its bridge. The reference poses each segment, and the rest is the same for all."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._bridge.base import Bridge
from .._inputs.failures import Verdict
from .._inputs.times import durations
from .._jax.eager import as_arguments, as_results, is_eager
from .._jax.module import replaced
from .._jax.programs import program
from .._jax.series import Members, Series
from .._references.base import Segment
from .._solver.options import option_faults
from .._solver.stopping import Settings
from .assembly import assembled, unpadded
from .grouping import Grouping
from .problem import Problem, checked_snapshots
from .task import Outcome, Task


def solve_problem(
    problem: Problem, settings: Settings, starts: Series | None, throw: bool
) -> tuple[Bridge, Verdict]:
    """The bridge, and the verdict that the caller must enforce."""
    if not is_eager((problem, settings, starts)):
        return _solve_traced(problem, settings, starts, throw)
    problem, faults = problem.checked()
    invalid = Verdict.of(faults + option_faults(settings))
    if throw:
        invalid.enforce(None)
    problem = problem.with_growth_on_sites()
    least = Grouping.of(problem)
    grouping = least.in_classes(problem)
    segments = grouping.snapshots(problem).zip(grouping.starts(starts))
    rest = problem._replace(snapshots=(), names=(), reference=grouping.reference)
    arguments = as_arguments((rest, segments), like=(problem, starts))
    solve = _solve_quickly if problem.is_light else _solve_thoroughly
    bridge, verdict, _ = solve(*arguments, replaced(settings, eager=True), invalid, throw)
    return as_results(unpadded(bridge, problem, least), like=bridge.cost), verdict


@program()
def _solve_traced(
    problem: Problem, settings: Settings, starts: Series | None, throw: bool
) -> tuple[Bridge, Verdict]:
    if not problem.is_light:
        # XLA would work out whatever depends only on constants as it compiles, and far more slowly.
        # One barrier over all the leaves would give each a tangent, if any had one.
        problem = problem._replace(snapshots=jax.tree.map(lax.optimization_barrier, problem.snapshots))
    problem, faults = problem.with_checked_parameters()
    invalid = Verdict.of(faults + option_faults(settings))
    problem = problem.with_growth_on_sites()
    grouping = Grouping.of(problem)
    segments = grouping.snapshots(problem).zip(grouping.starts(starts))
    bridge, verdict, checked = _solved(problem._replace(snapshots=()), segments, settings, invalid, throw)
    first, *others = checked
    snapshots = [*first, *(pair[1] for pair in others)]
    snapshots = tuple(
        new.resized(old.mass.size) for new, old in zip(snapshots, problem.snapshots, strict=True)
    )
    return unpadded(bridge, problem._replace(snapshots=snapshots), grouping), verdict


def _solved(
    problem: Problem, segments: Series, settings: Settings, invalid: Verdict, throw: bool
) -> tuple[Bridge, Verdict, Series]:
    """A padded bridge with no snapshots, from each segment's snapshots and start.

    Unless the solve is eager, the snapshots are still to be checked, and they come back repaired.
    """
    length = len(segments.stacks[0][0])
    times = tuple(
        each.reshape(-1, length - 1) for each in (problem.times.rounded[:-1], durations(problem.times))
    )
    fields = [f"{{{place}}}" for place in range(length)]  # in messages, for each segment's own names

    def solve_group(stack: tuple, group: Members) -> Any:
        def solve_segment(item: tuple) -> tuple[Outcome, Verdict, tuple]:
            (snapshots, start), (departures, steps) = item
            snapshots, faults = (snapshots, []) if settings.eager else checked_snapshots(snapshots, fields)
            found = Verdict.of(faults)
            segment = Segment(
                snapshots, departures, steps, problem.penalties, problem.sizes_from(group[0]), problem.shared
            )
            task = Task.of(problem.reference, segment, invalid.failed | found.failed)
            outcome = task.outcome(settings, task.solve(settings, start), jnp.array(False), throw)
            return outcome, found, () if settings.eager else snapshots

        return solve_segment(stack) if len(group) == 1 else lax.map(solve_segment, stack)

    results = segments.zip(segments.split(times)).map_stacks(solve_group, segments.groups)
    outcomes, found, snapshots = (results.map_stacks(operator.itemgetter(k)) for k in range(3))
    for verdicts, group in reversed(list(zip(found.stacks, found.groups, strict=True))):
        invalid = verdicts.first_named([problem.names[k : k + length] for k in group]).followed_by(invalid)
    verdict = invalid.followed_by(outcomes.map_stacks(lambda outcome: outcome.verdict).whole().first())
    return assembled(problem, outcomes, verdict, throw), verdict, snapshots


_solve_thoroughly = program()(_solved)
_solve_quickly = program(lambda *_: True)(_solved)
