"""Judging a reference by how well its bridge predicts snapshots that are left out."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._bridge.rasters import clock_times
from .._inputs.failures import BridgeError
from .._inputs.limits import TooLarge
from .._inputs.snapshots import Cloud, Snapshot
from .._jax.module import replaced
from .._references import labelled
from .._references.base import Reference
from .._references.diffusion.brownian import Brownian
from .._references.drift.reference import Drift
from .._references.unbalanced.growth import Growth
from .._solve.join import solve_problem
from .._solve.problem import Problem
from .._solver.options import make_settings
from .chart import Chart
from .divergence import divergence
from .drift import STRENGTHS, learn_drift, varies_field
from .parameters import parameters_of, problem_at, with_penalty
from .samples import Census

_MOST_LEFT_OUT = 4
_POINTS = 512  # of a cloud in the solves, which may be cubic in them
_PATHS = 1024
_BLUR = 0.1  # of the variance along an axis: the epsilon of the divergence that scores a prediction
_TOL = 1e-2  # of the solves. The noise of the score is larger
_MOST_SWEEPS = 2000  # a setting that needs more is taken to have failed
_NEAR, _FAR = 8, 40  # a scan starts 2⁸ times above the given value, and goes at most 2⁴⁰ from it
_LEAST_GAIN = 0.03  # of a score. Less is within its noise

_TOO_FEW = "With no evidence, fit leaves out snapshots between others, and so needs at least three."
_NOT_SCALARS = (
    "With no evidence, fit can vary the field of a Drift, and otherwise only positive scalars such as "
    "epsilon. For anything else give sb.Holdout, sb.Flows or sb.NoDrift."
)


class Tuned(NamedTuple):
    problem: Problem
    score: float  # NaN if none was needed, and inf if every solve failed
    loss: float
    steps: int
    failure: Exception | None = None


def tuned(
    problem: Problem, where: Callable | None, penalty: bool, rivals: bool, tick: Callable[[], Any]
) -> Tuned:
    """With the reference learnt from its snapshots alone. A drift is scored only if it has `rivals`."""
    censuses, times = list(map(Census.of, problem.snapshots)), clock_times(problem.times)
    reference, learnt = problem.reference, None
    if isinstance(reference, Drift) and varies_field(reference, where):
        learnt = learn_drift(reference, censuses, times, where, STRENGTHS, tick)
        problem = problem._replace(reference=learnt.reference)
        if not (rivals or penalty):
            return Tuned(problem, math.nan, learnt.loss, learnt.steps)
    if len(times) < 3:
        raise ValueError(_TOO_FEW)

    thinned = _thinned(problem, censuses)
    inner = np.unique(np.linspace(1, len(times) - 2, _MOST_LEFT_OUT).round().astype(int))
    trials = []
    for k in inner.tolist():
        own = None
        if learnt is not None:
            assert isinstance(reference, Drift)
            others = censuses[:k] + censuses[k + 1 :]
            own = learn_drift(
                reference, others, np.delete(times, k), where, [learnt.strength], tick
            ).reference
        trials.append(_Trial(k, censuses[k], float(times[k]), own))
    if learnt is not None:
        where = _nothing
    return _scanned(problem, thinned, trials, where or (lambda each: each.learned()), penalty, tick)


def _nothing(_: Reference) -> tuple:
    return ()


class _Trial(NamedTuple):
    left_out: int
    census: Census
    time: float
    reference: Reference | None  # if it has one of its own, learnt without this snapshot

    def score(self, problem: Problem) -> float:
        """About the Wasserstein distance, in deviations of the snapshot, and with less bias."""
        problem = _without(problem._replace(reference=self.reference or problem.reference), self.left_out)
        settings = make_settings(problem.dtype, None, _TOL, _MOST_SWEEPS)
        bridge, verdict = solve_problem(problem.sized(), settings, None, throw=True)
        verdict.enforce(None)
        paths = np.asarray(bridge.sample(jax.random.key(0), _PATHS, [self.time]), float)[:, 0]
        seen = self.census.drawn(_PATHS, np.random.default_rng(0))
        centre = self.census.mean()
        scale = math.sqrt(self.census.variances().sum()) or 1.0
        one, other = (Cloud(((each - centre) / scale).astype(problem.dtype)) for each in (paths, seen))
        value = divergence(one, other, Brownian(_BLUR / len(centre)), tol=_TOL)
        return math.sqrt(2 * max(float(value), 0))


def _scanned(
    problem: Problem,
    thinned: Problem,
    trials: Sequence[_Trial],
    where: Callable,
    penalty: bool,
    tick: Callable[[], Any],
) -> Tuned:
    """Each parameter in factors of 4, and then each again in factors of 2."""
    failures: list[Exception] = []

    def score(problem: Problem) -> float:
        tick()
        try:
            return float(np.mean([trial.score(problem) for trial in trials]))
        except (BridgeError, TooLarge) as error:
            failures.append(error)
            return math.inf

    if where is _nothing and not penalty:
        value = score(thinned)
        return Tuned(problem, value, value, 1, *failures)
    chart = Chart.of(parameters_of(problem, penalty), with_penalty(where, penalty), problem.dtype)
    if not (chart.logarithmic & chart.scalar).all():
        raise ValueError(_NOT_SCALARS)
    scores: dict[tuple, float] = {}

    def at(coordinates: np.ndarray) -> float:
        if (key := tuple(coordinates.round(6))) not in scores:
            scores[key] = score(problem_at(thinned, chart.at(coordinates)))
        return scores[key]

    axes = math.log(2) * np.eye(len(chart.logarithmic))
    best = 0 * axes[0]
    for axis in axes:
        best = best + axis * _best_rung(lambda rung, start=best, axis=axis: at(start + rung * axis))
    for axis in axes:
        best = min(best, best + axis, best - axis, key=at)
    failure = failures[0] if at(best) == math.inf else None
    return Tuned(problem_at(problem, chart.at(best)), at(best), at(best), len(scores), failure)


def _best_rung(score: Callable[[int], float]) -> int:
    """Of powers of 2, in steps of two. Small values are dear, so it comes down only while that gains."""
    best, gained = _NEAR, False
    for rung in range(_NEAR - 2, -_FAR, -2):
        if score(rung) < (1 - _LEAST_GAIN) * score(best):
            best, gained = rung, score(best) < math.inf
        elif gained or rung <= -_NEAR or (1 - _LEAST_GAIN) * score(rung) > score(best):
            break
    while _NEAR <= best < _FAR and score(best + 2) < (1 - _LEAST_GAIN) * score(best):
        best += 2
    return best


def _thinned(problem: Problem, censuses: Sequence[Census]) -> Problem:
    """With each large cloud as a sample of the same total, unless its sites have parameters."""
    if any(each.role != "d" for each in labelled.parameters(problem.reference)):
        return problem

    def of(snapshot: Snapshot, census: Census) -> Snapshot:
        if not isinstance(snapshot, Cloud) or snapshot.mass.size <= _POINTS:
            return snapshot
        mass = np.full(_POINTS, np.asarray(snapshot.mass, float).sum() / _POINTS)
        cloud = Cloud(census.drawn(_POINTS, np.random.default_rng(0)), mass)
        return jax.tree.map(lambda leaf: leaf.astype(problem.dtype), cloud)

    return problem._replace(snapshots=tuple(map(of, problem.snapshots, censuses)))


def _without(problem: Problem, k: int) -> Problem:
    def others(items: tuple) -> tuple:
        return items[:k] + items[k + 1 :]

    reference = problem.reference
    if isinstance(reference, Growth) and isinstance(reference.rates, dict):
        reference = replaced(reference, rates=dict(enumerate(others(tuple(reference.rates.values())))))
    penalties = others(problem.penalties)
    return problem._replace(
        snapshots=others(problem.snapshots),
        names=problem.names[1:],  # the same for each, or each would compile
        penalties=penalties if jax.tree.leaves(penalties) else (),
        times=problem.times.at(np.delete(np.arange(len(problem.snapshots)), k)),
        reference=reference,
    )
