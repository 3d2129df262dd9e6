"""Fits, to and from a saved document. The fitted reference is that of the fit's bridge."""

from typing import Any

import jax
import numpy as np

from .._bridge.base import Bridge
from .._inputs.failures import Status
from .._jax.module import replaced
from .._learn.chart import Part
from .._learn.evidence.base import Evidence
from .._learn.evidence.flows import Flows
from .._learn.evidence.holdout import Holdout
from .._learn.evidence.matchings import Matchings
from .._learn.evidence.no_drift import NoDrift
from .._learn.objective import pose
from .._learn.result import Fit, Found
from .._solve.labelling import Legend
from .._solve.problem import Problem
from .snapshots import snapshot_from, snapshot_record


def fit_record(fit: Fit) -> dict[str, Any]:
    outcome = {
        "identified": bool(fit.identified),
        "status": int(fit.status),
        "loss": fit.loss,
        "steps": fit.steps,
        "penalty": fit.penalty,
        "scores": np.array(fit.scores, float),
    }
    if fit._optimum is None:
        return outcome | {"evidence": []}
    objective, coordinates, errors, _, evidence, selection = fit._optimum
    chart = objective.chart
    in_units = chart.errors(coordinates, errors)
    return outcome | {
        "evidence": list(map(_evidence_record, evidence, objective.evidence)),
        "where": _selection_record(selection),
        "stderr": [{"path": part.path, "values": part.of(in_units)} for part in chart.parts],
    }


def fit_from(record: dict[str, Any], bridge: Bridge, problem: Problem, legend: Legend) -> Fit:
    stderr, optimum = (
        _likelihood_from(record, bridge, problem, legend) if record["evidence"] else (None, None)
    )
    return Fit(
        reference=legend.reference,
        stderr=stderr,
        identified=record["identified"],
        status=Status(record["status"]),
        loss=record["loss"],
        steps=record["steps"],
        penalty=record["penalty"],
        scores=tuple(record["scores"].tolist()),
        bridge=bridge,
        _optimum=optimum,
    )


def _likelihood_from(
    record: dict[str, Any], bridge: Bridge, problem: Problem, legend: Legend
) -> tuple[Any, Found]:
    """The standard errors, and what a likelihood's curve needs."""
    selection = _selection_from(record["where"])

    def where(reference: Any) -> Any:
        return jax.tree.map(
            lambda part: part.of(reference), selection, is_leaf=lambda each: isinstance(each, Part)
        )

    evidence = tuple(_evidence_from(each).aligned(legend) for each in record["evidence"])
    objective, size = pose(problem, evidence, where, record["penalty"] is not None, None)
    final = tuple(
        Matchings.of(bridge, problem, each.sample_size(problem)) if saved.get("pairings") else each
        for each, saved in zip(objective.evidence, record["evidence"], strict=True)
    )
    chart = objective.chart
    saved = {tuple(each["path"]): each["values"] for each in record["stderr"]}
    in_units = np.concatenate([saved[part.path].ravel() for part in chart.parts]).astype(float)
    origin = np.zeros(len(in_units))
    units = chart.values_of(chart.errors(origin, origin + 1))
    errors = in_units / np.where(units > 0, units, 1)
    found = Found(objective._replace(evidence=final), origin, errors, size, evidence, selection)
    return where(chart.errors(origin, errors)), found


def _selection_record(selection: Any) -> Any:
    if isinstance(selection, Part):
        return {"path": selection.path}
    if isinstance(selection, dict):
        return {"entries": [(key, _selection_record(each)) for key, each in selection.items()]}
    if isinstance(selection, tuple | list):
        return {"list" if isinstance(selection, list) else "tuple": list(map(_selection_record, selection))}
    return selection


def _selection_from(record: Any) -> Any:
    if record is None:
        return None
    ((kind, parts),) = record.items()
    if kind == "path":
        return Part(tuple(parts))
    if kind == "entries":
        return {key: _selection_from(each) for key, each in parts}
    return {"list": list, "tuple": tuple}[kind](map(_selection_from, parts))


def _evidence_record(given: Any, final: Evidence) -> dict[str, Any]:
    record = {"kind": type(given).__name__, "size": given.size}
    if isinstance(given, Flows):
        counts = given._counts() if given.known is None else np.where(given.known, given._counts(), np.nan)
        return record | {"counts": counts, "i": given.i, "below": given.below}
    if isinstance(given, Holdout):
        return record | {"t": np.sum(given.t, dtype=float), "snapshot": snapshot_record(given.snapshot)}  # pyright: ignore[reportCallIssue, reportArgumentType]
    return record | {"pairings": isinstance(final, Matchings)}


def _evidence_from(record: dict[str, Any]) -> Evidence:
    if record["kind"] == "Flows":
        return replaced(Flows(record["counts"], record["i"]), size=record["size"], below=record["below"])
    if record["kind"] == "Holdout":
        return replaced(Holdout(record["t"], snapshot_from(record["snapshot"])), size=record["size"])
    return replaced(NoDrift(), size=record["size"])
