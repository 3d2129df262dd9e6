"""From the outcomes of the segments to the bridge that the user sees."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._bridge.base import Bridge
from .._bridge.inertial import InertialBridge
from .._bridge.markov import MarkovBridge
from .._bridge.restart import Source, Start
from .._inputs.failures import Verdict
from .._inputs.snapshots import Snapshot
from .._jax.module import replaced
from .._jax.series import Series
from .._numerics.padding import resized
from .._references.base import Unbalanced
from .._references.callables import without_callable
from .._references.labelled import map_layers
from .._solver.implicit.rule import nan_derivative_if
from .grouping import Grouping
from .labelling import Legend
from .problem import Problem


def assembled(problem: Problem, outcomes: Series, verdict: Verdict, throw: bool) -> Bridge:
    """It is still padded, and has no snapshots."""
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
        "source": None,
        "calendar": None,
        "throw": throw,
    }
    return MarkovBridge(**fields) if first.hidden is None else InertialBridge(**fields, hidden=first.hidden)


def _joined_history(records: Float[Array, "segments steps _"]) -> Float[Array, "steps _"]:
    """A snapshot between two pairs has the larger of its two errors."""
    if len(records) == 1:
        return records[0]
    leaving, arriving = records.T
    return jnp.column_stack([leaving[:, 0], jnp.fmax(leaving[:, 1:], arriving[:, :-1]), arriving[:, -1]])


def unpadded(bridge: Bridge, problem: Problem, grouping: Grouping) -> Bridge:
    """With its snapshots, and with no more padding than the `grouping` has."""
    intervals = bridge.intervals
    if intervals.groups == grouping.members:
        intervals = intervals.map_stacks(lambda stack, sizes: stack.resized(*sizes), grouping.sizes)
    elif len(set(sizes := grouping.sizes[0])) == 1:
        intervals = intervals.map_stacks(lambda stack: stack.resized(*sizes[:2]))
    starts = bridge.starts.map_stacks(Start.resized, grouping.sizes)
    snapshots = tuple(
        each if each.growth is None else replaced(each, growth=None) for each in problem.snapshots
    )
    unbalanced = bridge.unbalanced
    if unbalanced is not None:
        unbalanced = unbalanced._replace(
            deaths=tuple(map(_on_sites_of, unbalanced.deaths, snapshots)),
            births=tuple(map(_on_sites_of, unbalanced.births, snapshots[1:])),
        )
        ends = intervals.map_stacks(lambda stack: stack.ends)
        shares = map(_on_sites_of, [ends[0].a, *(each.b for each in ends)], snapshots)
        snapshots = tuple(replaced(each, mass=mass) for each, mass in zip(snapshots, shares, strict=True))
    return replaced(bridge, snapshots=snapshots, intervals=intervals, unbalanced=unbalanced, starts=starts)


def for_user(bridge: Bridge, problem: Problem, legend: Legend) -> Bridge:
    """With its labels, and with what `save` needs."""
    masses = () if bridge.unbalanced is None else tuple(each.mass for each in problem.snapshots)
    source = Source(map_layers(_to_save, problem.reference, legend.reference), masses, problem.penalties)
    return replaced(bridge, snapshots=legend.on(bridge.snapshots), source=source, calendar=legend.calendar)


def _to_save(layer: Any, labelled: Any) -> Any:
    """The snapshots' labels give back all of a reference's but those of a field."""
    return without_callable(replaced(layer, labels=labelled.labels) if labelled.fixed_coordinates else layer)


def _on_sites_of(values: Any, snapshot: Snapshot) -> Any:
    return resized(values, snapshot.mass.size) if snapshot.paddable else values.reshape(snapshot.mass.shape)
