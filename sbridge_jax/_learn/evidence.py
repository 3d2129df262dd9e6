"""What a fit learns from. Every epsilon matches two snapshots exactly, so they alone are not enough."""

import abc
import math
import operator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._bridge.base import Bridge
from .._inputs.conversion import as_float, as_instants
from .._inputs.failures import Verdict
from .._inputs.snapshots import Cloud, Snapshot, as_snapshot
from .._numerics.arrays import Scalar, dot
from .._numerics.compensated import Compensated
from .._references.unbalanced.birth_death import BirthDeath
from .._solve.problem import Problem


class Evidence(eqx.Module):
    """Observations, and their likelihood under a bridge."""

    @abc.abstractmethod
    def loss(self, bridge: Bridge) -> Scalar:
        """The negative log likelihood of one observation, on average and up to a constant."""

    @abc.abstractmethod
    def sample_size(self, problem: Problem) -> float:
        """The number of independent observations, or NaN if that is not known."""


def _count(mass: Any, size: Any) -> float:
    """`size` if it is given, and otherwise the total if the masses are whole numbers."""
    if size is not None:
        if not 0 < size < math.inf:
            raise ValueError(f"size must be positive and finite, not {size}.")
        return float(size)
    mass = np.asarray(mass, float)
    return float(mass.sum()) if (mass == mass.round()).all() else math.nan


class Flows(Evidence):
    """Observed moves between two successive snapshots. A fit maximises Σ counts · log plan.

    That is the doubly constrained gravity model: a Poisson regression with row and column effects.

    Args:
        counts: how many went from each place to each, in the shape of `plan(i)`.
        i: the snapshot that they started from.
        size: the number of independent observations. By default the total, if the counts are whole.

    >>> counts = np.array([[80, 20], [20, 80]])
    >>> found = sb.fit([counts.sum(1), counts.sum(0)], sb.Gibbs([[0, 1], [1, 0]]), sb.Flows(counts))
    >>> round(float(found.reference.epsilon), 2)  # 1 / log(80 / 20)
    0.72
    """

    shares: Float[Array, "n m"]
    size: np.ndarray
    i: int = eqx.field(static=True)

    def __init__(self, counts: Any, i: int = 0, *, size: Any = None) -> None:
        counts = np.asarray(as_float(counts, "Flows' counts"), float)
        if counts.ndim != 2:
            raise ValueError(f"Flows' counts must be a matrix, but have shape {counts.shape}.")
        if not (np.isfinite(counts).all() and (counts >= 0).all() and counts.any()):
            raise ValueError("Flows' counts must be finite and non-negative, and not all zero.")
        self.shares = jnp.asarray(counts / counts.sum())
        self.size = np.array(_count(counts, size))
        self.i = operator.index(i)

    def loss(self, bridge: Bridge) -> Scalar:
        log_plan = bridge.log_plan(self.i) - bridge._log_total(self.i)
        if log_plan.shape != self.shares.shape:
            raise ValueError(
                f"Flows' counts have shape {self.shares.shape}, but the plan has shape {log_plan.shape}."
            )
        return -(self.shares.astype(log_plan.dtype) * jnp.where(self.shares > 0, log_plan, 0)).sum()

    def sample_size(self, problem: Problem) -> float:
        return float(self.size)


class Holdout(Evidence):
    """A snapshot between the others. A fit maximises its likelihood under the bridge.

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

    t: Compensated
    snapshot: Snapshot
    size: np.ndarray

    def __init__(self, t: Any, snapshot: Any, *, size: Any = None) -> None:
        snapshot = as_snapshot(snapshot, "Holdout's snapshot")
        Verdict.of(snapshot.checked("Holdout's snapshot")[1]).enforce(None)
        self.t = as_instants(t, "Holdout's t")
        self.snapshot = snapshot
        self.size = np.array(_count(snapshot.mass, size))

    def loss(self, bridge: Bridge) -> Scalar:
        if bridge.unbalanced and bridge.unbalanced.deaths:
            raise ValueError(
                "Under BirthDeath a snapshot in between has its own newborn. Use NoDrift or Flows."
            )
        shares = self.snapshot.probabilities().astype(bridge.cost.dtype)
        seen = bridge.intervals[0].law.view(self.snapshot)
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


class NoDrift(Evidence):
    """The claim that the population follows the reference, with no other force on it.

    A fit minimises KL(bridge | reference). For `Brownian` the optimum has ε = E|x - y|² / (d h), and works
    on particles whose identities are unknown. If there is a drift after all, it is taken for diffusion.

    Args:
        size: the number of individuals, which must be the same ones in every snapshot. By default the
            total mass, if the masses are whole and every snapshot has the same total. Under `BirthDeath`,
            the number in the first.

    >>> start, end = sb.Cloud([0.0, 100.0]), sb.Cloud([2.0, 98.0])
    >>> round(float(sb.fit([start, end], sb.Brownian(1.0), sb.NoDrift(size=50)).reference.epsilon), 2)
    4.0
    """

    size: np.ndarray

    def __init__(self, *, size: Any = None) -> None:
        self.size = np.array(math.nan if size is None else _count(None, size))

    def loss(self, bridge: Bridge) -> Scalar:
        return bridge._cross_entropy()

    def sample_size(self, problem: Problem) -> float:
        snapshots = problem.snapshots[:1] if isinstance(problem.reference, BirthDeath) else problem.snapshots
        totals = {_count(snapshot.mass, None) for snapshot in snapshots}
        return totals.pop() if np.isnan(self.size) and len(totals) == 1 else float(self.size)
