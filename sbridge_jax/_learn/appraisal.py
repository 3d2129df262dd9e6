"""Asking each piece of evidence how far a finished fit can be trusted."""

from collections.abc import Sequence

import numpy as np

from .curvature import Curvature
from .evidence.base import Appraisal, Optimum
from .objective import Objective
from .search import Point


def appraise(objective: Objective, point: Point, curvature: Curvature) -> list[Appraisal]:
    """One for each piece of evidence."""

    def of(index: int) -> Appraisal:
        alone = objective.only(index)

        def evaluate(coordinates: np.ndarray, masses: Sequence[np.ndarray] | None) -> Point:
            there = alone if masses is None else alone.with_masses(masses)
            return there.evaluate(coordinates, point.warm, slope=True)[1]

        response = curvature.covariance * float(objective.weights[index])
        own = (
            response if len(objective.evidence) == 1 else np.linalg.pinv(alone.hessian(point), hermitian=True)
        )
        optimum = Optimum(objective.problem, point, objective.chart.logarithmic, response, own, evaluate)
        return objective.evidence[index].appraise(optimum)

    return [of(index) for index in range(len(objective.evidence))]
