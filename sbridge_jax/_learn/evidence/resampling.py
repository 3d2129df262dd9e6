"""What a fit owes to the snapshots being samples.

A bridge takes its snapshots as exact, so it explains their sampling noise by motion, or smooths it away with
a larger epsilon. Half of a sample has twice that noise. The change of a fit from the whole to its halves is
therefore an estimate of its bias, and the spread between halves one of its error.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._inputs.snapshots import Cloud, Snapshot
from .base import Appraisal, Optimum, count

_SPLITS = 16  # enough for a standard error to 20%

# If the snapshots were independent samples, a fit would already hold as much noise as halving adds, and could
# not grow by more than a modest factor. Past this bias in a logarithm, they show particular individuals.
_TIED = 2.5
_LEAST_TIED_RISE = 0.2  # nats. A flat likelihood turns even a smaller one into a large bias
# Snapshots pass for tied more easily when the fit is too small, by about this over the bias in its logarithm.
_SELECTION = 0.4

# A fit that is all smoothing balances a bias in ε⁴ against a noise in ε^(-d/2), so that halving moves its
# logarithm by 1 / (4 + d/2). One that moves by this share of that is mostly smoothing.
_MOSTLY_SMOOTHING = 0.25
_BIAS_MARGIN = 3  # the estimate is linear, and so too small

_SAMPLES = (
    "The snapshots look like independent samples, and the fit mostly explains their sampling noise, so the "
    "true value may be far smaller. Use larger samples, the same individuals in each snapshot, or Flows. "
    "With throw=False, `fit.reference` still predicts this evidence best."
)


class Halves(NamedTuple):
    """What halving the snapshots does to one evidence's gradient."""

    optimum: Optimum
    even: np.ndarray  # for each split, the mean change over its two halves
    odd: np.ndarray  # and half their difference
    rise: float  # of the loss

    @staticmethod
    def of(optimum: Optimum) -> "Halves | None":
        """None if no snapshot can be a sample, or no half can be solved."""
        here = optimum.evaluate(optimum.point.coordinates, None)
        pairs = [pair for pair in splits(optimum, strength=1.0) if all(point.loss < np.inf for point in pair)]
        if not pairs:
            return None
        one, other = np.array(
            [[point.gradient - here.gradient for point in pair] for pair in pairs], float
        ).swapaxes(0, 1)
        rise = np.median([(first.loss + second.loss) / 2 for first, second in pairs]) - here.loss
        return Halves(optimum, (one + other) / 2, (one - other) / 2, float(rise))

    def _bias(self, response: np.ndarray) -> np.ndarray:
        # A half that has lost an outlier's only neighbour would decide a mean.
        return np.abs(np.median(self.even @ response, axis=0))

    def _largest_bias(self) -> float:
        bias = self._bias(self.optimum.own_response)
        logarithmic = self.optimum.logarithmic
        return float((bias[logarithmic] if logarithmic.any() else bias).max())

    @property
    def tied(self) -> bool:
        """Whether the evidence depends on which individuals are in the snapshots."""
        return self._largest_bias() > _TIED and self.rise > _LEAST_TIED_RISE

    def selection(self) -> np.ndarray:
        """The variance that allows for having been found `tied`."""
        return (_SELECTION / self._largest_bias()) ** 2 * self.optimum.logarithmic

    def appraisal(self, size: float, widest: float) -> Appraisal:
        """If the snapshots are independent samples, and the evidence has `size` observations.

        A fit whose logarithm has a standard error above `widest` is doubted.
        """
        optimum = self.optimum
        bias = self._bias(optimum.response)
        variance = optimum.variances(self.odd) / len(self.odd) + (_BIAS_MARGIN * bias) ** 2
        smoothing = bias * (4 + optimum.problem.snapshots[0].dimension / 2) > _MOSTLY_SMOOTHING
        wide = variance + np.nan_to_num(np.diag(optimum.response) / size) > widest**2
        return Appraisal(variance, _SAMPLES if ((smoothing | wide) & optimum.logarithmic).any() else "")


def splits(optimum: Optimum, strength: float) -> Iterator[list]:
    """The evidence on two opposite reweightings of the snapshots, which at a `strength` of 1 are halves."""
    rng = np.random.default_rng(0)
    law = optimum.bridge._law
    snapshots = [law.view(snapshot) for snapshot in optimum.problem.snapshots]
    masses = [np.asarray(snapshot.mass, float).ravel() for snapshot in snapshots]
    for _ in range(_SPLITS):
        changes = [strength * _imbalance(rng, *each) for each in zip(snapshots, masses, strict=True)]
        if not any(change.any() for change in changes):
            return
        halves = (
            [mass + sign * change for mass, change in zip(masses, changes, strict=True)] for sign in (1, -1)
        )
        yield [optimum.evaluate(optimum.point.coordinates, half) for half in halves]


def _imbalance(rng: np.random.Generator, snapshot: Snapshot, mass: np.ndarray) -> np.ndarray:
    """One random half less the other: of a cloud's points, or of the individuals that cells count."""
    occupied = np.flatnonzero(mass)
    change = np.zeros_like(mass)
    if len(occupied) > 1 and isinstance(snapshot, Cloud):
        change[occupied] = mass[occupied] * rng.permutation(np.resize([1, -1], len(occupied)))
    elif len(occupied) > 1 and count(mass) < 2**53:
        change = 2 * rng.binomial(mass.astype(np.int64), 0.5) - mass
    return change
