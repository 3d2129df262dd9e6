"""A table of observed moves."""

import math
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float
from scipy.special import kl_div, ndtri, stdtrit

from ..._bridge.base import Bridge
from ..._inputs.conversion import as_float
from ..._inputs.labels import Axes, culprit, labels_of, realigned
from ..._jax.eager import as_array
from ..._jax.module import replaced
from ..._numerics.arrays import Scalar, Vector
from ..._numerics.logs import LOG_ZERO
from ..._numerics.poisson import MOST_BELOW, log_series_below
from ..._solve.labelling import Legend
from ..._solve.problem import Problem
from .base import Appraisal, Evidence, Optimum, chance_deviance, count

_EXPECTED_STAYERS = 5  # if origin and destination were unrelated. An empty diagonal is then no accident
_SAME_SHARE = 1e-4  # what adding up in float32 leaves, and more
_SAMPLED = 2  # net flows this many times too small for the snapshots' changes come from a sample
_NUDGE = 0.01  # of a coordinate, for the slope of the log plan
_MOST_LEVERAGE = 0.8  # of a cell. One that is fitted almost exactly has no residual to go by
_LEAST_FREEDOM = 3  # the scatter is also estimated from the smaller cells

_DIGITS = 3  # of a count, after the point. The rest is the rounding of its share

_NOT_WHOLE = (
    "With `below`, the flows need their stayers on the diagonal, and the snapshots must count everyone in "
    "the same units."
)
_NO_STAYERS = (
    "The flows count only those who moved, and the snapshots do not tell how many stayed. Give the whole "
    "populations as the snapshots, in the units of the flows, or forbid staying with inf on the diagonal "
    "of a Gibbs cost."
)


