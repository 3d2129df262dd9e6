"""Maximum likelihood for the parameters of a reference."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Float
from tqdm.auto import tqdm

from .._arrays import Scalar, dot
from .._bridge.bridge import Bridge, Start
from .._bridge.problem import Problem, as_problem
from .._bridge.solve import solve_problem
from .._failures import BridgeError, Status, TooLarge, Verdict
from .._references.base import Reference
from .._solver.loop import Settings
from .._solver.options import MAX_STEPS, make_settings
from .chart import Chart, Coordinates
from .curvature import Curvature
from .evidence import Evidence
from .search import Point, Search

MAX_HESSIAN = 100  # parameters; each costs a gradient's work
_NEWTON_ROUNDS = 20
_SCAN_TOP = math.log(256)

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

    @property
    def converged(self) -> bool:
        return self.status == Status.converged


class _Objective(NamedTuple):
    problem: Problem
    settings: Settings
    chart: Chart
    evidence: tuple[Evidence, ...]
    weights: Float[Array, " evidence"]

    def sized_for(self, coordinates: Coordinates) -> "_Objective":
        there = self.problem._replace(reference=self.chart.at(coordinates))
        return self._replace(
            problem=self.problem._replace(sizes=there.sized(self.problem.sizes or True).sizes)
        )

    def solve(
        self, coordinates: Coordinates, starts: list[Start] | None, throw: bool = False
    ) -> tuple[Bridge, Verdict]:
        problem = self.problem._replace(reference=self.chart.at(coordinates))
        return solve_problem(problem, self.settings, starts, throw)

    def loss(self, coordinates: Coordinates, starts: list[Start]) -> tuple[Scalar, Bridge]:
        bridge, _ = self.solve(coordinates, starts)
        return dot(self.weights, jnp.stack([each.loss(bridge) for each in self.evidence])), bridge


def fit(
    marginals: Any,
    reference: Any,
    evidence: Any,
    times: Any = None,
    *,
    where: Callable[[Any], Any] | None = None,
    tol: Any = None,
    max_steps: int = 1000,
    throw: bool = True,
    progress: bool = False,
) -> Fit:
    """Fit the reference to evidence, by maximum likelihood. It needs no learning rate, and no good start.

    It compiles what it needs, and cannot itself be put under `jit`, `vmap` or `grad`.

    Args:
        marginals, times: as for `solve`.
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
    objective, size = _pose(as_problem(marginals, reference, times), evidence, where, tol)
    chart, dtype = objective.chart, objective.problem.dtype
    with tqdm(desc="Fitting", unit=" solves", disable=not progress) as bar:

        def evaluate(coordinates: np.ndarray, init: Bridge, slope: bool = True) -> Point:
            nonlocal objective
            try:
                objective = objective.sized_for(coordinates)
            except TooLarge:
                return Point(coordinates, math.inf, np.zeros_like(coordinates), init)
            (loss, bridge), gradient = _evaluate(coordinates.astype(dtype), objective, init._starts(), slope)
            usable = bool(bridge.converged) and np.isfinite(np.append(gradient, loss)).all()
            bar.set_postfix_str(f"loss {float(loss):.6g}", refresh=False)
            bar.update()
            return Point(
                coordinates,
                float(loss) if usable else math.inf,
                np.asarray(gradient),
                bridge if usable else init,
            )

        search = Search(evaluate, chart.logarithmic, float(jnp.finfo(dtype).eps))
        point, steps = search.descend(_first_point(search, objective), max_steps)
        errors, unpinned = np.full(len(point.gradient), np.nan), np.zeros(len(point.gradient), bool)
        status = Status.max_steps if steps == max_steps else Status.converged
        assessed = status == Status.converged and len(errors) <= MAX_HESSIAN
        if assessed:
            point, curvature = _refine(search, objective, point, size)
            unpinned = search.flat_at(point) if curvature is None else curvature.unpinned(chart.logarithmic)
            errors = np.where(unpinned, np.inf, errors if curvature is None else curvature.errors)
            if (unpinned & chart.scalar).any():
                status = Status.unidentified
            elif curvature is None:
                status = Status.precision
    if throw and status != Status.converged:
        raise BridgeError(_FAILURES[status])
    return Fit(
        reference=chart.at(point.coordinates),
        stderr=where(chart.errors(point.coordinates, errors)),
        identified=assessed and status == Status.converged and not unpinned.any(),
        status=status,
        loss=point.loss,
        steps=steps,
        bridge=dataclasses.replace(point.warm, throw=throw),
    )


