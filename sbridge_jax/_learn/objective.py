"""The loss that a fit minimises, as a function of its coordinates."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._bridge.base import Bridge
from .._inputs.failures import Verdict
from .._inputs.limits import TooLarge
from .._jax.programs import program
from .._jax.series import Series
from .._numerics.arrays import Scalar, dot
from .._solve.join import solve_problem
from .._solve.labelling import Legend
from .._solve.problem import Problem
from .._solver.options import MAX_STEPS, make_settings
from .._solver.stopping import Settings
from .chart import Chart, Coordinates
from .evidence.base import Evidence
from .parameters import parameters_of, problem_at
from .search import Point

# Of machine epsilon. In float32 that is 0.02, at which rounding and the curve each leave an error of 1e-4.
_NUDGE_POWER = 1 / 4
_TOO_LONG = 3  # times the nudge that the curvature calls for, which would leave ten times that error
_MOST_SHRINKS = 4


class Objective(NamedTuple):
    problem: Problem
    settings: Settings
    chart: Chart
    evidence: tuple[Evidence, ...]
    weights: Float[Array, " evidence"]

    @property
    def compiled_once(self) -> bool:
        """If so, the gradient's program serves for values too. Otherwise those compile sooner alone."""
        return not self.problem.reference.has_sizes

    def problem_at(self, coordinates: Coordinates) -> Problem:
        return problem_at(self.problem, self.chart.at(coordinates))

    def sized_for(self, coordinates: Coordinates) -> "Objective":
        there = self.problem_at(coordinates)
        return self._replace(
            problem=self.problem._replace(sizes=there.sized(self.problem.sizes or True).sizes)
        )

    def solve(
        self, coordinates: Coordinates, starts: Series | None, throw: bool = False
    ) -> tuple[Bridge, Verdict]:
        return solve_problem(self.problem_at(coordinates), self.settings, starts, throw)

    def loss(self, coordinates: Coordinates, starts: Series) -> tuple[Scalar, Bridge]:
        bridge, _ = self.solve(coordinates, starts)
        return dot(self.weights, jnp.stack([each.loss(bridge) for each in self.evidence])), bridge

    def evaluate(self, coordinates: np.ndarray, init: Bridge, slope: bool) -> tuple["Objective", Point]:
        """This objective at the resolution that it took, and what it found."""
        try:
            sized = self.sized_for(coordinates)
        except TooLarge:
            return self, Point(coordinates, math.inf, np.zeros_like(coordinates), init)
        (loss, bridge), gradient = _evaluate(
            coordinates.astype(self.problem.dtype), sized, init.starts, slope
        )
        if not (bridge.converged and np.isfinite(np.append(gradient, loss)).all()):
            loss = math.inf
            bridge = init
        return sized, Point(coordinates, float(loss), np.asarray(gradient), bridge)

    def only(self, index: int) -> "Objective":
        return self._replace(
            evidence=self.evidence[index : index + 1], weights=jnp.ones_like(self.weights[:1])
        )

    def with_masses(self, masses: Sequence[np.ndarray]) -> "Objective":
        snapshots = tuple(
            snapshot.with_mass(jnp.asarray(mass, self.problem.dtype))
            for snapshot, mass in zip(self.problem.snapshots, masses, strict=True)
        )
        return self._replace(problem=self.problem._replace(snapshots=snapshots))

    def hessian(self, point: Point) -> np.ndarray:
        """By central differences of the gradient. An exact one would take twice as long to compile as that.

        Where a change of the parameters changes no bridge it is still singular, to second order in rounding.
        """
        share = float(jnp.finfo(self.problem.dtype).eps) ** _NUDGE_POWER
        scales = np.where(self.chart.logarithmic, 1, np.maximum(1, np.abs(point.coordinates)))

        def row(index: int) -> np.ndarray:
            nudge = share * scales[index]
            slopes = self._slopes(point, index, nudge)
            # A start that was far off makes a coordinate's unit far larger than the scale of the curve.
            for _ in range(_MOST_SHRINKS):
                if not nudge**2 * abs(slopes[index]) > (_TOO_LONG * share) ** 2:
                    break
                nudge = share / math.sqrt(abs(slopes[index]))
                slopes = self._slopes(point, index, nudge)
            return slopes

        return np.stack(list(map(row, range(len(scales)))))

    def _slopes(self, point: Point, index: int, nudge: float) -> np.ndarray:
        """Of the gradient along one coordinate: from one side if a solve fails on the other, or else NaN."""
        move = nudge * (np.arange(len(point.gradient)) == index)
        trials = (
            self.evaluate(point.coordinates + sign * move, point.warm, slope=True)[1] for sign in (-1, 1)
        )
        low, high = (trial if trial.loss < math.inf else point for trial in trials)
        if low is high:
            return np.full(len(move), np.nan)
        return (high.gradient.astype(float) - low.gradient) / (high.coordinates - low.coordinates)[index]


def as_evidence(evidence: Any, legend: Legend) -> tuple[Evidence, ...]:
    evidence = tuple(evidence) if isinstance(evidence, Sequence) else (evidence,)
    if not evidence or not all(isinstance(each, Evidence) for each in evidence):
        raise TypeError(
            "evidence must be sb.Flows(counts), sb.Holdout(t, snapshot) or sb.NoDrift(), or a list of them."
        )
    return tuple(each.aligned(legend) for each in evidence)


def pose(
    problem: Problem, evidence: tuple[Evidence, ...], where: Callable[[Any], Any], penalty: bool, tol: Any
) -> tuple[Objective, float]:
    """The objective, and the number of observations behind it."""
    evidence = tuple(each.beside(problem) for each in evidence)
    sizes = np.array([each.sample_size(problem) for each in evidence])
    weights = np.ones_like(sizes) if np.isnan(sizes).any() else sizes
    # A likelihood sees the rarest moves.
    settings = dataclasses.replace(make_settings(problem.dtype, None, tol, MAX_STEPS), thorough=True)
    chart = Chart.of(parameters_of(problem, penalty), where, problem.dtype)
    shares = jnp.asarray(weights / weights.sum(), problem.dtype)
    return Objective(problem, settings, chart, evidence, shares), float(sizes.sum())


@program(lambda _, objective, *__: objective.problem.is_light)
def _evaluate(
    coordinates: Coordinates, objective: Objective, starts: Series, slope: bool
) -> tuple[tuple[Scalar, Bridge], Coordinates]:
    if not slope:
        return objective.loss(coordinates, starts), jnp.zeros_like(coordinates)
    return jax.value_and_grad(objective.loss, has_aux=True)(coordinates, starts)
