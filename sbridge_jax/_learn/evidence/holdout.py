"""A snapshot that the bridge has not seen."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from scipy.special import entr

from ..._bridge.base import Bridge
from ..._inputs.alignment import with_coordinates, with_sites
from ..._inputs.calendar import as_dates, as_elapsed
from ..._inputs.conversion import as_instants
from ..._inputs.snapshots import Cloud, Snapshot, as_snapshot
from ..._jax.module import replaced
from ..._numerics.arrays import Scalar, dot
from ..._numerics.compensated import Compensated
from ..._references.jump.chains import Jumping
from ..._references.labelled import layers
from ..._solve.labelling import Legend, refuse_snapshot
from ..._solve.problem import Problem
from .base import Appraisal, Evidence, Optimum, chance_deviance, count
from .resampling import Halves, splits

_OUTNUMBERS = 5  # times the smallest snapshot
_WIDEST = 0.2  # error of log ε. Between smooth laws only ε² shows, and is then 2.5 errors from zero
_GENTLE = 0.5  # a reweighting under which the loss is still about quadratic
# If the snapshots are samples, a reweighting may as well bring them nearer to the holdout, and the part of
# its effect that changes with its sign scatters √2 times as much as the rest. Below this ratio they are
# exact.
_EXACT = 0.6


class Holdout(Evidence):
    """A snapshot between the others. A fit maximises its likelihood under the bridge.

    If the other snapshots are samples of other individuals, a larger epsilon also smooths their noise away.
    The standard error allows for that, and a fit that is mostly smoothing is not identified.

    Args:
        t: its time.
        snapshot: a `Cloud`, or a `Grid` of counts, which need not cover the whole population. Under
            `Jump`, counts over the states.
        size: the number of independent observations. By default the total mass, if the masses are whole.

    >>> middle = sb.Cloud([-0.5, 0.5] * 50)  # a path pinned at 0 has variance ε / 4 halfway
    >>> found = sb.fit([sb.Cloud([0.0]), sb.Cloud([0.0])], sb.Brownian(3.0), sb.Holdout(0.5, middle))
    >>> round(float(found.reference.epsilon), 2), round(float(found.stderr), 2)
    (1.0, 0.14)
    """

    t: Compensated | None
    date: Any = eqx.field(static=True)  # in place of `t`, until the snapshots' calendar is known
    snapshot: Snapshot
    size: np.ndarray

    def __init__(self, t: Any, snapshot: Any, *, size: Any = None) -> None:
        snapshot = as_snapshot(snapshot, "Holdout's snapshot")
        refuse_snapshot(snapshot, "Holdout's snapshot")
        dates = as_dates(t, "Holdout's t")
        self.t, self.date = (as_instants(t, "Holdout's t"), None) if dates is None else (None, dates[0])
        self.snapshot = snapshot
        self.size = np.array(count(snapshot.mass, size))

    def aligned(self, legend: Legend) -> "Holdout":
        snapshot, t, name = self.snapshot, self.t, "Holdout's snapshot"
        if t is None:
            t = as_instants(as_elapsed(self.date, legend.calendar, "Holdout's t"), "Holdout's t")
        if first := next(filter(None, legend.sites), None):
            snapshot = with_coordinates(snapshot, first.coordinates, name, "the snapshots")
            if isinstance(layers(legend.reference)[-1], Jumping):
                snapshot = with_sites(snapshot, first, name, "the snapshots")
        return replaced(self, t=t, date=None, snapshot=snapshot.unlabelled())

    def loss(self, bridge: Bridge) -> Scalar:
        if bridge.unbalanced and bridge.unbalanced.deaths:
            raise ValueError(
                "Under BirthDeath a snapshot in between has its own newborn. Use NoDrift or Flows."
            )
        shares = self.snapshot.probabilities().astype(bridge.cost.dtype)
        seen = bridge._law.view(self.snapshot)
        if isinstance(seen, Cloud):
            return -dot(shares, jnp.where(shares > 0, bridge.log_density(self.t, self.snapshot), 0))
        cells = bridge.marginal(self.t, seen if seen.dimension else None).ravel()
        if cells.shape != shares.shape:
            raise ValueError(
                f"Holdout's snapshot has {shares.size} states, but the others have {cells.size}."
            )
        # A cell's probability is known only down to rounding.
        least = float(jnp.finfo(cells.dtype).eps) ** 2
        return jnp.log(cells.sum()) - dot(shares, jnp.log(cells.clip(0) + least))

    def sample_size(self, problem: Problem) -> float:
        return float(self.size)

    def appraise(self, optimum: Optimum) -> Appraisal:
        misfit = optimum.leeway(self._excess_loss(optimum))
        halves = Halves.of(optimum)
        if halves is not None and halves.tied:
            return Appraisal(misfit + halves.selection())
        if halves is None or (self._outnumbers(optimum.problem) and _follows_exactly(optimum)):
            return Appraisal(misfit)
        variance, doubt, _ = halves.appraisal(float(self.size), _WIDEST)
        return Appraisal(variance + misfit, doubt)

    def _outnumbers(self, problem: Problem) -> bool:
        """Whether the holdout is large enough to tell a sample from the population. It may be, if unknown."""
        masses = [np.asarray(snapshot.mass) for snapshot in problem.snapshots]
        clouds = [isinstance(snapshot, Cloud) for snapshot in problem.snapshots]
        sizes = [
            np.count_nonzero(mass) if cloud else count(mass)
            for mass, cloud in zip(masses, clouds, strict=True)
        ]
        return not self.size < _OUTNUMBERS * np.nanmin(np.array(sizes, float))

    def _excess_loss(self, optimum: Optimum) -> float:
        """How much further counts are from the bridge than chance would leave them."""
        if isinstance(optimum.bridge._law.view(self.snapshot), Cloud) or np.isnan(self.size):
            return 0.0
        shares = np.asarray(self.snapshot.probabilities(), float)
        divergence = optimum.evaluate(optimum.point.coordinates, None).loss - entr(shares).sum()
        # A cell that happens to be empty adds to the deviance too.
        chance = chance_deviance(np.maximum(self.size * shares, 0.1), len(optimum.logarithmic) + 1)
        return max(divergence - chance / (2 * self.size), 0.0)


def _follows_exactly(optimum: Optimum) -> bool:
    """Whether the holdout follows the snapshots' own masses, more closely than it would a sample's."""
    losses = np.array([[point.loss for point in pair] for pair in splits(optimum, _GENTLE)])
    one, other = losses[np.isfinite(losses).all(axis=1)].T
    odd = np.sqrt(np.mean((one - other) ** 2)) / _GENTLE
    return bool(odd < _EXACT * np.std(one + other) / _GENTLE**2)