def _pose(problem: Problem, evidence: Any, where: Callable[[Any], Any], tol: Any) -> tuple[_Objective, float]:
    """The objective, and the number of observations behind it."""
    evidence = tuple(evidence) if isinstance(evidence, Sequence) else (evidence,)
    if not evidence or not all(isinstance(each, Evidence) for each in evidence):
        raise TypeError(
            "evidence must be sb.Flows(counts), sb.Holdout(t, snapshot) or sb.NoDrift(), or a list of them."
        )
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((problem, evidence))):
        raise TypeError("fit cannot run under jit, vmap or grad. Differentiate through sb.solve instead.")
    Verdict.of(problem.checked()[1]).enforce(None)
    sizes = np.array([each.sample_size(problem) for each in evidence])
    weights = np.ones_like(sizes) if np.isnan(sizes).any() else sizes
    settings = make_settings(problem.dtype, None, tol, MAX_STEPS)
    chart = Chart.of(problem.reference, where, problem.dtype)
    shares = jnp.asarray(weights / weights.sum(), problem.dtype)
    return _Objective(problem, settings, chart, evidence, shares), float(sizes.sum())


def _first_point(search: Search, objective: _Objective) -> Point:
    start = np.zeros(len(search.logarithmic))
    # A blank bridge is a cold start, and spares compiling one.
    try:
        hot = objective.sized_for(start)
    except TooLarge:
        hot = objective.sized_for(start + _SCAN_TOP * search.logarithmic)
    shapes = eqx.filter_eval_shape(hot.solve, start.astype(objective.problem.dtype), None)[0]
    blank = jax.tree.map(lambda leaf: jnp.asarray(np.zeros(leaf.shape, leaf.dtype)), shapes)
    point = Point(start, math.inf, start, blank)
    # Each new resolution is compiled afresh, and a value compiles far sooner than a gradient.
    sized = objective.problem.reference.has_sizes
    scanner = search._replace(evaluate=functools.partial(search.evaluate, slope=not sized))
    for axis in np.flatnonzero(search.logarithmic & objective.chart.scalar):
        point = scanner.scan(point.coordinates, point.warm, int(axis))
    if sized or point.loss == math.inf:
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
    search: Search, objective: _Objective, point: Point, size: float
) -> tuple[Point, Curvature | None]:
    """Finish with Newton steps, since L-BFGS can stall in a narrow valley."""
    for remaining in reversed(range(_NEWTON_ROUNDS)):
        hessian = np.asarray(
            _hessian(point.coordinates.astype(point.gradient.dtype), objective, point.warm._starts()), float
        )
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


@eqx.filter_jit
def _evaluate(
    coordinates: Coordinates, objective: _Objective, starts: list[Start], slope: bool
) -> tuple[tuple[Scalar, Bridge], Coordinates]:
    if not slope:
        return objective.loss(coordinates, starts), jnp.zeros_like(coordinates)
    return jax.value_and_grad(objective.loss, has_aux=True)(coordinates, starts)


@eqx.filter_jit
def _hessian(
    coordinates: Coordinates, objective: _Objective, starts: list[Start]
) -> Float[Array, "parameters parameters"]:
    _, column = jax.linearize(jax.grad(lambda at: objective.loss(at, starts)[0]), coordinates)
    return lax.map(column, jnp.eye(len(coordinates), dtype=coordinates.dtype))
