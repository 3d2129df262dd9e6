"""From a problem to its bridge. The reference poses each segment, and the rest is the same for all."""

import functools
import operator
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._bridge.base import Bridge, Start
from .._bridge.inertial import InertialBridge
from .._bridge.markov import MarkovBridge
from .._inputs.failures import Verdict
from .._inputs.snapshots import Snapshot
from .._inputs.times import durations
from .._jax.eager import as_arguments, as_results, is_eager
from .._jax.module import replaced
from .._jax.programs import program
from .._jax.series import Members, Series
from .._numerics.padding import resized
from .._references.base import Segment, Unbalanced
from .._solver.implicit.rule import nan_derivative_if
from .._solver.options import option_faults
from .._solver.stopping import Settings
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
    least = Grouping.of(problem)
    grouping = least.in_classes(problem)
    segments = grouping.snapshots(problem).zip(grouping.starts(starts))
    rest = problem._replace(snapshots=(), names=(), reference=grouping.reference)
    arguments = as_arguments((rest, segments), like=(problem, starts))
    solve = _solve_quickly if problem.is_light else _solve_thoroughly
    bridge, verdict, _ = solve(*arguments, replaced(settings, eager=True), invalid, throw)
    return as_results(_unpadded(bridge, problem, least), like=bridge.cost), verdict


@program()
def _solve_traced(
    problem: Problem, settings: Settings, starts: Series | None, throw: bool
) -> tuple[Bridge, Verdict]:
    problem, faults = problem.with_checked_parameters()
    invalid = Verdict.of(faults + option_faults(settings))
    grouping = Grouping.of(problem)
    segments = grouping.snapshots(problem).zip(grouping.starts(starts))
    bridge, verdict, checked = _solved(problem._replace(snapshots=()), segments, settings, invalid, throw)
    first, *others = checked
    snapshots = [*first, *(pair[1] for pair in others)]
    snapshots = tuple(
        new.resized(old.mass.size) for new, old in zip(snapshots, problem.snapshots, strict=True)
    )
    return _unpadded(bridge, problem._replace(snapshots=snapshots), grouping), verdict


def _solved(
    problem: Problem, segments: Series, settings: Settings, invalid: Verdict, throw: bool
) -> tuple[Bridge, Verdict, Series]:
    """A padded bridge with no snapshots, from each segment's snapshots and start.

    If the problem has `names`, the snapshots are still to be checked, and they come back repaired.
    """
    length = len(segments.stacks[0][0])
    steps = durations(problem.times).reshape(-1, length - 1)

    def solve_group(stack: tuple, group: Members) -> Any:
        def solve_segment(item: tuple) -> tuple[Outcome, Verdict, tuple]:
            (snapshots, start), own_steps = item
            faults = []
            if problem.names:
                snapshots, faults = checked_snapshots(snapshots, [f"{{{k}}}" for k in range(length)])
            found = Verdict.of(faults)
            segment = Segment(
                snapshots, own_steps, problem.penalties, problem.sizes_from(group[0]), problem.shared
            )
            task = Task.of(problem.reference, segment, invalid.failed | found.failed)
            outcome = task.outcome(settings, task.solve(settings, start), jnp.array(False), throw)
            return outcome, found, snapshots if problem.names else ()

        return solve_segment(stack) if len(group) == 1 else lax.map(solve_segment, stack)

    results = segments.zip(segments.split(steps)).map_stacks(solve_group, segments.groups)
    outcomes, found, snapshots = (results.map_stacks(operator.itemgetter(k)) for k in range(3))
    if problem.names:
        names = [problem.names[k : k + length] for k in range(len(segments))]
        verdicts = [
            _first_named(stack, [names[k] for k in group])
            for stack, group in zip(found.stacks, found.groups, strict=True)
        ]
        invalid = functools.reduce(Verdict.followed_by, [*verdicts, invalid])
    verdict = invalid.followed_by(outcomes.map_stacks(lambda outcome: outcome.verdict).whole().first())
    return _bridge(problem, outcomes, verdict, throw), verdict, snapshots


_solve_thoroughly = program()(_solved)
_solve_quickly = program(lambda *_: True)(_solved)


def _first_named(verdicts: Verdict, names: list[tuple[str, ...]]) -> Verdict:
    return replaced(verdicts, index=verdicts.index.reshape(-1)).first_named(names)


def _bridge(problem: Problem, outcomes: Series, verdict: Verdict, throw: bool) -> Bridge:
    costs, errors, steps, history = outcomes.map_stacks(
        lambda each: (each.solved.cost, each.error, each.steps, each.history)
    ).whole()
    first = outcomes.stacks[0].solved
    if len(outcomes) == 1:
        intervals, unbalanced = Series.of(first.intervals), first.unbalanced
    else:
        intervals = outcomes.map_stacks(lambda each: each.solved.intervals[0])
        unbalanced = None
        if first.unbalanced is not None:
            parts = outcomes.map_stacks(lambda each: each.solved.unbalanced)
            unbalanced = Unbalanced(*(sum(field, ()) for field in zip(*parts, strict=True)))
    fields: dict[str, Any] = {
        "status": verdict.status,
        "error": errors.max(),
        "steps": steps.max(),
        "cost": costs.sum() if throw else nan_derivative_if(verdict.failed, costs.sum()),
        "history": _joined_history(history),
        "snapshots": (),
        "intervals": intervals,
        "unbalanced": unbalanced,
        "starts": outcomes.map_stacks(lambda each: each.start),
        "clock": problem.times,
        "throw": throw,
    }
    return MarkovBridge(**fields) if first.hidden is None else InertialBridge(**fields, hidden=first.hidden)


def _joined_history(records: Float[Array, "segments steps _"]) -> Float[Array, "steps _"]:
    """A snapshot between two pairs has the larger of its two errors."""
    if len(records) == 1:
        return records[0]
    leaving, arriving = records.T
    return jnp.column_stack([leaving[:, 0], jnp.fmax(leaving[:, 1:], arriving[:, :-1]), arriving[:, -1]])


def _unpadded(bridge: Bridge, problem: Problem, grouping: Grouping) -> Bridge:
    """With its snapshots, and with no more padding than the `grouping` has."""
    intervals = bridge.intervals
    if intervals.groups == grouping.members:
        intervals = intervals.map_stacks(lambda stack, sizes: stack.resized(*sizes), grouping.sizes)
    elif len(set(sizes := grouping.sizes[0])) == 1:
        intervals = intervals.map_stacks(lambda stack: stack.resized(*sizes[:2]))
    starts = bridge.starts.map_stacks(Start.resized, grouping.sizes)
    snapshots, unbalanced = problem.snapshots, bridge.unbalanced
    if unbalanced is not None:
        unbalanced = unbalanced._replace(
            deaths=tuple(map(_on_sites_of, unbalanced.deaths, snapshots)),
            births=tuple(map(_on_sites_of, unbalanced.births, snapshots[1:])),
        )
        ends = intervals.map_stacks(lambda stack: stack.ends)
        shares = map(_on_sites_of, [ends[0].a, *(each.b for each in ends)], snapshots)
        snapshots = tuple(replaced(each, mass=mass) for each, mass in zip(snapshots, shares, strict=True))
    return replaced(bridge, snapshots=snapshots, intervals=intervals, unbalanced=unbalanced, starts=starts)


def _on_sites_of(values: Any, snapshot: Snapshot) -> Any:
    return resized(values, snapshot.mass.size) if snapshot.paddable else values.reshape(snapshot.mass.shape)
