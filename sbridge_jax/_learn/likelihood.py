"""Maximum likelihood for the parameters of a reference."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._bridge.base import Bridge
from .._inputs.failures import BridgeError, Status
from .._inputs.limits import TooLarge
from .._jax.eager import as_array
from .._jax.module import replaced
from .._references.labelled import labelled_like
from .._solve.assembly import for_user
from .._solve.labelling import Legend
from .._solve.problem import Problem
from .appraisal import appraise
from .chart import paths_of
from .curvature import Curvature
from .evidence.base import Evidence
from .objective import Objective, pose
from .parameters import parameters_of, problem_at, soft_penalty, with_penalty
from .result import Fit, Found
from .search import Point, Search

MAX_HESSIAN = 100  # parameters; each costs a gradient's work
_NEWTON_ROUNDS = 20
_MOST_REFITS = 30  # under a better likelihood; each moves by a few standard errors
_SCAN_TOP = math.log(256)

_UNPINNED = "The evidence does not pin the parameters down."
_UNSETTLED = "Its likelihood is too flat for the sum over pairings to settle."

_FAILURES = {
    Status.max_steps: "The fit did not converge within max_steps. Raise it, or vary fewer parameters.",
    Status.precision: (
        "The fit's derivatives could not be computed accurately at this precision. Use float64 "
        "(jax.config.update('jax_enable_x64', True), with float64 input)."
    ),
    Status.unidentified: (
        "The evidence does not pin the parameters down: the likelihood is flat, or keeps rising as one goes "
        "to 0, to infinity or past what the grid resolves. Use more or other evidence, or vary fewer "
        "parameters. With throw=False, `fit.stderr` is inf for each such parameter."
    ),
}


def by_likelihood(
    problem: Problem,
    legend: Legend,
    evidence: tuple[Evidence, ...],
    where: Callable[[Any], Any],
    penalty: bool,
    tol: Any,
    max_steps: int,
    throw: bool,
    bar: Any,
) -> Fit:
    where = with_penalty(where, penalty)
    objective, size = pose(problem, evidence, where, penalty, tol)
    chart = objective.chart
    dtype = objective.problem.dtype

    def evaluate(coordinates: np.ndarray, init: Bridge, slope: bool = True) -> Point:
        nonlocal objective
        objective, point = objective.evaluate(coordinates, init, slope)
        bar.set_postfix_str(f"loss {point.loss:.6g}", refresh=False)
        bar.update()
        return point

    search = Search(evaluate, chart.logarithmic, float(jnp.finfo(dtype).eps))
    point, steps = search.descend(_first_point(search, objective), max_steps)
    curvature = None
    extra = 0.0
    doubt = ""
    assessed = steps < max_steps and len(point.gradient) <= MAX_HESSIAN
    for _ in range(_MOST_REFITS if assessed else 0):
        point, curvature = _refine(search, objective, point, size)
        if curvature is None:
            break
        appraisals = appraise(objective, point, curvature)
        extra = sum(each.variance for each in appraisals)
        doubt = max(each.doubt for each in appraisals)
        if all(each.better is None for each in appraisals):
            break
        doubt = _UNSETTLED
        pairs = zip(appraisals, objective.evidence, strict=True)
        objective = objective._replace(evidence=tuple(new.better or old for new, old in pairs))
        point, _ = search.descend(evaluate(point.coordinates, point.warm), max_steps)
    errors = np.full(len(point.gradient), np.nan)
    unpinned = np.zeros(len(point.gradient), bool)
    status = Status.max_steps if steps == max_steps else Status.converged
    if assessed:
        unpinned = search.flat_at(point) if curvature is None else curvature.unpinned(chart.logarithmic)
        if unpinned.all():
            doubt = ""  # the likelihood's own flatness is the plainer cause
        unpinned |= bool(doubt)
        errors = np.where(
            unpinned, np.inf, errors if curvature is None else np.sqrt(curvature.errors**2 + extra)
        )
        if (unpinned & chart.scalar).any():
            status = Status.unidentified
        elif curvature is None:
            status = Status.precision
    if throw and status != Status.converged:
        raise BridgeError(f"{_UNPINNED} {doubt}" if doubt else _FAILURES[status])
    fitted = problem_at(problem, chart.at(point.coordinates))
    return Fit(
        reference=labelled_like(fitted.reference, legend.reference),
        stderr=where(chart.errors(point.coordinates, errors)),
        identified=assessed and status == Status.converged and not unpinned.any(),
        status=status,
        loss=point.loss,
        steps=steps,
        bridge=for_user(replaced(point.warm, throw=throw), fitted, legend),
        penalty=soft_penalty(fitted) if penalty else None,
        scores=(),
        _optimum=Found(
            objective,
            point.coordinates,
            errors,
            size,
            evidence,
            paths_of(parameters_of(problem, penalty), where),
        ),
    )


def _first_point(search: Search, objective: Objective) -> Point:
    start = np.zeros(len(search.logarithmic))
    # A blank bridge is a cold start, and spares compiling one.
    try:
        hot = objective.sized_for(start)
    except TooLarge:
        hot = objective.sized_for(start + _SCAN_TOP * search.logarithmic)
    shapes = eqx.filter_eval_shape(hot.solve, start.astype(objective.problem.dtype), None)[0]
    blank = jax.tree.map(lambda leaf: as_array(np.zeros(leaf.shape, leaf.dtype)), shapes)
    point = Point(start, math.inf, start, blank)
    scanner = search._replace(evaluate=functools.partial(search.evaluate, slope=objective.compiled_once))
    for axis in np.flatnonzero(search.logarithmic & objective.chart.scalar):
        point = scanner.scan(
            point.coordinates, point.warm, int(axis), objective.problem.reference.dearer_when_fast
        )
    if not objective.compiled_once or point.loss == math.inf:
        point = search.evaluate(start if point.loss == math.inf else point.coordinates, point.warm)
    if point.loss < math.inf:
        return point
    # Nothing worked. Run the start again so that it says why.
    bridge, verdict = objective.sized_for(start).solve(start, None, throw=True)
    verdict.enforce(None)
    if all(math.isfinite(each.loss(bridge)) for each in objective.evidence):
        raise BridgeError(_FAILURES[Status.precision])
    raise ValueError("The evidence is impossible: it has counts on a forbidden move, or in an empty place.")


def _refine(
    search: Search, objective: Objective, point: Point, size: float
) -> tuple[Point, Curvature | None]:
    """Finish with Newton steps, since L-BFGS can stall in a narrow valley."""
    for remaining in reversed(range(_NEWTON_ROUNDS)):
        hessian = objective.hessian(point)
        if not np.isfinite(hessian).all():
            break
        scales = np.where(search.logarithmic, 1, np.maximum(1, np.abs(point.coordinates)))
        curvature = Curvature.of(hessian, point.gradient, scales, size, search.eps)
        worthwhile = remaining and -curvature.newton @ point.gradient > search.eps**1.1
        moved = search.along(point, curvature.newton) if worthwhile else None
        if moved is None:
            return point, curvature
        point = moved
    return point, None
