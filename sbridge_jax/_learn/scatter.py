"""How real flows scatter about a plan, and the intervals that follow.

A count is taken to be `cluster` times a negative binomial. Its variance is cluster · mean + (misfit · mean)²:
people move or are surveyed in clusters, and the reference is wrong by some factor in each cell. The shape of
that law is then corrected by the table's own quantiles.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import betainc, gammaln, xlogy

_MOST_CELLS = 200_000  # more would change no interval
_LEAST_MISFIT, _USUAL_MISFIT, _MOST_MISFIT = 1e-4, 0.3, 30.0
_NODES = 4000  # of the table of quantiles against the mean
_HALVINGS = 50
_TOO_CLOSE = 0.1  # of Poisson's variance. Only a reference made from the table itself leaves so little
_ENOUGH_CELLS = 20  # to tell that

_FROM_ITSELF = (
    "The reference fits its flows more closely than chance allows, so they cannot show how wrong it is. If "
    "it was made from them, as by from_flows, fit it to the flows of another period."
)


class Scatter(NamedTuple):
    cluster: float
    misfit: float
    ranks: Any = ()  # where each large enough count fell within its own law, in rising order

    @staticmethod
    def of(counts: np.ndarray, means: np.ndarray, cluster: float | None = None) -> "Scatter":
        """From cells with positive means. Only small ones show the `cluster`, which may be given instead."""
        if len(counts) > _MOST_CELLS:
            # A sparse table's few large cells say the most, and choosing by the mean biases nothing.
            chosen = np.argpartition(-means, _MOST_CELLS)[:_MOST_CELLS]
            counts, means = counts[chosen], means[chosen]
        large = means >= 1
        pearson = (counts[large] - means[large]) ** 2 / means[large]
        if len(pearson) >= _ENOUGH_CELLS and np.median(pearson) < _TOO_CLOSE**2:
            raise ValueError(_FROM_ITSELF)

        def loss(logs: np.ndarray) -> float:
            return -Scatter(*np.exp(logs))._log_chances(counts, means).mean()

        clusters = np.log((1, max(means.max(), 1)) if cluster is None else (cluster, cluster))
        bounds = clusters, np.log([_LEAST_MISFIT, _MOST_MISFIT])
        starts = [(start, math.log(_USUAL_MISFIT)) for start in (clusters[0], clusters.mean())]
        best = min((minimize(loss, start, bounds=bounds) for start in starts), key=lambda found: found.fun)
        law = Scatter(*np.exp(best.x))
        large = means >= law.cluster
        return law._replace(ranks=np.sort(law._below(counts[large], means[large])))

    def _shape(self, means: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative binomial's successes, and their chance."""
        successes = self.misfit**-2
        return successes, successes / (successes + means / self.cluster)

    def _log_chances(self, counts: np.ndarray, means: np.ndarray) -> np.ndarray:
        successes, _ = self._shape(means)
        clusters, odds = counts / self.cluster, means / self.cluster / successes
        ways = gammaln(clusters + successes) - gammaln(successes) - gammaln(clusters + 1)
        # The chance of a number of clusters is spread over as many counts as a cluster has.
        spread = (counts > 0) * math.log(self.cluster)
        return ways + xlogy(clusters, odds) - (successes + clusters) * np.log1p(odds) - spread

    def _below(self, counts: np.ndarray, means: np.ndarray) -> np.ndarray:
        """The chance of a smaller count, and about half that of the same."""
        successes, chance = self._shape(means)
        return betainc(successes, counts / self.cluster + 0.5, chance)

    def _quantile(self, means: np.ndarray, rank: float) -> np.ndarray:
        nodes = np.geomspace(means.min(initial=1), means.max(initial=1), _NODES)
        deviations = np.sqrt(self.cluster * nodes + (self.misfit * nodes) ** 2)
        # By Chebyshev's inequality.
        low, high = np.zeros_like(nodes), nodes + deviations / math.sqrt(1 - rank) + self.cluster
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            short = self._below(middle, nodes) < rank
            low, high = np.where(short, middle, low), np.where(short, high, middle)
        return np.interp(means, nodes, low)

    def interval(self, means: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
        """About positive means. It always holds the mean itself."""
        tail = (1 - level) / 2
        beyond = math.floor(tail * (len(self.ranks) + 1))
        low, high = (self.ranks[beyond - 1], self.ranks[-beyond]) if beyond else (tail, 1 - tail)
        high = min(high, 1 - 1e-12)
        return np.minimum(self._quantile(means, low), means), np.maximum(self._quantile(means, high), means)
