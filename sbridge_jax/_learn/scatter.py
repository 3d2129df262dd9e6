"""How real flows scatter about a plan, and the intervals that follow.

A count is taken to be `cluster` times a negative binomial. Its variance is cluster · mean + (misfit · mean)²:
people move or are surveyed in clusters, and the reference is wrong by some factor in each cell. Its mean is
the plan's, times a power of the cell's share, since a reference may favour large flows or small. The shape of
that law is then corrected by the table's own quantiles.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import betainc, gammaln, xlogy

_MOST_CELLS = 200_000  # more would change no interval
_LEAST_MISFIT, _USUAL_MISFIT, _MOST_MISFIT = 1e-4, 0.3, 30.0
_MOST_BIAS = 30.0  # of the log mean
_NODES = 4000  # of the table of quantiles against the mean
_HALVINGS = 50
_NUDGE = 1e-4  # for a slope. At a small misfit the loss is a difference of huge terms, and rounds at 1e-7
_ENOUGH_CELLS = 20  # to show a trend, or a fit that is too close
_TOO_CLOSE = 0.1  # of Poisson's deviation. Only a reference made from the counts themselves leaves so little

_FROM_ITSELF = (
    "The reference fits its flows more closely than chance allows, so they cannot show how wrong it is. If "
    "it was made from them, as by from_flows, fit it to the flows of another period."
)


class Cells(NamedTuple):
    """Of a table, each with a positive mean under the plan."""

    counts: np.ndarray
    means: np.ndarray
    shares: np.ndarray  # of the plan

    def at(self, chosen: np.ndarray) -> "Cells":
        return Cells(*(part[chosen] for part in self))

    def fit_too_closely(self) -> bool:
        counts, means, _ = self.at(self.means >= 1)
        return bool(len(means) and np.median(np.abs(counts - means) / np.sqrt(means)) < _TOO_CLOSE)


class Scatter(NamedTuple):
    cluster: float
    misfit: float
    log_shares: np.ndarray  # the least and the most that were seen
    biases: np.ndarray  # the log of the true mean over the plan's, at those two
    ranks: Any = ()  # where each large enough count fell within its own law, in rising order

    @staticmethod
    def of(cells: Cells) -> "Scatter":
        if len(cells.means) > _MOST_CELLS:
            # A sparse table's few large cells say the most, and choosing by the mean biases nothing.
            cells = cells.at(np.argpartition(-cells.means, _MOST_CELLS)[:_MOST_CELLS])
        enough = len(cells.means) >= _ENOUGH_CELLS
        if enough and cells.fit_too_closely():
            raise ValueError(_FROM_ITSELF)
        log_shares = np.log([cells.shares.min(), cells.shares.max()])

        def law(logs: np.ndarray) -> Scatter:
            return Scatter(math.exp(logs[0]), math.exp(logs[1]), log_shares, logs[2:])

        def loss(logs: np.ndarray) -> float:
            return -law(logs)._log_chances(cells).mean()

        clusters = 0, math.log(max(cells.means.max(), 1))
        bias = -_MOST_BIAS * enough, _MOST_BIAS * enough
        bounds = clusters, np.log([_LEAST_MISFIT, _MOST_MISFIT]), bias, bias
        starts = [(start, math.log(_USUAL_MISFIT), 0, 0) for start in (0, clusters[1] / 2)]
        trials = (minimize(loss, each, bounds=bounds, options={"eps": _NUDGE}) for each in starts)
        best = law(min(trials, key=lambda found: found.fun).x)
        large = cells.at(best._means(cells) >= best.cluster)
        return best._replace(ranks=np.sort(best._below(large.counts, best._means(large))))

    def _means(self, cells: Cells) -> np.ndarray:
        return cells.means * np.exp(np.interp(np.log(cells.shares), self.log_shares, self.biases))

    def variances(self, means: np.ndarray) -> np.ndarray:
        return self.cluster * means + (self.misfit * means) ** 2

    def _log_chances(self, cells: Cells) -> np.ndarray:
        successes = self.misfit**-2
        clusters, odds = cells.counts / self.cluster, self._means(cells) / self.cluster / successes
        ways = gammaln(clusters + successes) - gammaln(successes) - gammaln(clusters + 1)
        # The chance of a number of clusters is spread over as many counts as a cluster has.
        spread = (cells.counts > 0) * math.log(self.cluster)
        return ways + xlogy(clusters, odds) - (successes + clusters) * np.log1p(odds) - spread

    def _below(self, counts: np.ndarray, means: np.ndarray) -> np.ndarray:
        """The chance of a smaller count, and about half that of the same."""
        successes = self.misfit**-2
        return betainc(successes, counts / self.cluster + 0.5, successes / (successes + means / self.cluster))

    def _quantile(self, means: np.ndarray, rank: float) -> np.ndarray:
        nodes = np.geomspace(means.min(initial=1), means.max(initial=1), _NODES)
        # By Chebyshev's inequality.
        high = nodes + np.sqrt(self.variances(nodes) / max(1 - rank, np.finfo(float).eps)) + self.cluster
        low = np.zeros_like(nodes)
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            short = self._below(middle, nodes) < rank
            low, high = np.where(short, middle, low), np.where(short, high, middle)
        return np.interp(means, nodes, low)

    def interval(self, cells: Cells, level: float) -> tuple[np.ndarray, np.ndarray]:
        """For each cell. Where the reference is biased, it need not hold the plan's own mean."""
        tail = (1 - level) / 2
        beyond = math.floor(tail * (len(self.ranks) + 1))
        low, high = (self.ranks[beyond - 1], self.ranks[-beyond]) if beyond else (tail, 1 - tail)
        means = self._means(cells)
        return self._quantile(means, low), self._quantile(means, high)
