"""The claim that nothing steers the population.

Its loss, KL(bridge | reference), is the likelihood of the snapshots only in the limit of many individuals to
a site. It leaves out that they fluctuate, and so makes the motion too fast. What to do about that depends on
whether the snapshots are particles, samples or counts.
"""

import math
from typing import Any

import numpy as np
from scipy.special import entr

from ..._bridge.base import Bridge
from ..._inputs.snapshots import Cloud
from ..._numerics.arrays import Scalar
from ..._references.unbalanced.birth_death import BirthDeath
from ..._solve.problem import Problem
from .base import Appraisal, Evidence, Optimum, chance_deviance, count
from .matchings import MOST_PARTICLES, Matchings
from .resampling import Halves

_BIAS_PER_NAT = 0.6  # in log ε, of each particle's doubt about its partner: measured at up to 0.6 nats
_NEGLIGIBLE = 0.2  # of a standard error
_WIDEST = 0.25  # error of log ε from samples. Beyond it their noise can pass for spreading
_MOST_BIAS = 0.125  # in a logarithm. The estimate of a larger one cannot be trusted

_NOT_THE_SAME = (
    "NoDrift needs the same individuals in every snapshot, but these clouds differ in their number of "
    "points or their masses. If some come and go, use sb.BirthDeath. For counts at fixed places, use "
    "sb.Jump or a sb.Grid."
)
_TOO_MANY = (
    "These particles move too far to be paired by nearness, and all their pairings can be weighed only for "
    f"up to {MOST_PARTICLES} of equal mass. Fit a part of the field of view, or snapshots that are closer "
    "in time."
)
_MISFIT = (
    "The reference explains too little of the change between the snapshots. The rest, be it chance or a "
    "drift, is taken for faster motion, so the true value may be far smaller. Use Flows, or a snapshot in "
    "between."
)


class NoDrift(Evidence):
    """The claim that the population follows the reference, with no other force on it.

    Clouds that show the same particles, with their identities unknown, get the likelihood summed over all
    pairings. Other snapshots get the least KL(bridge | reference), with a standard error that allows for its
    bias; if that is large the fit is not identified. A drift that all share is taken for diffusion.

    Args:
        size: the number of individuals. By default the total of the first snapshot, if its masses are whole.

    >>> start, end = sb.Cloud([0.0, 100.0]), sb.Cloud([2.0, 98.0])
    >>> round(float(sb.fit([start, end], sb.Brownian(1.0), sb.NoDrift(size=50)).reference.epsilon), 2)
    4.0
    """

    size: np.ndarray

    def __init__(self, *, size: Any = None) -> None:
        self.size = np.array(math.nan if size is None else count(None, size))

    def loss(self, bridge: Bridge) -> Scalar:
        return bridge._cross_entropy()

    def sample_size(self, problem: Problem) -> float:
        return count(problem.snapshots[0].mass) if np.isnan(self.size) else float(self.size)

    def appraise(self, optimum: Optimum) -> Appraisal:
        law = optimum.bridge._law
        size = self.sample_size(optimum.problem)
        if not any(isinstance(law.view(snapshot), Cloud) for snapshot in optimum.problem.snapshots[1:]):
            return _of_counts(optimum, size)
        if isinstance(optimum.problem.reference, BirthDeath):
            return _of_particles(optimum, size)
        halves = Halves.of(optimum)
        if halves is not None and not halves.tied:
            return halves.appraisal(size, _WIDEST)
        masses = [np.sort(mass / mass.sum()) for mass in _occupied(optimum.problem)]
        if not all(len(mass) == len(masses[0]) and np.allclose(mass, masses[0], atol=0) for mass in masses):
            return Appraisal(doubt=_NOT_THE_SAME)
        return _of_particles(optimum, size)


def _occupied(problem: Problem) -> list[np.ndarray]:
    masses = (np.asarray(snapshot.mass, float).ravel() for snapshot in problem.snapshots)
    return [mass[mass > 0] for mass in masses]


def _entropies(bridge: Bridge, i: int) -> tuple[float, float, float]:
    """Of a plan's start, of its end, and of both."""
    *_, a, b = bridge.intervals[i].ends
    return entr(np.asarray(a, float)).sum(), entr(np.asarray(b, float)).sum(), float(bridge.entropy(i))


def _of_particles(optimum: Optimum, size: float) -> Appraisal:
    bridge = optimum.bridge
    entropies = [_entropies(bridge, i) for i in range(len(bridge.intervals))]
    bias = _BIAS_PER_NAT * max(both - start for start, _, both in entropies)
    masses = _occupied(optimum.problem)
    errors = np.sqrt(np.diag(optimum.own_response) / len(masses[0]))[optimum.logarithmic]
    if bias < _NEGLIGIBLE * errors.min(initial=1.0):
        return Appraisal()
    units = [1.0 if isinstance(optimum.problem.reference, BirthDeath) else mass[0] for mass in masses]
    alike = all((mass == unit).all() for mass, unit in zip(masses, units, strict=True))
    if alike and max(snapshot.mass.size for snapshot in bridge.snapshots) <= MOST_PARTICLES:
        return Appraisal(better=Matchings.of(bridge, optimum.problem, size))
    return Appraisal(bias**2 * optimum.logarithmic, _TOO_MANY if bias > _MOST_BIAS else "")


def _of_counts(optimum: Optimum, size: float) -> Appraisal:
    """The fit overstates a rate by about the divergence that it leaves, over its second derivative."""
    bridge = optimum.bridge
    snapshots = optimum.problem.snapshots
    masses = [np.asarray(snapshot.mass, float).ravel() for snapshot in snapshots]
    if not isinstance(optimum.problem.reference, BirthDeath):
        masses = [mass / mass.sum() for mass in masses]
    divergence = optimum.evaluate(optimum.point.coordinates, None).loss
    chance = 0.0
    resolved = 0.0
    for i, (transition, *_) in enumerate(bridge.intervals):
        growth = masses[i + 1] / masses[i].sum()
        log_volumes = np.asarray(transition.view(snapshots[i + 1]).log_volumes(), float)
        divergence -= masses[i].sum() / masses[0].sum() * (entr(growth).sum() + growth @ log_volumes)
        chance += chance_deviance(np.nan_to_num(size) * growth, 1) / (2 * size)
        # Noise on scales that a step blurs does not depend on the rate. About this share of it does.
        start, _, both = _entropies(bridge, i)
        resolved = max(resolved, min(2 * math.exp(start - both), 1))
    divergence = max(divergence, 0)
    excess = divergence if math.isnan(size) else max(divergence - chance, 0)
    leeway = optimum.leeway(excess + resolved * (divergence - excess))
    bias = leeway / 2
    # Only chance that has been seen in full is known to be spread over many directions.
    variance = bias**2 * optimum.logarithmic if excess == 0 and resolved == 1 else leeway
    return Appraisal(variance, _MISFIT if (bias[optimum.logarithmic] > _MOST_BIAS).any() else "")
