"""Bridges, to and from a saved document.

A document holds the problem and its potentials, and so is linear in the data. One sweep from those rebuilds
the kernels and all else. If its error is not the saved one, as when rounding or a later release has changed
what they mean, the solve goes on from there.
"""

from typing import Any

import numpy as np

from .._bridge.base import Bridge
from .._bridge.rasters import snapshot_times
from .._bridge.restart import Start
from .._inputs.failures import Status
from .._inputs.snapshots import Soft
from .._jax.eager import as_results, is_eager
from .._jax.module import replaced
from .._jax.series import Series
from .._references.callables import callable_name
from .._references.labelled import labelled_like, layers
from .._solve.assembly import for_user
from .._solve.join import solve_problem
from .._solve.labelling import Legend, on_snapshots
from .._solve.problem import Problem, as_problem
from .._solver.options import MAX_STEPS, make_settings
from .references import WrongFunction, reference_from, reference_record
from .snapshots import calendar_from, calendar_record, snapshot_from, snapshot_record

_OUTCOME = "status", "error", "steps", "cost", "history"
_SAME_ERROR = 2  # a factor, since much of an error may be rounding
_SAME_COST = 2e-3  # relative: twice the loosest default tolerance


def bridge_record(bridge: Bridge) -> dict[str, Any]:
    if bridge.status.ndim or not is_eager(bridge):
        raise ValueError(
            "save takes one bridge, outside jit and vmap. Take a member of a batch with jax.tree.map."
        )
    assert bridge.source is not None
    reference, masses, penalties = bridge.source
    snapshots = (
        list(map(lambda each, mass: replaced(each, mass=mass), bridge.snapshots, masses)) or bridge.snapshots
    )
    segments = [
        {
            "potentials": [
                np.asarray(part)[: each.mass.size]
                for part, each in zip(start.potentials, snapshots[k:], strict=False)
            ],
            "temperature": start.temperature,
        }
        for k, start in enumerate(bridge.starts)
    ]
    return {
        "dtype": bridge.cost.dtype.name,
        "snapshots": list(map(snapshot_record, snapshots)),
        "penalties": list(penalties),
        "times": snapshot_times(bridge),
        "calendar": calendar_record(bridge.calendar),
        "reference": reference_record(reference),
        "segments": segments,
        "throw": bridge.throw,
        **{name: getattr(bridge, name) for name in _OUTCOME},
    }


def problem_from(record: dict[str, Any], function: Any) -> tuple[Problem, Legend]:
    snapshots = list(map(snapshot_from, record["snapshots"]))
    marginals: list[Any] = [each.unlabelled() for each in snapshots]
    for k, penalty in enumerate(record["penalties"]):
        marginals[k] = marginals[k] if penalty is None else Soft(marginals[k], penalty)
    problem, legend = as_problem(
        marginals, reference_from(record["reference"], function), record["times"], throw=False
    )
    reference = labelled_like(problem.reference, legend.reference)
    sites = tuple(each.labels for each in snapshots)
    return problem, Legend(sites, on_snapshots(reference, snapshots), calendar_from(record["calendar"]))


def bridge_from(record: dict[str, Any], problem: Problem, legend: Legend) -> Bridge:
    starts = Series.of([Start(tuple(each["potentials"]), each["temperature"]) for each in record["segments"]])
    starts = as_results(starts, like=problem)
    problem = problem.sized()

    def solved(tol: Any, max_steps: int) -> tuple[Bridge, Any]:
        return solve_problem(problem, make_settings(problem.dtype, None, tol, max_steps), starts, throw=False)

    bridge, _ = solved(None, 1)
    if record["status"] == Status.converged:
        default = float(make_settings(problem.dtype, None, None, 1).tol)
        loose = _SAME_ERROR * float(record["error"])
        if not bridge.error <= max(loose, default):
            bridge, verdict = solved(loose if loose > default else None, MAX_STEPS)
            _check_function(problem, bridge, record)
            verdict.enforce(None)
        _check_function(problem, bridge, record)
    outcome = as_results({name: record[name] for name in _OUTCOME}, like=bridge.cost)
    return for_user(replaced(bridge, **outcome, throw=record["throw"]), problem, legend)


def _check_function(problem: Problem, bridge: Bridge, record: dict[str, Any]) -> None:
    motion = layers(problem.reference)[-1]
    if callable_name(motion):
        share = max(_SAME_COST, float(record["error"]))
        if not abs(bridge.cost - record["cost"]) <= share * (abs(record["cost"]) + motion.epsilon):
            raise WrongFunction(
                f"The callable is not the one that was saved: it gives a cost of {bridge.cost:.6g}, and that "
                f"gave {record['cost']:.6g}."
            )