class Flows(Evidence):
    """Observed moves between two successive snapshots. A fit maximises Σ counts · log plan.

    That is the doubly constrained gravity model: a Poisson regression with row and column effects. If the
    counts scatter more than Poisson's, as real ones do, the standard errors grow to match.

    Args:
        counts: how many went from each place to each, in the shape of `plan(i)`. A cell that is NaN or masked
            is unknown. So is a diagonal of zeros between the same places: that is a table of movers alone,
            and the rest of each snapshot's count are taken to have stayed.
        i: the snapshot that they started from.
        size: the number of independent observations. By default the total, if the counts are whole.
        below: if unknown cells were suppressed for being small, the count that they are under. The snapshots
            must then be the whole populations, in the units of the counts.

    >>> counts = np.array([[80, 20], [20, 80]])
    >>> found = sb.fit([counts.sum(1), counts.sum(0)], sb.Gibbs([[0, 1], [1, 0]]), sb.Flows(counts))
    >>> round(float(found.reference.epsilon), 2)  # 1 / log(80 / 20)
    0.72
    """

    shares: Float[Array, "n m"]  # of the known cells' total
    known: Bool[Array, "n m"] | None  # None if all are
    rest: Scalar | None  # the unknown cells' total, in the same units, if the snapshots tell it
    total: np.ndarray
    size: np.ndarray
    i: int = eqx.field(static=True)
    below: int | None = eqx.field(static=True)
    labels: Axes | None = eqx.field(static=True, repr=False)

    def __init__(self, counts: Any, i: int = 0, *, size: Any = None, below: Any = None) -> None:
        self.labels = labels_of(counts)
        counts = np.asarray(as_float(counts, "Flows' counts", masked=math.nan), float)
        if counts.ndim != 2:
            raise ValueError(f"Flows' counts must be a matrix, but have shape {counts.shape}.")
        known = ~np.isnan(counts)
        counts = np.where(known, counts, 0)
        if not (np.isfinite(counts).all() and (counts >= 0).all() and counts.any()):
            words = culprit(counts, np.isinf(counts) | (counts < 0), self.labels)
            raise ValueError(
                f"Flows' counts must be finite and non-negative, or NaN, and not all zero.{words}"
            )
        self.shares = as_array(counts / counts.sum())
        self.known = None if known.all() else as_array(known)
        self.rest = None
        self.total = np.array(counts.sum())
        self.size = np.array(count(counts, size))
        self.i = operator.index(i)
        if below is not None and not (below in range(1, MOST_BELOW + 1) and size is None and self.size > 0):
            raise ValueError(
                f"below must be a whole number from 1 to {MOST_BELOW}, and the counts whole, with no size."
            )
        self.below = None if below is None or known.all() else int(below)

    def aligned(self, legend: Legend) -> "Flows":
        if not -len(legend.sites) < self.i < len(legend.sites) - 1:
            raise IndexError(f"Flows' i = {self.i} is out of range: there are {len(legend.sites)} snapshots.")
        if (given := self.labels) is None:
            return self
        rows, columns = (
            each and each.flat() for each in (legend.sites[:-1][self.i], legend.sites[1:][self.i])
        )
        if not (rows or columns) and given[0] and given[1] and given[0].same_set(given[1]):
            columns = given[0]
        shares, known = jax.tree.map(
            lambda cells: realigned(cells, given, (rows, columns), "Flows' counts", "the snapshots"),
            (self.shares, self.known),
        )
        return replaced(self, shares=shares, known=known, labels=None)

    def _masses(self, problem: Problem) -> list[np.ndarray]:
        pair = problem.snapshots[:-1][self.i], problem.snapshots[1:][self.i]
        masses = [np.asarray(snapshot.mass, float).ravel() for snapshot in pair]
        if (shape := tuple(map(len, masses))) != self.shares.shape:
            raise ValueError(f"Flows' counts have shape {self.shares.shape}, but the plan has shape {shape}.")
        return masses

    def _counts(self) -> np.ndarray:
        return np.asarray(self.shares, float) * self.total

    def _movers_alone(self, problem: Problem) -> bool:
        start, end = problem.snapshots[:-1][self.i], problem.snapshots[1:][self.i]
        if start.mass.shape != end.mass.shape or start.dimension != end.dimension:
            return False
        if start.dimension and not np.array_equal(start.sites().points(), end.sites().points()):
            return False
        shares = np.asarray(self.shares, float)
        unrelated = shares.sum(axis=1) @ shares.sum(axis=0) * np.nan_to_num(self.size, nan=math.inf)
        unknown = self.known is not None and not self.known.diagonal().any()
        return not shares.trace() and bool(unknown or unrelated > _EXPECTED_STAYERS)

    def beside(self, problem: Problem) -> "Flows":
        before, after = self._masses(problem)
        if self.below is not None:
            if self._movers_alone(problem) or before.sum() < (1 - _SAME_SHARE) * self.total:
                raise ValueError(_NOT_WHOLE)
            return replaced(self, rest=jnp.asarray(before.sum() / self.total - 1, self.shares.dtype))
        if not self._movers_alone(problem):
            return self
        known = ~np.eye(len(before), dtype=bool) & (True if self.known is None else np.asarray(self.known))
        counts = self._counts()
        net = counts.sum(axis=0) - counts.sum(axis=1)
        change = after * (before.sum() / after.sum()) - before
        stayers = before.sum() / self.total - 1
        complete = stayers > _SAME_SHARE and change @ net <= _SAMPLED * (net @ net)
        rest = jnp.asarray(stayers, self.shares.dtype) if complete else None
        return eqx.tree_at(
            lambda s: (s.known, s.rest), self, (as_array(known), rest), is_leaf=lambda x: x is None
        )

    def _as_given(self, bridge: Bridge) -> tuple[Vector, Vector]:
        """As `_cells`, with no share for an unknown cell."""
        logs = (bridge.log_plan(self.i) - bridge._log_total(self.i)).ravel()
        return self.shares.astype(logs.dtype).ravel(), logs

    def _cells(self, bridge: Bridge) -> tuple[Vector, Vector]:
        """Each cell's share of the observations, and its log probability. The unknown ones count as one."""
        shares, logs = self._as_given(bridge)
        if self.known is None:
            return shares, logs
        known = self.known.ravel()
        if self.below is not None:
            # Each is given its mean, given that it was suppressed. The gradient is then that of the loss.
            return shares + jax.grad(self._suppressed)(lax.stop_gradient(logs)), logs

        def log_total(cells: Array) -> Scalar:
            return jax.nn.logsumexp(jnp.where(cells & (logs > LOG_ZERO), logs, LOG_ZERO))

        seen = jnp.where(known, logs, -jnp.inf)
        if self.rest is None:
            return shares, seen - log_total(known)
        # As log(1 - those known), this keeps its digits when it is multiplied by the many who stay.
        moved = jnp.exp(log_total(known))
        stayed = jnp.where(moved < 0.5, jnp.log1p(-jnp.minimum(moved, 0.5)), log_total(~known))
        rest = jnp.where(stayed > LOG_ZERO / 2, self.rest.astype(logs.dtype), 0)  # staying may be forbidden
        return jnp.append(shares, rest), jnp.append(seen, stayed)

    def _suppressed(self, logs: Vector) -> Scalar:
        """What the suppressed cells add to the log likelihood of one observation."""
        assert self.known is not None and self.rest is not None and self.below is not None
        total = jnp.asarray(self.total, logs.dtype)
        log_means = jnp.maximum(logs, LOG_ZERO) + jnp.log(total * (1 + self.rest))
        return jnp.where(self.known.ravel(), 0, log_series_below(self.below, log_means)).sum() / total

    def loss(self, bridge: Bridge) -> Scalar:
        shares, logs = self._cells(bridge) if self.below is None else self._as_given(bridge)
        seen = -(shares * jnp.where(shares > 0, logs, 0)).sum()
        return seen if self.below is None else seen - self._suppressed(logs)

    def against(self, bridge: Bridge) -> tuple[np.ndarray, np.ndarray]:
        """The counts, with NaN where they tell nothing of their scatter, and their means under a bridge."""
        counts, plan = self._counts().round(_DIGITS), np.asarray(bridge.plan(self.i), float)
        known = np.ones(plan.shape, bool) if self.known is None else np.asarray(self.known)
        if self.rest is None:
            return np.where(known, counts, np.nan), plan * (self.total / plan[known].sum())
        means = plan * (self.total * (1 + float(self.rest)) / plan.sum())
        if self.below is not None:
            # Where the mean is small, only the counts that came out large are seen.
            return np.where(means > 2 * self.below, np.where(known, counts, self.below / 2), np.nan), means
        counts = np.where(known, counts, np.nan)
        np.fill_diagonal(counts, means.sum(axis=1) - np.nansum(counts, axis=1))
        return counts, means

    def sample_size(self, problem: Problem) -> float:
        return float(self.size)

    def appraise(self, optimum: Optimum) -> Appraisal:
        if self.below is not None:
            return self._appraise_suppressed(optimum)
        counts = self._counts()
        margins = counts.sum(axis=1), counts.sum(axis=0)
        pairs = zip(self._masses(optimum.problem), margins, strict=True)
        own_margins = all(np.abs(m / m.sum() - sums / self.total).sum() < _SAME_SHARE for m, sums in pairs)
        # The number who stay then shows only in the net flows, and only if the model is right in every cell.
        blind = self.rest is None and self._movers_alone(optimum.problem)
        blind = blind and np.trace(optimum.bridge.plan(self.i)) > _SAME_SHARE
        if blind and (own_margins or math.isnan(self.size)):
            return Appraisal(doubt=_NO_STAYERS)
        if math.isnan(self.size):
            return Appraisal()
        shares, logs = (np.asarray(part, float) for part in self._cells(optimum.bridge))
        means = shares.sum() * np.exp(logs)
        effects = int(np.count_nonzero(np.concatenate(margins))) - 1 if own_margins else 1
        fitted = len(optimum.logarithmic) + effects
        dispersion = 2 * self.size * kl_div(shares, np.maximum(means, np.finfo(float).tiny)).sum()
        if dispersion <= chance_deviance(self.size * means, fitted):
            return Appraisal()
        if blind:
            return Appraisal(doubt=_NO_STAYERS)
        poisson = np.diag(optimum.response) / self.size
        # As if every cell's variance were the same multiple of its mean.
        alike = poisson * dispersion / max(np.count_nonzero(means) - fitted, 1)
        variance = np.maximum(alike, self._sandwich(optimum, shares, means))
        return Appraisal(np.maximum(variance - poisson, 0))

    def _appraise_suppressed(self, optimum: Optimum) -> Appraisal:
        """The cells that are seen were chosen by their size, so their deviance is no test of the model."""
        shares, logs = (np.asarray(part, float) for part in self._cells(optimum.bridge))
        variance = self._sandwich(optimum, shares, shares.sum() * np.exp(logs))
        return Appraisal(np.maximum(variance - np.diag(optimum.response) / self.size, 0))

    def _sandwich(self, optimum: Optimum, shares: np.ndarray, means: np.ndarray) -> np.ndarray:
        """The variance of the fit if each cell scatters by itself, as the residuals show."""

        def logs(move: np.ndarray) -> np.ndarray:
            bridge = optimum.evaluate(optimum.point.coordinates + move, None).warm
            return np.where(means > 0, self._cells(bridge)[1], 0)

        nudges = _NUDGE * np.eye(len(optimum.logarithmic))
        slopes = np.stack([(logs(nudge) - logs(-nudge)) / (2 * _NUDGE) for nudge in nudges], axis=1)
        leverages = _leverages(np.asarray(optimum.bridge.plan(self.i), float)).ravel()
        # Stayers are what is left over, and have no scatter of their own.
        leverages = np.pad(leverages, (0, len(means) - len(leverages)), constant_values=1)
        free = (leverages < _MOST_LEVERAGE) & (shares > 0) & (means > 0)
        if len(means) > self.shares.size:
            leverages[-1] = 0
        leverages += means * (slopes @ optimum.own_response * slopes).sum(axis=1)
        slack = 1 - leverages.clip(max=_MOST_LEVERAGE)
        # This is HC3, the variance over leaving out each cell in turn.
        own = optimum.variances(slopes * ((shares - means) / slack)[:, None])
        if not free.any():
            return own
        # A few large cells decide that, and their residuals may be small by chance.
        relative = np.average(np.log(shares[free] / means[free]) ** 2 / slack[free], weights=means[free])
        parts = ((slopes[free] * means[free, None]) @ optimum.response) ** 2
        # Being few, they also call for Student's interval, with Satterthwaite's degrees of freedom.
        freedom = parts.sum(axis=0) ** 2 / (parts**2).sum(axis=0).clip(np.finfo(float).tiny)
        student = stdtrit(np.maximum(freedom, _LEAST_FREEDOM), 0.975) / ndtri(0.975)
        return np.maximum(own, relative * parts.sum(axis=0)) * student**2


def _leverages(means: np.ndarray) -> np.ndarray:
    """How much of each cell's own count the row and column effects put into its mean."""
    if means.shape[1] > means.shape[0]:
        return _leverages(means.T).T
    rows = np.maximum(means.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    given_row = means / rows
    inverse = np.linalg.pinv(np.diag(means.sum(axis=0)) - means.T @ given_row, hermitian=True, rcond=1e-12)
    across = given_row @ inverse
    within = (across * given_row).sum(axis=1, keepdims=True)
    return given_row + means * (within - 2 * across + np.diag(inverse)[None])
