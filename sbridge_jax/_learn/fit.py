"""Maximum likelihood for the parameters of a reference."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from .._bridge.base import Bridge
from .._inputs.failures import BridgeError, Status
from .._inputs.labels import with_labels
from .._inputs.limits import TooLarge
from .._jax.eager import as_array
from .._jax.module import replaced
from .._references.base import Reference
from .._references.labelled import labelled_like
from .._solve.assembly import for_user
from .._solve.problem import as_problem
from .appraisal import appraise
from .chart import paths_of
from .curvature import Curvature
from .evidence.base import Evidence
from .intervals import flow_intervals
from .objective import Objective, as_evidence, pose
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


class Curve(NamedTuple):
    """The likelihood along one parameter. `interval` covers it 95% of the time."""

    name: str
    values: np.ndarray
    log_likelihood: np.ndarray
    estimate: float
    stderr: float
    interval: tuple[float, float]


class Found(NamedTuple):
    objective: Objective
    coordinates: np.ndarray
    errors: np.ndarray
    size: float
    evidence: tuple[Evidence, ...]  # as it was given, but for its labels
    selection: Any  # what `where` returns, with the path of each part in its place


class Fit(eqx.Module):
    """The result of `fit`.

    Attributes:
        reference: the reference with the fitted parameters.
        stderr: their standard errors, in the structure that `where` returns. One is inf if the evidence
            does not pin that parameter down. It is NaN if the sample size is unknown, or if there are
            more than 100 parameters.
        identified: whether every parameter was found to be pinned down.
        status: how the fit ended.
        loss: the negative log likelihood of an observation, on average and up to a constant.
        steps: the optimiser's steps.
        bridge: the bridge under the fitted reference.

    >>> found = sb.fit([[1, 1], [1, 1]], sb.Gibbs([[0, 1], [1, 0]]), sb.Flows([[9, 0], [0, 9]]), throw=False)
    >>> found.status, float(found.stderr)  # nobody moved, so any small epsilon will do
    (<Status.unidentified: 5>, inf)
    """

    reference: Reference
    stderr: Any
    identified: bool
    status: Status
    loss: float
    steps: int
    bridge: Bridge = eqx.field(repr=False)
    _optimum: Found = eqx.field(repr=False)

    @property
    def converged(self) -> bool:
        """Whether the fit found an optimum, and every scalar parameter is pinned down."""
        return self.status == Status.converged

    def intervals(
        self, bridge: Bridge | None = None, level: float = 0.9, *, i: int = 0, total: Any = None
    ) -> tuple[Any, Any]:
        """For each cell of `bridge.plan(i)`, the least and the most people that may really have moved so.

        They are learnt from how the fit's `Flows` scatter about their own plan, and so count chance,
        clustered sampling and the misfit of the reference. Over the cells, a share `level` should be right.
        If the bridge has labels, they are DataFrames.

        Args:
            bridge: one under the fitted reference, such as for a later year. By default the fit's own.
            total: how many people it carries. By default its first snapshot's total, if the masses are whole.

        >>> counts = np.array([[800, 150, 50], [160, 700, 140], [40, 170, 790]])
        >>> line = sb.Gibbs([[0, 1, 2], [1, 0, 1], [2, 1, 0]])
        >>> low, high = sb.fit([counts.sum(1), counts.sum(0)], line, sb.Flows(counts)).intervals()
        >>> bool(low[0, 1] < 150 < high[0, 1] < 200)
        True
        """
        bridge = self.bridge if bridge is None else bridge
        ends = flow_intervals(self.bridge, self._optimum.objective.evidence, bridge, i, level, total)
        axes = tuple(each.labels and each.labels.flat() for each in bridge._ends(i))
        if all(each is None or each.are_default for each in axes):
            return ends
        return with_labels(ends[0], axes), with_labels(ends[1], axes)

    def curve(self, index: int = 0) -> Curve:
        """The log likelihood around the fit along parameter number `index`, with the others held still.

        Parameters are counted entry by entry, in the order of the reference's leaves. The likelihood is 0
        at the fit, and NaN where a solve fails. If the sample size is unknown, it is that of one observation.

        >>> counts = np.array([[80, 20], [20, 80]])
        >>> found = sb.fit([counts.sum(1), counts.sum(0)], sb.Gibbs([[0, 1], [1, 0]]), sb.Flows(counts))
        >>> [round(end, 1) for end in found.curve().interval]
        [0.6, 0.9]
        """
        objective, best, errors, size, *_ = self._optimum
        if not 0 <= index < len(best):
            raise IndexError(f"index = {index} is out of range: the fit has {len(best)} parameters.")
        chart = objective.chart
        error = errors[index]
        along = np.arange(len(best)) == index
        low, high = (-4 * error, 4 * error) if np.isfinite(error) else (-1, 1)
        if error == np.inf:
            # The search may have run far along a plateau, whose edge lies back toward the start.
            low = min(-3, -best[index] - 1)
            high = max(3, -best[index] + 1)

        def value(offset: float) -> float:
            return float(chart.values_of(chart.at(best + np.where(along, offset, 0)))[index])

        # From the top down, since a larger epsilon is the better warm start.
        offsets = np.linspace(high, low, 25)
        losses = []
        warm = self.bridge
        for offset in offsets:
            objective, point = objective.evaluate(best + offset * along, warm, objective.compiled_once)
            losses = [point.loss if point.loss < math.inf else math.nan, *losses]
            warm = point.warm
        least = objective.evaluate(best, self.bridge, objective.compiled_once)[1].loss
        gains = np.nan_to_num(size, nan=1) * (least - np.array(losses))
        values = np.array([value(offset) for offset in offsets[::-1]])
        estimate = value(0.0)
        stderr = float(chart.values_of(chart.errors(best, errors))[index])
        return Curve(
            chart.names[index], values, gains, estimate, stderr, (value(-1.96 * error), value(1.96 * error))
        )


def fit(
    marginals: Any,
    reference: Any,
    evidence: Any,
    times: Any = None,
    *,
    unit: Any = None,
    where: Callable[[Any], Any] | None = None,
    tol: Any = None,
    max_steps: int = 1000,
    throw: bool = True,
    progress: bool = False,
) -> Fit:
    """Fit the reference to evidence, by maximum likelihood. It needs no learning rate, and no good start.

    It compiles what it needs, and cannot itself be put under `jit`, `vmap` or `grad`.

    Args:
        marginals, times, unit: as for `solve`.
        reference: the process to fit, holding the starting values.
        evidence: `Flows`, `Holdout` or `NoDrift`, or a list of them.
        where: a function from the reference to the leaves or subtrees to vary. By default epsilon,
            or the rates that the reference names.
        tol: the tolerance of each solve.
        max_steps: the most steps of the optimiser.
        throw: raise if the fit fails, or if a scalar parameter is not pinned down. Entries of arrays,
            such as a network's weights, may be redundant without that.
        progress: show a progress bar.

    >>> rng = np.random.default_rng(0)
    >>> start = rng.uniform(0, 150, (200, 2))
    >>> end = rng.permutation(start + 0.5 * rng.normal(size=start.shape))
    >>> found = sb.fit([sb.Cloud(start), sb.Cloud(end)], sb.Brownian(25.0), sb.NoDrift())
    >>> bool(abs(found.reference.epsilon - 0.5**2) < 2 * found.stderr < 0.05)
    True
    """
    where = where or (lambda reference: reference.learned())
    problem, legend = as_problem(marginals, reference, times, unit, throw=True)
    evidence = as_evidence(evidence, legend)
    objective, size = pose(problem, evidence, where, tol)
    chart = objective.chart
    dtype = objective.problem.dtype
    with tqdm(desc="Fitting", unit=" solves", disable=not progress) as bar:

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
    fitted = chart.at(point.coordinates)
    return Fit(
        reference=labelled_like(fitted, legend.reference),
        stderr=where(chart.errors(point.coordinates, errors)),
        identified=assessed and status == Status.converged and not unpinned.any(),
        status=status,
        loss=point.loss,
        steps=steps,
        bridge=for_user(replaced(point.warm, throw=throw), problem._replace(reference=fitted), legend),
        _optimum=Found(
            objective, point.coordinates, errors, size, evidence, paths_of(problem.reference, where)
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
    if all(np.isfinite(each.loss(bridge)) for each in objective.evidence):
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
