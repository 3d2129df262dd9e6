"""What a fit learns from. Every epsilon matches two snapshots exactly, so they alone are not enough."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._bridge.base import Bridge
from ..._jax.module import Module
from ..._numerics.arrays import Scalar
from ..._solve.labelling import Legend
from ..._solve.problem import Problem
from ..search import Point


class Optimum(NamedTuple):
    """A finished fit, as one piece of evidence sees it. Vectors have an entry for each coordinate."""

    problem: Problem
    point: Point
    logarithmic: np.ndarray
    response: np.ndarray  # the matrix from a change of this evidence's gradient to minus that of the fit
    own_response: np.ndarray  # the same, if it were the only evidence
    evaluate: Callable[
        [np.ndarray, Sequence[np.ndarray] | None], Point
    ]  # its loss; with other masses if given

    @property
    def bridge(self) -> Bridge:
        return self.point.warm

    def variances(self, gradients: np.ndarray) -> np.ndarray:
        """Of the fit, from independent changes of the gradient, one in each row."""
        return ((gradients @ self.response) ** 2).sum(axis=0)

    def leeway(self, loss: float) -> np.ndarray:
        """The most variance that a misfit of this size can cause, if it all lies along one direction."""
        return 2 * loss * np.diag(self.response)


class Appraisal(NamedTuple):
    """What the second derivative of a likelihood does not tell."""

    variance: np.ndarray | float = 0.0  # to add to that of each coordinate
    doubt: str = ""  # why no interval can be trusted
    better: "Evidence | None" = None  # a closer likelihood, with which to fit again


class Evidence(Module):
    """Observations, and their likelihood under a bridge."""

    @abc.abstractmethod
    def loss(self, bridge: Bridge) -> Scalar:
        """The negative log likelihood of one observation, on average and up to a constant."""

    @abc.abstractmethod
    def sample_size(self, problem: Problem) -> float:
        """The number of independent observations, or NaN if that is not known."""

    @abc.abstractmethod
    def appraise(self, optimum: Optimum) -> Appraisal: ...

    def aligned(self, legend: Legend) -> "Evidence":
        """In the order of the snapshots' labels and on their calendar, with none of its own."""
        return self

    def beside(self, problem: Problem) -> "Evidence":
        """This evidence, read in the light of the snapshots."""
        return self


def count(mass: Any, size: Any = None) -> float:
    """`size` if it is given, and otherwise the total if the masses are whole numbers."""
    if size is not None:
        if not 0 < size < math.inf:
            raise ValueError(f"size must be positive and finite, not {size}.")
        return float(size)
    mass = np.asarray(mass, float)
    return float(mass.sum()) if (mass == mass.round()).all() else math.nan


# The mean deviance of a Poisson count is below 1.6 times the root of its mean, and never above 1.16.
_RARE_DEVIANCE = 1.6
_MOST_DEVIANCE = 1.16
_BY_CHANCE = 2  # standard deviations. A false alarm only widens an interval a little


def chance_deviance(means: np.ndarray, fitted: int) -> float:
    """The most deviance that Poisson counts with these means would leave, once `fitted` numbers are."""
    means = means[means > 0]
    each = np.minimum(_RARE_DEVIANCE * np.sqrt(means), np.minimum(1 + 1 / (6 * means), _MOST_DEVIANCE))
    expected = max(each.sum() - fitted, 1.0)
    return float(expected + _BY_CHANCE * math.sqrt(2 * expected))
